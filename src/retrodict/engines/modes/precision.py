"""Linear algebra that bears scales many powers of ten apart."""

import numpy as np

from retrodict.language.arrays import Floats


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
