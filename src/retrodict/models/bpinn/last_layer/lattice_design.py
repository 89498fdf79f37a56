"""Sum factorisation (Orszag 1980): on a lattice of points, tensor-product splines are applied one axis at a time.

No table of every unit at every point is made, and a Hessian costs a few operations for each of its entries.
"""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import TypeAlias

import numpy as np
from scipy import sparse

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer.design import Design
from retrodict.models.bpinn.last_layer.network import Network
from retrodict.models.bpinn.last_layer.splines import SplineBasis
from retrodict.models.bpinn.shared.formulation import Channel
from retrodict.numerics.points import lattice

BLOCK_ROWS = 48  # Fewer would skip more zeros, but call BLAS more often.

OrderPair: TypeAlias = tuple[int, int]


class _BlockRows:
    """A narrow sparse matrix as dense blocks of rows. BLAS is so quick that their zeros are worth multiplying."""

    def __init__(self, matrix: sparse.csr_array) -> None:
        (self._num_rows, self.num_columns), self._blocks = matrix.shape, []
        for first in range(0, self._num_rows, BLOCK_ROWS):
            block = (matrix[first : first + BLOCK_ROWS] if self._num_rows > BLOCK_ROWS else matrix).toarray()
            columns = np.flatnonzero(block.any(axis=0))
            self._blocks.append((slice(first, first + BLOCK_ROWS), columns, block[:, columns]))

    def __matmul__(self, table: Floats) -> Floats:
        product = np.empty((self._num_rows, table.shape[1]))
        for rows, columns, block in self._blocks:
            np.matmul(block, table[columns], out=product[rows])
        return product


