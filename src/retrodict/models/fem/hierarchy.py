"""The mesh and the elements that each refinement stands for.

From 1 upwards the cells shrink in proportion. Below 1 they stay, and the degree falls, so that even a mesh that
cannot be coarsened or refined has something to be compared with.
"""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.equations.mesh_geometry import MeshGeometry
from retrodict.models.fem.discretisation import Discretisation
from retrodict.models.fem.meshing import box_mesh, shaped_mesh
from retrodict.models.fem.space import Space
from retrodict.models.fem.variation import Variation
from retrodict.models.fem.weak_form import WeakForm
from retrodict.models.meshes.mesh import Mesh

_FIRST_NODES = {1: 32, 2: 16, 3: 10}  # Along a side of a square box, at the first refinement.
_MOST_FIRST_NODES = {1: 4096, 2: 128, 3: 24}  # However fast the coefficients vary.


class Hierarchy:
    """`variations` are along each coordinate in space, and matter only for a box."""

    def __init__(self, form: WeakForm, degree: int, variations: Sequence[Variation]) -> None:
        self.form, self.degree, self.file = form, degree, form.system.mesh_file
        geometry, dimension = form.system.geometry, len(form.space)
        spans = (geometry.high - geometry.low)[geometry.plane]
        usual = _FIRST_NODES[dimension] * np.clip(spans / spans.prod() ** (1 / dimension), 1 / 8, 64) ** 0.5
        self._width = spans.prod() ** (1 / dimension) * 2 / _FIRST_NODES[dimension]
        self._segments: list[list[tuple[float, float, int]]] = []
        for (breaks, num_cells), num_nodes, span in zip(variations, usual, spans, strict=True):
            density = np.clip(2 * num_cells, num_nodes, _MOST_FIRST_NODES[dimension]) / max(degree, 2) / span
            self._segments.append([(a, b, math.ceil(density * (b - a) - 1e-6)) for a, b in itertools.pairwise(breaks)])

    @property
    def is_fixed(self) -> bool:
        return bool(self.file and not self.file.is_refined)

    def level(self, refinement: float) -> tuple[float, int]:
        """How many times smaller the cells are than the first, and the degree."""
        if self.is_fixed:
            return 1, self.degree
        refinement *= 2 if self.degree == 1 else 1
        if refinement < 1:
            return 1, max(1, self.degree + math.floor(math.log2(refinement)))
        return (2 ** math.floor(math.log2(refinement)) if self.file else refinement), self.degree

    def num_nodes(self, refinement: float) -> float:
        """Roughly, and without making the mesh."""
        (factor, degree), dimension = self.level(refinement), len(self.form.space)
        if self.file or self.form.system.geometry.region:
            first = self._mesh(1)
            per_cell = 1 / math.factorial(dimension) if first.refdom.nnodes == dimension + 1 else 1
            return first.num_cells * per_cell * (factor * degree) ** dimension
        return math.prod(degree * (len(edges) - 1) + 1 for edges in self._edges(factor))

    def at(self, refinement: float) -> Discretisation:
        factor, degree = self.level(refinement)
        return _discretisation(self.form, self._mesh(factor), degree)

    def _edges(self, factor: float) -> list[Floats]:
        return [
            np.concatenate(
                [*(np.linspace(a, b, math.ceil(factor * n), endpoint=False) for a, b, n in own), [own[-1][1]]]
            )
            for own in self._segments
        ]

    def _mesh(self, factor: float) -> Mesh:
        if isinstance(geometry := self.form.system.geometry, MeshGeometry):
            return _refined(geometry.mesh, int(factor))
        if geometry.region:
            return _shaped(geometry, self._width, factor)
        return _box(tuple(map(tuple, self._edges(factor))))


# A fit, its checks and its predictions each ask for the same few meshes.
_shaped, _box = lru_cache(maxsize=6)(shaped_mesh), lru_cache(maxsize=6)(box_mesh)


@lru_cache(maxsize=6)
def _refined(mesh: Mesh, factor: int) -> Mesh:
    return mesh if factor == 1 else _refined(mesh, factor // 2).refined()


@lru_cache(maxsize=4)
def _discretisation(form: WeakForm, mesh: Mesh, degree: int) -> Discretisation:
    return Discretisation(form, Space(mesh, degree))
