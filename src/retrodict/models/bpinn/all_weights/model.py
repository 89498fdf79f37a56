"""The B-PINN of Yang, Meng and Karniadakis (2021), in which a sampler moves every weight."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from retrodict.errors import ProblemError
from retrodict.inference.model import Prepared, Scope
from retrodict.likelihood.signature import Forward, Probe
from retrodict.models.bpinn.all_weights.fit import NETWORK, AllWeightsFit, bound
from retrodict.models.bpinn.shared.model import NetworkModel
from retrodict.models.bpinn.shared.task import Task
from retrodict.problem.dataset import label_of
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State


@dataclass(frozen=True, kw_only=True, eq=False)
class AllWeights(NetworkModel):
    def train(self, task: Task, scope: Scope, context: Context) -> Prepared:
        return AllWeightsFit.trained(task, context).prepared()

    def bind(self, probes: Sequence[Probe], scope: Scope, state: State, context: Context) -> Forward:
        self.check(probes)
        if not state:
            raise ProblemError(
                'With weights = "all" the state is known only after a fit. Leave that key out of [pinn] for this.'
            )
        task = replace(self.task(scope), table=state["solves"])
        for probe in probes:
            if (is_new := task.experiments_of(probe) >= task.num_experiments).any():
                asked = ", ".join(f"{name} = {label_of(probe.points[name][is_new.argmax()])}" for name in task.table)
                raise ProblemError(
                    f"{probe.place}: the network was not trained for {asked}. Ask for a fitted experiment."
                )
        return bound(task, NETWORK.load(state["network"]), probes)
