"""Tensor-product B-splines: the automatic hidden layer, whose knots are its trainable weights.

Local units make every matrix banded, and can crowd into a front without disturbing the rest of the domain.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
from scipy import sparse
from scipy.interpolate import BSpline
from scipy.special import factorial

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.shared.jets import Orders

STIFFEST = 1e11
"""A term of the prior that only says how smooth the state is within a cell would drown the others in rounding."""


@dataclass(frozen=True, eq=False)
class SplineBasis:
    """The B-splines along one coordinate."""

    edges: Floats
    degree: int
    periodic: bool

    @property
    def num_cells(self) -> int:
        return len(self.edges) - 1

    @property
    def num_units(self) -> int:
        return self.num_cells if self.periodic else self.num_cells + self.degree

    @property
    def centres(self) -> Floats:
        return (self.edges[1:] + self.edges[:-1]) / 2

    def cell_of(self, x: Floats) -> np.ndarray:
        return np.clip(np.searchsorted(self.edges, x, side="right") - 1, 0, self.num_cells - 1)

    def units_of(self, cells: np.ndarray) -> np.ndarray:
        units = cells[:, None] + np.arange(self.degree + 1)
        if not self.periodic:
            return units
        # Folding the ring (0, 2, 4, ..., 5, 3, 1) keeps neighbours close in number, and so the matrices banded.
        units %= self.num_cells
        return np.minimum(2 * units, 2 * (self.num_cells - units) - 1)

    def activations(self, x: Floats, order: int) -> Floats:
        columns = (self.cell_of(x)[:, None] + np.arange(self.degree + 1)) % (self.degree + 1)
        return np.take_along_axis(self._combs(x, order), columns, axis=1)

    def nodes(self, per_cell: int) -> tuple[Floats, Floats]:
        """Gauss-Legendre points in every cell, and the length that each stands for."""
        offsets, weights = np.polynomial.legendre.leggauss(per_cell)
        halves = np.diff(self.edges)[:, None] / 2
        return (self.centres[:, None] + halves * offsets).ravel(), (halves * weights).ravel()

    @cached_property
    def roughness(self) -> tuple[np.ndarray, np.ndarray, Floats]:
        """The mean square of each derivative as a quadratic form: rows, columns, and entries as (order, entry).

        Distances are counted in cells, so a front that the knots have gathered around is as smooth as the rest.
        """
        x, weights = self.nodes(self.degree + 1)
        local = self.num_cells * np.exp(np.interp(x, self.centres, np.log(np.diff(self.edges))))
        factors = [local**order * np.sqrt(weights / local) for order in range(self.degree + 1)]
        values = [self.activations(x, order) * factor[:, None] for order, factor in enumerate(factors)]
        by_cell = np.reshape(values, (len(values), self.num_cells, self.degree + 1, -1))
        units = self.units_of(np.arange(self.num_cells))
        pairs, places = np.unique(units[:, :, None] * self.num_units + units[:, None, :], return_inverse=True)
        entries = [np.bincount(places.ravel(), blocks.ravel()) for blocks in by_cell.swapaxes(2, 3) @ by_cell]
        return pairs // self.num_units, pairs % self.num_units, np.array(entries)

    def projection(self, other: "SplineBasis") -> Floats:
        """The matrix from the weights of another axis' units to those of these that fit them best."""
        x, _ = self.nodes(self.degree + 1)
        own, others = (axis.matrix(x, axis.activations(x, 0)) for axis in (self, other))
        return np.linalg.solve((own.T @ own).toarray(), (own.T @ others).toarray())

    def divided(self, num_cells: int) -> "SplineBasis":
        """The same spread of knots, with another number of cells."""
        places = np.linspace(0, self.num_cells, num_cells + 1)
        return replace(self, edges=np.interp(places, np.arange(self.num_cells + 1), self.edges))

    def even(self, num_cells: int) -> "SplineBasis":
        """With so many equal cells, or the fewest that a ring can have."""
        count = max(num_cells, self.degree * self.periodic + 1)
        return replace(self, edges=np.linspace(self.edges[0], self.edges[-1], count + 1))

    def matrix(self, x: Floats, values: Floats) -> sparse.csr_array:
        """(point, unit), from the points' activations."""
        starts, units = np.arange(len(x) + 1) * (self.degree + 1), self.units_of(self.cell_of(x))
        return sparse.csr_array((values.ravel(), units.ravel(), starts), (len(x), self.num_units))

    @cached_property
    def _combs(self) -> BSpline:
        """Column j sums every (degree + 1)-th unit, of which only one is not zero at any point."""
        edges, degree = self.edges, self.degree
        if self.periodic:
            period = edges[-1] - edges[0]
            knots = np.concatenate([edges[-degree - 1 : -1] - period, edges, edges[1 : degree + 1] + period])
        else:
            steps = np.arange(1, degree + 1)
            before, after = edges[0] - steps[::-1] * (edges[1] - edges[0]), edges[-1] + steps * (edges[-1] - edges[-2])
            knots = np.concatenate([before, edges, after])
        return BSpline(knots, np.eye(degree + 1)[np.arange(self.num_cells + degree) % (degree + 1)], degree)


