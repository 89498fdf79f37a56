"""A vector of outputs between runs, most accurate where they come closest to the readings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.surrogate.gaussian_process import GaussianProcess, fit_process

Residuals = Callable[[Floats], Floats]
"""From outputs (run, output) to residuals (run, reading) in units of the noise."""


@dataclass(frozen=True, eq=False)
class Interpolant:
    process: GaussianProcess
    outputs: Floats
    """(run, output), the best run first."""
    in_logs: bool
    """Whether outputs that keep one sign are interpolated as logarithms."""

    def __call__(self, x: Floats) -> Floats:
        weights, patterns = self._factors
        deviations = self.process.basis(x) @ weights
        return self.restore(deviations if patterns is None else deviations @ patterns)

    @cached_property
    def logged(self) -> np.ndarray:
        return self.in_logs & _keeps_sign(self.outputs)

    @cached_property
    def deviations(self) -> Floats:
        """(run, output): from the best run, on the scale that is interpolated."""
        deviations, sizes = self.outputs - self.outputs[0], np.log(np.abs(self.outputs[:, self.logged]))
        deviations[:, self.logged] = sizes - sizes[0]
        return deviations

    def restore(self, deviations: Floats) -> Floats:
        if not self.logged.any():
            return self.outputs[0] + deviations
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = self.outputs[0] * np.exp(deviations)
        return scaled if self.logged.all() else np.where(self.logged, scaled, self.outputs[0] + deviations)

    def left_out(self) -> Floats:
        """(run, output): each run as the others predict it."""
        return self.restore(self.deviations - self.process.loo_residuals(self.deviations))

    @cached_property
    def _factors(self) -> tuple[Floats, Floats | None]:
        """Long vectors of outputs are sums of a few patterns, which makes them cheap to predict."""
        if self.outputs.shape[1] <= 2 * len(self.outputs):
            return self.process.coefficients(self.deviations), None
        weights = 1 / np.sqrt(1e-6 + self.process.nuggets)[:, None]
        sizes = np.abs(self.deviations * weights).max(0) + 1e-300
        left, singular, patterns = np.linalg.svd(self.deviations * weights / sizes, full_matrices=False)
        kept = singular > 1e-9 * singular[0]
        return self.process.coefficients((left * singular)[:, kept] / weights), patterns[kept] * sizes


@dataclass(frozen=True, eq=False)
class TrainedInterpolant:
    interpolant: Interpolant
    transform: int
    """Which of the offered coordinates it takes."""
    amplitude: float
    """The length of its error in units of the noise, where the process has variance one."""
    num_near: int
    """So many of the best runs stand for the neighbourhood of the posterior."""
    loss: float


def train_interpolant(transforms: Sequence[Floats], outputs: Floats, residuals: Residuals) -> TrainedInterpolant:
    """Interpolate runs, given best first, in whichever coordinates and on whichever scale predicts them best.

    Each transform of the runs is (run, coordinate), with the prior about one unit wide.
    """
    actual = residuals(outputs)
    distances = lengths(actual - actual[0])
    num_near = min(len(outputs), max(8, 2 * transforms[0].shape[1] + 2, len(outputs) // 3))
    trials = []
    for in_logs in (False, True) if _keeps_sign(outputs).any() else (False,):
        for transform, x in enumerate(transforms):
            rough = Interpolant(GaussianProcess(x, x[0], np.eye(x.shape[1]), distances), outputs, in_logs)
            y = in_noise_units(rough, residuals, distances)
            remoteness = np.maximum(distances, lengths(y))
            remoteness /= np.median(remoteness[:num_near]) + 1
            process = fit_process(x, y, x[0], active_directions(x, y, remoteness), remoteness)
            interpolant = Interpolant(process, outputs, in_logs)
            errors = lengths(residuals(interpolant.left_out()[:num_near]) - actual[:num_near])
            squares = lengths(process.loo_residuals(y)) ** 2 * np.diag(process.precision)
            amplitude = np.sqrt(np.mean(squares[:num_near]))
            # On a grid each run is given away by others at its level, even if nothing is known between levels.
            between = amplitude * np.sqrt(process.variance((x[0] + x[:num_near]) / 2))
            loss = float(np.log(np.maximum(errors, between) + 1e-4).mean())
            trials.append(TrainedInterpolant(interpolant, transform, float(amplitude), num_near, loss))
    return min(trials, key=lambda trial: trial.loss)


def succeeded(outputs: Floats) -> np.ndarray:
    """(run,)"""
    return np.asarray(np.isfinite(outputs).all(1))


def lengths(vectors: Floats) -> Floats:
    """Along the last axis. What is not a number counts as very long."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.fmin(np.linalg.norm(vectors, axis=-1), 1e100)


def _keeps_sign(outputs: Floats) -> np.ndarray:
    return (outputs.min(0) > 0) | (outputs.max(0) < 0)


def in_noise_units(interpolant: Interpolant, residuals: Residuals, distances: Floats) -> Floats:
    """The deviations as residuals would show them if they were small: linear, and free of the outputs' units."""
    shrink = 1e-3 / (1 + distances[:, None])
    moved = residuals(interpolant.restore(interpolant.deviations * shrink))
    return np.nan_to_num((moved - moved[0]) / shrink, posinf=0, neginf=0)


def active_directions(x: Floats, y: Floats, remoteness: Floats) -> Floats:
    """The axes, and the combinations of them that the outputs respond to, since a model may bend along either."""
    axes = np.eye(x.shape[1])
    if len(x) < 2 * x.shape[1] + 4 or x.shape[1] == 1:
        return axes
    weights = 1 / (1 + remoteness[:, None] ** 2)
    jacobian = np.linalg.lstsq((x - x[0]) * weights, y * weights)[0]
    return np.concatenate([axes, np.linalg.eigh(jacobian @ jacobian.T)[1]], axis=1)
