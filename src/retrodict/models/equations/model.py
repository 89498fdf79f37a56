"""What the solver and the B-PINNs have in common as models."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from retrodict.errors import ProblemError, located
from retrodict.inference.model import Model
from retrodict.language.arrays import Floats
from retrodict.language.indexing import check_indices, just_inside
from retrodict.language.resolver import PART
from retrodict.language.tree import Node, applications, names_in
from retrodict.likelihood.signature import Probe, distinct_points
from retrodict.models.equations.system import System
from retrodict.priors.prior import Lookup
from retrodict.problem.dataset import label_of
from retrodict.runtime.serialisation import State


@dataclass(frozen=True, kw_only=True, eq=False)
class EquationModel(Model):
    system: System

    def terms(self) -> list[Node]:
        return [self.signature.with_every_condition(equation.residual) for equation in self.system.equations]

    def lookups(self) -> Mapping[str, Lookup]:
        file = self.system.mesh_file
        return {PART: Lookup(self.system.geometry.space, file.part_at)} if file else {}

    def mesh(self, most_vertices: int) -> Any:
        return self.system.mesh_file and self.system.mesh_file.mesh.refined_to(most_vertices)

    def identity(self) -> State:
        return {"mesh": self.system.mesh_file.contents} if self.system.mesh_file else {}

    def contains(self, points: Floats) -> np.ndarray:
        return self.system.geometry.contains(points)

    def check(self, probes: Sequence[Probe]) -> None:
        """Refuse points outside the domain."""
        geometry = self.system.geometry
        self._check_indices(probes)
        for probe in probes:
            if any(probe.orders[len(geometry.domain) :]):
                raise ProblemError(f"{probe.place}: {probe.output} can be differentiated only in its coordinates.")
            if not (inside := geometry.contains(points := self.system.points(probe))).all():
                index = int(np.argmin(inside))
                place = ", ".join(f"{name} = {x:g}" for name, x in zip(geometry.domain, points[index], strict=True))
                ranges = ", ".join(f"{name} from {a:g} to {b:g}" for name, (a, b) in geometry.domain.items())
                if self.system.mesh_file:
                    raise ProblemError(
                        f"{probe.locate(index)}: {place} is outside the mesh, which lies within {ranges}. Check the "
                        "units of both, or leave the point out."
                    )
                raise ProblemError(
                    f"{probe.locate(index)}: {place} is outside the {'region' if geometry.region else 'domain'} "
                    f"({ranges}). Widen [model] domain, or leave the point out."
                )

    def _check_indices(self, probes: Sequence[Probe]) -> None:
        """Those of arrays in the equations, in each experiment and at a grid of points just inside the domain."""
        system, shapes = self.system, self.system.resolver.shapes
        if not (uses := applications(system.roots, shapes)):
            return
        axes = [just_inside(np.linspace(*ends, 9), *ends) for ends in system.geometry.domain.values()]
        points = np.array(list(itertools.product(*axes)))
        points = points[self.contains(points)]
        solves = distinct_points(probes, system.columns)[0] if probes else {}
        columns = {name: np.repeat(x, len(points)) for name, x in solves.items()}
        count = max(map(len, solves.values()), default=1)
        columns |= dict(zip(system.coordinates, np.tile(points.T, count), strict=True))
        used = [name for name in names_in(*uses) if name in columns]
        with located("[model] equations"):
            check_indices(
                uses,
                shapes,
                columns,
                lambda row: " at " + ", ".join(f"{n} = {label_of(columns[n][row])}" for n in used),
            )
