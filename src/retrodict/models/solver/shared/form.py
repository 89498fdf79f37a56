"""Equations rewritten for solving: reduced to first order in time, and in conservation form in space."""

import copy
from collections.abc import Sequence
from typing import cast

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.algebra import call, differentiate, expand_derivatives, is_affine, isolate, plug_in
from retrodict.language.arrays import Floats
from retrodict.language.printer import show
from retrodict.language.program import Program
from retrodict.language.tree import Apply, Name, Node, Number, applications, is_call, substitute, walk
from retrodict.models.equations.statements import Statement, normal_name
from retrodict.models.equations.system import System

MAX_SPACE_ORDER = 2  # Of a derivative that is read from a mesh.


class Unsolvable(Exception):
    """The solver does not apply. The message is the reason, as a clause."""


def miscounted(needed: int, given: int, where: str) -> str:
    noun = "condition" if needed == 1 else "conditions"
    return f"the equations need {needed} {noun} {where}, and have {given or 'none'}"


def check_anchored(system: System) -> None:
    uses = system.uses(*(statement.residual for statement in (*system.equations, *system.conditions)))
    for state in system.states:
        if system.state(state) not in uses:
            raise Unsolvable(f"only derivatives of {state} are stated, which leaves its level free")


class Form:
    """With `time`, each of `components` changes at its `rate`. Without, they are the states, and the rates vanish.

    Every other coordinate is an axis of the mesh. A derivative along one stands in the rates as a `Name`, one of the
    `divergences`, and `fluxes[axis]` gives the expression that it is the derivative of.
    """

    def __init__(self, system: System, time: str | None) -> None:
        self.system, self.time = system, time
        self.clock = Name(time or "no:time")
        self.start, self.end = system.geometry.domain[time] if time else (0.0, 0.0)
        self.initial_conditions = system.conditions_on(str(time), -1)
        self.axes = tuple(name for name in system.coordinates if name != time)
        self.fluxes: dict[str, dict[Node, Node]] = {axis: {} for axis in self.axes}
        self.names = list(system.states)
        """The states, and any quantity that is conserved across a step."""
        self._ties: list[Node] = []
        residuals = [self._conservative(equation) for equation in system.equations] + self._ties
        self.components: list[Apply] = [system.state(name) for name in self.names]
        self.explicit: dict[Node, Node] = {}
        """The highest time derivative of each state, or the state itself if it has none, in the components."""
        self.rates = self._first_order(residuals) if time else residuals
        self.seamless = [a for a in self.axes if a in system.geometry.periodic and not self._needs_layers(a)]
        """The axes that have no edges."""
        for axis, fluxes in self.fluxes.items():
            self.check_fits_mesh(list(fluxes.values()), f"a derivative in {axis}")
        for jump in (*system.jumps, *system.triggers):
            amounts = [self.reduced(jump.amount), self.reduced(jump.test)] if jump.test else [jump.amount]
            is_local = set(walk(*amounts)).isdisjoint(name for fluxes in self.fluxes.values() for name in fluxes)
            if not (is_local and {jump.target, *system.uses(*amounts)} <= set(self.components)):
                raise Unsolvable(f"{jump.line} uses a quantity that the equations themselves determine")
        for state in system.dosing.into if system.dosing else ():
            if self.derivative(state, time) not in self.explicit:
                raise Unsolvable(f"doses go into {state}, whose equation is not of first order in {time}")
        self.jump_times = Program([jump.when for jump in system.jumps])
        given = system.uses(*(condition.residual for condition in self.initial_conditions))
        for component in (component for component in self.components if component not in given):
            if history := self.history_of(component):
                line = f"[model] equations (the history of {component.name})"
                self.initial_conditions.append(Statement(line=line, stated=call("-", component, history)))
        self.divergences = [name for fluxes in self.fluxes.values() for name in fluxes]
        self.all_fluxes = [flux for fluxes in self.fluxes.values() for flux in fluxes.values()]

    def uses(self, *roots: Node) -> list[Apply]:
        return applications(roots, self.names)

    def order(self, use: Apply, coordinate: str | None) -> int:
        return use.orders[self.system.coordinates.index(coordinate)] if coordinate else 0

    def derivative(self, name: str, coordinate: str | None, order: int = 1) -> Apply:
        return self.system.state(name, [order * (other == coordinate) for other in self.system.coordinates])

    def history_of(self, component: Apply) -> Node | None:
        """Its value before the start, if that is stated."""
        tree = self.system.histories.get(component.name)
        for _ in range(self.order(component, self.time)):
            tree = tree and differentiate(tree, self.clock)
        return tree

    def with_sources(self, sources: Sequence[tuple[Node, Node]]) -> "Form":
        """A copy in which each of these components, of first order, gains a term in its rate."""
        other = copy.copy(self)
        other.rates, other.explicit = list(self.rates), dict(self.explicit)
        for component, source in sources:
            index = self.components.index(cast(Apply, component))
            other.rates[index] = call("+", other.rates[index], source)
            other.explicit[self.derivative(self.components[index].name, self.time)] = other.rates[index]
        return other

    def time_at(self, points: Floats) -> Floats:
        """Of each point, within the domain. Zero for steady equations."""
        return np.clip(points[:, self.system.coordinates.index(self.time) if self.time else 0], self.start, self.end)

    def is_forced(self) -> bool:
        """Whether time enters other than through the states, and after the start."""
        sides = [condition.residual for condition in self.system.conditions if condition not in self.initial_conditions]
        roots = [*self.rates, *self.all_fluxes, *sides]
        return self.clock in walk(*roots, stop=lambda node: isinstance(node, Apply) and node.name in self.names)

    def is_linear(self) -> bool:
        roots = [*self.rates, *self.all_fluxes, *(condition.residual for condition in self.system.conditions)]
        return all(is_affine(root, [*self.uses(root), *self.divergences]) for root in roots)

    def on_side(self, condition: Statement, axis: str, outward: int) -> Node:
        """The condition's residual where the outward normal is so much along the axis."""
        normal = {normal_name(name): float(outward * (name == axis)) for name in self.system.coordinates}
        return plug_in(condition.residual, {Name(name): Number(part) for name, part in normal.items()})

    def check_fits_mesh(self, roots: Sequence[Node], what: str) -> None:
        """Fluxes and conditions may hold first derivatives in space, and up to third where there are no edges."""
        highest = 3 if len(self.seamless) == len(self.axes) else 1
        for use in self.uses(*roots):
            if self.order(use, self.time) or sum(use.orders) > highest or self.system.state(use.name) in self.explicit:
                limit = "second order in space (fourth if periodic), with no time derivative inside one or on a side"
                raise Unsolvable(f"{what} holds {show(use)}, and the mesh serves evolving states up to {limit}")

    def reduced(self, root: Node) -> Node:
        """The tree in components alone."""
        return plug_in(root, self.explicit)

    def tree_of(self, use: Apply) -> Node:
        """A state or its derivative in components, before any derivative in space is taken."""
        advice = "Ask for a lower one."
        if any(self.order(use, axis) > MAX_SPACE_ORDER for axis in self.axes):
            raise ProblemError(
                f"The solver gives derivatives in space up to order {MAX_SPACE_ORDER}, so not {show(use)}. {advice}"
            )
        tree = self.reduced(self.system.state(use.name))
        for _ in range(self.order(use, self.time)):
            if set(walk(tree)) & set(self.divergences):
                raise ProblemError(
                    f"The solver gives time derivatives of {use.name} only up to the order in its equation. {advice}"
                )
            tree = self.reduced(differentiate(tree, self.clock))
        return tree

    def _needs_layers(self, axis: str) -> bool:
        """Edges serve only up to second order. Above it, steps in the initial values are averaged over cells."""
        system, fluxes = self.system, [flux for own in self.fluxes.values() for flux in own.values()]
        if all(sum(use.orders) <= 1 for use in self.uses(*fluxes)):
            return bool(system.steps(system.roots, axis))
        if steps := system.steps([*self.rates, *fluxes, *(jump.amount for jump in system.jumps)], axis):
            raise Unsolvable(f"above second order in {axis}, only initial values may step, and {show(steps[0])} does")
        return False

    def _conservative(self, equation: Statement) -> Node:
        """The outermost derivatives in space are not expanded, so that a flux stays whole across a step."""
        outermost = [node for node in walk(equation.stated, stop=lambda node: is_call(node, "d")) if is_call(node, "d")]
        tree = substitute(equation.stated, {node: self._whole(node, equation.line) for node in outermost})
        divergences: dict[Node, Node] = {}
        for use in self.uses(tree):
            if axis := next((axis for axis in self.axes if self.order(use, axis)), None):
                orders = [n - (name == axis) for n, name in zip(use.orders, self.system.coordinates, strict=True)]
                divergences[use] = self._divergence(self.system.state(use.name, orders), axis)
        return substitute(tree, divergences)

    def _whole(self, derivative: Node, line: str) -> Node:
        inner, coordinate = derivative.children[0], cast(Name, derivative.children[1]).name
        has_step = self.system.hides_step(derivative)
        if self.system.hides_step(inner) or (has_step and coordinate == self.time and self.axes):
            raise Unsolvable(f"{line} differentiates a step in a way that has no conservative form")
        flux = expand_derivatives(inner)
        if coordinate != self.time and (has_step or self.uses(flux)):
            return self._divergence(flux, coordinate)
        if not has_step:
            return expand_derivatives(derivative)
        self.names.append(name := f"({show(inner)})")
        self._ties.append(call("-", self.system.state(name), flux))
        return self.derivative(name, self.time)

    def _divergence(self, flux: Node, axis: str) -> Node:
        fluxes = self.fluxes[axis]
        name = next((name for name, known in fluxes.items() if known is flux), Name(f"d:{axis}:{len(fluxes)}"))
        fluxes[name] = flux
        return name

    def _first_order(self, residuals: Sequence[Node]) -> list[Node]:
        orders = dict.fromkeys(self.names, 0)
        for use in self.uses(*residuals):
            orders[use.name] = max(orders[use.name], self.order(use, self.time))
        highest = [self.derivative(name, self.time, order) for name, order in orders.items()]
        explicit = isolate(residuals, highest)
        if not explicit or not any(orders.values()):
            raise Unsolvable(f"the equations cannot be rearranged to give {', '.join(map(show, highest))}")
        self.explicit = explicit
        chain = [(name, below) for name, order in orders.items() for below in range(order)]
        self.components = [self.derivative(name, self.time, below) for name, below in chain]
        return [self.reduced(self.derivative(name, self.time, below + 1)) for name, below in chain]
