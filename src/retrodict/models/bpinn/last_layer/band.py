"""Symmetric banded matrices in batches. `bands[draw, j, k]` is the entry in row j + k of column j."""

import numpy as np
from scipy.linalg import lapack

from retrodict.language.arrays import Floats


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
            _, stopped = lapack.dpbtrf(self._factors[first:].reshape(-1, width).T, lower=1, overwrite_ab=1)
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
        return self._substitute(self._substitute(vectors, "N"), "T")

    def sample(self, normals: Floats) -> Floats:
        """Turn standard normals into draws whose precision is the matrix."""
        return self._substitute(normals, "T")

    def _substitute(self, vectors: Floats, transpose: str) -> Floats:
        joined = self._factors.reshape(-1, self._factors.shape[2])
        failed = self._failed | ~np.all(np.isfinite(vectors), axis=1)
        columns = np.where(failed[:, None], 0, vectors).reshape(-1, len(joined)).T
        solved, _ = lapack.dtbtrs(joined.T, columns, uplo="L", trans=transpose)
        return np.where(failed[:, None], np.nan, solved.T.reshape(vectors.shape))
