"""Sparse LU factors of one matrix for each SIMD lane. The same factors solve for a state and for its adjoint.

The lanes share a fill-reducing order and do not pivot. Where that proves unstable, and for a large matrix that comes
alone, SuperLU factors each lane with pivoting.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from retrodict.compiled.code import REAL, REALS, WHOLE, Code, Memory, Module, Value
from retrodict.compiled.host import WIDTH
from retrodict.compiled.kernel import Arguments, Kernel, Threads, each_block
from retrodict.language.arrays import Floats

_MOST_GROWTH = 1e6  # Of a pivot's terms over the largest entry of its row and column: the digits that may be lost.
MOST_IN_LANES = 8_000_000  # Entries of the factors, which take 64 bytes each.
_WORTH_SUPERNODES = 3e7  # Multiplications, past which SuperLU is the quicker for one matrix.


def zeros(*shape: int) -> Floats:
    """(..., lane), starting on a cache line."""
    size = math.prod(shape) * WIDTH
    memory = np.zeros(size + WIDTH)
    start = -memory.__array_interface__["data"][0] // 8 % WIDTH
    return memory[start : start + size].reshape(*shape, WIDTH)


def run(kernel: Kernel, arguments: Arguments, work_size: int = 0) -> None:
    kernel.run(arguments, 1, work_size, 0.0, Threads())


class Pattern:
    """Where the entries lie of matrices whose unknowns are linked as in `links`, which is symmetric.

    The unknowns are renumbered to their `places`. A matrix is an array of `num_entries`: those on and below the
    diagonal by columns; then, unless it is symmetric, their mirror images; and last one that is ignored.
    """

    def __init__(self, links: sparse.csc_array, is_symmetric: bool) -> None:
        self.size, self.is_symmetric = links.shape[0], is_symmetric
        # No entry of an M-matrix's factors cancels, so these show all the fill.
        links = sparse.csc_array((np.full(links.nnz, -1.0), links.indices, links.indptr), links.shape)
        laplacian = sparse.csc_array(links + sparse.diags_array(np.diff(links.indptr) + 1e-6))
        trial = splu(laplacian, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
        self.places: np.ndarray = trial.perm_c.astype(np.int64)
        order = np.argsort(self.places)
        self._lower = sparse.tril(laplacian[order][:, order], format="csc").sorted_indices()
        self._fill = sparse.tril(trial.L, -1, format="csc").sorted_indices()
        self._halves = 1 if is_symmetric else 2
        self.num_entries = self._halves * self._lower.nnz + 1
        self._factor_size = self._halves * self._fill.nnz
        self._num_operations = self._halves * float(np.square(np.diff(self._fill.indptr), dtype=float).sum()) / 2
        self._columns = np.repeat(np.arange(self.size), np.diff(self._lower.indptr))

    def slots(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Where entries lie. Rows and columns past `size` are ignored."""
        low, high = np.minimum(rows, columns), np.maximum(rows, columns)
        found = np.searchsorted(self._columns * self.size + self._lower.indices, low * self.size + high)
        ignored = self.num_entries - 1
        return np.where(high < self.size, np.minimum(found + (rows < columns) * self._lower.nnz, ignored), ignored)

    def factor(self, entries: Floats, count: int) -> "LaneFactors | PivotedFactors":
        """The lanes from `count` on repeat the one before them."""
        in_lanes = self._factor_size <= MOST_IN_LANES and (count > 1 or self._num_operations < _WORTH_SUPERNODES)
        return (in_lanes and LaneFactors.of(self, entries)) or PivotedFactors(self, entries, count)

    def matrix(self, entries: Floats) -> sparse.csc_array:
        """Of one lane."""
        count, like = self._lower.nnz, (self._lower.indices, self._lower.indptr)
        lower, mirrored = (
            sparse.csc_array((x, *like), self._lower.shape) for x in (entries[:count], entries[-count - 1 : -1])
        )
        return sparse.csc_array(lower + sparse.tril(mirrored, -1).T)

    @cached_property
    def arrays(self) -> dict[str, Any]:
        """For the kernels. Each row lists the earlier columns that have an entry in it, and where that entry is."""
        fill = self._fill
        by_rows = sparse.csc_array((np.arange(1, fill.nnz + 1), fill.indices, fill.indptr), fill.shape).tocsr()
        indices = {"starts": self._lower.indptr, "rows": self._lower.indices, "fill starts": fill.indptr}
        indices |= {"fill rows": fill.indices, "row starts": by_rows.indptr, "row columns": by_rows.indices}
        indices |= {"row entries": by_rows.data - 1}
        counts = {"size": self.size, "half": self._lower.nnz}
        return {name: array.astype(np.int64) for name, array in indices.items()} | counts

    @cached_property
    def fill_arrays(self) -> dict[str, Any]:
        return {name: self.arrays[name] for name in ("size", "fill starts", "fill rows")}

    @cached_property
    def factoring(self) -> Arguments:
        return _factoring(self.is_symmetric).arguments.given(self.arrays)


