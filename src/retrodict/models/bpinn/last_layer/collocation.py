"""The residuals of the equations and conditions at their points, scaled so that no loss weight need be chosen."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.language.program import Program
from retrodict.models.bpinn.last_layer.corners import corner_factors
from retrodict.models.bpinn.last_layer.design import Design
from retrodict.models.bpinn.last_layer.formulation import Formulas
from retrodict.models.bpinn.last_layer.network import Channel, Network
from retrodict.models.bpinn.last_layer.points import face_points, interior_points, is_inside
from retrodict.models.bpinn.last_layer.splines import SplineLayer
from retrodict.models.bpinn.last_layer.task import Sites, Task
from retrodict.models.equations.statements import Statement
from retrodict.numerics.points import lattice
from retrodict.priors.prior import Prior, Values


class Evaluator:
    """Formulas at fixed sites. Results are (..., point), with the leading axes of the values and the channels."""

    def __init__(self, formulas: Formulas, sites: Sites, network: Network, prior: Prior) -> None:
        self.formulas, self.sites, self.prior = formulas, sites, prior
        self.design = Design(network, formulas.channels, sites.points, sites.experiments)

    def __call__(self, values: Values, channels: Floats) -> list[Floats]:
        return self._run(self.formulas.program, values, channels)

    def with_slopes(self, values: Values, channels: Floats) -> tuple[Floats, Floats]:
        """The first formula, and its slopes as (draw, channel, point)."""
        first, *slopes = self._run(self.formulas.program_with_slopes, values, channels)
        return first, np.stack(np.broadcast_arrays(first, *slopes)[1:], axis=1)

    def _run(self, program: Program, values: Values, channels: Floats) -> list[Floats]:
        return self.prior.evaluate(program, values, self.sites.columns, list(np.moveaxis(channels, -2, 0)))


@dataclass(frozen=True, eq=False)
class Term:
    """One line's residuals, in units of their sd."""

    evaluator: Evaluator
    factors: Floats
    emphasis: Floats | float
    """The part of `factors` that is owed to corners of the region."""
    is_stated: bool
    """Whether the user gave the sd. Otherwise the residuals are still to be divided by the one that is chosen."""

    @property
    def design(self) -> Design:
        return self.evaluator.design

    def residuals(self, values: Values, weights: Floats, sd: float) -> Floats:
        return self.evaluator(values, self.design.values(weights))[0] * self._divided(sd)

    def linearise(self, values: Values, weights: Floats, sd: float) -> tuple[Floats, Floats]:
        residuals, slopes = self.evaluator.with_slopes(values, self.design.values(weights))
        return residuals * self._divided(sd), slopes * self._divided(sd)

    def _divided(self, sd: float) -> Floats:
        return self.factors if self.is_stated else self.factors / sd


@dataclass(frozen=True, eq=False)
class Collocation:
    task: Task
    network: Network
    z: Floats
    weights: Floats
    """With `z`, where the residuals' scales are measured. They then stay fixed, whatever the parameters."""
    num_points: int | None
    """Of evenly spread interior points. None puts points in every cell of the layer."""

    @cached_property
    def terms(self) -> list[Term]:
        return [self._term(statement, law) for statement, law in self.task.formulation.laws.items()]

    @cached_property
    def interior(self) -> Sites:
        geometry, layer = self.task.formulation.geometry, self.network.layer
        if self.num_points is None and isinstance(layer, SplineLayer):
            return self.task.everywhere(interior_points(geometry, layer))
        return self.task.everywhere(geometry.interior(self.num_points or 0))

    @cached_property
    def sample(self) -> Sites:
        """A few points that see the whole state, fronts included."""
        geometry, layer = self.task.formulation.geometry, self.network.layer
        centres = [lattice([axis.centres for axis in layer.axes])] if isinstance(layer, SplineLayer) else []
        points = np.concatenate([*centres, geometry.interior(4 ** len(geometry.domain) + 12)])
        return self.task.everywhere(points[is_inside(geometry, points)])

    @cached_property
    def num_entries(self) -> int:
        """How many numbers one draw's linearisation holds: a measure of both memory and time."""
        return self.network.size * self.network.band_width + sum(term.design.num_entries for term in self.terms)

    def cell_errors(self, values: Values, weights: Floats) -> Floats:
        """For each interior point, the equations' residual in its cell as a share of the state's scale."""
        squares = np.zeros(len(self.interior.points))
        for term in self.terms:
            if term.evaluator.sites is self.interior:
                cells = term.design.cells
                squares += np.bincount(cells, (term.residuals(values, weights[None], 1.0)[0] / term.emphasis) ** 2)[
                    cells
                ]
        return np.sqrt(squares)

    def length(self, steps: Floats) -> Floats:
        """How far steps in the weights move the state that they move most, as an rms fraction of its scale."""
        return self.lengths_by_state(steps).max(axis=1)

    def lengths_by_state(self, steps: Floats) -> Floats:
        return np.sqrt(np.mean(self._gauge.change(steps) ** 2, axis=2)) / self.network.scales

    @cached_property
    def _gauge(self) -> Design:
        return state_design(self.network, self.sample)

    def _term(self, statement: Statement, law: Formulas) -> Term:
        sites = self.task.everywhere(*self._on(statement)) if statement.faces else self.interior
        evaluator = Evaluator(law, sites, self.network, self.task.prior)
        design, stated = evaluator.design, self.task.formulation.settings.residual_sd
        if stated and not statement.faces:
            return Term(evaluator, np.full(design.num_points, 1 / stated), 1.0, is_stated=True)
        # Divided by its sensitivity to the units, a cell's residual is an error in the state, as a share of its scale.
        _, slopes = evaluator.with_slopes(self.task.prior.values(self.z[None]), design.values(self.weights[None]))
        squares = np.bincount(design.cells, design.sensitivity(slopes[0]))
        usable = np.isfinite(squares) & (squares > 0)
        squares = np.where(usable, squares, squares[usable].max() if usable.any() else 1.0)
        geometry, layer = self.task.formulation.geometry, self.network.layer
        emphasis = corner_factors(geometry, layer, sites.points) if isinstance(layer, SplineLayer) else 1.0
        return Term(evaluator, emphasis / np.sqrt(squares[design.cells]), emphasis, is_stated=False)

    def _on(self, statement: Statement) -> tuple[Floats, Floats]:
        geometry, layer = self.task.formulation.geometry, self.network.layer
        if isinstance(layer, SplineLayer):
            return face_points(geometry, layer, statement.faces)
        return geometry.on(statement.faces, max((self.num_points or 0) // 2, 32))


def state_design(network: Network, sites: Sites) -> Design:
    """The raw outputs themselves."""
    channels = [Channel(state, (0,) * sites.points.shape[1]) for state in range(len(network.scales))]
    return Design(network, channels, sites.points, sites.experiments)
