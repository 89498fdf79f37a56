"""Second differences, and linear algebra that bears scales many powers of ten apart."""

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


def finite(x: Floats) -> Floats:
    """Zero in place of whatever is not a number or would overflow when squared."""
    return np.where(np.abs(x) < 1e140, x, 0.0)


def equilibrated(matrix: Floats) -> tuple[Floats, Floats]:
    """A positive definite matrix scaled to a unit diagonal and kept clear of singular, and the scales."""
    scales = np.sqrt(np.diagonal(matrix, axis1=-2, axis2=-1))
    return matrix / scales[..., None] / scales[..., None, :] + 1e-14 * np.eye(matrix.shape[-1]), scales


def solve(matrix: Floats, vector: Floats) -> Floats:
    scaled, scales = equilibrated(matrix)
    return finite(np.linalg.solve(scaled, (vector / scales)[..., None])[..., 0] / scales)


def inverse(matrix: Floats) -> Floats:
    return np.asarray(np.linalg.inv(matrix), np.float64)


def inverse_root(precision: Floats) -> Floats:
    """R with R Rᵀ the inverse of `precision`."""
    scaled, scales = equilibrated(precision)
    values, vectors = np.linalg.eigh(scaled)
    return vectors / np.sqrt(np.maximum(values, 1e-14))[..., None, :] / scales[..., None]
