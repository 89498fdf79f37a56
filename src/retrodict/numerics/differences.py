"""Finite differences. Functions are evaluated at all points in one batch, and Jacobians are (..., axis, output)."""

from collections.abc import Callable
from functools import cache

import numpy as np

from retrodict.language.arrays import Array, Floats

FORWARD_STEP = 1e-6
"""For a scale of one. It balances truncation against the error of a function that is good to 12 digits."""
_MAX_SHRINKINGS = 4


def forward_points(x: Floats, step: Floats | float = FORWARD_STEP, axes: np.ndarray | None = None) -> Floats:
    """(..., point, axis): `x`, then `x` moved along each of `axes` in turn. `step` may differ from axis to axis."""
    axes = np.arange(x.shape[-1]) if axes is None else axes
    points = np.repeat(x[..., None, :], len(axes) + 1, -2)
    points[..., np.arange(len(axes)) + 1, axes] += step
    return points


def forward_jacobian(
    function: Callable[[Floats], Floats], x: Floats, step: Floats | float = FORWARD_STEP, axes: np.ndarray | None = None
) -> tuple[Floats, Floats]:
    """f(x), and (f(x + step) - f(x)) / step. `function` takes (..., point, axis) to (..., point, output)."""
    values = function(forward_points(x, step, axes))
    return values[..., 0, :], (values[..., 1:, :] - values[..., :1, :]) / np.expand_dims(step, -1)


def adaptive_gradient(log_density: Callable[[Floats], Floats], x: Floats, steps: Floats) -> tuple[float, Floats]:
    """The value, and central differences. A step shrinks while it spans a tenth of an sd, or meets a wall on a side.

    At a wall itself the difference is one-sided. An axis whose step is NaN gets NaN.
    """
    (centre,), slopes, steps = log_density(x[None]), np.full(len(x), np.nan), steps.copy()
    axes = np.flatnonzero(np.isfinite(steps + centre))
    for _ in range(_MAX_SHRINKINGS):
        if not axes.size:
            break
        step = (x + steps)[axes] - x[axes]  # As rounding leaves it.
        ahead, behind = (log_density(forward_points(x, sign * step, axes)[1:]) - centre for sign in (1, -1))
        bend = np.abs(ahead + behind)
        one_sided = np.where(np.isfinite(ahead), ahead, -behind)
        slopes[axes] = np.where(np.isfinite(bend), (ahead - behind) / 2, one_sided) / step
        steps[axes] *= np.where(np.isfinite(bend), np.maximum(0.01 / np.sqrt(bend), 1e-3), 0.1)
        # Far from the peak a slope dwarfs its own change, and is then exact enough.
        is_short = np.isfinite(bend) & (bend < np.maximum(0.01, 1e-3 * np.abs(ahead - behind)))
        axes = axes[~is_short & (steps[axes] > 1e-12 * np.abs(x[axes]))]
    return float(centre), slopes


@cache
def stencil(size: int, crossed: bool = True) -> Floats:
    """(point, axis): the centre, a unit step along each axis and (if `crossed`) each pair, then those reversed."""
    unit = np.eye(size)
    first, second = np.triu_indices(size if crossed else 0, 1)
    steps = np.concatenate([unit, unit[first] + unit[second]])
    return np.concatenate([np.zeros((1, size)), steps, -steps])


def central_jacobian(values: Array, step: float) -> Array:
    """(f(x + step) - f(x - step)) / 2 step, from NumPy or JAX `values` (..., point, output) on an uncrossed stencil."""
    size = values.shape[-2] // 2
    return (values[..., 1 : size + 1, :] - values[..., size + 1 :, :]) / (2 * step)


def gradient_and_hessian(values: Floats, size: int, step: float) -> tuple[Floats, Floats]:
    """By central differences, from `values` (..., point) on a stencil. An uncrossed one gives a diagonal Hessian."""
    ahead, behind = np.split(values[..., 1:] - values[..., :1], 2, axis=-1)
    second = ahead + behind
    hessian = np.zeros((*values.shape[:-1], size, size))
    hessian[..., range(size), range(size)] = second[..., :size]
    if second.shape[-1] > size:
        i, j = np.triu_indices(size, 1)
        hessian[..., i, j] = hessian[..., j, i] = (second[..., size:] - second[..., i] - second[..., j]) / 2
    return (ahead - behind)[..., :size] / 2 / step, hessian / step**2
