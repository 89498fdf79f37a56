"""Least-squares collocation: each line's residuals at its points, scaled so that no loss weight need be chosen."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer.design import Design
from retrodict.models.bpinn.last_layer.evaluator import Evaluator, state_design
from retrodict.models.bpinn.last_layer.network import Network
from retrodict.models.bpinn.last_layer.points import corner_factors, face_points, interior_points
from retrodict.models.bpinn.last_layer.readings import Readings
from retrodict.models.bpinn.last_layer.splines import SplineLayer
from retrodict.models.bpinn.shared.formulation import Formulas
from retrodict.models.bpinn.shared.task import Sites, Task
from retrodict.models.equations.statements import Statement
from retrodict.numerics.points import lattice
from retrodict.priors.prior import Values


@dataclass(frozen=True, eq=False)
class Term:
    """One line's residuals, in units of their sd."""

    evaluator: Evaluator
    factors: Floats
    of_corners: Floats | float
    """The part of `factors` that is owed to corners of the region."""
    is_stated: bool
    """Whether the user gave the sd. Otherwise the residuals are still to be divided by the one that is chosen."""

    @property
    def design(self) -> Design:
        return self.evaluator.design

    def residuals(self, values: Values, weights: Floats, sd: float) -> Floats:
        return self.evaluator(values, self.design.values(weights))[0] * self.scale(sd)

    def linearise(self, values: Values, weights: Floats, sd: float) -> tuple[Floats, Floats]:
        residuals, partials = self.evaluator.with_partials(values, weights)
        return residuals * self.scale(sd), partials * self.scale(sd)

    def scale(self, sd: float) -> Floats:
        return self.factors if self.is_stated else self.factors / sd


@dataclass(frozen=True, eq=False)
class Collocation:
    """A task, discretised on one network."""

    task: Task
    network: Network
    z: Floats
    weights: Floats
    """With `z`, where the residuals' scales are measured. They then stay fixed, whatever the parameters."""
    num_points: int | None
    """Of evenly spread interior points. None puts points in every cell of the layer."""

    @cached_property
    def terms(self) -> list[Term]:
        return [term for line in self.task.formulation.residuals.items() for term in self._terms(*line)]

    @cached_property
    def readings(self) -> Readings:
        return Readings(self.task, self.network)

    @cached_property
    def interior(self) -> Sites:
        geometry, layer = self.task.formulation.geometry, self.network.layer
        if self.num_points is None and isinstance(layer, SplineLayer):
            return self.task.everywhere(interior_points(geometry, layer))
        return self.task.everywhere(geometry.interior(self.num_points or 0))

    @cached_property
    def sample(self) -> Design:
        """The raw outputs at a few points that see the whole state, fronts included."""
        geometry, layer = self.task.formulation.geometry, self.network.layer
        centres = [lattice([axis.centres for axis in layer.axes])] if isinstance(layer, SplineLayer) else []
        points = np.concatenate([*centres, geometry.interior(4 ** len(geometry.domain) + 12)])
        return state_design(self.network, self.task.everywhere(points[geometry.is_inside(points)]))

    @cached_property
    def num_entries(self) -> int:
        """How many numbers one draw's linearisation holds: a measure of both memory and time."""
        return self.network.size * self.network.band_width + sum(term.design.num_entries for term in self.terms)

    def cell_errors(self, values: Values, weights: Floats) -> Floats:
        """For each interior point, the equations' residual in its cell as a share of the state's scale."""
        squares = np.zeros(len(self.interior.points))
        for term in self.terms:
            if term.evaluator.sites is self.interior:
                errors = term.residuals(values, weights[None], 1.0)[0] / term.of_corners
                squares += np.bincount(term.design.cells, errors**2)[term.design.cells]
        return np.sqrt(squares)

    def length(self, steps: Floats) -> Floats:
        """How far steps in the weights move the state that they move most, as an rms fraction of its scale."""
        return self.lengths_by_state(steps).max(axis=1)

    def lengths_by_state(self, steps: Floats) -> Floats:
        return np.sqrt(np.mean(self.sample.change(steps) ** 2, axis=2)) / self.network.scales

    def _terms(self, statement: Statement, formulas: Formulas) -> list[Term]:
        parts = self._on_faces(statement) if statement.faces else [self.interior]
        evaluators = [Evaluator(formulas, sites, self.network, self.task.prior) for sites in parts]
        if (stated := self.task.formulation.settings.residual_sd) and not statement.faces:
            return [Term(each, np.full(each.design.num_points, 1 / stated), 1.0, is_stated=True) for each in evaluators]
        # Divided by its sensitivity to the units, a cell's residual is an error in the state, as a share of its scale.
        at = self.task.prior.values(self.z[None]), self.weights[None]
        sensitivities = [each.design.sensitivity(each.with_partials(*at)[1][0]) for each in evaluators]
        squares = np.bincount(np.concatenate([each.design.cells for each in evaluators]), np.concatenate(sensitivities))
        usable = np.isfinite(squares) & (squares > 0)
        squares = np.where(usable, squares, squares[usable].max() if usable.any() else 1.0)
        geometry, layer, terms = self.task.formulation.geometry, self.network.layer, []
        for each in evaluators:
            of_corners = corner_factors(geometry, layer, each.sites.points) if isinstance(layer, SplineLayer) else 1.0
            terms.append(Term(each, of_corners / np.sqrt(squares[each.design.cells]), of_corners, is_stated=False))
        return terms

    def _on_faces(self, statement: Statement) -> list[Sites]:
        geometry, faces = self.task.formulation.geometry, statement.faces
        if not isinstance(layer := self.network.layer, SplineLayer):
            return [self.task.spread_over(statement, max((self.num_points or 0) // 2, 32))]
        # Each face of a box is a lattice of its own.
        groups = [faces] if geometry.region or len(layer.axes) == 1 else [[face] for face in faces]
        return [self.task.everywhere(*face_points(geometry, layer, group)) for group in groups]
