"""The default B-PINN as a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator

from retrodict.inference.model import Prepared, Scope
from retrodict.likelihood.signature import Forward, Probe, distinct_points
from retrodict.models.bpinn.last_layer.fit import LastLayerFit
from retrodict.models.bpinn.last_layer.formulation import Formulation
from retrodict.models.bpinn.last_layer.prediction import bound
from retrodict.models.bpinn.last_layer.task import Task
from retrodict.models.bpinn.last_layer.trainer import Trainer
from retrodict.models.bpinn.last_layer.training import as_plain, train
from retrodict.models.bpinn.shared.model import NetworkModel
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State


@dataclass(frozen=True, kw_only=True, eq=False)
class LastLayer(NetworkModel):
    """Collocation on B-splines, or on a stated network's hidden units, with the output weights integrated out."""

    formulation: Formulation = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "formulation", Formulation(self.system, self.settings))

    def task(self, scope: Scope) -> Task:
        experiments = distinct_points(scope.likelihood.probes, self.system.columns)[0]
        return Task(self.formulation, scope.prior, scope.likelihood, experiments, self.signature)

    def prepare(self, scope: Scope, state: State, context: Context) -> Prepared:
        self.check(scope.likelihood.probes)
        self.refuse_nonlinear_rest()
        task = self.task(scope)

        def trained(_: Generator) -> State:
            trainer = Trainer(task, scope.prior.start(), progress=context.progress)
            return as_plain(train(trainer), trainer.losses)

        with np.errstate(all="ignore"):
            return LastLayerFit(task, scope, context, context.once("network", trained)).prepared()

    def bind(self, probes: Sequence[Probe], scope: Scope, state: State, context: Context) -> Forward:
        self.check(probes)
        return bound(self.task(scope), probes, scope, state, context)
