"""Equations as a model, solved for each draw and experiment."""

from collections.abc import Sequence

import numpy as np

from retrodict.core.context import Context
from retrodict.core.model import Forward, Probe
from retrodict.core.plain import State
from retrodict.core.prior import Values, take
from retrodict.core.problem import Problem
from retrodict.core.setup import Setup
from retrodict.core.target import Target
from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.models.equations.base import EquationModel
from retrodict.models.equations.prediction_error import few_draws, survey
from retrodict.models.equations.solver.accuracy import refine_for_prediction, refine_for_values
from retrodict.models.equations.solver.kinds import planner
from retrodict.models.equations.solver.request import Request
from retrodict.models.equations.solver.shortcut import answer_many, num_solved
from retrodict.models.equations.solver.target import SolverTarget


class Solver(EquationModel):
    """Raises Unsolvable where no solver applies."""

    method = "solver"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._planner = planner(self.system)
        self.fineness: float | None = None
        """What a fit to data settled on. Predictions start from it."""

    def request(self, probes: Sequence[Probe], setup: Setup) -> Request:
        self.check(probes)
        return Request(self, probes, setup, self._planner)

    def at(self, probes: Sequence[Probe], setup: Setup, context: Context) -> Forward:
        request = self.request(probes, setup)

        def forward(values: Values, xp: Namespace) -> list[Array]:
            fineness = self.fineness or refine_for_values(request, take(values, slice(2)))[0]
            if not context.is_for_plot:
                fineness = self.refined(probes, setup, values, fineness)[0]
            return answer_many(request, values, fineness)

        return forward

    def refined(
        self, probes: Sequence[Probe], setup: Setup, values: Values, least: float
    ) -> tuple[float, list[Floats], list[Floats]]:
        """The fineness that the probes need, their answers at `few_draws`, and the error that each point can bear."""
        request = self.request([*probes, *survey(probes, self.system.geometry)], setup)
        with np.errstate(all="ignore"):
            return refine_for_prediction(request, probes, few_draws(values), least, num_solved(request, values))

    def target(self, setup: Setup, context: Context) -> Target:
        return SolverTarget(setup, context, self, self.request(setup.likelihood.probes, setup), 1.0).fit_for_noise()

    def state(self) -> State:
        return {"fineness": self.fineness}

    def restore(self, state: State) -> None:
        self.fineness = state.get("fineness")
