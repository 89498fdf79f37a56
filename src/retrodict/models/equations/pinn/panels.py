"""Banded matrices on a GPU, cut into dense panels so that all the work is products and factors of one shape.

Panel i covers blocks i and i + 1 of the weights, and the matrix is the sum of its panels, of which only the lower
triangles count. A block is at least as long as the band is wide, so each point's row of J lies within one panel.
Networks of many sizes thus share a few compiled programs, and no sum depends on the order in which threads finish.
"""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from retrodict.core.compiling.compiled import Compiled
from retrodict.core.devices import Gpu
from retrodict.language.arrays import Array, Floats
from retrodict.models.equations.pinn.design import Design

BLOCK_STEP, POINTS_AT_ONCE, VECTORS_AT_ONCE = 128, 512, 32


class Panels:
    def __init__(self, bands: Floats, gpu: Gpu) -> None:
        self.gpu, self.size = gpu, bands.shape[1]
        self.block = -(-bands.shape[2] // BLOCK_STEP) * BLOCK_STEP
        blank = np.zeros((2 * self.block, 2 * self.block))
        self.draws: list[list[Array]] = [[blank] * -(-self.size // self.block) for _ in bands]
        self._add_bands(bands, beyond=1.0)

    def repeated(self, count: int) -> "Panels":
        twin = copy.copy(self)
        twin.draws = [list(panels) for panels in self.draws for _ in range(count)]
        return twin

    def add_points(self, design: Design, slopes: Floats) -> None:
        columns = design.columns
        owners = columns.min(axis=1) // self.block
        for panels, own in zip(self.draws, slopes, strict=True):
            rows = design.rows(own)
            for index in np.unique(owners).tolist():
                members = np.flatnonzero(owners == index)
                for some in np.split(members, range(POINTS_AT_ONCE, len(members), POINTS_AT_ONCE)):
                    padding = [(0, POINTS_AT_ONCE - len(some)), (0, 0)]
                    places = np.pad(columns[some] - index * self.block, padding, "edge")
                    (panels[index],) = _run(_with_rows, self.gpu, panels[index], np.pad(rows[some], padding), places)

    def add_bands(self, bands: Floats) -> None:
        self._add_bands(bands, beyond=0.0)

    def factor(self) -> "PanelCholesky":
        return PanelCholesky(self)

    def _add_bands(self, bands: Floats, beyond: float) -> None:
        """`beyond` is the diagonal of the weights that only fill the last block."""
        for panels, band in zip(self.draws, bands, strict=True):
            padded = np.pad(band, [(0, -self.size % self.block), (0, self.block - band.shape[1])])
            padded[self.size :, 0] = beyond
            parts = zip(panels, np.split(padded, len(panels)), strict=True)
            panels[:] = [_run(_with_band, self.gpu, panel, part)[0] for panel, part in parts]


class PanelCholesky:
    def __init__(self, matrices: Panels) -> None:
        self._gpu, self._block = matrices.gpu, matrices.block
        self._factors, logs = [], []
        for panels in matrices.draws:
            left, total, factor = np.zeros((self._block, self._block)), np.zeros(()), []
            for panel in panels:
                lower, below, left, total = _run(_eliminated, self._gpu, panel, left, total)
                factor.append((lower, below))
            self._factors.append(factor)
            logs.append(total)
        self.log_determinant = np.where(np.isfinite(logs), logs, np.nan)

    def solve(self, vectors: Floats) -> Floats:
        return self._substituted(vectors, forward_first=True)

    def colour(self, normals: Floats) -> Floats:
        return self._substituted(normals, forward_first=False)

    def _substituted(self, vectors: Floats, forward_first: bool) -> Floats:
        found = [
            self._substitute(factor, some, forward_first)
            for factor, own in zip(self._factors, np.split(vectors, len(self._factors)), strict=True)
            for some in np.split(own, range(VECTORS_AT_ONCE, len(own), VECTORS_AT_ONCE))
        ]
        failed = np.isnan(self.log_determinant) | ~np.all(np.isfinite(vectors), axis=1)
        return np.where(failed[:, None], np.nan, np.concatenate(found))

    def _substitute(self, factor: list[tuple[Array, Array]], vectors: Floats, forward_first: bool) -> Floats:
        count, size = vectors.shape
        parts = np.split(np.pad(vectors.T, [(0, -size % self._block), (0, VECTORS_AT_ONCE - count)]), len(factor))
        owed = later = np.zeros_like(parts[0])
        for index in range(len(factor) * forward_first):
            parts[index], owed = _run(_forward, self._gpu, *factor[index], parts[index], owed)
        for index in reversed(range(len(factor))):
            parts[index] = later = _run(_backward, self._gpu, *factor[index], parts[index], later)[0]
        return np.concatenate(parts)[:size, :count].T


def _run(kernel: Callable[..., Any], gpu: Gpu, *arrays: Array) -> list[Array]:
    return _compiled(kernel, gpu, *((array.shape, array.dtype) for array in arrays))(*arrays)


@cache
def _compiled(kernel: Callable[..., Any], gpu: Gpu, *kinds: tuple[tuple[int, ...], np.dtype]) -> Compiled:
    return Compiled(kernel, *(np.zeros(*kind) for kind in kinds), gpu=gpu)


def _with_rows(panel: Array, rows: Array, places: Array) -> Array:
    jacobian = jnp.zeros((len(rows), len(panel))).at[jnp.arange(len(rows))[:, None], places].set(rows)
    return panel + jacobian.T @ jacobian


def _with_band(panel: Array, band: Array) -> Array:
    """Reshaped to rows that are one shorter, each row of the band starts one place further on."""
    block = len(band)
    columns = jnp.pad(band, [(0, 0), (0, block + 1)]).ravel()[: 2 * block**2].reshape(block, 2 * block)
    return panel + jnp.pad(columns.T, [(0, 0), (0, block)])


def _eliminated(panel: Array, left: Array, log_determinant: Array) -> tuple[Array, ...]:
    """One block's column of the factor, and what is then `left` of the panel for the next."""
    block = len(left)
    lower = jnp.linalg.cholesky(panel[:block, :block] + left, symmetrize_input=False)
    below = solve_triangular(lower, panel[block:, :block].T, lower=True).T
    return lower, below, panel[block:, block:] - below @ below.T, log_determinant + 2 * jnp.log(jnp.diag(lower)).sum()


def _forward(lower: Array, below: Array, vectors: Array, owed: Array) -> tuple[Array, Array]:
    solved = solve_triangular(lower, vectors - owed, lower=True)
    return solved, below @ solved


def _backward(lower: Array, below: Array, vectors: Array, later: Array) -> Array:
    return solve_triangular(lower, vectors - below.T @ later, lower=True, trans="T")
