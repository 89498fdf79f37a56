"""The B-PINN of Yang, Meng and Karniadakis (2021), in which a sampler moves every weight."""

from collections.abc import Sequence
from dataclasses import dataclass

from retrodict.errors import ProblemError
from retrodict.inference.model import Prepared, Scope
from retrodict.likelihood.signature import Forward, Probe, distinct_points
from retrodict.models.bpinn.all_weights.blocks import Builder
from retrodict.models.bpinn.all_weights.fit import NETWORK, AllWeightsFit, bound
from retrodict.models.bpinn.shared.model import NetworkModel
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State


@dataclass(frozen=True, kw_only=True, eq=False)
class AllWeights(NetworkModel):
    def __post_init__(self) -> None:
        remedy = 'Use method = "solver", or give each smooth piece a state of its own.'
        for jump in self.system.jumps:
            raise ProblemError(f"{jump.line}: a network is smooth and cannot jump. {remedy}")
        for statement in (*self.system.equations, *self.system.conditions):
            if statement.hides_step:
                raise ProblemError(f"{statement.line}: a network is smooth, and a d(...) here holds a step. {remedy}")

    def prepare(self, scope: Scope, state: State, context: Context) -> Prepared:
        self.check(scope.likelihood.probes)
        self.refuse_nonlinear_rest()
        builder = Builder(self, distinct_points(scope.likelihood.probes, self.system.columns)[0], scope.prior)
        return AllWeightsFit.trained(builder, scope.likelihood, context).prepared()

    def bind(self, probes: Sequence[Probe], scope: Scope, state: State, context: Context) -> Forward:
        self.check(probes)
        if not state:
            raise ProblemError(
                'With weights = "all" the state is known only after a fit. Leave that key out of [pinn] for this.'
            )
        return bound(Builder(self, state["solves"], scope.prior), NETWORK.load(state["network"]), probes)
