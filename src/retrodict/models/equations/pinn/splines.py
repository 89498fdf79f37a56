"""The automatic hidden layer: products of B-splines, whose knots are its trainable weights.

Local units make every matrix banded, and can crowd into a front without disturbing the rest of the domain.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce

import numpy as np
from scipy import sparse
from scipy.interpolate import BSpline

from retrodict.language.arrays import Floats
from retrodict.models.equations.pinn.layer import Indices, Orders

STIFFEST = 1e13


@dataclass(frozen=True, eq=False)
class Axis:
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

    def cell_of(self, x: Floats) -> Indices:
        return np.clip(np.searchsorted(self.edges, x, side="right") - 1, 0, self.num_cells - 1)

    def units_of(self, cells: Indices) -> Indices:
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

    def roughness(self, order: int, length: float) -> sparse.csr_array:
        """The mean square of one derivative, as a quadratic form, over distances of `length` times all the cells.

        Measured in cells, a front that the knots have gathered around is as smooth as the rest.
        """
        x, weights = self.nodes(self.degree + 1)
        local = length * self.num_cells * np.exp(np.interp(x, self.centres, np.log(np.diff(self.edges))))
        matrix = self._matrix(x, self.activations(x, order) * (local**order * np.sqrt(weights / local))[:, None])
        return (matrix.T @ matrix).tocsr()

    def projection(self, other: "Axis") -> Floats:
        """The matrix from the weights of another axis' units to those of these that fit them best."""
        x, _ = self.nodes(self.degree + 1)
        own, others = (axis._matrix(x, axis.activations(x, 0)) for axis in (self, other))
        return np.linalg.solve((own.T @ own).toarray(), (own.T @ others).toarray())

    def divided(self, num_cells: int) -> "Axis":
        """The same spread of knots, with another number of cells."""
        places = np.linspace(0, self.num_cells, num_cells + 1)
        return replace(self, edges=np.interp(places, np.arange(self.num_cells + 1), self.edges))

    def _matrix(self, x: Floats, values: Floats) -> sparse.csr_array:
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
    axes: tuple[Axis, ...]

    @property
    def num_units(self) -> int:
        return math.prod(axis.num_units for axis in self.axes)

    @property
    def num_cells(self) -> list[int]:
        return [axis.num_cells for axis in self.axes]

    @property
    def reach(self) -> int:
        spans = [min(axis.degree * (1 + axis.periodic), axis.num_units - 1) for axis in self.axes]
        return int(np.dot(spans, self._strides))

    @property
    def numbering(self) -> Indices:
        """Each unit's number, with a dimension for each axis."""
        return np.tensordot(self._strides, np.indices([axis.num_units for axis in self.axes]), 1)

    def cell_of(self, points: Floats) -> Indices:
        cells = [axis.cell_of(x) for axis, x in zip(self.axes, points.T, strict=True)]
        return np.ravel_multi_index(cells, self.num_cells)

    def units_at(self, points: Floats) -> Indices:
        along = zip(self.axes, points.T, self._strides, strict=True)
        return _rowwise(np.add, [axis.units_of(axis.cell_of(x)) * stride for axis, x, stride in along])

    def activations(self, points: Floats, orders: Sequence[Orders]) -> list[Floats]:
        factors = [
            {order: axis.activations(points[:, i], order) for order in {each[i] for each in orders}}
            for i, axis in enumerate(self.axes)
        ]
        return [_rowwise(np.multiply, [factors[i][order] for i, order in enumerate(each)]) for each in orders]

    def precision(self, lengths: Floats) -> sparse.sparray:
        """The squared-exponential kernel's norm is a series in the derivatives; this is its first terms."""
        highest = self.axes[0].degree
        forms = [[self.axes[i].roughness(k, lengths[i]) for k in range(highest + 1)] for i in self._slowest_first]
        reaches = np.pi * (lengths * self.num_cells)[self._slowest_first]

        def factor(orders: Orders) -> float:
            """Capped where a term only says how smooth the state is within a cell, and would drown the others."""
            series = 1 / math.prod(2**k * math.factorial(k) for k in orders)
            return min(series, STIFFEST / float(np.prod(reaches ** (2.0 * np.array(orders)))))

        total = sum(
            factor(orders) * reduce(partial(sparse.kron, format="csr"), [forms[i][k] for i, k in enumerate(orders)])
            for orders in itertools.product(range(highest + 1), repeat=len(forms))
            if sum(orders) <= highest
        )
        return total / (2 * np.pi) ** (len(forms) / 2)

    def divided(self, growth: float) -> "SplineLayer":
        return SplineLayer(tuple(axis.divided(math.ceil(axis.num_cells * growth)) for axis in self.axes))

    @cached_property
    def _slowest_first(self) -> list[int]:
        """The order of numbering that gives the narrowest band."""
        return sorted(range(len(self.axes)), key=lambda i: -self.axes[i].num_units / (1 + self.axes[i].periodic))

    @cached_property
    def _strides(self) -> list[int]:
        order = self._slowest_first
        return [math.prod(self.axes[j].num_units for j in order[order.index(i) + 1 :]) for i in range(len(order))]


def _rowwise(operation: np.ufunc, tables: list[np.ndarray]) -> np.ndarray:
    """Row by row, the operation on every choice of one entry from each table."""

    def pairs(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return operation(left[:, :, None], right[:, None, :]).reshape(len(left), left.shape[1] * right.shape[1])

    return reduce(pairs, tables)
