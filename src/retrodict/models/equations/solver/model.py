"""Equations as a model, solved for each draw and experiment."""

from collections.abc import Sequence

from retrodict.core.context import Context
from retrodict.core.model import Forward, Probe
from retrodict.core.plain import State
from retrodict.core.prior import Values, take
from retrodict.core.problem import Problem
from retrodict.core.setup import Setup
from retrodict.core.target import Target
from retrodict.language.arrays import Array, Namespace
from retrodict.models.equations.base import EquationModel
from retrodict.models.equations.solver.accuracy import refine_for_values
from retrodict.models.equations.solver.kinds import planner
from retrodict.models.equations.solver.request import Request
from retrodict.models.equations.solver.shortcut import answer_many
from retrodict.models.equations.solver.target import SolverTarget


class Solver(EquationModel):
    """Raises Unsolvable where no solver applies."""

    method = "solver"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._planner = planner(self.system)
        self.fineness: float | None = None
        """What a fit to data settled on. Until then each answer refines itself."""

    def request(self, probes: Sequence[Probe], setup: Setup) -> Request:
        self.check(probes)
        return Request(self, probes, setup, self._planner)

    def at(self, probes: Sequence[Probe], setup: Setup, context: Context) -> Forward:
        request = self.request(probes, setup)

        def forward(values: Values, xp: Namespace) -> list[Array]:
            if self.fineness is None:
                return request.answer(values, refine_for_values(request, take(values, slice(2)))[0])
            return answer_many(request, values, self.fineness)

        return forward

    def target(self, setup: Setup, context: Context) -> Target:
        return SolverTarget(setup, context, self, self.request(setup.likelihood.probes, setup), 1.0).fit_for_noise()

    def state(self) -> State:
        return {"fineness": self.fineness}

    def restore(self, state: State) -> None:
        self.fineness = state.get("fineness")
