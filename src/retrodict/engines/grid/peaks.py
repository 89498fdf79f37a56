"""The highest point of each cell, were the model linear there."""

from typing import NamedTuple

import numpy as np

from retrodict.engines.grid.density import CLOSE_ENOUGH, Density
from retrodict.engines.grid.quadratic import best_step, steadied
from retrodict.language.arrays import Floats

NUDGE = 1e-3
MAX_STEPS = 15
STEP_LENGTHS = np.array([1.0, 0.3, 0.03])
HUGE = 1e60


class Planes(NamedTuple):
    """The linear part of the model in each cell."""

    centre: Floats
    half: Floats
    level: Floats
    """(cell, term)."""
    slopes: Floats
    """(cell, axis, term)."""

    def take(self, index: np.ndarray) -> "Planes":
        return Planes(*(column[index] for column in self))

    def at(self, points: Floats) -> tuple[Floats, Floats, Floats]:
        """`x`, the noise parameters and the predictions at points (cell, point, axis)."""
        offsets, noise = np.split(points, [self.half.shape[1]], axis=-1)
        return self.centre[:, None] + offsets * self.half[:, None], noise, self.level[:, None] + offsets @ self.slopes


class Local(NamedTuple):
    """The log density about a point."""

    gradient: Floats
    information: Floats
    """(cell, axis, axis): from the readings, by Gauss and Newton's approximation."""
    floor: Floats
    """(cell, axis): the rest of the precision's diagonal, from the prior and the noise parameters."""
    height: Floats


def find_peaks(density: Density, planes: Planes, noise: Floats) -> tuple[Floats, Local]:
    """Climb from each centre, in turn over the noise parameters and over everything."""
    size = planes.half.shape[1]
    points = np.concatenate([np.zeros_like(planes.half), noise], axis=1)
    limit = np.where(np.arange(points.shape[1]) < size, 1.0, np.inf)
    moving = np.arange(len(points))
    at_points = _local(density, planes, points)
    at_points.gradient[:, size:] = 0  # The noise that suits a cell's centre says little of the noise at its peak.
    for number in range(MAX_STEPS):
        here, local = points[moving], Local(*(part[moving] for part in at_points))
        precision = steadied(local.information + (local.floor + 1e-6)[..., None] * np.eye(len(limit)))
        step = best_step(local.gradient, precision, -limit - here, limit - here)
        going = np.vecdot(step, local.gradient) > 4 * CLOSE_ENOUGH
        if going.any():
            trials = here[:, None] + STEP_LENGTHS[:, None] * step[:, None]
            heights = density.log_total(*planes.take(moving).at(trials))
            rise = heights.max(1) - local.height
            step *= np.where(rise > 0, STEP_LENGTHS[heights.argmax(1)], 0.0)[:, None]
            going &= rise > CLOSE_ENOUGH
        points[moving] += step
        if not len(moving := moving[going | (number == 0 and noise.size > 0)]):
            break
        some = planes.take(moving)
        points[moving, size:] = density.best_noise(*(part[:, 0] for part in some.at(points[moving, None])))
        for whole, part in zip(at_points, _local(density, some, points[moving]), strict=True):
            whole[moving] = part
    return points, at_points


def _local(density: Density, planes: Planes, points: Floats) -> Local:
    size, full = planes.half.shape[1], points.shape[1]
    nudges = np.concatenate([np.eye(full), -np.eye(full), np.zeros((1, full))]) * NUDGE
    x, noise, predictions = planes.at(points[:, None] + nudges)
    each, residuals = density.each(x, noise, predictions, "log_density", "residual")
    ahead, behind = slice(0, full), slice(full, 2 * full)
    r = _tame(residuals[:, -1])
    jacobian = _tame((residuals[:, ahead] - residuals[:, behind]) / (2 * NUDGE))
    slopes = _tame((each[:, ahead] - each[:, behind]) / (2 * NUDGE), HUGE**2)

    # Heavy-tailed noise lets go of far readings: the slope that a reading gives, over what normal noise would give.
    grip = -(slopes * jacobian)[:, :size].sum(1) / (r * np.square(jacobian[:, :size]).sum(1))
    grip = np.where(grip > 0, np.minimum(grip, 2), 1.0)
    # Stretching all residuals alike is what a noise level does, and that tells nothing of the model's parameters.
    stretch = _tame(np.vecdot(jacobian[:, size:], r[:, None]) / np.vecdot(r, r)[:, None])
    jacobian[:, size:] -= stretch[..., None] * r[:, None]
    information = (jacobian * grip[:, None]) @ jacobian.mT

    totals = each.sum(-1)
    curvature = _tame(2 * totals[:, -1:] - totals[:, ahead] - totals[:, behind]) / NUDGE**2
    unseen = np.maximum(curvature - np.diagonal(information, axis1=1, axis2=2), 0)[:, size:]
    open_half = planes.half * ~density.axes.closed
    rest = density.log_rest(x, noise, predictions)
    gradient = slopes.sum(-1) + _tame(rest[:, ahead] - rest[:, behind]) / (2 * NUDGE)
    height = totals[:, -1] + rest[:, -1]
    floor = np.hstack([open_half**2, 1 + unseen])
    return Local(gradient, information, floor, np.where(np.isfinite(height), height, -np.inf))


def _tame(array: Floats, limit: float = HUGE) -> Floats:
    """Safe to square: zero for what is not a number, and no larger than `limit`."""
    return np.where(np.abs(array) < np.inf, np.clip(array, -limit, limit), 0.0)
