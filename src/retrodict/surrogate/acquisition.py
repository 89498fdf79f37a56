"""What the next batch of runs is for, and where it goes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.random import Generator
from scipy.special import softmax

from retrodict.inference.error import Discrepancy
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.surrogate.accuracy import TOLERANCE, border_error, derived_sds, robust_rms
from retrodict.surrogate.design import NUM_CANDIDATES, informative, query_by_committee
from retrodict.surrogate.emulation import Emulation
from retrodict.surrogate.interpolant import lengths, succeeded
from retrodict.surrogate.search import Candidate, around, follow, secondary_modes

MAX_RELATIVE_ERROR = 0.2
"""Outputs foretold this well over the whole prior leave no room for a mode that the emulation does not show."""
CAUTIONS = np.array([1.0, 0.2, 4.0])
DESIGN_SHARE = 0.6
"""Runs are placed by a posterior with this share of the readings' weight, so that they reach into its tails."""


@dataclass(frozen=True, eq=False)
class Planner:
    emulation: Emulation
    rng: Generator

    @cached_property
    def candidates(self) -> list[Candidate]:
        """From the best run: a balanced step, a bold one and a timid one."""
        return follow(self.emulation, np.tile(self.emulation.z[0], (len(CAUTIONS), 1)), CAUTIONS)

    @cached_property
    def secondary_modes(self) -> list[Candidate]:
        return [] if self.emulation.target.start else secondary_modes(self.emulation, self.candidates[1].z)

    @property
    def unresolved_modes(self) -> list[Candidate]:
        return [candidate for candidate in self.secondary_modes if candidate.predictive_sd > 1]

    @property
    def searching(self) -> bool:
        """Whether a much better fit is promised, in a place that the runs do not yet describe."""
        emulation, bold = self.emulation, self.candidates[1]
        size = len(emulation.target.model_axes)
        if len(emulation.runs) < size + 2:
            return True
        return bold.predictive_sd > 1 and (bold.gain > min(2 * size + 4, self.misfit**2 / 3) or bold.predictive_sd > 5)

    @property
    def misfit(self) -> float:
        return float(lengths(self.emulation.residuals[0]))

    @property
    def fits_poorly(self) -> bool:
        """Whether the best fit misses by more than the noise, or by nearly as much as runs differ from it."""
        count, squares = self.emulation.residuals.shape[1], self.misfit**2 - max(self.candidates[0].gain, 0)
        return bool(squares > count + 5 * (2 * count) ** 0.5 or squares > (self.emulation.output_range / 2) ** 2)

    def search(self, count: int) -> Floats:
        """The steps themselves, and runs about them from which to learn the slope there."""
        emulation, (candidate, bold, _) = self.emulation, self.candidates
        radius = max(float(lengths(candidate.z - emulation.z[0])), 0.2)
        steps = [candidate.z, *[bold.z] * bool(lengths(bold.z - candidate.z) > radius / 4)]
        fixed = np.array(steps + [rival.z for rival in self.unresolved_modes[:1]])
        return informative(emulation, fixed, around(emulation, candidate, radius, NUM_CANDIDATES, self.rng), count)

    def challenge(self, count: int) -> Floats:
        """Runs at and about the rivals of the best fit."""
        candidates = self.unresolved_modes[: count // 2]
        near = np.concatenate(
            [around(self.emulation, candidate, 0.5, NUM_CANDIDATES // 2, self.rng) for candidate in candidates[:2]]
        )
        return informative(self.emulation, np.array([candidate.z for candidate in candidates]), near, count)

    def explore(self, count: int) -> Floats:
        """Runs over the prior, where least is known."""
        z = self.emulation.target.prior.sample(self.rng, 2 * NUM_CANDIDATES)
        return informative(
            self.emulation, z[:0], z[np.argsort(self.emulation.failures(z).all(0), kind="stable")], count
        )

    def population(self, earlier: Floats, share: float = DESIGN_SHARE) -> Floats:
        """Rough draws from the widened posterior, started from earlier ones and from each settled dip."""
        emulation = self.emulation
        candidates = [
            self.candidates[0],
            *(candidate for candidate in self.secondary_modes if candidate.predictive_sd <= 1),
        ]
        z = np.concatenate(
            [emulation.z[:1], *(around(emulation, candidate, 3, POPULATION_SIZE, self.rng) for candidate in candidates)]
        )
        others = np.setdiff1d(np.arange(z.shape[1]), emulation.target.model_axes)
        z[1:, others] += 0.05 * self.rng.standard_normal((len(z) - 1, len(others)))
        return differential_evolution(
            emulation.as_target(share, optimistic=True), np.concatenate([z, earlier]), self.rng
        )

    def narrowed(self, population: Floats) -> Floats:
        """The crowd, resampled to the posterior itself."""
        predictions, widened = self.emulation.mean(population), self.emulation.as_target(DESIGN_SHARE)
        with np.errstate(invalid="ignore"):
            log_weights = np.fmax(
                self.emulation.target.score(population, predictions) - widened.score(population, predictions), -1e300
            )
        return population[self.rng.choice(len(population), POPULATION_SIZE, p=softmax(log_weights))]

    @cached_property
    def promise(self) -> float:
        """How much higher the log posterior is expected to be at the first lead than at the best run."""
        z = np.stack([self.emulation.z[0], self.candidates[0].z])
        heights = self.emulation.target.score(z, self.emulation.mean(z)) - (z**2).sum(1) / 2
        return float(np.nan_to_num(heights[1] - heights[0], nan=0.0))

    def refine(self, population: Floats, count: int) -> Floats:
        """Runs where error times mass is largest, and where it is not clear whether the model fails."""
        emulation = self.emulation
        safe = population[~emulation.failures(population).any(0)]
        unclear = border_error(emulation, population) > TOLERANCE / 2
        num_probes = count if len(safe) < count else count * 3 // 4 * unclear
        candidates = self.candidates[: int(self.promise > 1)] + self.unresolved_modes[:1]
        fixed = [candidate.z[None] for candidate in candidates] + [
            query_by_committee(emulation, population, num_probes, self.rng)
        ]
        return informative(emulation, np.concatenate(fixed), safe, count)

    def confirmed_error(self, population: Floats, z: Floats, predictions: Floats) -> float:
        """The error over the posterior that fresh runs show, of an emulation that has not seen them."""
        emulation, target = self.emulation, self.emulation.target
        usable = succeeded(predictions) & (z[:, None] == population).all(2).any(1)
        # Until some run comes near the best fit, the noise is overrated, and the crowd is not yet the posterior.
        if usable.sum() < 2 or self.promise > max(self.misfit**2 / 4, 1):
            return np.inf
        z, spreads = z[usable], derived_sds(emulation, population)
        errors = Discrepancy.between(target, z, emulation.mean(z), predictions[usable], spreads).each()
        # The runs went where the doubt was largest, so their errors are scaled towards the doubt that is typical.
        scales = (robust_rms(emulation.predictive_sd(self.narrowed(population))) + 1e-30) / (
            emulation.predictive_sd(z) + 1e-30
        )
        return float(np.sqrt(np.mean((errors * np.clip(scales, 0.1, 2)) ** 2)))

    def relative_error(self, foretold: Floats, actual: Floats) -> float:
        """The typical error at some runs, as a share of their distance from the best fit."""
        good = succeeded(actual)
        if not good.any():
            return 0.0
        foretold, actual = (self.emulation.target.residuals(self.emulation.z[:1], y[good]) for y in (foretold, actual))
        return float(np.quantile(lengths(actual - foretold) / (lengths(actual - self.emulation.residuals[0]) + 1), 0.6))

    def has_contender(self, z: Floats, predictions: Floats) -> bool:
        """Whether a fresh run fits about as well as the best."""
        emulation, axes = self.emulation, self.emulation.target.model_axes
        points = np.tile(emulation.z[0], (len(z) + 1, 1))
        points[1:, axes] = z[:, axes]
        scores = emulation.target.score(points, np.concatenate([emulation.interpolant.outputs[:1], predictions]))
        heights = scores - (points**2).sum(1) / 2
        return bool(heights[1:].max() > heights[0] - len(axes) - 8)


POPULATION_SIZE = 400
NUM_SWEEPS = 30


def differential_evolution(target: Target, z: Floats, rng: Generator) -> Floats:
    """Move points towards the posterior by differential evolution (ter Braak 2006). Empty if none is possible."""

    def log_density(points: Floats) -> Floats:
        return target.log_likelihood(points) - (points**2).sum(1) / 2

    heights = log_density(z)
    if not np.isfinite(heights).any():
        return z[:0]
    size = z.shape[1]
    for sweep in range(NUM_SWEEPS):
        if sweep in (0, NUM_SWEEPS // 2):  # Stragglers would take too long to arrive.
            near = np.flatnonzero(heights >= heights.max() - size - (30 if sweep == 0 else 12))
            chosen = rng.permutation(np.resize(rng.permutation(near), POPULATION_SIZE))
            z, heights = z[chosen], heights[chosen]
        lengths = 2.38 / np.sqrt(2 * size) * np.exp(rng.uniform(-2, 0.5, (POPULATION_SIZE, 1)))
        trials = z + lengths * (z[rng.permutation(POPULATION_SIZE)] - z[rng.permutation(POPULATION_SIZE)])
        reached = log_density(trials)
        moved = reached - heights > -rng.exponential(size=POPULATION_SIZE)
        z, heights = np.where(moved[:, None], trials, z), np.where(moved, reached, heights)
    return z
