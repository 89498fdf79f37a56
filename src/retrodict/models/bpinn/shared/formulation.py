"""The system as a network sees it: each state written in the network's raw outputs, with its ansatz and jumps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.algebra import call, differentiate, is_affine
from retrodict.language.program import Program
from retrodict.language.tree import Apply, Name, Node, Number, substitute
from retrodict.likelihood.signature import Probe
from retrodict.models.bpinn.shared.jets import Orders, axes_of
from retrodict.models.bpinn.shared.settings import PinnSettings
from retrodict.models.equations.geometry import Face
from retrodict.models.equations.statements import TimedJump
from retrodict.models.equations.system import System
from retrodict.models.solver.model import Solver
from retrodict.models.solver.shared.form import Unsolvable


class Channel(NamedTuple):
    """One derivative of one of the network's raw outputs."""

    state: int
    orders: Orders


@dataclass(frozen=True, eq=False)
class Formulas:
    """Expressions in which a state's name stands for its raw output. Their programs take an array for each use."""

    nodes: Sequence[Node]
    uses: list[Apply]
    channels: Sequence[Channel]
    """One for each use."""

    @cached_property
    def is_affine(self) -> bool:
        return all(is_affine(node, self.uses) for node in self.nodes)

    @cached_property
    def program(self) -> Program:
        return Program(self.nodes, given=self.uses)

    @cached_property
    def program_with_partials(self) -> Program:
        """The first expression, then its partial derivative in each use."""
        return Program([self.nodes[0], *(differentiate(self.nodes[0], use) for use in self.uses)], given=self.uses)


