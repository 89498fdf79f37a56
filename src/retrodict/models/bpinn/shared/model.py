"""What the two B-PINNs have in common as models."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from retrodict.errors import ProblemError
from retrodict.inference.model import Traits
from retrodict.language.algebra import is_affine
from retrodict.language.tree import Node, symbols_in
from retrodict.models.bpinn.shared.settings import PinnSettings
from retrodict.models.equations.base import EquationModel
from retrodict.models.equations.system import System
from retrodict.problem.problem import Problem


@dataclass(frozen=True, kw_only=True, eq=False)
class NetworkModel(EquationModel):
    settings: PinnSettings
    ansatz: Mapping[str, Node]

    @classmethod
    def of(cls, system: System, settings: PinnSettings) -> Self:
        ansatz = settings.ansatz_trees(system)
        conditioning = ", normalised so that the equations leave the parameters' priors unchanged"
        description = (
            "The state was represented by a Bayesian physics-informed neural network (Yang, Meng and Karniadakis 2021)"
            f"{conditioning if settings.physics == 'conditioned' else ''}."
        )
        return cls(
            signature=system.signature(symbols_in(*ansatz.values()) & set(system.resolver.parameters)),
            traits=Traits(is_trained=True, method="pinn", description=description),
            system=system,
            settings=settings,
            ansatz=ansatz,
        )

    def residuals(self) -> dict[str, Node]:
        return {equation.text: equation.residual for equation in self.system.equations}

    def by_other_method(self, problem: Problem) -> Problem:
        return problem.replace(model={**problem.model, "method": "solver"}, pinn={}, engine={})

    def refuse_nonlinear_rest(self) -> None:
        """A network would settle on any root of the equations, stable or not."""
        system, time = self.system, self.system.geometry.time
        uses = system.uses(*(equation.residual for equation in system.equations))
        if not time or all(is_affine(equation.residual, uses) for equation in system.equations):
            return
        axis = system.coordinates.index(time)
        for condition in system.conditions:
            for use in (
                system.uses(condition.residual) if (time, -1) in map(system.geometry.side, condition.faces) else ()
            ):
                if use.orders[axis] >= max((u.orders[axis] for u in uses if u.name == use.name), default=0) > 0:
                    raise ProblemError(
                        f"{condition.line}: nonlinear equations may have several steady states, and a B-PINN cannot "
                        "tell which is stable. State the initial value, or start the domain early enough for the "
                        "state to come to rest."
                    )