@dataclass(frozen=True, eq=False)
class LaneFactors:
    """A = L D U, with unit diagonals in L and U. Each array has an axis of lanes, unless all lanes share one matrix."""

    pattern: Pattern
    halves: tuple[Floats, Floats]
    """L and the transpose of U, below their diagonals."""
    pivots: Floats

    @classmethod
    def of(cls, pattern: Pattern, entries: Floats) -> "LaneFactors | None":
        """None if they are unstable."""
        halves = zeros(1 if pattern.is_symmetric else 2, len(pattern.arrays["fill rows"]))
        arrays = {"entries": entries, "half 0": halves[0], "half 1": halves[-1]}
        arrays |= {"pivots": zeros(pattern.size), "growth": zeros(1)}
        run(_factoring(pattern.is_symmetric), pattern.factoring.given(arrays), 2 * pattern.size)
        is_unstable = (arrays["growth"] > _MOST_GROWTH).any()
        return None if is_unstable else cls(pattern, (halves[0], halves[-1]), arrays["pivots"])

    def solve(self, vectors: Floats, transposed: bool = False) -> None:
        """In place, in the first rows."""
        (first, second), kind = self.halves[:: -1 if transposed else 1], REALS if self.pivots.ndim > 1 else REAL
        arrays = {"first": first, "second": second, "pivots": self.pivots, "vectors": vectors}
        run(_solving(kind), _solving(kind).arguments.given(arrays | self.pattern.fill_arrays))


class PivotedFactors:
    def __init__(self, pattern: Pattern, entries: Floats, count: int) -> None:
        self._pattern, self._factors = pattern, [_superlu(pattern.matrix(lane)) for lane in entries.T[:count]]

    def solve(self, vectors: Floats, transposed: bool = False) -> None:
        for lane, factors in enumerate(self._factors):
            own = vectors[: self._pattern.size, lane : None if lane + 1 == len(self._factors) else lane + 1]
            distinct = own[:, :1] if (own == own[:, :1]).all() else own
            if distinct.shape[1] == WIDTH and self._shared:
                self._shared.solve(vectors, transposed)
            else:
                own[:] = factors.solve(distinct, "T" if transposed else "N") if factors else np.nan

    @cached_property
    def _shared(self) -> LaneFactors | None:
        """SuperLU takes right-hand sides one by one. If it has not pivoted, the lanes can take its factors."""
        factors, pattern = self._factors[0], self._pattern
        if not factors or (np.array([factors.perm_r, factors.perm_c]) != np.arange(pattern.size)).any():
            return None
        pivots = factors.U.diagonal()
        halves = [sparse.tril(half, -1, "csc").sorted_indices() for half in (factors.L, factors.U.T / pivots)]
        if any(half.nnz != len(pattern.arrays["fill rows"]) for half in halves):
            return None
        return LaneFactors(pattern, (halves[0].data, halves[1].data), pivots)


def _superlu(matrix: sparse.csc_array) -> Any:
    try:
        is_finite = np.isfinite(matrix.data).all()
        return splu(matrix, "NATURAL", 1e-3, options={"SymmetricMode": True}) if is_finite else None
    except RuntimeError:  # It is singular.
        return None


def _entries(code: Code, starts: Memory, column: Value | int) -> Any:
    return code.range(starts[column + 1], starts[column])


@cache
def _factoring(is_symmetric: bool) -> Kernel:
    """Left-looking: each column gathers the updates of the earlier ones in a dense vector (Davis 2006, chapter 4)."""
    module, sides = Module(), range(1 if is_symmetric else 2)
    with each_block(module) as block:
        code, size = block.code, block.code.argument("size")
        starts, rows, fill_starts, fill_rows, row_starts, row_columns, row_entries = (
            code.array(name, WHOLE)
            for name in ("starts", "rows", "fill starts", "fill rows", "row starts", "row columns", "row entries")
        )
        entries = [code.array("entries", REALS) + side * code.argument("half") for side in sides]
        halves = [code.array(f"half {side}", REALS) for side in sides]
        dense = [block.work + side * size for side in sides]
        pivots, growth = code.array("pivots", REALS), code.variable(0.0)
        for row in code.range(2 * size):
            block.work[row] = 0.0
        for column in code.range(size):
            largest, terms = code.variable(0.0), code.variable(0.0)
            for entry in _entries(code, starts, column):
                for side in sides:
                    dense[side][rows[entry]] = value = entries[side][entry]
                    largest.value = largest.value.at_least(abs(value))
            pivot = code.variable(dense[0][column])
            for link in _entries(code, row_starts, column):
                earlier, place = row_columns[link], row_entries[link]
                scales = [halves[-1 - side][place] * pivots[earlier] for side in sides]
                term = scales[0] * halves[0][place]
                pivot.value, terms.value = pivot.value - term, terms.value + abs(term)
                for entry in code.range(fill_starts[earlier + 1], place + 1):
                    row = fill_rows[entry]
                    for side in sides:
                        dense[side][row] = dense[side][row] - halves[side][entry] * scales[side]
            pivots[column], reciprocal = pivot.value, 1.0 / pivot.value
            growth.value = growth.value.at_least(terms.value / largest.value)
            for entry in _entries(code, fill_starts, column):
                row = fill_rows[entry]
                for side in sides:
                    halves[side][entry] = dense[side][row] * reciprocal
                    dense[side][row] = 0.0
        code.array("growth", REALS)[0] = growth.value
    return Kernel(module)


@cache
def _solving(kind: str) -> Kernel:
    """With factors of that kind."""
    module = Module()
    with each_block(module) as block:
        code, size = block.code, block.code.argument("size")
        starts, rows = code.array("fill starts", WHOLE), code.array("fill rows", WHOLE)
        first, second, pivots = (code.array(name, kind) for name in ("first", "second", "pivots"))
        x = code.array("vectors", REALS)
        for column in code.range(size):
            known = x[column]
            for entry in _entries(code, starts, column):
                row = rows[entry]
                x[row] = x[row] - first[entry] * known
        for turn in code.range(size):
            column = size - 1 - turn
            total = code.variable(x[column] / pivots[column])
            for entry in _entries(code, starts, column):
                total.value = total.value - second[entry] * x[rows[entry]]
            x[column] = total.value
    return Kernel(module)
