"""Equations as a model that finite elements solve."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from retrodict.errors import ProblemError
from retrodict.inference.costs import is_worth_emulating
from retrodict.inference.engine import Draws
from retrodict.inference.error import Discrepancy
from retrodict.inference.model import Prepared, Scope, Traits
from retrodict.inference.parts import Predictor, Refinable
from retrodict.inference.target import Target, reported
from retrodict.language.arrays import Floats
from retrodict.models.equations.system import System
from retrodict.models.fem.adjoint import Adjoint
from retrodict.models.fem.backend import MAX_UNKNOWNS, FiniteElements
from retrodict.models.fem.hierarchy import Hierarchy
from retrodict.models.fem.meshing import shaped_mesh
from retrodict.models.fem.variation import Variation
from retrodict.models.fem.weak_form import WeakForm
from retrodict.models.solver.accuracy import finer
from retrodict.models.solver.fit import SolverFit
from retrodict.models.solver.model import Solver
from retrodict.models.solver.shared.form import Unsolvable, check_anchored
from retrodict.numerics.points import lattice
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

_TRAITS = Traits(
    method="solver",
    description="The equations were solved by finite elements (scikit-fem; Gustafsson and McBain 2020), with their "
    "error checked against the noise.",
)
_NUM_CHECKED, _CHECK_SECONDS = 400, 2.0  # Draws at which the effect of the mesh on a field is estimated.
_FIELD_POINTS = 16


@dataclass(frozen=True, kw_only=True, eq=False)
class ElementModel(Solver):
    @classmethod
    def with_degree(cls, system: System, degree: int | None, has_field: bool) -> "ElementModel":
        """Raises Unsolvable where finite elements do not apply. A field is too rough to repay a high degree."""
        form, geometry, file = WeakForm(system), system.geometry, system.mesh_file
        check_anchored(system)
        if geometry.shapes and not geometry.region:
            raise Unsolvable("finite elements need shapes to cut the region")
        highest = 2 if geometry.region else 4
        if degree is None:
            degree = 1 if file and not file.is_refined else 2 if has_field else highest
        elif not 1 <= degree <= highest:
            raise ProblemError(f"[model] elements is {degree}. On this kind of domain, choose from 1 to {highest}.")
        places = [place for condition in form.conditions for face in condition.faces for place in face.fixed]
        breaks = [
            np.unique([*geometry.domain[axis], *(x for name, x in places if name == axis)]) for axis in form.space
        ]
        hierarchy = Hierarchy(form, degree, [Variation(own, 0) for own in breaks])
        size, most = hierarchy.num_nodes(1) * len(system.states), MAX_UNKNOWNS[len(form.space)]
        if size > most:
            raise ProblemError(
                f"[model]: elements of degree {degree} on this mesh have about {size:,.0f} unknowns, past the limit of "
                f"{most:,}. Make a coarser mesh; it is refined as far as the readings need."
            )
        hierarchy.at(1 if hierarchy.is_fixed else 0.125)  # Refuses conditions that do not cover the boundary.
        backend = partial(FiniteElements, form, degree)
        return cls(signature=system.signature(), traits=_TRAITS, system=system, make_backend=backend)

    def mesh(self, most_vertices: int) -> Any:
        geometry = self.system.geometry
        if self.system.mesh_file or not geometry.region:
            return super().mesh(most_vertices)
        spans = (geometry.high - geometry.low)[geometry.plane]
        return shaped_mesh(geometry, 8 * (spans.prod() / most_vertices) ** 0.5, 4)

    def prepare(self, scope: Scope, state: State, context: Context) -> Prepared:
        bind = partial(self.bound, scope=scope, context=context)
        return _ElementFit(bind, bind(scope.likelihood.probes), scope, context).for_noise().prepared()


@dataclass(frozen=True, eq=False)
class _ElementFit(SolverFit):
    @cached_property
    def target(self) -> Target:
        likelihood, backend = self.scope.likelihood, self.solver.backend
        is_slow = is_worth_emulating(self._seconds, len(likelihood.model_axes))
        predictor = Predictor.of(self._forward, likelihood, self.context, seconds=self._seconds, is_slow=is_slow)
        if backend.why_no_gradient:
            predictor = replace(predictor, why_no_gradient=backend.why_no_gradient)
        elif len(self.solver.request.points):
            predictor = replace(predictor, linearised=partial(Adjoint, self.solver, self.refinement), has_adjoint=True)
        refinable = Refinable(self._is_too_coarse, self.earlier)
        return Target(self.scope.prior, likelihood, predictor, start=self.start, refinable=refinable)

    @property
    def _is_exact(self) -> bool:
        """Whether the stated problem is the discrete one."""
        file = self.solver.system.mesh_file
        return bool(file and not file.is_refined and not self.solver.system.geometry.time)

    @cached_property
    def _hides_feature(self) -> bool:
        backend = self.solver.backend
        return (
            isinstance(backend, FiniteElements)
            and not backend.hierarchy.is_fixed
            and backend.hides_feature(self.refinement)
        )

    def for_noise(self) -> SolverFit:
        if self._hides_feature and (wanted := finer(self.solver.backend, self.refinement, np.inf)):
            return replace(self, refinement=wanted).for_noise()
        return super().for_noise()

    def _gaps(self) -> Floats:
        return np.zeros(1) if self._is_exact else super()._gaps()

    def _some(self, draws: Draws, context: Context) -> Floats:
        if not self.scope.prior.num_terms:
            return super()._some(draws, context)
        context.progress("Checking the solver's error", 0, None)
        return draws.some(int(np.clip(_CHECK_SECONDS / max(self._seconds, 1e-9), 48, _NUM_CHECKED)))

    def _errors(self, z: Floats) -> tuple[float, float]:
        if self._is_exact:
            return 0.0, 0.0
        if self._hides_feature:
            return np.inf, 0.0
        shift, bias = super()._errors(z)
        return shift, 0.0 if self.scope.prior.num_terms else bias

    def _shift(self, discrepancy: Discrepancy, z: Floats) -> float:
        """A field has so many directions that a bound over them all would ask for far too fine a mesh.

        So the shift is estimated for what is reported, and for each field's values at some points.
        """
        prior = self.scope.prior
        if not prior.num_terms:
            return super()._shift(discrepancy, z)
        values = prior.values(z)
        watched = [x[:, None] for x in reported(self.target, z, values).values()]
        for name, unknown in prior.unknowns.items():
            if basis := unknown.basis:
                count = round(_FIELD_POINTS ** (1 / len(basis.box)))
                points = lattice([low + (high - low) * (np.arange(count) + 0.5) / count for low, high in basis.box])
                watched.append(prior.declared(values)[name](list(points.T), (0,) * len(basis.box)))
        return discrepancy.shift_of(np.hstack(watched))
