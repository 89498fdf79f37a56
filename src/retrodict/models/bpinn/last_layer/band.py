"""Symmetric banded matrices in batches. `bands[draw, j, k]` is the entry in row j + k of column j."""

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.runtime.native import lapack


def full_bands(matrices: Floats) -> Floats:
    size = matrices.shape[-1]
    rows = np.arange(size)[:, None] + np.arange(size)
    return matrices[:, rows % size, np.arange(size)[:, None]] * (rows < size)


class BandCholesky:
    """Banded Cholesky factors of a batch, taken end to end as one matrix. One that has none gives NaN, and no other."""

    def __init__(self, bands: Floats, may_overwrite: bool = False) -> None:
        num_draws, size, width = bands.shape
        # After a failure, the rest of a batch is factored again from the bands.
        self._factors = np.array(bands, order="C", copy=None if may_overwrite and num_draws == 1 else True)
        self._failed: np.ndarray = ~np.all(np.isfinite(bands[:, :, 0]), axis=1)
        first = 0
        while first < num_draws:
            self._factors[self._failed] = np.eye(1, width)
            stopped = lapack("dpbtrf", b"L", (num_draws - first) * size, width - 1, self._factors[first:], width)
            if not stopped:
                break
            first += (stopped - 1) // size
            self._failed[first] = True
            self._factors[first + 1 :] = bands[first + 1 :]

    @property
    def log_determinant(self) -> Floats:
        return np.where(self._failed, np.nan, 2 * np.log(self._factors[:, :, 0]).sum(axis=1))

    def solve(self, vectors: Floats) -> Floats:
        """One vector for each matrix, or any number for a batch of one."""
        return self._substitute(self._substitute(vectors, b"N"), b"T")

    def sample(self, normals: Floats) -> Floats:
        """Turn standard normals into draws whose precision is the matrix."""
        return self._substitute(normals, b"T")

    def _substitute(self, vectors: Floats, transpose: bytes) -> Floats:
        size, width = self._factors[:, :, 0].size, self._factors.shape[2]
        failed = self._failed | ~np.all(np.isfinite(vectors), axis=1)
        solved = np.ascontiguousarray(np.where(failed[:, None], 0.0, vectors))
        count = len(solved.reshape(-1, size))
        lapack("dtbtrs", b"L", transpose, b"N", size, width - 1, count, self._factors, width, solved, size)
        return np.where(failed[:, None], np.nan, solved)
