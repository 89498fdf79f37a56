"""What the solver and the B-PINNs have in common as models."""

from collections.abc import Sequence

import numpy as np

from retrodict.core.model import Model, Probe, distinct_points
from retrodict.core.problem import Problem
from retrodict.errors import ProblemError
from retrodict.language.algebra import is_affine
from retrodict.language.arrays import Floats
from retrodict.language.tree import Node
from retrodict.models.equations.system import System


class EquationModel(Model):
    """Its outputs are the states, and its conditions are the coordinates and then the system's columns."""

    def __init__(self, problem: Problem) -> None:
        self.system = system = System(problem)
        self.outputs, self.conditions = system.states, (*system.coordinates, *system.columns)
        self.parameters, self.text_conditions = system.parameters, system.text_columns
        self.domain, self.experiments = system.geometry.domain, system.experiments

    def contains(self, points: Floats) -> np.ndarray:
        return self.system.geometry.contains(points)

    def residuals(self) -> dict[str, Node]:
        return {equation.text: equation.residual for equation in self.system.equations}

    def points(self, probe: Probe) -> Floats:
        """(point, coordinate)."""
        return np.column_stack([np.asarray(probe.points[name], float) for name in self.system.coordinates])

    def orders(self, probe: Probe) -> tuple[int, ...]:
        """How often the probe is differentiated in each coordinate."""
        return probe.orders[: len(self.system.coordinates)]

    def solves(self, probes: Sequence[Probe]) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
        """The system's columns, with a row for each solve that the probes need, and the solve of each probe's points.

        A system without columns has one solve, number 0.
        """
        return distinct_points(probes, self.system.columns)

    def check(self, probes: Sequence[Probe]) -> None:
        """Refuse points outside the domain. `at` calls it first."""
        geometry = self.system.geometry
        for probe in probes:
            if any(probe.orders[len(geometry.domain) :]):
                raise ProblemError(f"{probe.place}: {probe.output} can be differentiated only in its coordinates.")
            if not (inside := geometry.contains(points := self.points(probe))).all():
                index = int(np.argmin(inside))
                place = ", ".join(f"{name} = {x:g}" for name, x in zip(geometry.domain, points[index], strict=True))
                ranges = ", ".join(f"{name} from {a:g} to {b:g}" for name, (a, b) in geometry.domain.items())
                raise ProblemError(
                    f"{probe.locate(index)}: {place} is outside the {'region' if geometry.region else 'domain'} "
                    f"({ranges}). Widen [model] domain, or leave the point out."
                )

    def refuse_nonlinear_rest(self) -> None:
        """For a network, which would settle on any root of the equations, stable or not."""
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
