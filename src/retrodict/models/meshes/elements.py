"""Lagrange elements on each kind of reference cell."""

from functools import cache
from typing import Any

import numpy as np
import skfem
from numpy.polynomial import Legendre, Polynomial

from retrodict.language.arrays import Floats

_ELEMENTS = {
    skfem.refdom.RefLine: (skfem.ElementLineP1, skfem.ElementLineP2),
    skfem.refdom.RefTri: (skfem.ElementTriP1, skfem.ElementTriP2),
    skfem.refdom.RefQuad: (skfem.ElementQuad1, skfem.ElementQuad2),
    skfem.refdom.RefTet: (skfem.ElementTetP1, skfem.ElementTetP2),
    skfem.refdom.RefHex: (skfem.ElementHex1, skfem.ElementHex2),
}


@cache
def lagrange(refdom: Any, degree: int) -> skfem.Element:
    """Above the second degree, only for the cells of a box."""
    return _ELEMENTS[refdom][degree - 1]() if degree <= 2 else _Spectral(refdom, degree)


def shape_functions(element: skfem.Element, local: Floats) -> Floats:
    """(..., 1 + axis, node): their values and then their gradients, at reference coordinates (..., axis)."""
    flat, count = local.reshape(-1, local.shape[-1]).T, len(element.doflocs)
    table = np.empty((count, 1 + len(flat), flat.shape[1]))
    for node in range(count):
        table[node, 0], table[node, 1:] = element.lbasis(flat, node)
    return table.T.reshape(*local.shape[:-1], 1 + len(flat), count)


def beyond_facets(refdom: Any, local: Floats) -> Floats:
    """(..., facet): how far reference coordinates lie outside each facet. Inside the cell all are negative."""
    corners = refdom.p.T[[facet[0] for facet in refdom.facets]]
    return local @ refdom.normals.T - (corners * refdom.normals).sum(1)


class _Spectral(skfem.ElementH1):
    """Products of polynomials through the Gauss-Lobatto points.

    Neighbours agree on the order of the nodes that they share only if all cells lie the same way up, as in a box.
    """

    nodal_dofs = 1

    def __init__(self, refdom: Any, degree: int) -> None:
        self.refdom, dimension = refdom, refdom.dim()
        line = (np.array([-1, *Legendre.basis(degree).deriv().roots(), 1], float) + 1) / 2
        through = [Polynomial.fromroots(np.delete(line, i)) for i in range(degree + 1)]
        self._factors = [each / each(x) for each, x in zip(through, line, strict=True)]
        indices = np.indices((degree + 1,) * dimension).reshape(dimension, -1).T
        corners = [[corner] for corner in range(refdom.nnodes)]
        entities = [*corners, *(refdom.edges or []), *(refdom.facets if dimension > 1 else []), range(refdom.nnodes)]
        owned = []
        for entity in entities:
            ends = refdom.p.T[list(entity)] * degree
            is_own = np.where(np.ptp(ends, axis=0), indices % degree > 0, indices == ends[0])
            owned.append(indices[is_own.all(1)])
        self._indices = np.concatenate(owned)
        self.doflocs = line[self._indices]
        self.edge_dofs = (degree - 1) * (dimension == 3)
        self.facet_dofs = (degree - 1) ** (dimension - 1) * (dimension > 1)
        self.interior_dofs = (degree - 1) ** dimension

    def lbasis(self, local: Floats, node: int) -> tuple[Floats, Floats]:
        factors = [self._factors[index] for index in self._indices[node]]
        values = [factor(x) for factor, x in zip(factors, local, strict=True)]
        slopes = [
            np.prod([factor.deriv()(local[axis]), *values[:axis], *values[axis + 1 :]], axis=0)
            for axis, factor in enumerate(factors)
        ]
        return np.prod(values, axis=0), np.array(slopes)