@dataclass(frozen=True, eq=False)
class SplineLayer:
    axes: tuple[SplineBasis, ...]

    @property
    def num_units(self) -> int:
        return math.prod(axis.num_units for axis in self.axes)

    @property
    def num_cells(self) -> list[int]:
        return [axis.num_cells for axis in self.axes]

    @property
    def reach(self) -> int:
        """The largest difference between the numbers of two units that one point excites."""
        spans = [min(axis.degree * (1 + axis.periodic), axis.num_units - 1) for axis in self.axes]
        return int(np.dot(spans, self.strides))

    @property
    def numbering(self) -> np.ndarray:
        """Each unit's number, with a dimension for each axis."""
        return np.tensordot(self.strides, np.indices([axis.num_units for axis in self.axes]), 1)

    def cell_of(self, points: Floats) -> np.ndarray:
        """Points of one cell excite the same units."""
        cells = [axis.cell_of(x) for axis, x in zip(self.axes, points.T, strict=True)]
        return np.ravel_multi_index(cells, self.num_cells)

    def units_at(self, points: Floats) -> np.ndarray:
        """(point, unit): the units that each point excites."""
        along = zip(self.axes, points.T, self.strides, strict=True)
        return _rowwise(np.add, [axis.units_of(axis.cell_of(x)) * stride for axis, x, stride in along])

    def activations(self, points: Floats, orders: Sequence[Orders]) -> list[Floats]:
        """Each derivative of those units, as (point, unit)."""
        factors = [
            {order: axis.activations(points[:, i], order) for order in {each[i] for each in orders}}
            for i, axis in enumerate(self.axes)
        ]
        return [_rowwise(np.multiply, [factors[i][order] for i, order in enumerate(each)]) for each in orders]

    def precision(self, lengths: Floats, tuned_cells: Floats) -> sparse.coo_array:
        """Squared-exponential prior for a state of size one: the first terms of its norm, a series in derivatives."""
        highest = self.axes[0].degree
        orders = np.moveaxis(np.indices([highest + 1] * len(self.axes)), 0, -1)
        series = np.prod(lengths ** (2.0 * orders) / (2.0**orders * factorial(orders)), axis=-1)
        series = np.minimum(series, STIFFEST / np.prod((np.pi * tuned_cells) ** (2.0 * orders), axis=-1))
        entries = series * (orders.sum(axis=-1) <= highest) / np.prod(np.sqrt(2 * np.pi) * lengths)
        rows = columns = np.zeros((), np.int32)
        for axis, stride in zip(self.axes, self.strides, strict=True):
            rows = np.add.outer(rows, stride * axis.roughness[0])
            columns = np.add.outer(columns, stride * axis.roughness[1])
            entries = np.tensordot(entries, axis.roughness[2], (0, 0))
        return sparse.coo_array((entries.ravel(), (rows.ravel(), columns.ravel())), (self.num_units, self.num_units))

    def divided(self, growth: float) -> "SplineLayer":
        """Every axis changes by at least one cell, if it can."""
        rounded = math.ceil if growth > 1 else math.floor
        counts = [max(rounded(axis.num_cells * growth), axis.degree * axis.periodic + 1) for axis in self.axes]
        return SplineLayer(tuple(axis.divided(count) for axis, count in zip(self.axes, counts, strict=True)))

    @cached_property
    def strides(self) -> list[int]:
        """The longest axis is numbered slowest, which gives the narrowest band."""
        order = sorted(range(len(self.axes)), key=lambda i: -self.axes[i].num_units / (1 + self.axes[i].periodic))
        return [math.prod(self.axes[j].num_units for j in order[order.index(i) + 1 :]) for i in range(len(order))]


def _rowwise(operation: np.ufunc, tables: list[np.ndarray]) -> np.ndarray:
    """Row by row, the operation on every choice of one entry from each table."""

    def pairs(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return operation(left[:, :, None], right[:, None, :]).reshape(len(left), left.shape[1] * right.shape[1])

    return reduce(pairs, tables)
