"""Acquisition: what the next batch of runs is for, and where it goes. Points are (run, axis) in `z`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.random import Generator
from scipy.special import ndtri

from retrodict.inference.error import Discrepancy
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.modes import NEGLIGIBLE
from retrodict.numerics.weights import normalised
from retrodict.surrogate.accuracy import TOLERANCE, border_error, derived_sds, robust_rms
from retrodict.surrogate.differential_evolution import sweep
from retrodict.surrogate.emulation import Emulation
from retrodict.surrogate.gaussian_process import GaussianProcess, most_informative, squared_distances
from retrodict.surrogate.interpolant import lengths, succeeded
from retrodict.surrogate.search import Candidate, around, optimise, secondary_modes, surveyed_optima
from retrodict.surrogate.survey import RULED_OUT, Survey

NUM_SURVEYED, MAX_OPEN = 2000, 0.005
"""Draws from the prior, and the share of them that may stay open, as the far tails of a wide prior always do."""
LEAST_SURVEYED = 8  # Runs that test the survey, even if it leaves nothing open.
MARGIN = 1.2  # Runs also go to what is only just ruled out, which the next fit of the survey might open again.
MAX_GAP = 0.08
"""The share of one parameter's prior that may lie between runs, with one or two parameters. With more, runs are
scarcer, and it grows with their number."""
CAUTIONS = np.array([1.0, 0.2])  # Weights on the predictive sd, for a balanced step and a bold one.
DESIGN_SHARE = 0.6
"""Runs are placed by a posterior with this share of the readings' weight, so that they reach into its tails."""
UNKNOWN_SD = 5.0  # In noise sds. A candidate with a larger predictive sd is run, however little it promises.
MISFIT_SDS = 5.0  # A chi-squared so many of its own sds too high is no chance.
POOL_SIZE, POPULATION_SIZE, NUM_SWEEPS = 300, 400, 30
"""Points to choose runs from, and the size and length of a DE-MC sample. More place runs better, but take longer."""


