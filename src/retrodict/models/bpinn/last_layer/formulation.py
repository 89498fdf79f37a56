"""The system as the network sees it: each state written in the network's raw outputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.algebra import call, differentiate, is_affine
from retrodict.language.arrays import Floats
from retrodict.language.program import Program
from retrodict.language.tree import Apply, Name, Node, Number, substitute
from retrodict.models.bpinn.last_layer.network import Channel
from retrodict.models.bpinn.shared.settings import PinnSettings
from retrodict.models.equations.geometry import Face
from retrodict.models.equations.statements import Jump, Statement
from retrodict.models.equations.system import System
from retrodict.numerics.rows import Columns


@dataclass(frozen=True, eq=False)
class Formulas:
    """Expressions in the raw outputs. Their programs are given one array for each channel."""

    nodes: Sequence[Node]
    uses: Sequence[Apply]
    channels: Sequence[Channel]

    @cached_property
    def program(self) -> Program:
        return Program(self.nodes, given=self.uses)

    @cached_property
    def program_with_slopes(self) -> Program:
        """The first expression, then its slope in each channel."""
        return Program([self.nodes[0], *(differentiate(self.nodes[0], use) for use in self.uses)], given=self.uses)


class Formulation:
    def __init__(self, system: System, settings: PinnSettings) -> None:
        self.system, self.settings, self.geometry = system, settings, system.geometry
        self._ansatz = settings.ansatz_trees(system)
        self._check_representable()
        self.laws = {
            statement: self.formulas([statement.residual], before_jumps=bool(statement.faces))
            for statement in (*system.equations, *system.conditions)
        }
        self.is_affine = all(is_affine(law.nodes[0], list(law.uses)) for law in self.laws.values())

    def formulas(self, nodes: Sequence[Node], before_jumps: bool = False) -> Formulas:
        """With `before_jumps`, a jump has not yet been made at its own time, as an initial condition needs."""
        raw = [substitute(n, {use: self._raw(use, before_jumps) for use in self.system.uses(n)}) for n in nodes]
        uses = self.system.uses(*raw)
        return Formulas(raw, uses, [Channel(self.system.states.index(use.name), use.orders) for use in uses])

    def columns(self, points: Floats, experiments: np.ndarray, table: Columns) -> dict[str, np.ndarray]:
        """What expressions may name at the points. `table` has a row for each experiment."""
        named = dict(zip(self.geometry.coordinates, points.T, strict=True))
        return named | {name: column[experiments] for name, column in table.items()}

    @property
    def is_stated(self) -> bool:
        """Whether the user has fixed the hidden layers."""
        return bool(self.settings.layers or self.settings.activation or self.settings.weight_sd)

    @cached_property
    def evolving_states(self) -> list[int]:
        """Those that the equations differentiate in time."""
        uses = self.system.uses(*(equation.residual for equation in self.system.equations))
        moving = {
            use.name
            for use in uses
            if dict(zip(self.geometry.domain, use.orders, strict=True)).get(self.geometry.time or "")
        }
        return [index for index, state in enumerate(self.system.states) if state in moving]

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
        uses = system.uses(*(equation.residual for equation in system.equations))
        faces = [face for condition in system.conditions for face in condition.faces]
        orders = {
            name: sum(max((use.orders[i] for use in uses if use.name == state), default=0) for state in system.states)
            for i, name in enumerate(geometry.coordinates)
        }
        held = {use.name for use in system.uses(*(condition.residual for condition in system.conditions))}
        is_started = geometry.time in geometry.periodic or all(system.states[i] in held for i in self.evolving_states)
        if len(system.equations) < len(system.states) or not is_started:
            return False
        if len(orders) == 1:
            return bool(geometry.periodic) or len(faces) >= sum(orders.values())
        needs = [([Face(shape=name)], -(-max(orders[x] for x in geometry.space) // 2)) for name in geometry.shapes]
        for name in [name for name in orders if name not in geometry.periodic]:
            ends, order = [Face(((name, end),)) for end in geometry.domain[name]], orders[name]
            both_ends = [(ends, order), (ends[:1], order // 2), (ends[1:], order // 2)]
            needs += [(ends[:1], order)] if name == geometry.time else both_ends
        return all(sum(map(faces.count, part)) >= count for part, count in needs if all(map(geometry.size, part)))

    def _raw(self, use: Apply, before_jumps: bool) -> Node:
        node = self._ansatz.get(use.name, self.system.state(use.name))
        for jump in self.system.jumps:
            if jump.target.name == use.name:
                node = call("+", node, self._step(jump, before_jumps))
        for name, order in zip(self.geometry.coordinates, use.orders, strict=True):
            for _ in range(order):
                node = differentiate(node, Name(name))
        return node

    def _step(self, jump: Jump, before_jumps: bool) -> Node:
        """The jump itself, which leaves the network a continuous remainder."""
        time, order = Name(str(self.geometry.time)), sum(jump.target.orders)
        shape = call("/", call("^", call("-", time, jump.when), Number(float(order))), Number(math.factorial(order)))
        made = call(">" if before_jumps else ">=", time, jump.when)
        return call("*", call("*", substitute(jump.amount, {time: jump.when}), made), shape)

    def _check_representable(self) -> None:
        if self.is_stated and self.geometry.periodic:
            raise ProblemError(
                "A network that [pinn] fixes cannot be periodic. Leave out layers, activation and weight_sd."
            )
        statements: list[Statement] = [*self.system.equations, *self.system.conditions]
        for statement in statements:
            if statement.hides_step:
                raise ProblemError(
                    f"{statement.line}: a step inside d(...) puts a kink in the state, which a smooth network cannot "
                    'have. Smooth the step, as with tanh((x - 1)/0.01), or use method = "solver".'
                )
        for jump in self.system.jumps:
            if self.system.uses(jump.amount):
                raise ProblemError(f'{jump.line}: the B-PINN takes no jump that uses a state. Use method = "solver".')
