"""A finite element space: its nodes, and its shape functions at the points where they are integrated or read."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from skfem.assembly import Dofs
from skfem.quadrature import get_quadrature

from retrodict.language.arrays import Floats
from retrodict.models.meshes.elements import beyond_facets, lagrange, shape_functions
from retrodict.models.meshes.mesh import Mesh

_INWARD = 1e-9  # A node is taken so far inside each of its cells, so that each sees its own side of a step.


@dataclass(frozen=True, eq=False)
class Patch:
    """Quadrature over some cells or facets, each of which is a piece."""

    cells: np.ndarray
    """(piece,)"""
    nodes: np.ndarray
    """(piece, local node)"""
    shapes: Floats
    """(piece, point, value or 1 + axis, local node)"""
    weights: Floats
    """(piece, point)"""
    points: Floats
    normals: Floats | None = None
    """Both are (piece, point, axis)."""


class Space:
    def __init__(self, mesh: Mesh, degree: int) -> None:
        self.mesh, self.degree, self.element = mesh, degree, lagrange(mesh.refdom, degree)
        self.nodes: np.ndarray = Dofs(mesh.topology, self.element).element_dofs.T.astype(np.int64)
        """(cell, local node)"""
        self.size = int(self.nodes.max()) + 1

    def shapes(self, cells: np.ndarray, local: Floats) -> tuple[Floats, Floats, Floats]:
        """As a patch has them, with the points and the volume that a unit of the reference cell has there."""
        points, jacobians = self.mesh.mapped(cells, local)
        reference = shape_functions(self.element, local)
        gradients = np.linalg.inv(jacobians).swapaxes(-1, -2) @ reference[..., 1:, :]
        values = np.broadcast_to(reference[..., :1, :], gradients[:, :, :1].shape)
        return np.concatenate([values, gradients], axis=2), points, np.abs(np.linalg.det(jacobians))

    @cached_property
    def interior(self) -> Patch:
        local, weights = get_quadrature(self.mesh.refdom, 2 * self.degree)
        cells = np.arange(self.mesh.num_cells)
        shapes, points, volumes = self.shapes(cells, local.T)
        return Patch(cells, self.nodes, shapes, volumes * weights, points)

    def on_facets(self, facets: np.ndarray) -> Patch:
        along, weights = get_quadrature(self.mesh.refdom.brefdom, 2 * self.degree)
        found = self.mesh.on_facets(facets, along.T)
        shapes = self.shapes(found.cells, found.local)[0]
        return Patch(
            found.cells, self.nodes[found.cells], shapes, found.measures * weights, found.points, found.normals
        )

    def nodes_of(self, facets: np.ndarray) -> np.ndarray:
        """(cell, local node): which lie on the facets."""
        is_on = np.abs(beyond_facets(self.mesh.refdom, self.element.doflocs)) < 1e-9
        return np.isin(self.mesh.topology.t2f.T, facets) @ is_on.T

    @cached_property
    def node_points(self) -> Floats:
        """(cell, local node, axis)"""
        local = self.element.doflocs
        return self.mesh.mapped(slice(None), local + _INWARD * (local.mean(0) - local))[0]

    def at_nodes(self, chosen: np.ndarray, among: np.ndarray) -> Patch:
        """Its integral interpolates. A node gets the mean over the cells that `among` counts for it, by volume.

        Both `chosen` and `among` are (cell, local node).
        """
        volumes = self.interior.weights.sum(1, keepdims=True)
        totals = np.bincount(self.nodes.ravel(), (volumes * among).ravel())
        cells, nodes = np.nonzero(chosen)[0], self.nodes[chosen][:, None]
        shapes = np.ones((len(cells), 1, 1, 1))
        return Patch(cells, nodes, shapes, volumes[cells] / totals[nodes], self.node_points[chosen][:, None])
