"""A mesh of one kind of cell, straight or curved, with named parts and boundaries."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import skfem
from scipy.spatial import KDTree

from retrodict.language.arrays import Floats
from retrodict.models.meshes.elements import beyond_facets, lagrange, shape_functions
from retrodict.numerics.rows import in_batches, members

_NEWTON_STEPS = 6  # For the inverse of a cell's map. A valid cell is never far from affine.
_BATCH = 20_000  # Points that are located at once.
_ROUNDING = 1e-9
_NUDGE = 1e-8 * np.array([1, 0.7549, 0.5698])  # Of the extent, and along no likely facet.


class Located(NamedTuple):
    cells: np.ndarray
    """The nearest to each point, or -1 if none is within reach."""
    local: Floats
    """Reference coordinates in that cell."""


class FacetPoints(NamedTuple):
    """Each is (facet, point, ...), but for `cells`."""

    cells: np.ndarray
    local: Floats
    points: Floats
    normals: Floats
    """Outward from the cell, of unit length."""
    measures: Floats
    """Length or area, for each unit of the reference facet's."""


@dataclass(frozen=True, eq=False)
class Mesh:
    topology: skfem.Mesh
    """With straight sides."""
    parts: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The cells of each."""
    boundaries: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The facets of each. They may also lie inside the mesh."""
    curved: Floats | None = None
    """(cell, node, axis): the nodes of second-order cells."""

    @property
    def refdom(self) -> Any:
        return self.topology.refdom

    @property
    def dimension(self) -> int:
        return len(self.topology.p)

    @property
    def num_cells(self) -> int:
        return self.topology.t.shape[1]

    @cached_property
    def nodes(self) -> Floats:
        """(cell, node, axis)"""
        return self.topology.p.T[self.topology.t.T] if self.curved is None else self.curved

    @cached_property
    def extent(self) -> Floats:
        """(low or high, axis)"""
        return np.array([self.nodes.min((0, 1)), self.nodes.max((0, 1))])

    @cached_property
    def labels(self) -> np.ndarray:
        """(cell,): the name of its part, or empty text."""
        index = np.zeros(self.num_cells, int)
        for number, cells in enumerate(self.parts.values(), 1):
            index[cells] = number
        return np.array(["", *self.parts])[index]

    @cached_property
    def outer_facets(self) -> np.ndarray:
        return self.topology.boundary_facets()

    def mapped(self, cells: np.ndarray | slice, local: Floats) -> tuple[Floats, Floats]:
        """Points (cell, point, axis) and Jacobians (cell, point, axis, reference axis).

        `local` is (point, axis) for all the cells, or (cell, point, axis).
        """
        shapes = shape_functions(lagrange(self.refdom, 1 if self.curved is None else 2), local)
        found = shapes @ self.nodes[cells][:, None]
        return found[:, :, 0], found[:, :, 1:].swapaxes(-1, -2)

    def on_facets(self, facets: np.ndarray, along: Floats) -> FacetPoints:
        """At coordinates in the reference facet: (point, axis) for all the facets, or (facet, point, axis)."""
        cells = self.topology.f2t[0, facets]
        sides = (self.topology.t2f[:, cells] == facets).argmax(0)
        corners = self.refdom.p.T[np.array(self.refdom.facets)[sides]]
        edges = (corners - corners[:, :1])[:, [1, -1][: self.dimension - 1]]
        local = corners[:, :1] + along[..., : self.dimension - 1] @ edges
        points, jacobians = self.mapped(cells, local)
        tangents = jacobians @ edges[:, None].swapaxes(-1, -2)
        normals = (self.refdom.normals[sides][:, None, None] @ np.linalg.inv(jacobians))[:, :, 0]
        normals /= np.linalg.norm(normals, axis=-1, keepdims=True)
        return FacetPoints(cells, local, points, normals, np.sqrt(np.linalg.det(tangents.swapaxes(-1, -2) @ tangents)))

    def facet_middles(self, facets: np.ndarray) -> FacetPoints:
        return self.on_facets(facets, self.refdom.brefdom.p.mean(1)[None])

    def locate(self, points: Floats, reach: float = _ROUNDING) -> Located:
        """A point may lie outside its cell by `reach`, as a share of the mesh's extent."""
        return in_batches(lambda some: self._locate(some, reach), _BATCH, points)

    def place(self, points: Floats, reach: float) -> Located:
        """As `locate`, but a point on a facet goes to the same side of it in every refinement.

        So a gradient, and the part that it is multiplied by, are from the same material.
        """
        nudged = points + _NUDGE[: self.dimension] * np.ptp(self.extent, axis=0)
        cells = self.locate(nudged, 10 * _NUDGE[0]).cells
        if (outside := cells < 0).any():
            cells[outside] = self.locate(nudged[outside], reach).cells
        return Located(cells, self._inverse(cells, points))

    def refined(self) -> "Mesh":
        """Every edge halved. Curved cells keep their shape."""
        straight, finer = replace(self, curved=None), Mesh(self.topology.refined())
        parents = straight.locate(finer.nodes.mean(1)).cells
        middles = finer.topology.p.T[finer.topology.facets].mean(0)
        owners = parents[finer.topology.f2t[0]]
        gaps = beyond_facets(self.refdom, straight._inverse(owners, middles))
        within = np.where(gaps.max(1) > -1e-6, self.topology.t2f[gaps.argmax(1), owners], -1)
        curved = None
        if self.curved is not None:
            nodes = finer.mapped(slice(None), lagrange(self.refdom, 2).doflocs)[0]
            local = straight._inverse(np.repeat(parents, nodes.shape[1]), nodes.reshape(-1, self.dimension))
            curved = self.mapped(parents, local.reshape(nodes.shape))[0]
        parts = {name: np.flatnonzero(np.isin(parents, cells)) for name, cells in self.parts.items()}
        boundaries = {name: np.flatnonzero(np.isin(within, facets)) for name, facets in self.boundaries.items()}
        return Mesh(finer.topology, parts, boundaries, curved)

    def refined_to(self, most_vertices: int) -> "Mesh":
        is_fine = self.topology.p.shape[1] * 2**self.dimension > most_vertices
        return self if is_fine else self.refined().refined_to(most_vertices)

    @cached_property
    def _boxes(self) -> tuple[Floats, Floats, list[tuple[np.ndarray, KDTree]]]:
        """The middles and half-widths of the cells' bounding boxes, and a tree for each octave of size."""
        scaled = (self.nodes - self.extent[0]) / np.ptp(self.extent, axis=0)
        middles = (scaled.max(1) + scaled.min(1)) / 2
        halves = np.ptp(scaled, axis=1) * (0.5 if self.curved is None else 0.6)
        octaves = members(np.ceil(np.log2(halves.max(1))).astype(int))
        return middles, halves, [(cells, KDTree(middles[cells])) for cells in octaves.values()]

    def _locate(self, points: Floats, reach: float) -> Located:
        (middles, halves, trees), span = self._boxes, np.ptp(self.extent, axis=0)
        scaled = np.clip(np.nan_to_num((points - self.extent[0]) / span, nan=9), -9, 9)
        asked, pairs = KDTree(scaled), []
        for cells, tree in trees:
            near = asked.sparse_distance_matrix(tree, halves[cells].max() + reach, p=np.inf, output_type="ndarray")
            pairs.append([near["i"], cells[near["j"]]])
        which, cells = np.concatenate(pairs, axis=1)
        is_boxed = (np.abs(scaled[which] - middles[cells]) <= halves[cells] + reach).all(1)
        which, cells = which[is_boxed], cells[is_boxed]
        local = self._inverse(cells, points[which])
        inside = np.clip(local, 0, 1)
        if self.refdom.nnodes == self.dimension + 1:
            inside /= np.maximum(inside.sum(1, keepdims=True), 1)
        gaps = np.abs((self.mapped(cells, inside[:, None])[0][:, 0] - points[which]) / span).max(1, initial=0)
        order = np.flatnonzero(gaps <= reach)
        order = order[np.argsort(gaps[order], kind="stable")]
        best = order[np.unique(which[order], return_index=True)[1]]
        found = Located(np.full(len(points), -1), np.zeros(points.shape))
        found.cells[which[best]], found.local[which[best]] = cells[best], local[best]
        return found

    def _inverse(self, cells: np.ndarray, points: Floats) -> Floats:
        local = np.tile(self.refdom.p.mean(1), (len(cells), 1))
        for _ in range(_NEWTON_STEPS):
            mapped, jacobians = (each[:, 0] for each in self.mapped(cells, local[:, None]))
            jacobians = np.where(np.linalg.det(jacobians)[:, None, None], jacobians, np.eye(self.dimension))
            before, step = local, np.linalg.solve(jacobians, (points - mapped)[..., None])[..., 0]
            local = np.clip(local + step, -0.5, 1.5)
            if np.abs(local - before).max(initial=0) < _ROUNDING:
                break
        return local
