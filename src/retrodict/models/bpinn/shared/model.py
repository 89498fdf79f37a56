"""What the two B-PINNs have in common as models."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from retrodict.errors import Finding
from retrodict.inference.model import Prepared, Review, Scope, Traits
from retrodict.language.arrays import Floats
from retrodict.language.tree import Node, symbols_in
from retrodict.likelihood.signature import distinct_points
from retrodict.models.bpinn.shared.formulation import Formulation
from retrodict.models.bpinn.shared.settings import PinnSettings
from retrodict.models.bpinn.shared.task import Task
from retrodict.models.equations.model import EquationModel
from retrodict.models.equations.system import System
from retrodict.problem.problem import Problem
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State


@dataclass(frozen=True, kw_only=True, eq=False)
class NetworkModel(EquationModel):
    formulation: Formulation

    @classmethod
    def of(cls, system: System, settings: PinnSettings) -> Self:
        formulation = Formulation(system, settings)
        conditioning = ", normalised so that the equations leave the parameters' priors unchanged"
        description = (
            "The state was represented by a Bayesian physics-informed neural network (Yang, Meng and Karniadakis 2021)"
            f"{conditioning if settings.physics == 'conditioned' else ''}."
        )
        return cls(
            signature=system.signature(symbols_in(*formulation.ansatz.values()) & set(system.resolver.parameters)),
            traits=Traits(is_trained=True, method="pinn", description=description),
            system=system,
            formulation=formulation,
        )

    @abstractmethod
    def train(self, task: Task, scope: Scope, context: Context) -> Prepared:
        """Choose a network by deterministic fits, and give the posterior that goes with it."""

    def prepare(self, scope: Scope, state: State, context: Context) -> Prepared:
        self.check(scope.likelihood.probes)
        self.formulation.refuse_nonlinear_rest()
        with np.errstate(all="ignore"):
            return self.train(self.task(scope, context.workers), scope, context)

    def task(self, scope: Scope, num_threads: int = 1) -> Task:
        experiments = distinct_points(scope.likelihood.probes, self.system.columns)[0]
        return Task(self.formulation, scope.prior, scope.likelihood, experiments, self.signature, num_threads)

    def residuals(self) -> dict[str, Node]:
        return {equation.text: equation.residual for equation in self.system.equations}

    def by_other_method(self, problem: Problem) -> Problem:
        return problem.replace(model={**problem.model, "method": "solver"}, pinn={}, engine={})


def review_of(
    task: Task, findings: Sequence[Finding], details: State, estimate: Mapping[str, Floats], losses: Sequence[float]
) -> Review:
    """With what both kinds report: the form of the posterior, and the deterministic fit's `estimate` and `losses`."""
    settings, point_estimate = task.formulation.settings, {name: float(x[0]) for name, x in estimate.items()}
    details = {"weights": settings.weights, "physics": settings.physics, **details, "point_estimate": point_estimate}
    return Review(findings=findings, details=details, record={"loss": np.array(losses)})