class Formulation:
    def __init__(self, system: System, settings: PinnSettings) -> None:
        self.system, self.settings, self.geometry = system, settings, system.geometry
        self.ansatz = settings.ansatz_trees(system)
        self._refuse_unrepresentable()
        self.residuals = {
            statement: self.formulas([statement.residual], before_jumps=bool(statement.faces))
            for statement in (*system.equations, *system.conditions)
        }
        self.is_affine = all(residual.is_affine for residual in self.residuals.values())
        self.highest_orders = np.zeros((len(system.states), len(system.coordinates)), int)
        """(state, coordinate): the highest derivative in the interior equations."""
        for use in system.uses(*(equation.residual for equation in system.equations)):
            np.maximum.at(self.highest_orders, system.states.index(use.name), use.orders)

    def formulas(self, nodes: Sequence[Node], before_jumps: bool = False) -> Formulas:
        """With `before_jumps`, a jump has not yet been made at its own time, as an initial condition needs."""
        system = self.system
        raw = [substitute(node, {use: self._raw(use, before_jumps) for use in system.uses(node)}) for node in nodes]
        uses = system.uses(*raw)
        channels = [Channel(system.states.index(use.name), use.orders[: len(system.coordinates)]) for use in uses]
        return Formulas(raw, uses, channels)

    def state_of(self, probe: Probe) -> Apply:
        return self.system.state(probe.output, probe.orders[: len(self.system.coordinates)])

    @cached_property
    def evolving_states(self) -> list[int]:
        """Those that the equations differentiate in time."""
        is_time = [name == self.geometry.time for name in self.geometry.coordinates]
        return np.flatnonzero(self.highest_orders @ is_time).tolist()

    @property
    def may_settle_state(self) -> bool:
        """Whether the state might be taken as the solution of the equations, with nothing left to the readings."""
        settings = self.settings
        is_soft = settings.residual_sd or settings.points or settings.physics == "penalty"
        return not is_soft and self.has_enough_conditions

    @cached_property
    def has_enough_conditions(self) -> bool:
        """By counting. That is needed for the equations to settle the state, but does not prove it."""
        system, geometry = self.system, self.geometry
        faces = [face for condition in system.conditions for face in condition.faces]
        orders = dict(zip(geometry.coordinates, self.highest_orders.sum(axis=0).tolist(), strict=True))
        held = {use.name for use in system.uses(*(condition.residual for condition in system.conditions))}
        is_started = geometry.time in geometry.periodic or all(system.states[i] in held for i in self.evolving_states)
        if len(system.equations) < len(system.states) or not is_started:
            return False
        if len(orders) == 1:
            return bool(geometry.periodic) or len(faces) >= sum(orders.values())
        on_outline = -(-max(orders[x] for x in geometry.space) // 2)
        if system.mesh_file:  # Its named boundaries overlap one another, and the sides of its box.
            time = geometry.time or ""
            has_start = len(system.conditions_on(time, -1)) >= orders.get(time, 0)
            return has_start and system.mesh_file.least_covered(faces) >= on_outline
        needs = [([Face(shape=name)], on_outline) for name in geometry.shapes]
        for name in [name for name in orders if name not in geometry.periodic]:
            ends, order = [Face(((name, end),)) for end in geometry.domain[name]], orders[name]
            both_ends = [(ends, order), (ends[:1], order // 2), (ends[1:], order // 2)]
            needs += [(ends[:1], order)] if name == geometry.time else both_ends
        return all(sum(map(faces.count, part)) >= count for part, count in needs if all(map(geometry.size, part)))

    @cached_property
    def solver(self) -> Solver | None:
        """For the same equations, if one applies."""
        try:
            return Solver.of(self.system)
        except Unsolvable:
            return None

    @property
    def solver_advice(self) -> str:
        """A sentence to end a message with, or nothing where the solver would refuse the problem."""
        return ' The solver also takes these equations: set method = "solver".' if self.solver else ""

    def refuse_nonlinear_rest(self) -> None:
        """A network would settle on any root of the equations, stable or not."""
        system, time = self.system, self.geometry.time
        if not time or all(self.residuals[equation].is_affine for equation in system.equations):
            return
        axis = system.coordinates.index(time)
        for condition in system.conditions_on(time, -1):
            for use in system.uses(condition.residual):
                if use.orders[axis] >= self.highest_orders[system.states.index(use.name), axis] > 0:
                    raise ProblemError(
                        f"{condition.line}: nonlinear equations may have several steady states, and a B-PINN cannot "
                        "tell which is stable. State the initial value, or start the domain early enough for the "
                        "state to come to rest."
                    )

    def _refuse_unrepresentable(self) -> None:
        system, settings = self.system, self.settings
        if settings.weights == "last" and settings.fixes_network and self.geometry.periodic:
            raise ProblemError(
                "A network that [pinn] fixes cannot be periodic. Leave out layers, activation and weight_sd."
            )
        for statement in (*system.equations, *system.conditions):
            if statement.hides_step:
                raise ProblemError(
                    f"{statement.line} holds a step inside d(...). That puts a kink in the state, which a smooth "
                    f"network cannot have. Smooth the step, as with tanh((x - 1)/0.01).{self.solver_advice}"
                )
        for jump in system.jumps:
            if settings.weights == "all":
                raise ProblemError(
                    f"{jump.line}: a network is smooth and cannot jump. "
                    f"Give each smooth piece a state of its own.{self.solver_advice}"
                )
            if system.uses(jump.amount):
                raise ProblemError(
                    f"{jump.line}: the B-PINN takes no jump that uses a state. Give its amount as an unknown."
                    f"{self.solver_advice}"
                )

    def _raw(self, use: Apply, before_jumps: bool) -> Node:
        """An equation takes a state at the coordinates; a reading at any place, and in any experiment."""
        names: list[Node] = [Name(name) for name in (*self.system.coordinates, *self.system.columns)[: len(use.args)]]
        net = Apply(use.name, tuple(names), (0,) * len(names))
        node = substitute(self.ansatz.get(use.name, net), {self.system.state(use.name): net})
        for jump in self.system.jumps:
            if jump.target.name == use.name:
                node = call("+", node, self._step(jump, before_jumps))
        node = reduce(differentiate, (names[axis] for axis in axes_of(use.orders)), node)
        return substitute(node, dict(zip(names, use.args, strict=True)))

    def _step(self, jump: TimedJump, before_jumps: bool) -> Node:
        """The jump itself, which leaves the network a continuous remainder."""
        time, order = Name(str(self.geometry.time)), sum(jump.target.orders)
        shape = call("/", call("^", call("-", time, jump.when), Number(float(order))), Number(math.factorial(order)))
        made = call(">" if before_jumps else ">=", time, jump.when)
        return call("*", call("*", substitute(jump.amount, {time: jump.when}), made), shape)
