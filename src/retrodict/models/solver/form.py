"""Equations rewritten for solving: first order in time, and in space as differences of fluxes."""

from collections.abc import Sequence
from typing import cast

from retrodict.errors import ProblemError
from retrodict.language.algebra import call, differentiate, expand_derivatives
from retrodict.language.printer import show
from retrodict.language.tree import ZERO, Apply, Call, Name, Node, applications, substitute, walk
from retrodict.models.equations.statements import Statement
from retrodict.models.equations.system import System
from retrodict.models.solver.isolation import Unsolvable, filled, isolate


class Form:
    """With `time`, each of `components` changes at its `rate`. Without, they are the states, and the rates vanish.

    Every other coordinate is an axis of the mesh. A derivative along one stands in the rates as a `Name`, and
    `fluxes[axis]` gives the expression that it is the derivative of.
    """

    def __init__(self, system: System, time: str | None) -> None:
        self.system, self.time = system, time
        self.clock = Name(time or "no:time")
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
        for axis, fluxes in self.fluxes.items():
            self.check_fits_mesh(list(fluxes.values()), f"a derivative in {axis}")
        for jump in system.jumps:
            if jump.target not in self.components or not set(system.uses(jump.amount)) <= set(self.components):
                raise Unsolvable(f"{jump.line} uses a quantity that the equations themselves determine")

    def uses(self, *roots: Node) -> list[Apply]:
        return applications(roots, self.names)

    def order(self, use: Apply, coordinate: str | None) -> int:
        return use.orders[self.system.coordinates.index(coordinate)] if coordinate else 0

    def derivative(self, name: str, coordinate: str | None, order: int = 1) -> Apply:
        return self.system.state(name, [order * (other == coordinate) for other in self.system.coordinates])

    def check_fits_mesh(self, roots: Sequence[Node], what: str) -> None:
        """Fluxes and conditions on the sides may hold the states and their first derivatives in space."""
        for use in self.uses(*roots):
            if self.order(use, self.time) or sum(use.orders) > 1 or self.system.state(use.name) in self.explicit:
                limit = "second order in space, with no time derivative inside one in space or on a side"
                raise Unsolvable(f"{what} holds {show(use)}, and the mesh serves evolving states up to {limit}")

    def reduced(self, root: Node) -> Node:
        """The tree in components alone."""
        return filled(root, self.explicit)

    def in_time(self, name: str, order: int) -> Node:
        """A state's time derivative of any order, in components."""
        tree = self.reduced(self.system.state(name))
        for _ in range(order):
            if any(set(walk(tree)) & set(fluxes) for fluxes in self.fluxes.values()):
                raise ProblemError(
                    f"The solver gives time derivatives of {name} only up to the order in its equation. "
                    'Ask for a lower one, or set method = "pinn".'
                )
            tree = self.reduced(differentiate(tree, self.clock))
        return tree

    def _conservative(self, equation: Statement) -> Node:
        """The outermost derivatives in space are not expanded, so that a flux stays whole across a step."""

        def is_derivative(node: Node) -> bool:
            return isinstance(node, Call) and node.function == "d"

        outermost = filter(is_derivative, walk(equation.stated, stop=is_derivative))
        tree = substitute(equation.stated, {node: self._whole(node, equation.line) for node in outermost})
        slopes: dict[Node, Node] = {}
        for use in self.uses(tree):
            if axis := next((axis for axis in self.axes if self.order(use, axis)), None):
                orders = [n - (name == axis) for n, name in zip(use.orders, self.system.coordinates, strict=True)]
                slopes[use] = self._slope_of(self.system.state(use.name, orders), axis)
        return substitute(tree, slopes)

    def _whole(self, derivative: Node, line: str) -> Node:
        inner, coordinate = derivative.children[0], cast(Name, derivative.children[1]).name
        has_step = self.system.hides_step(derivative)
        if self.system.hides_step(inner) or (has_step and coordinate == self.time and self.axes):
            raise Unsolvable(f"{line} differentiates a step in a way that has no conservative form")
        flux = expand_derivatives(inner)
        if coordinate != self.time and (has_step or self.uses(flux)):
            return self._slope_of(flux, coordinate)
        if not has_step:
            return expand_derivatives(derivative)
        self.names.append(name := f"({show(inner)})")
        self._ties.append(call("-", self.system.state(name), flux))
        return self.derivative(name, self.time)

    def _slope_of(self, flux: Node, axis: str) -> Node:
        fluxes = self.fluxes[axis]
        name = next((name for name, known in fluxes.items() if known is flux), Name(f"slope:{axis}:{len(fluxes)}"))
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

    def flux_through(self, rate: Node, axis: str) -> Node:
        """What must not jump at a layer's edge for `rate` to stay finite there; zero if it has no such fluxes."""
        held = set(walk(rate))
        parts = {name: flux for name, flux in self.fluxes[axis].items() if name in held}
        parts = {
            name: flux
            for name, flux in parts.items()
            if any(self.order(use, axis) for use in self.uses(flux)) or self.system.steps([flux], axis)
        }
        if len(parts) == 1:
            return next(iter(parts.values()))
        total: Node = ZERO
        for name, flux in parts.items():
            total = call("+", total, call("*", differentiate(rate, name), flux))
        return total
