"""The climb to a mode, by Gauss-Newton steps, in a number of solves that does not grow with the unknowns."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from retrodict.engines.laplace.derivatives import Derivatives, has_gradient
from retrodict.engines.laplace.low_rank import LowRankNormal
from retrodict.language.arrays import Floats
from retrodict.runtime.context import Context

TOLERANCE = 5e-3  # In nats: what a full step may still promise, which puts the mode within a tenth of an sd.
_MOST_HESSIANS, STEPS_BETWEEN, _MOST_HALVINGS = 40, 12, 20
_LONGEST_STEP = 3.0  # In prior sds along any one informed direction. Further, a linear model says little.
_SAME_MODE = 1.0  # In sds of the approximation.


@dataclass(frozen=True)
class Peak:
    normal: LowRankNormal
    """The Laplace approximation."""
    log_density: float
    """The log likelihood, less half the squared length of `z`."""
    is_reached: bool = True

    @property
    def log_mass(self) -> float:
        return self.log_density + self.normal.log_determinant


def climb(
    derivatives: Derivatives, z: Floats, held: np.ndarray, known: list[Peak], context: Context, rng: Generator
) -> Peak | int:
    """Or the index of a known peak. A Hessian costs many gradients, so each preconditions some L-BFGS steps."""
    level = float(derivatives.log_posterior(z[None])[0])
    for count in range(_MOST_HESSIANS + 1):
        context.progress("Climbing to the mode", count, None)
        for index, peak in enumerate(known):
            if np.linalg.norm(peak.normal.whitened(z)) < _SAME_MODE:
                return index
        gradient, root = derivatives.linearised(z, rng)
        gradient -= z
        gradient[held] = 0.0
        whole = LowRankNormal.of(z, root) if len(held) else None
        root[:, held] = 0.0
        normal = LowRankNormal.of(z, root)
        del root  # It may be the largest array of the fit.
        is_reached = bool(gradient @ normal.scaled(gradient, 2) < 2 * TOLERANCE)
        if is_reached or count == _MOST_HESSIANS:
            break
        before = level
        z, level = _ascend(derivatives, normal, level, gradient, held, context)
        if level == before:
            break
    return Peak(whole or normal, level, is_reached)


def _ascend(
    derivatives: Derivatives, normal: LowRankNormal, level: float, gradient: Floats, held: np.ndarray, context: Context
) -> tuple[Floats, float]:
    """L-BFGS steps from the normal's mean, with backtracking: where they end, and the log density there."""
    z, pairs = normal.mean, list[tuple[Floats, Floats]]()
    for _ in range(STEPS_BETWEEN if has_gradient(derivatives.target) else 1):
        step = _lbfgs(normal, gradient, pairs)
        if gradient @ step < TOLERANCE / 4 or not context.runs_left:
            break
        step /= max(1.0, np.abs(normal.directions @ step).max(initial=0) / _LONGEST_STEP)
        for halvings in range(_MOST_HALVINGS):  # noqa: B007
            trial, slope = _level_and_gradient(derivatives, z + step)
            if trial > level + 0.1 * gradient @ step:
                break
            step /= 2
        else:
            break
        slope[held] = 0.0
        if step @ (gradient - slope) > 0:
            pairs.append((step, gradient - slope))
        z, level, gradient = z + step, trial, slope
        context.best.offer(z[None], np.array([level - len(z) * np.log(2 * np.pi) / 2]))
        if halvings > 1:  # The Hessian no longer describes this place.
            break
    return z, level


def _level_and_gradient(derivatives: Derivatives, z: Floats) -> tuple[float, Floats]:
    if not has_gradient(derivatives.target):
        return float(derivatives.log_posterior(z[None])[0]), 0 * z
    totals, gradients = derivatives.gradient(z[None])
    return float(totals[0] - z @ z / 2), gradients[0] - z


def _lbfgs(normal: LowRankNormal, gradient: Floats, pairs: list[tuple[Floats, Floats]]) -> Floats:
    """The two-loop recursion (Nocedal 1980), from the Gauss-Newton covariance."""
    shares = []
    for step, change in reversed(pairs):
        shares.append(step @ gradient / (step @ change))
        gradient = gradient - shares[-1] * change
    direction = normal.scaled(gradient, 2)
    for (step, change), share in zip(pairs, reversed(shares), strict=True):
        direction += (share - change @ direction / (step @ change)) * step
    return direction
