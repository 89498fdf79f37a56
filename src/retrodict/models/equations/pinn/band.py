"""Symmetric banded matrices in batches. `bands[draw, j, k]` is the entry in row j + k of column j."""

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from retrodict.language.arrays import Floats
from retrodict.models.equations.pinn.design import Design


def to_band(matrix: sparse.sparray, width: int) -> Floats:
    lower = sparse.tril(matrix, format="coo")
    band = np.zeros((matrix.shape[0], width))
    band[lower.col, lower.row - lower.col] = lower.data
    return band


def full_bands(matrices: Floats) -> Floats:
    size = matrices.shape[-1]
    rows = np.arange(size)[:, None] + np.arange(size)
    return matrices[:, rows % size, np.arange(size)[:, None]] * (rows < size)


class Bands:
    """A `Curvature` on the CPU."""

    def __init__(self, bands: Floats) -> None:
        self._bands = bands

    def repeated(self, count: int) -> "Bands":
        return Bands(np.repeat(self._bands, count, axis=0))

    def add_points(self, design: Design, slopes: Floats) -> None:
        design.add_curvature(slopes, self._bands)

    def add_bands(self, bands: Floats) -> None:
        self._bands += bands

    def factor(self) -> "BandCholesky":
        return BandCholesky(self._bands)


class BandCholesky:
    """The batch is factored end to end, as one matrix."""

    def __init__(self, bands: Floats) -> None:
        num_draws, size, width = bands.shape
        self._factors = np.array(bands, order="C")
        self._failed: np.ndarray = ~np.all(np.isfinite(bands[:, :, 0]), axis=1)
        first = 0
        while first < num_draws:
            self._factors[self._failed] = np.eye(1, width)
            _, stopped = lapack.dpbtrf(self._factors[first:].reshape(-1, width).T, lower=1, overwrite_ab=1)
            if not stopped:
                break
            first += (stopped - 1) // size
            self._failed[first] = True
            self._factors[first:] = bands[first:]

    @property
    def log_determinant(self) -> Floats:
        return np.where(self._failed, np.nan, 2 * np.log(self._factors[:, :, 0]).sum(axis=1))

    def solve(self, vectors: Floats) -> Floats:
        return self._substitute(self._substitute(vectors, "N"), "T")

    def colour(self, normals: Floats) -> Floats:
        return self._substitute(normals, "T")

    def _substitute(self, vectors: Floats, transpose: str) -> Floats:
        joined = self._factors.reshape(-1, self._factors.shape[2])
        failed = self._failed | ~np.all(np.isfinite(vectors), axis=1)
        columns = np.where(failed[:, None], 0, vectors).reshape(-1, len(joined)).T
        solved, _ = lapack.dtbtrs(joined.T, columns, uplo="L", trans=transpose)
        return np.where(failed[:, None], np.nan, solved.T.reshape(vectors.shape))
