"""What functions and outside programs have in common as models."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from retrodict.errors import ProblemError
from retrodict.inference.model import Model, Prepared, Scope, Traits
from retrodict.language.arrays import Array, Namespace
from retrodict.likelihood.signature import Forward, Probe
from retrodict.models.simulator.arguments import Plan
from retrodict.models.simulator.cache.witness import check_witness
from retrodict.models.simulator.fit import SimulatorFit
from retrodict.models.simulator.rows.layout import Arrangement
from retrodict.models.simulator.simulator import Simulator
from retrodict.priors.prior import Values, num_draws, take
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

MAX_NUMBERS = 2**24
"""Outputs held at once. A few rows may be asked for within a long table."""


@dataclass(frozen=True, kw_only=True, eq=False)
class SimulatorModel(Model):
    """User code that is run once for each draw, by workers, with its runs stored."""

    simulator: Simulator
    traits: Traits = Traits(runs_user_code=True, answers_anywhere=False)

    @classmethod
    def of(cls, simulator: Simulator) -> "SimulatorModel":
        return cls(signature=simulator.arguments.signature, simulator=simulator)

    def identity(self) -> State:
        return {"code": self.simulator.digest}

    def check(self, probes: Sequence[Probe]) -> None:
        for probe in probes:
            if any(probe.orders):
                raise ProblemError(
                    f"{probe.place}: {probe.output} comes from a simulator, so d(...) cannot differentiate it. "
                    "Have the simulator give the derivative as another output."
                )

    def prepare(self, scope: Scope, state: State, context: Context) -> Prepared:
        self.check(scope.likelihood.probes)
        check_witness(state, self.simulator.pool(context))
        return SimulatorFit(self.simulator, scope, context).prepared()

    def bind(self, probes: Sequence[Probe], scope: Scope, state: State, context: Context) -> Forward:
        self.check(probes)
        simulator = self.simulator
        check_witness(state, simulator.pool(context))
        arrangement = Arrangement(simulator.arguments, simulator.rows, scope, probes)

        def forward(values: Values, xp: Namespace) -> list[Array]:
            comparison = simulator.comparison(probes, scope.prior, values, context, is_posterior=bool(state))
            layout = arrangement.compact() if arrangement.is_plain else arrangement.settle(comparison)
            bench = simulator.bench(Plan(simulator.arguments, probes, scope.prior, layout), context)
            step = max(1, MAX_NUMBERS // bench.plan.needed.size)
            parts = [bench.run(take(values, slice(start, start + step))) for start in range(0, num_draws(values), step)]
            return [np.concatenate(answers) for answers in zip(*parts, strict=True)]

        return forward


def check_settings(outputs: Sequence[str], timeout: float | None) -> None:
    if not outputs or len(set(outputs)) < len(outputs):
        raise ProblemError('[model] outputs must name each output once, as in outputs = ["current", "voltage"].')
    if timeout is not None and not timeout > 0:
        raise ProblemError(f"[model] timeout is {timeout}, but it must be a positive number of seconds.")
