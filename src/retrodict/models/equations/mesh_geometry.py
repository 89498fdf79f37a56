"""A geometry that a mesh file gives, with its named boundaries in place of shapes."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from retrodict.errors import ProblemError, choices, located
from retrodict.language.arrays import Floats
from retrodict.language.resolver import PART
from retrodict.models.equations.geometry import NEAR_OUTLINE, Face, Geometry
from retrodict.models.meshes.mesh import Mesh
from retrodict.models.meshes.reading import checked_mesh, read_mesh_file
from retrodict.problem.problem import Problem, StoredFile
from retrodict.problem.settings import as_tuple, from_mapping

_ROUNDING = 1e-7  # Of the mesh's extent.
_QUOTED = r"""['"‘“]([^'"’”]+)['"’”]"""
_PART_TEST = re.compile(rf"\b{PART}\s*(?:[=!]=|≠)\s*{_QUOTED}|{_QUOTED}\s*(?:[=!]=|≠)\s*{PART}\b")


@dataclass(frozen=True, kw_only=True)
class _MeshKeys:
    file: str | os.PathLike
    refine: bool = True


class MeshFile:
    """What `[model] mesh` names."""

    def __init__(self, problem: Problem) -> None:
        stated = problem.model["mesh"]
        keys = from_mapping(_MeshKeys, stated if isinstance(stated, Mapping) else {"file": stated}, "[model] mesh")
        self.is_refined, file = keys.refine, keys.file
        for key in {"shapes", "region", "periodic"} & set(problem.model):
            raise ProblemError(f"[model] has both a mesh and {key}. Remove one of them.")
        with located(f"[model] mesh ({file})"):
            self.contents = file.contents if isinstance(file, StoredFile) else read_mesh_file(problem.path(file))
            self.mesh = checked_mesh(self.contents)
        self.mesh = self._with_parts_used(problem)
        self.domain = dict(zip("xyz", map(tuple, self.mesh.extent.T.tolist()), strict=False))
        self._time = next(iter(others := problem.model.get("domain", {})), None)
        if len(others) > 1 or self._time in ("x", "y", "z"):
            raise ProblemError("Beside a mesh, [model] domain gives only the time, as in domain = { t = [0, 10] }.")

    def geometry(self, domain: Mapping[str, tuple[float, float]]) -> "MeshGeometry":
        mesh = self.mesh
        named = {**mesh.boundaries, "boundary": mesh.outer_facets}
        return MeshGeometry(
            domain=domain,
            time=self._time,
            shapes={name: _Outline(mesh, facets) for name, facets in named.items()},
            region=lambda points: mesh.locate(points).cells >= 0,
            mesh=mesh,
        )

    def least_covered(self, faces: Sequence[Face]) -> int:
        """The fewest of the faces that any outer facet lies on."""
        mesh, space = self.mesh, list(self.domain)
        on_side = [face for face in faces if self._time not in dict(face.fixed)]
        return int(np.min(sum(np.isin(mesh.outer_facets, facets_on(face, mesh, space)) for face in on_side)))

    def part_at(self, args: Sequence[Floats], orders: tuple[int, ...]) -> np.ndarray:
        points = np.column_stack(np.broadcast_arrays(*map(np.atleast_1d, args)))
        return self.mesh.labels[self.mesh.place(points, NEAR_OUTLINE).cells]

    def _with_parts_used(self, problem: Problem) -> Mesh:
        """A point has one part, so those that the problem names must not overlap."""
        texts = {f"[define] {name}": text for name, text in problem.define.items()}
        texts |= {f"[[data]] {i}": str(list(as_tuple(data.observe))) for i, data in enumerate(problem.data, 1)}
        texts |= {
            f"[model] equations, line {i}": x for i, x in enumerate(as_tuple(problem.model.get("equations", ())), 1)
        }
        known, used = self.mesh.parts, {}
        for place, text in texts.items():
            for match in _PART_TEST.finditer(str(text)):
                if (name := match[1] or match[2]) not in known:
                    hint = choices(name, known) if known else " It names none."
                    raise ProblemError(f"{place}: the mesh has no part {name!r}.{hint}")
                used[name] = known[name]
        for first, second in itertools.combinations(used, 2):
            if len(np.intersect1d(used[first], used[second])):
                raise ProblemError(f"[model] mesh: the parts {first!r} and {second!r} overlap. Use just one of them.")
        return replace(self.mesh, parts={name: cells for name, cells in known.items() if name not in used} | used)


@dataclass(frozen=True, eq=False, kw_only=True)
class MeshGeometry(Geometry):
    mesh: Mesh

    def contains(self, points: Floats) -> np.ndarray:
        moved = points.copy()
        moved[:, self.plane] = self.low[self.plane]
        return self._in_box(moved) & (self.mesh.locate(points[:, self.plane], NEAR_OUTLINE).cells >= 0)

    def faces(self, fixed: Mapping[str, float], surface: str | None = None) -> tuple[Face, ...]:
        if surface is None:
            return super().faces(fixed)
        if surface not in self.shapes:
            raise ProblemError(f"The mesh has no boundary {surface!r}.{choices(surface, self.shapes)}")
        return (Face(super().faces(fixed)[0].fixed if fixed else (), surface),)

    def _on_outline(self, points: Floats, normals: Floats) -> tuple[Floats, Floats]:
        return points, normals


def is_at(face: Face, points: Floats, mesh: Mesh, space: Sequence[str]) -> np.ndarray:
    """Which points (..., axis) have the coordinates that the face fixes."""
    found, spans = np.ones(points.shape[:-1], bool), np.ptp(mesh.extent, axis=0)
    for name, place in face.fixed:
        found &= np.abs(points[..., space.index(name)] - place) <= _ROUNDING * spans[space.index(name)]
    return found


def facets_on(face: Face, mesh: Mesh, space: Sequence[str]) -> np.ndarray:
    corners = mesh.topology.facets
    facets = mesh.boundaries.get(face.shape, mesh.outer_facets) if face.shape else np.arange(corners.shape[1])
    return facets[is_at(face, mesh.topology.p.T[corners[:, facets]], mesh, space).all(0)]


@dataclass(frozen=True, eq=False)
class _Outline:
    mesh: Mesh
    facets: np.ndarray

    @cached_property
    def _ends(self) -> Floats:
        return np.cumsum([0, *self.mesh.facet_middles(self.facets).measures[:, 0]])

    @property
    def perimeter(self) -> float:
        """For a surface, a length that gives it as many points."""
        return float(self._ends[-1] / np.ptp(self.mesh.extent, axis=0).mean() ** (self.mesh.dimension - 2))

    def outline(self, share: Floats) -> tuple[Floats, Floats]:
        position = np.interp(share * self._ends[-1], self._ends, np.arange(len(self._ends)))
        along = np.column_stack([position % 1, np.arange(len(share)) * 0.6180339887 % 1])
        if self.mesh.refdom.brefdom.nnodes == 3:
            along = np.where(along.sum(1, keepdims=True) > 1, 1 - along, along)
        found = self.mesh.on_facets(self.facets[position.astype(int) % len(self.facets)], along[:, None])
        return found.points[:, 0], found.normals[:, 0]
