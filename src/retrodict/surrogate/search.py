"""Least squares on the emulation, which costs no runs: where the best fit may lie, and where other modes may."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from retrodict.language.arrays import Floats
from retrodict.numerics.differences import forward_jacobian
from retrodict.numerics.least_squares import LevenbergMarquardt, Searches, damped_steps, limited, new_searches
from retrodict.numerics.linalg import finite
from retrodict.numerics.modes import NEGLIGIBLE, valley_between
from retrodict.surrogate.emulation import Emulation
from retrodict.surrogate.gaussian_process import squared_distances
from retrodict.surrogate.interpolant import lengths
from retrodict.surrogate.survey import Survey

NUM_STARTS = 10  # For secondary modes.
MAX_RANKED = 600  # The best points, among which those starts are sought.
DIFFERENCE = 1e-5  # In prior sds. It trades truncation error against the rounding of a nearly singular kernel.
DAMPINGS = np.array([1e-3, 0.05, 1, 20, 1e3])
"""Multiples of the damping, which is relative to the Hessian's largest entry. Trials are free, so they range far."""
METHOD = LevenbergMarquardt(max_steps=40, min_gain=0.005, retry_below=1.0, decrease=1.0)


@dataclass(frozen=True, eq=False)
class Candidate:
    """A candidate optimum: a place where the emulation predicts a good fit."""

    z: Floats
    hessian: Floats
    """Of minus the log likelihood, over the model's axes."""
    predictive_sd: float
    gain: float
    """The predicted fall in chi-squared, against the best run."""
    is_possible: bool
    """Whether the emulation's error leaves room for it to hold mass."""
    is_likely: bool
    """Whether a small part of that error would do."""

    @property
    def is_resolved(self) -> bool:
        """Whether the outputs there are known to within the noise."""
        return self.predictive_sd <= 1


def optimise(emulation: Emulation, starts: Floats, caution: Floats) -> list[Candidate]:
    """From each start, with its `caution` times the predictive sd as one more residual."""
    with np.errstate(invalid="ignore", over="ignore"):  # Far from the runs, logarithms may extrapolate to infinity.
        return _candidates(emulation, _least_squares(emulation, partial(_residuals, emulation), starts, caution))


def surveyed_optima(survey: Survey, z: Floats) -> Floats:
    """Where the survey predicts the best fits, from the best of the points `z` and of the runs in each basin."""
    emulation, axes = survey.emulation, survey.emulation.target.model_axes

    def residuals(z: Floats, caution: Floats) -> Floats:
        flat = np.concatenate(z)
        return np.column_stack([survey.residuals(flat), flat[:, axes]]).reshape(*z.shape[:2], -1)

    z = np.concatenate([emulation.z, z])
    z = z[np.argsort(lengths(residuals(z[None], z[:0])[0]), kind="stable")[:MAX_RANKED]]
    starts = z[_basins(emulation.transform.of_z(z))]
    return _least_squares(emulation, residuals, starts, np.zeros(len(starts)))


def _basins(x: Floats) -> np.ndarray:
    """Nearest-better clustering (Preuss 2010): of points that come best first, those farthest from a better one."""
    squares = np.where(np.tri(len(x), k=-1, dtype=bool), squared_distances(x, x), np.inf)
    return np.argsort(-squares.min(1), kind="stable")[: NUM_STARTS + 1]


def _least_squares(
    emulation: Emulation, function: Callable[[Floats, Floats], Floats], starts: Floats, caution: Floats
) -> Floats:
    """Levenberg-Marquardt. `function` takes points (search, point, axis) and each search's caution to residuals."""
    target, axes = emulation.target, emulation.target.model_axes

    def propose(batch: Searches) -> dict[str, Floats]:
        z, weights = batch["z"], batch["caution"]
        residuals, jacobian = forward_jacobian(lambda z: function(z, weights), z, DIFFERENCE, axes)
        jacobian, dampings = finite(jacobian), batch["damping"][:, None] * DAMPINGS
        hessian, gradient = jacobian @ jacobian.mT, -finite(residuals)[:, None] @ jacobian.mT
        trials = np.repeat(z[:, None], len(DAMPINGS), 1)
        trials[..., axes] += limited(damped_steps(hessian, gradient, dampings * hessian.max((1, 2))[:, None]))
        flat = np.concatenate(trials)
        barred = (~target.allowed(flat) | emulation.failures(flat).any(0)).reshape(dampings.shape)
        log_density = np.where(barred, -np.inf, _log_density(function(trials, weights)))
        return {"z": trials, "log_density": log_density, "damping": dampings}

    searches = new_searches(_log_density(function(starts[:, None], caution))[:, 0], 1e-3, z=starts, caution=caution)
    return METHOD.run(searches, propose)["z"]


