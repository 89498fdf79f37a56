"""Least squares on the emulation, which costs no runs: where the best fit may lie, and where rivals may."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from retrodict.language.arrays import Floats
from retrodict.numerics.modes import valley_between
from retrodict.numerics.points import spread_out
from retrodict.surrogate.emulation import Emulation
from retrodict.surrogate.interpolant import lengths

NUM_STARTS = 10
STEP = 1e-5
NEGLIGIBLE = 14
"""A dip whose chi-squared is higher by this much holds no mass to speak of."""


@dataclass(frozen=True, eq=False)
class Candidate:
    """A place where the emulation expects a good fit."""

    z: Floats
    curvature: Floats
    """Of the log likelihood, over the model's axes."""
    predictive_sd: float
    gain: float
    """The fall in chi-squared that it promises, against the best run."""
    is_possible: bool
    """Whether the emulation's error leaves room for it to hold mass."""
    is_likely: bool
    """Whether a small part of that error would do."""


def follow(emulation: Emulation, starts: Floats, caution: Floats) -> list[Candidate]:
    """Levenberg-Marquardt from each start. The emulation's doubt, times `caution`, counts as one more residual."""
    target, axes = emulation.target, emulation.target.model_axes
    nudges = STEP * np.eye(target.dimension)[axes]

    def misses(z: Floats, weights: Floats) -> Floats:
        fit = target.residuals(z, emulation.mean(z))
        return np.column_stack([fit, z[:, axes], weights * emulation.predictive_sd(z) if weights.any() else weights])

    def linearised(z: Floats, weights: Floats, here: Floats) -> Floats:
        nudged = misses((z[:, None] + nudges).reshape(-1, z.shape[1]), np.repeat(weights, len(axes)))
        return np.nan_to_num((nudged.reshape(len(z), len(axes), -1) - here[:, None]) / STEP, posinf=0, neginf=0)

    z, live = starts.copy(), np.arange(len(starts))
    current, reach = misses(z, caution), np.full(len(z), 1e-3)
    for _ in range(40):
        steps = _steps(linearised(z[live], caution[live], current[live]), current[live], reach[live])
        trials = np.repeat(z[live], steps.shape[1], axis=0)
        trials[:, axes] += steps.reshape(-1, len(axes))
        tried = misses(trials, np.repeat(caution[live], steps.shape[1]))
        barred = ~target.allowed(trials) | emulation.failures(trials).any(0)
        costs = np.where(barred, np.inf, lengths(tried) ** 2).reshape(len(live), -1)
        pick, before = costs.argmin(1), lengths(current[live]) ** 2
        fall, rows = before - costs.min(1), np.arange(len(live)) * steps.shape[1] + pick
        z[live[fall > 0]], current[live[fall > 0]] = trials[rows[fall > 0]], tried[rows[fall > 0]]
        reach[live] *= np.where(fall > 0, _DAMPINGS[pick], 1e4)
        live = live[np.where(fall > 0, fall > 0.01 + 1e-4 * before, reach[live] < 1)]
        if not len(live):
            break
    return _candidates(emulation, z, current, linearised(z, caution, current))


_DAMPINGS = np.array([1e-3, 0.05, 1, 20, 1e3])


def _steps(slopes: Floats, misses: Floats, damping: Floats) -> Floats:
    """(start, damping, axis), none longer than two sds of the prior."""
    slopes, misses = np.clip(slopes, -1e100, 1e100), np.nan_to_num(misses, posinf=0, neginf=0)
    strengths, directions = np.linalg.eigh(slopes @ slopes.mT)
    along = (directions.mT @ (slopes @ misses[..., None])).mT
    damped = np.maximum(strengths, 1)[:, None] + (damping * strengths[:, -1])[:, None, None] * _DAMPINGS[:, None]
    steps = -(along / damped) @ directions.mT
    return steps / np.maximum(lengths(steps) / 2, 1)[..., None]


def _candidates(emulation: Emulation, z: Floats, misses: Floats, slopes: Floats) -> list[Candidate]:
    axes = emulation.target.model_axes
    num_readings = misses.shape[1] - len(axes) - 1
    best = lengths(emulation.residuals[0])
    to_beat = best**2 + (emulation.z[0, axes] ** 2).sum() - (z[:, axes] ** 2).sum(1)
    misfits, predictive_sds = lengths(misses[:, :num_readings]), emulation.predictive_sd(z)

    def within(errors: Floats) -> np.ndarray:
        # No error of the emulation takes the noise out of the readings.
        least = np.minimum(misfits, np.maximum(misfits - errors, min(best, num_readings**0.5)))
        return to_beat - least**2 > -NEGLIGIBLE

    slopes = np.clip(slopes[..., :num_readings], -1e100, 1e100)
    possible, likely = within(2 * predictive_sds), within(np.minimum(predictive_sds / 2, emulation.output_range / 10))
    rows = zip(z, slopes @ slopes.mT, predictive_sds, to_beat - misfits**2, possible, likely, strict=True)
    return [Candidate(*row) for row in rows]


def secondary_modes(emulation: Emulation, main: Floats) -> list[Candidate]:
    """Other dips of the emulated misfit that may hold mass, best first."""
    axes = emulation.target.model_axes
    starts = emulation.z[spread_out(emulation.z[:, axes], [0], NUM_STARTS + 1)[1:]]
    found, seen = [], [main]
    for candidate in sorted(follow(emulation, starts, np.zeros(len(starts))), key=lambda candidate: -candidate.gain):
        if candidate.is_possible and all(_parted(emulation, candidate.z, other) for other in seen):
            found.append(candidate)
            seen.append(candidate.z)
    return found


def _parted(emulation: Emulation, a: Floats, b: Floats) -> bool:
    """Whether the misfit rises between two points."""

    def log_density(z: Floats) -> Floats:
        return -(lengths(emulation.target.residuals(z, emulation.mean(z))) ** 2 + (z**2).sum(1)) / 2

    return bool(valley_between(log_density, a, b, log_density(np.stack([a, b])).min(), np.arange(1, 8) / 8)[0])


def around(emulation: Emulation, candidate: Candidate, radius: float, count: int, rng: Generator) -> Floats:
    """Points where the mode may be, given the doubt at a lead, but within about `radius` of it."""
    axes = emulation.target.model_axes
    strengths, directions = np.linalg.eigh(candidate.curvature / (1 + candidate.predictive_sd**2))
    z = np.tile(candidate.z, (count, 1))
    widths = 1 / np.sqrt(np.maximum(strengths, 0) + 1 + len(axes) / radius**2)
    z[:, axes] += (rng.standard_normal((count, len(axes))) * widths) @ directions.T
    return z[emulation.target.allowed(z) & ~emulation.failures(z).all(0)]
