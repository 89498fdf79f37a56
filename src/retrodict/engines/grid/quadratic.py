"""Quadratics on boxes, many at a time."""

import numpy as np
from scipy.special import ndtr

from retrodict.language.arrays import Floats


def steadied(precision: Floats) -> Floats:
    """With just enough on its diagonal that rounding cannot make it singular."""
    return precision * (1 + 1e-11 * np.eye(precision.shape[-1]))


def best_step(gradient: Floats, precision: Floats, low: Floats, high: Floats) -> Floats:
    """The step s between `low` and `high` that maximises g's - s'Ps/2, by the active-set method."""
    count, size = gradient.shape
    step, cell = np.zeros_like(gradient), np.arange(count)
    held = ((low >= 0) & (gradient < 0)) | ((high <= 0) & (gradient > 0))
    for _ in range(3 * size):
        slope = gradient - (precision @ step[..., None])[..., 0]
        system = np.where(held[:, :, None] | held[:, None, :], np.eye(size), precision)
        move = np.linalg.solve(system, np.where(held, 0.0, slope)[..., None])[..., 0]
        room = np.where(move == 0, np.inf, np.maximum((np.where(move > 0, high, low) - step) / move, 0))
        first = room.argmin(1)
        blocked = room[cell, first] < 1
        step = step + np.minimum(room[cell, first], 1)[:, None] * move
        slope = gradient - (precision @ step[..., None])[..., 0]
        pull = np.where(held, np.where(high - step < step - low, -slope, slope), 0.0)
        freed = ~blocked & (pull.max(1) > 0)
        if not (blocked | freed).any():
            break
        held[cell[blocked], first[blocked]] = True
        held[cell[freed], pull.argmax(1)[freed]] = False
    return np.clip(step, low, high)


def lower_root(precision: Floats) -> Floats:
    """L, lower triangular, with L'L = precision. Row i gives coordinate i given those before it."""
    return np.asarray(np.linalg.cholesky(precision[:, ::-1, ::-1]), float)[:, ::-1, ::-1].mT


def log_volume(root: Floats, offsets: Floats, spread: Floats) -> Floats:
    """About the integral over the cell of a Gaussian of height one, whose peak lies in the cell at `offsets`."""
    inside = ndtr((1 - offsets) / spread) - ndtr((-1 - offsets) / spread)
    return np.log(np.sqrt(2 * np.pi) / np.diagonal(root, axis1=1, axis2=2)).sum(1) + np.log(inside).sum(1)