@dataclass(frozen=True, eq=False)
class Planner:
    emulation: Emulation
    rng: Generator
    covers: Callable[[Floats], np.ndarray] = lambda z: np.ones(len(z), bool)
    """Which points the verdict on other modes answers for."""

    @cached_property
    def candidates(self) -> list[Candidate]:
        """From the best run, one for each of `CAUTIONS`."""
        return optimise(self.emulation, np.tile(self.emulation.z[0], (len(CAUTIONS), 1)), CAUTIONS)

    @cached_property
    def secondary_modes(self) -> list[Candidate]:
        return [] if self.emulation.target.start else secondary_modes(self.emulation, self.candidates[1].z)

    @property
    def modes(self) -> list[Candidate]:
        """The best, and the others at which the outputs are known."""
        return [self.candidates[0], *(mode for mode in self.secondary_modes if mode.is_resolved)]

    @property
    def unresolved_modes(self) -> list[Candidate]:
        return [mode for mode in self.secondary_modes if not mode.is_resolved]

    @cached_property
    def survey(self) -> Survey:
        return Survey(self.emulation)

    @cached_property
    def surveyed(self) -> Floats:
        """Draws from the prior, with the noise that suits the best run."""
        emulation, axes = self.emulation, self.emulation.target.model_axes
        z, drawn = np.tile(emulation.z[0], (NUM_SURVEYED, 1)), emulation.target.prior.sample(self.rng, NUM_SURVEYED)
        z[:, axes] = drawn[:, axes]
        return np.where(emulation.target.allowed(z)[:, None], z, drawn)

    @cached_property
    def open_draws(self) -> Floats:
        return self._open(self.surveyed)

    @cached_property
    def open_optima(self) -> Floats:
        """Predicted optima that are not ruled out, however small the region about them."""
        z = np.vstack([surveyed_optima(self.survey, self.surveyed), *(mode.z for mode in self.unresolved_modes)])
        z = self._open(z)
        squares = squared_distances(*[self.survey.process.scaled(self.emulation.transform.of_z(z))] * 2)
        return z[~np.tril(squares < 1e-4, -1).any(1)]

    @property
    def leaves_open(self) -> bool:
        """Whether a mode could lie where the runs have not ruled it out."""
        return self.is_widely_open or len(self.open_optima) > 0

    @property
    def is_widely_open(self) -> bool:
        return len(self.open_draws) > MAX_OPEN * NUM_SURVEYED

    def _open(self, z: Floats, margin: float = 1.0) -> Floats:
        """The most plausible first."""
        implausibility = np.where(self.covers(z), self.survey.implausibility(z), np.inf)
        return z[np.argsort(implausibility, kind="stable")[: np.count_nonzero(implausibility < margin * RULED_OUT)]]

    @property
    def searching(self) -> bool:
        """Whether a much better fit is predicted, in a place that the runs do not yet describe."""
        size, bold = len(self.emulation.target.model_axes), self.candidates[1]
        is_better = bold.gain > min(2 * size + 4, self.misfit**2 / 3)  # Within a posterior it varies by about `size`.
        is_untried = (is_better and not bold.is_resolved) or bold.predictive_sd > UNKNOWN_SD
        return len(self.emulation.runs) < size + 2 or is_untried

    @property
    def misfit(self) -> float:
        return float(lengths(self.emulation.residuals[0]))

    @property
    def fits_poorly(self) -> bool:
        """Whether the best fit misses by more than the noise, or by nearly as much as runs differ from it."""
        count, squares = self.emulation.residuals.shape[1], self.misfit**2 - max(self.candidates[0].gain, 0)
        return bool(squares > min(count + MISFIT_SDS * (2 * count) ** 0.5, (self.emulation.output_range / 2) ** 2))

    @cached_property
    def expected_gain(self) -> float:
        """How much higher the log posterior is predicted to be at the first candidate than at the best run."""
        z = np.stack([self.emulation.z[0], self.candidates[0].z])
        best, candidate = self.emulation.target.log_posterior(z, self.emulation.mean(z))
        return float(np.nan_to_num(candidate - best, nan=0.0))

    def search(self, count: int) -> Floats:
        """The candidates themselves, and runs about them from which to learn the Jacobian there."""
        emulation, (balanced, bold) = self.emulation, self.candidates
        radius = max(float(lengths(balanced.z - emulation.z[0])), 0.2)
        steps = [balanced, bold] if lengths(bold.z - balanced.z) > radius / 4 else [balanced]
        fixed = np.array([candidate.z for candidate in steps + self.unresolved_modes[:1]])
        return informative(emulation, fixed, around(emulation, balanced, radius, POOL_SIZE, self.rng), count)

    def resolve_modes(self, count: int) -> Floats:
        """Runs at and about the unresolved modes."""
        modes = self.unresolved_modes[: count // 2]
        near = np.concatenate([around(self.emulation, mode, 0.5, POOL_SIZE // 2, self.rng) for mode in modes[:2]])
        return informative(self.emulation, np.array([mode.z for mode in modes]), near, count)

    def explore(self, count: int, first: Floats | None = None) -> Floats:
        """Up to `count` runs: at `first` and the open optima, over the open regions, and in each parameter's gaps."""
        z = np.concatenate([self.surveyed[:0] if first is None else first, self.open_optima[: count // 2]])[:count]
        doubtful = self._open(self.surveyed, MARGIN)
        if (total := min(len(z) + math.ceil(len(doubtful) / 4), count)) > len(z):
            z = informative(self.emulation, z, self.rng.permutation(doubtful), total, self.survey.process)
        while len(z) < min(count, LEAST_SURVEYED) or (len(z) < count and self._has_gaps(z)):
            z = np.vstack([z, self.surveyed[self._filling(z).argmax()]])
        return z

    @property
    def leaves_gaps(self) -> bool:
        """Whether a narrow feature of one parameter, of which no process could know, may lie between all the runs."""
        return self._has_gaps(self.surveyed[:0])

    def _has_gaps(self, planned: Floats) -> bool:
        return bool((self._gaps(planned).sum(0)[self._surveyed_inputs[1]] > 1).any())

    def _filling(self, planned: Floats) -> Floats:
        """(draw,): by how many a run there would lessen the runs that the gaps need; among equals, its clearance."""
        sides = self._gaps(planned)
        saved = np.ceil(sides.sum(0)) + 1 - np.maximum(np.ceil(sides), 1).sum(0)
        return (np.maximum(saved, 0) + sides.min(0) / 4).sum(1) * np.where(self._surveyed_inputs[1], 1, 1e-3)

    def _gaps(self, planned: Floats) -> Floats:
        """(side, draw, axis): the share of the prior from each surveyed draw to the next run, over that allowed."""
        transform, drawn = self.emulation.transform, self._surveyed_inputs[0]
        runs, gaps = np.concatenate([transform.of_runs, transform.of_z(planned)]), []
        for own, run in zip(drawn.T, runs.T, strict=True):
            ranks, taken = (np.searchsorted(np.sort(own), each) / len(own) for each in (own, run))
            taken = np.union1d(taken, [-1e-9, 1])
            below, above = taken[np.searchsorted(taken, ranks, "right") - 1], taken[np.searchsorted(taken, ranks)]
            gaps.append([ranks - below, above - ranks])
        return np.stack(gaps, -1) / (MAX_GAP * max(len(gaps) / 2, 1))

    @cached_property
    def _surveyed_inputs(self) -> tuple[Floats, np.ndarray]:
        return self.emulation.transform.of_z(self.surveyed), self.emulation.failures(self.surveyed).mean(0) <= 0.5

    def refine(self, population: Floats, count: int) -> Floats:
        """Runs where error times mass is largest, and where it is not clear whether the model fails."""
        emulation = self.emulation
        safe = population[~emulation.failures(population).any(0)]
        unclear = border_error(emulation, population) > TOLERANCE / 2
        num_probes = count if len(safe) < count else count * 3 // 4 if unclear else 0
        modes = (self.candidates[:1] if self.expected_gain > 1 else []) + self.unresolved_modes[:1]
        probes = query_by_committee(emulation, population, num_probes, self.rng)
        return informative(emulation, np.vstack([*(mode.z for mode in modes), probes]), safe, count)

    def population(self, earlier: Floats, share: float = DESIGN_SHARE) -> Floats:
        """Rough draws from the widened posterior by DE-MC, started from earlier ones and about each resolved mode."""
        emulation, rng = self.emulation, self.rng
        z = np.concatenate(
            [emulation.z[:1], *(around(emulation, mode, 3, POPULATION_SIZE, rng) for mode in self.modes)]
        )
        others = np.setdiff1d(np.arange(z.shape[1]), emulation.target.model_axes)
        z[1:, others] += 0.05 * rng.standard_normal((len(z) - 1, len(others)))
        return _differential_evolution(emulation.as_target(share, optimistic=True), np.concatenate([z, earlier]), rng)

    def narrowed(self, population: Floats) -> Floats:
        """The population, resampled to the posterior itself. If it is empty, the best run."""
        if not len(population):
            return self.emulation.z[:1]
        predictions, widened = self.emulation.mean(population), self.emulation.as_target(DESIGN_SHARE)
        with np.errstate(invalid="ignore"):
            log_weights = self.emulation.target.score(population, predictions) - widened.score(population, predictions)
        return self.rng.choice(population, POPULATION_SIZE, p=normalised(np.fmax(log_weights, -1e300)))

    def confirmed_error(self, population: Floats, z: Floats, predictions: Floats) -> float:
        """The error over the posterior that fresh runs show, of an emulation that has not seen them."""
        emulation, target = self.emulation, self.emulation.target
        usable = succeeded(predictions) & (z[:, None] == population).all(2).any(1)
        # Until some run comes near the best fit, the noise is overrated, and the population is not yet the posterior.
        if usable.sum() < 2 or self.expected_gain > max(self.misfit**2 / 4, 1):
            return np.inf
        z, sds = z[usable], derived_sds(emulation, population)
        errors = Discrepancy.between(target, z, emulation.mean(z), predictions[usable], sds).each()
        # The runs went where the predictive sd was largest, so their errors are scaled towards its typical value.
        typical = robust_rms(emulation.predictive_sd(self.narrowed(population)))
        scales = (typical + 1e-30) / (emulation.predictive_sd(z) + 1e-30)
        return float(np.sqrt(np.mean((errors * np.clip(scales, 0.1, 2)) ** 2)))

    def has_contender(self, z: Floats, predictions: Floats) -> bool:
        """Whether a fresh run fits about as well as the best."""
        emulation, axes = self.emulation, self.emulation.target.model_axes
        points = np.tile(emulation.z[0], (len(z), 1))
        points[:, axes] = z[:, axes]
        best = emulation.target.log_posterior(emulation.z[0], emulation.interpolant.outputs[0])
        return bool(emulation.target.log_posterior(points, predictions).max() > best - len(axes) - NEGLIGIBLE)


def initial_design(target: Target, count: int, rng: Generator) -> Floats:
    """The user's start or the median, and a Latin hypercube: over the prior, or about a mode that is known."""
    size, axes = target.dimension, target.model_axes
    slots = rng.permuted(np.broadcast_to(np.arange(count - 1)[:, None], (40, count - 1, size)), axis=1)
    cubes = ndtri((slots + rng.uniform(0.3, 0.7, slots.shape)) / (count - 1))
    cube = cubes[np.linalg.svd(cubes[..., axes], compute_uv=False)[:, -1].argmax()]
    if mode := target.start:
        z = np.vstack([mode.z, mode.z + 1.5 * cube @ mode.root.T])
        return z[target.allowed(z)]
    z = np.vstack([target.prior.start(), cube])
    return np.where(target.allowed(z)[:, None], z, target.prior.sample(rng, count))


def informative(
    emulation: Emulation, fixed: Floats, pool: Floats, count: int, process: GaussianProcess | None = None
) -> Floats:
    """`fixed`, then the points of `pool` that leave the least variance over all of it, `count` in all."""
    z, num_fixed = np.concatenate([fixed[:count], pool[:POOL_SIZE]]), len(fixed[:count])
    return z[most_informative(process or emulation.interpolant.process, emulation.transform.of_z(z), count, num_fixed)]


def query_by_committee(emulation: Emulation, z: Floats, count: int, rng: Generator) -> Floats:
    """Up to `count` of the points, where the classifiers disagree most on whether the model fails."""
    votes = emulation.failures(z).mean(0)
    weights = votes * (1 - votes)
    count = min(count, int(np.count_nonzero(weights)))
    return rng.choice(z, count, replace=False, p=weights / weights.sum()) if count else z[:0]


def _differential_evolution(target: Target, z: Floats, rng: Generator) -> Floats:
    """Empty if no point is possible."""
    current, size = target.log_posterior(z), z.shape[1]
    if not np.isfinite(current).any():
        return z[:0]
    for turn in range(NUM_SWEEPS):
        if turn in (0, NUM_SWEEPS // 2):  # Stragglers would take too long to arrive.
            near = np.flatnonzero(current >= current.max() - size - (30 if turn == 0 else 12))
            chosen = rng.permutation(np.resize(rng.permutation(near), POPULATION_SIZE))
            z, current = z[chosen], current[chosen]
        z, current = sweep(target.log_posterior, z, current, rng)
    return z
