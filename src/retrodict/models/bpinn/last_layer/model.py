"""The default B-PINN as a model."""

from collections.abc import Sequence
from dataclasses import dataclass

from numpy.random import Generator

from retrodict.inference.model import Prepared, Scope
from retrodict.likelihood.signature import Forward, Probe
from retrodict.models.bpinn.last_layer import storage
from retrodict.models.bpinn.last_layer.fit import LastLayerFit
from retrodict.models.bpinn.last_layer.prediction import bound
from retrodict.models.bpinn.last_layer.trainer import Trainer
from retrodict.models.bpinn.last_layer.training import train
from retrodict.models.bpinn.shared.model import NetworkModel
from retrodict.models.bpinn.shared.task import Task
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State


@dataclass(frozen=True, kw_only=True, eq=False)
class LastLayer(NetworkModel):
    """Collocation on B-splines, or on a stated network's hidden units, with the output weights integrated out."""

    def train(self, task: Task, scope: Scope, context: Context) -> Prepared:
        def trained(_: Generator) -> State:
            trainer = Trainer(task, scope.prior.start(), progress=context.progress)
            return storage.dump(train(trainer), trainer.losses)

        return LastLayerFit(task, scope, context, context.once("network", trained)).prepared()

    def bind(self, probes: Sequence[Probe], scope: Scope, state: State, context: Context) -> Forward:
        self.check(probes)
        return bound(self.task(scope), probes, scope, state, context)
