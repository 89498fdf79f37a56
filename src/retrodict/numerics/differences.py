"""Slopes and second derivatives by differences."""

from functools import cache

import numpy as np

from retrodict.language.arrays import Floats


@cache
def stencil(size: int, crossed: bool = True) -> Floats:
    """(point, axis): the centre, a step along each axis and (if `crossed`) each pair, then those steps reversed."""
    unit = np.eye(size)
    first, second = np.triu_indices(size if crossed else 0, 1)
    steps = np.concatenate([unit, unit[first] + unit[second]])
    return np.concatenate([np.zeros((1, size)), steps, -steps])


def differences(heights: Floats, size: int) -> tuple[Floats, Floats]:
    """The slope and minus the second derivatives, per step, from heights (..., point) on a stencil."""
    ahead, behind = np.split(heights[..., 1:] - heights[..., :1], 2, axis=-1)
    drops = -(ahead + behind)
    curvature = np.zeros((*heights.shape[:-1], size, size))
    curvature[..., range(size), range(size)] = drops[..., :size]
    if drops.shape[-1] > size:
        first, second = np.triu_indices(size, 1)
        crossed = (drops[..., size:] - drops[..., first] - drops[..., second]) / 2
        curvature[..., first, second] = curvature[..., second, first] = crossed
    return (ahead - behind)[..., :size] / 2, curvature