def _residuals(emulation: Emulation, z: Floats, caution: Floats) -> Floats:
    """(search, point, residual): of the readings, of the prior, and the penalty on the predictive sd."""
    target, flat, weights = emulation.target, np.concatenate(z), np.repeat(caution, z.shape[1])
    penalty = weights * emulation.predictive_sd(flat) if weights.any() else weights
    residuals = np.column_stack([target.residuals(flat, emulation.mean(flat)), flat[:, target.model_axes], penalty])
    return residuals.reshape(*z.shape[:2], -1)


def _log_density(residuals: Floats) -> Floats:
    return -(lengths(residuals) ** 2) / 2


def _candidates(emulation: Emulation, z: Floats) -> list[Candidate]:
    axes, num_readings = emulation.target.model_axes, emulation.residuals.shape[1]
    residuals, jacobian = forward_jacobian(
        lambda z: _residuals(emulation, z, np.zeros(len(z)))[..., :num_readings], z, DIFFERENCE, axes
    )
    best, misfits, sds = lengths(emulation.residuals[0]), lengths(residuals), emulation.predictive_sd(z)
    to_beat = best**2 + (emulation.z[0, axes] ** 2).sum() - (z[:, axes] ** 2).sum(1)

    def within(errors: Floats) -> np.ndarray:
        # No error of the emulation takes the noise out of the readings.
        least = np.minimum(misfits, np.maximum(misfits - errors, min(best, num_readings**0.5)))
        return (to_beat - least**2) / 2 > -NEGLIGIBLE

    possible, likely = within(2 * sds), within(np.minimum(sds / 2, emulation.output_range / 10))
    rows = zip(z, finite(jacobian) @ finite(jacobian).mT, sds, to_beat - misfits**2, possible, likely, strict=True)
    return [Candidate(*row) for row in rows]


def secondary_modes(emulation: Emulation, main: Floats) -> list[Candidate]:
    """Other optima of the emulation that may hold mass, best first."""

    def log_density(z: Floats) -> Floats:
        return _log_density(_residuals(emulation, z[None], np.zeros(1)))[0]

    x = emulation.interpolant.process.x  # Among many runs, the remote ones would crowd out those that fit well.
    starts = emulation.z[np.union1d(_basins(x), _basins(x[: emulation.trained.num_near // 2])[: NUM_STARTS // 2])[1:]]
    found: list[Candidate] = []
    for candidate in sorted(optimise(emulation, starts, np.zeros(len(starts))), key=lambda each: -each.gain):
        if candidate.is_possible:
            seen = np.array([main, *(mode.z for mode in found)])
            levels = np.minimum(log_density(seen), log_density(candidate.z[None]))
            if valley_between(log_density, candidate.z, seen, levels, np.arange(1, 8) / 8).all():
                found.append(candidate)
    return found


def around(emulation: Emulation, candidate: Candidate, radius: float, count: int, rng: Generator) -> Floats:
    """Points where the mode may be, given the predictive sd at a candidate, but within about `radius` of it."""
    axes = emulation.target.model_axes
    values, vectors = np.linalg.eigh(candidate.hessian / (1 + candidate.predictive_sd**2))
    z = np.tile(candidate.z, (count, 1))
    widths = 1 / np.sqrt(np.maximum(values, 0) + 1 + len(axes) / radius**2)
    z[:, axes] += (rng.standard_normal((count, len(axes))) * widths) @ vectors.T
    return z[emulation.target.allowed(z) & ~emulation.failures(z).all(0)]
