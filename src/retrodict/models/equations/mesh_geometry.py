"""A geometry that a mesh file gives, with its named boundaries in place of shapes."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from retrodict.errors import ProblemError, choices, located
from retrodict.language.arrays import Floats
from retrodict.language.tree import Name, Text, walk
from retrodict.models.equations.geometry import NEAR_OUTLINE, PART, Face, Geometry
from retrodict.models.equations.statements import Line
from retrodict.models.meshes.mesh import Mesh
from retrodict.models.meshes.reading import checked_mesh, read_mesh_file
from retrodict.problem.problem import Problem, StoredFile
from retrodict.problem.settings import from_mapping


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
        self.domain = dict(zip("xyz", map(tuple, self.mesh.extent.T.tolist()), strict=False))
        self._time = next(iter(others := problem.model.get("domain", {})), None)
        if len(others) > 1 or self._time in ("x", "y", "z"):
            raise ProblemError("Beside a mesh, [model] domain gives only the time, as in domain = { t = [0, 10] }.")

    def geometry(self, domain: Mapping[str, tuple[float, float]], lines: Sequence[Line]) -> "MeshGeometry":
        """Its mesh keeps only the parts that the lines name, and those must not overlap."""
        parts = {name: self.mesh.parts[name] for line in lines for name in self._parts_in(line)}
        for first, second in itertools.combinations(parts, 2):
            if len(np.intersect1d(parts[first], parts[second])):
                raise ProblemError(f"[model] mesh: the parts {first!r} and {second!r} overlap. Use just one of them.")
        mesh = replace(self.mesh, parts=parts)
        named = {**mesh.boundaries, "boundary": mesh.outer_facets}
        return MeshGeometry(
            domain=domain,
            time=self._time,
            shapes={name: _Outline(mesh, facets) for name, facets in named.items()},
            region=lambda points: mesh.locate(points).cells >= 0,
            mesh=mesh,
        )

    def _parts_in(self, line: Line) -> Iterator[str]:
        for node in walk(*line.nodes):
            if Name(PART) in node.children or (node is Name(PART) and node in line.nodes):
                names = [child.value for child in node.children if isinstance(child, Text)]
                if not names:
                    raise ProblemError(f"{line.label}: compare `part` with a name in quotes, as in part == 'brick'.")
                if names[0] not in self.mesh.parts:
                    hint = choices(names[0], self.mesh.parts) if self.mesh.parts else " It names none."
                    raise ProblemError(f"{line.label}: the mesh has no part {names[0]!r}.{hint}")
                yield names[0]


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