class _Axis:
    """The splines along one coordinate, at its levels. With `is_halved`, only the pairs of a lower triangle."""

    def __init__(self, basis: SplineBasis, levels: Floats, orders: set[int], is_halved: bool) -> None:
        self._units = basis.units_of(basis.cell_of(levels))
        self._num_units, self._is_halved = basis.num_units, is_halved
        self.activations = {order: basis.activations(levels, order) for order in orders}
        matrices = {order: basis.matrix(levels, own) for order, own in self.activations.items()}
        self.to_levels = {order: _BlockRows(matrix) for order, matrix in matrices.items()}
        self.to_units = {order: _BlockRows(matrix.T.tocsr()) for order, matrix in matrices.items()}
        self._to_pairs: dict[tuple[OrderPair, ...], _BlockRows] = {}

    @cached_property
    def _pairing(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which of (level, unit, unit) are kept, the distinct pairs of units among them, and the pair of each."""
        rows, columns = np.broadcast_arrays(self._units[:, :, None], self._units[:, None, :])
        kept = (rows >= columns) | (not self._is_halved)
        return kept, *np.unique((columns * self._num_units + rows)[kept], return_inverse=True)

    @property
    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The column and the row of each pair of units that some level excites together."""
        return np.divmod(self._pairing[1], self._num_units)

    def to_pairs(self, orders: tuple[OrderPair, ...]) -> _BlockRows:
        """(pair, level) for each pair of orders, side by side: the row's derivative times the column's."""
        if orders not in self._to_pairs:
            kept, distinct, pairs = self._pairing
            products = [(self.activations[i][:, :, None] * self.activations[j][:, None, :])[kept] for i, j in orders]
            levels = np.add.outer(len(kept) * np.arange(len(orders)), np.nonzero(kept)[0])
            places, shape = (np.tile(pairs, len(orders)), levels.ravel()), (len(distinct), len(orders) * len(kept))
            self._to_pairs[orders] = _BlockRows(sparse.csr_array((np.concatenate(products), places), shape))
        return self._to_pairs[orders]


class LatticeDesign(Design):
    """For every combination of the `levels` along each coordinate, in every experiment."""

    def __init__(self, network: Network, channels: Sequence[Channel], levels: Sequence[Floats]) -> None:
        layer, count = network.splines, network.num_experiments
        points = lattice(levels)
        super().__init__(network, channels, np.tile(points, (count, 1)), np.repeat(np.arange(count), len(points)))
        self._shape, self._numbering = tuple(map(len, levels)), layer.numbering
        self._order = np.argsort(layer.strides, kind="stable").tolist()
        self._axes = [
            _Axis(basis, levels[i], {channel.orders[i] for channel in channels}, is_halved=i == self._order[-1])
            for i, basis in enumerate(layer.axes)
        ]

    @property
    def num_entries(self) -> int:
        num_pairs = self.network.num_experiments * math.prod(len(axis.pairs[0]) for axis in self._axes)
        return 2 * (self.num_points * len(self.channels) ** 2 + num_pairs * len(self._by_state) ** 2)

    def change(self, steps: Floats) -> Floats:
        network = self.network
        tables = steps.reshape(-1, network.layer.num_units, len(network.scales)).T[:, self._numbering]
        changes = np.empty((steps.size // network.size, len(self.channels), self.num_points))
        for index, (state, orders) in enumerate(self.channels):
            matrices = [axis.to_levels[order] for axis, order in zip(self._axes, orders, strict=True)]
            changes[:, index] = _along_axes(matrices, tables[state]).reshape(len(changes), -1)
        return changes.reshape(*steps.shape[:-1], *changes.shape[1:])

    def gradient(self, cotangents: Floats) -> Floats:
        network, count = self.network, len(cotangents) * self.network.num_experiments
        tables = np.zeros((count, self._numbering.size, len(network.scales)))
        for index, (state, orders) in enumerate(self.channels):
            matrices = [axis.to_units[order] for axis, order in zip(self._axes, orders, strict=True)]
            tables[:, :, state] += _along_axes(matrices, cotangents[:, index].reshape(count, -1).T).reshape(count, -1)
        return tables[:, np.argsort(self._numbering, axis=None)].reshape(len(cotangents), -1)

    def sensitivity(self, partials: Floats) -> Floats:
        scaled, total = self._scaled(partials), np.zeros(self.num_points)
        for own in self._by_state.values():
            for i, j in itertools.product(own, own):
                along = zip(self._axes, self.channels[i].orders, self.channels[j].orders, strict=True)
                factors = np.ix_(*(np.vecdot(axis.activations[a], axis.activations[b]) for axis, a, b in along))
                total += scaled[i] * scaled[j] * np.tile(np.ravel(math.prod(factors)), self.network.num_experiments)
        return np.maximum(total, 0)

    def add_hessian(self, partials: Floats, bands: Floats) -> None:
        num_experiments, width = self.network.num_experiments, self.network.band_width
        per_experiment = self.network.size // num_experiments * width
        places, upper, diagonal = self._places
        # (channel, *levels, draw and experiment), with the axes in the order in which they are summed over.
        partials = partials.swapaxes(0, 1).reshape(len(self.channels), -1, *self._shape)
        partials = np.ascontiguousarray(partials.transpose(0, *(i + 2 for i in self._order), 1))
        for (row, of_row), (column, of_column) in itertools.product(self._by_state.items(), repeat=2):
            for index, entries in enumerate(self._entries(partials, of_row, of_column)):
                flat = entries.ravel()
                flat[upper] = 0
                if row < column:
                    flat[diagonal] = 0
                start = index % num_experiments * per_experiment + column * width + row - column
                np.add.at(bands[index // num_experiments].reshape(-1)[start:], places, flat)

    def _entries(self, partials: Floats, of_row: list[int], of_column: list[int]) -> Floats:
        """Between the units of two states: (draw and experiment, the slowest axis' pair, the other axes' pairs)."""
        sums = {}
        for i, j in itertools.product(of_row, of_column):
            orders = tuple((self.channels[i].orders[k], self.channels[j].orders[k]) for k in self._order)
            sums[orders] = partials[i] * partials[j]
        for index in self._order:
            # Terms that differ only along this axis are added as it is summed over.
            groups: dict[tuple[OrderPair, ...], dict[OrderPair, Floats]] = {}
            for orders, table in sums.items():
                groups.setdefault(orders[1:], {})[orders[0]] = table.reshape(self._shape[index], -1)
            to_pairs = self._axes[index].to_pairs
            sums = {rest: (to_pairs(tuple(own)) @ _stacked(list(own.values()))).T for rest, own in groups.items()}
        last = sums[()].T
        return last.reshape(len(last), partials.shape[-1], -1).swapaxes(0, 1)

    @cached_property
    def _places(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of the entries in the flattened band; then which lie above the diagonal of units, and which on it."""
        network, strides = self.network, self.network.splines.strides
        columns = rows = np.zeros((), np.intp)
        for index in (self._order[-1], *self._order[:-1]):
            own = [strides[index] * units for units in self._axes[index].pairs]
            columns, rows = np.add.outer(columns, own[0]), np.add.outer(rows, own[1])
        below = (rows - columns).ravel()
        places = len(network.scales) * (columns.ravel() * network.band_width + np.maximum(below, 0))
        return places, np.flatnonzero(below < 0), np.flatnonzero(below == 0)


def levels_of(points: Floats, experiments: np.ndarray, num_experiments: int) -> list[Floats] | None:
    """Along each coordinate, if the points are the same lattice in one experiment after another."""
    levels = [np.unique(x) for x in points.T]
    size = math.prod(map(len, levels))
    if not size or size * num_experiments != len(points):
        return None
    is_in_order = np.array_equal(experiments, np.repeat(np.arange(num_experiments), size))
    return levels if is_in_order and np.array_equal(points, np.tile(lattice(levels), (num_experiments, 1))) else None


def _along_axes(matrices: Sequence[_BlockRows], table: Floats) -> Floats:
    """Each matrix acts on the table's first axis, which then goes last. So what follows those axes ends up first."""
    for matrix in matrices:
        table = (matrix @ table.reshape(matrix.num_columns, -1)).T
    return table


def _stacked(tables: list[Floats]) -> Floats:
    """Row by row in memory, whatever the tables' own layout."""
    return np.concatenate(tables, out=np.empty((sum(map(len, tables)), tables[0].shape[1])))
