"""Equations as integrands: each becomes the integral of f0 v + f1 dv/dx + f2 dv/dy + ..., for every test function v.

An equation is first split into the divergence of a flux and a rest. Integration by parts then leaves the flux through
the boundary, in which the conditions there settle the normal derivatives.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import connected_components

from retrodict.language.algebra import (
    call,
    differentiate,
    dot,
    expand_derivatives,
    is_affine,
    plug_in,
    solved_for,
)
from retrodict.language.resolver import PART
from retrodict.language.tree import (
    ONE,
    ZERO,
    Apply,
    Call,
    Name,
    Node,
    Number,
    is_call,
    names_in,
    substitute,
    symbols_in,
    transform,
    walk,
)
from retrodict.models.equations.geometry import Face
from retrodict.models.equations.statements import Statement, normal_name
from retrodict.models.equations.system import System
from retrodict.models.solver.shared.form import Unsolvable, miscounted

Integrands: TypeAlias = Mapping[tuple[int, int], Node]
"""By the state whose test functions they multiply, and then 0 for the function or 1 + axis for its derivative."""
_MOST_COUPLED = 6  # Conditions whose normal derivatives must be solved for together, by Cramer's rule.


@dataclass(frozen=True, eq=False)
class Condition:
    """One that holds on the `faces`, wherever `test` does."""

    line: str
    faces: tuple[Face, ...]
    test: Node
    residual: Node
    state: int | None
    """That whose value it sets to `value`. None for a condition on a flux."""
    value: Node


class WeakForm:
    """Raises Unsolvable for equations that finite elements do not serve."""

    def __init__(self, system: System) -> None:
        self.system, self.space, self.time = system, system.geometry.space, system.geometry.time
        self._check_kind()
        self.uses_parts = bool(system.mesh_file) and PART in names_in(*system.roots)
        equations = self._paired()
        split = [self._conservative(equation) for equation in equations]
        self.fluxes = [fluxes for fluxes, _ in split]
        self.interior: Integrands = {
            (state, index): node
            for state, (fluxes, rest) in enumerate(split)
            for index, node in enumerate([rest, *(call("neg", flux) for flux in fluxes)])
            if node is not ZERO
        }
        self.diffusing = [i for i, fluxes in enumerate(self.fluxes) if any(map(self._has_gradient, fluxes))]
        """The states that need a condition on every boundary."""
        uses = system.uses(*(equation.residual for equation in equations))
        for use in uses:
            if self._has_gradient(use) and system.states.index(use.name) not in self.diffusing:
                raise Unsolvable(f"finite elements need second derivatives in space, and {use.name} has only first")
        self.time_orders = [max(self.orders(u)[0] for u in uses if u.name == name) for name in system.states]
        if max(self.time_orders) > 2 or (self.time and not max(self.time_orders)):
            raise Unsolvable(f"finite elements need derivatives in {self.time} of first or second order")
        at_start = [c for c in system.conditions if any(self.time in dict(face.fixed) for face in c.faces)]
        self.initial = self._initial_values(at_start)
        """By time order, then by state."""
        self.conditions = [
            part for c in system.conditions if c not in at_start for part in self._conditions(c, c.residual, ONE)
        ]
        roots = [*self.interior.values(), *(condition.residual for condition in self.conditions)]
        self.is_linear = all(is_affine(root, system.uses(root)) for root in roots)
        self.num_inputs = 1 + max(self.orders(use)[0] for use in system.uses(*roots))
        """Each state comes with so many time derivatives, counting itself."""
        if self.num_inputs - 1 > max(self.time_orders):
            raise Unsolvable(f"a condition has a higher derivative in {self.time} than the equations")

    def orders(self, use: Apply) -> tuple[int, int]:
        """The order in time, and 0 for the value or 1 + axis for a first derivative in space."""
        orders = dict(zip(self.system.coordinates, use.orders, strict=True))
        return orders.get(self.time or "", 0), sum((1 + i) * orders[name] for i, name in enumerate(self.space))

    def boundary(self, conditions: Sequence[Condition], normal: Mapping[Node, Node], where: str) -> Integrands:
        """Under all the conditions on some facets. `normal` gives any component that is the same on all of them."""
        fixed = [condition.state for condition in conditions if condition.state is not None]
        free = [state for state in self.diffusing if state not in fixed]
        natural = [condition.residual for condition in conditions if condition.state is None]
        if len(natural) != len(free) or len(set(fixed)) < len(fixed):
            raise Unsolvable(miscounted(len(self.diffusing), len(conditions), where))
        components = [normal.get(name, name) for name in map(Name, map(normal_name, self.space))]
        slopes = {state: Name(f"slope:{state}") for state in free}
        swaps = dict(normal)
        for state, slope in slopes.items():
            gradient = [self._derivative(state, name) for name in self.space]
            for use, own in zip(gradient, components, strict=True):
                shares = [
                    call("-", Number(float(u is use)), call("*", own, n))
                    for u, n in zip(gradient, components, strict=True)
                ]
                swaps[use] = call("+", dot(shares, gradient), call("*", own, slope))
        solved = _solved([plug_in(residual, swaps) for residual in natural], list(slopes.values()))
        if solved is None:
            raise Unsolvable(f"the conditions {where} must be linear in the normal derivatives, and settle each")
        outflows = {state: dot(components, self.fluxes[state]) for state in free}
        if any(self.orders(use)[0] and self._has_gradient(use) for use in self.system.uses(*outflows.values())):
            raise Unsolvable(f"a flux that holds a derivative in {self.time} needs the state's value {where}")
        found = {(state, 0): plug_in(plug_in(outflow, swaps), solved) for state, outflow in outflows.items()}
        return {key: node for key, node in found.items() if node is not ZERO}

    def _check_kind(self) -> None:
        system, count = self.system, len(self.system.equations)
        if count != len(system.states):
            raise Unsolvable(f"it needs one equation for each state, and there are {count}")
        if not 1 <= len(self.space) <= 3 or system.geometry.periodic or system.jumps or system.only_solver:
            raise Unsolvable("finite elements need 1 to 3 coordinates in space, and no periodic side, jump or delay")
        for statement in (*system.equations, *system.conditions):
            if any(self._space_order(use) > 1 + (not statement.faces) for use in system.uses(statement.residual)):
                raise Unsolvable(f"{statement.line} is of too high an order for finite elements")

    def _space_order(self, use: Apply) -> int:
        return sum(use.orders) - self.orders(use)[0]

    def _has_gradient(self, root: Node) -> bool:
        return any(map(self._space_order, self.system.uses(root)))

    def _derivative(self, state: int, *names: str) -> Apply:
        return self.system.state(self.system.states[state], [names.count(name) for name in self.system.coordinates])

    def _paired(self) -> list[Statement]:
        """Each state's own equation: that which a condition on its value replaces."""
        system = self.system
        scores = 1e-3 * np.eye(len(system.states))
        for row, equation in zip(scores.T, system.equations, strict=True):
            for use in system.uses(equation.residual):
                in_time = self.orders(use)[0]
                row[system.states.index(use.name)] += 0.01 + 10 * in_time + (max(use.orders) == 2 and not in_time)
        states, chosen = linear_sum_assignment(scores, maximize=True)
        if (scores[states, chosen] < 0.01).any():
            raise Unsolvable("it needs one equation for each state")
        return [system.equations[index] for index in chosen]

    def _steps_in_space(self, root: Node) -> bool:
        return (self.uses_parts and PART in names_in(root)) or any(
            self.system.steps([root], name) for name in self.space
        )

    def _conservative(self, equation: Statement) -> tuple[list[Node], Node]:
        """The flux along each axis, and the rest."""
        stated, found = transform(equation.stated, self._time_innermost), dict[Node, tuple[Node, str]]()

        def is_divergence(node: Node) -> bool:
            if not (is_call(node, "d") and (axis := names_in(node.args[1])[0]) in self.space):
                return False
            flux = expand_derivatives(node.args[0])
            if self._has_gradient(flux) or self._steps_in_space(flux):
                found[node] = flux, axis
            return node in found

        walk(stated, stop=is_divergence)
        marks: dict[Node, Node] = {node: Name(f"divergence:{index}") for index, node in enumerate(found)}
        marked = substitute(stated, marks)
        is_buried = any(is_call(n, "d") and not set(walk(n)).isdisjoint(marks.values()) for n in walk(marked))
        marked = expand_derivatives(marked)
        if is_buried or not is_affine(marked, marks.values()):
            raise Unsolvable(f"{equation.line} is not linear in its second derivatives")
        factors = [differentiate(marked, mark) for mark in marks.values()]
        rest = plug_in(marked, dict.fromkeys(marks.values(), ZERO))
        varying = {*self.space, PART, *self.system.states}
        powers = [_factorised(factor, varying) for factor in factors]
        # A shared factor, such as 1/r, is divided out. That keeps the matrix symmetric, and lets the factor step.
        if powers and all(own == powers[0][1] for _, own in powers) and not self.system.uses(*powers[0][1]):
            factors = [constant for constant, _ in powers]
            for shared, power in powers[0][1].items():
                rest = call("/", rest, call("^", shared, Number(float(power))))
        fluxes: dict[str, Node] = dict.fromkeys(self.space, ZERO)
        for factor, (flux, axis) in zip(factors, found.values(), strict=True):
            if self._has_gradient(factor) or self._steps_in_space(factor):
                raise Unsolvable(f"{equation.line} has a step or a gradient as a factor of d(...), and not inside it")
            fluxes[axis] = call("+", fluxes[axis], call("*", factor, flux))
            rest = call("-", rest, call("*", differentiate(factor, Name(axis)), flux))
        return list(fluxes.values()), rest

    def _time_innermost(self, node: Node) -> Node:
        match node:
            case Call("d", (Call("d", (inner, Name(axis))), Name(time))) if time == self.time != axis:
                return Call("d", (self._time_innermost(Call("d", (inner, Name(time)))), Name(axis)))
        return node

    def _initial_values(self, conditions: Sequence[Statement]) -> list[dict[int, Node]]:
        system, found = self.system, [dict[int, Node]() for _ in range(max(self.time_orders))]
        for condition in conditions:
            use, *others = system.uses(condition.residual)
            state, order = system.states.index(use.name), self.orders(use)[0]
            value = solved_for(condition.residual, use)
            is_at_start = [*map(system.geometry.side, condition.faces)] == [(self.time, -1)]
            if others or not value or not is_at_start or self._has_gradient(use) or order >= self.time_orders[state]:
                raise Unsolvable(f"{condition.line} does not give an initial value that the equations need")
            found[order][state] = value
        if (given := sum(map(len, found))) != sum(self.time_orders):
            raise Unsolvable(miscounted(sum(self.time_orders), given, "at the start"))
        return found

    def _conditions(self, stated: Statement, residual: Node, test: Node) -> list[Condition]:
        """`where(y < 0.5, u - 1, d(u, x)) = 0` is two conditions."""
        system = self.system
        if is_call(residual, "where") and symbols_in(residual.args[0]) <= {*self.space, PART}:
            chooses, *branches = residual.args
            tests = call("and", test, chooses), call("and", test, call("not", chooses))
            return [part for pair in zip(branches, tests, strict=True) for part in self._conditions(stated, *pair)]
        if self._has_gradient(residual):
            return [Condition(stated.line, stated.faces, test, residual, None, ZERO)]
        uses = system.uses(residual)
        value = solved_for(residual, uses[0]) if len(uses) == 1 and not any(uses[0].orders) else None
        if not value:
            raise Unsolvable(f"{stated.line} gives neither the value of one state nor a flux")
        return [Condition(stated.line, stated.faces, test, residual, system.states.index(uses[0].name), value)]


def _factorised(root: Node, varying: set[str]) -> tuple[Node, dict[Node, int]]:
    """A product as its constant part, and the power of each factor that uses the `varying` names."""
    if not symbols_in(root) & varying:
        return root, {}
    if not is_call(root, "*", "/", "neg"):
        return ONE, {root: 1}
    parts = [_factorised(arg, varying) for arg in root.args]
    powers = Counter(parts[0][1])
    for _, own in parts[1:]:
        (powers.update if root.function == "*" else powers.subtract)(own)
    return call(root.function, *(constant for constant, _ in parts)), {node: n for node, n in powers.items() if n}


def _solved(residuals: Sequence[Node], unknowns: Sequence[Node]) -> dict[Node, Node] | None:
    """By Cramer's rule, since which pivots vanish depends on the direction of the normal."""
    if not all(is_affine(residual, unknowns) for residual in residuals):
        return None
    matrix = [[differentiate(residual, unknown) for unknown in unknowns] for residual in residuals]
    known = [call("neg", plug_in(residual, dict.fromkeys(unknowns, ZERO))) for residual in residuals]
    linked = np.array([[entry is not ZERO for entry in row] for row in matrix], int).reshape(len(known), len(known))
    labels, solved = connected_components(linked.T @ linked)[1], {}
    for label in set(labels):
        columns = np.flatnonzero(labels == label)
        rows = np.flatnonzero(linked[:, columns].any(1))
        block = [[matrix[i][j] for i in rows] for j in columns]
        whole = _determinant(block) if len(columns) == len(rows) <= _MOST_COUPLED else ZERO
        if whole is ZERO:
            return None
        for place, j in enumerate(columns.tolist()):
            swapped = [*block[:place], [known[i] for i in rows], *block[place + 1 :]]
            solved[unknowns[j]] = call("/", _determinant(swapped), whole)
    return solved


def _determinant(rows: Sequence[Sequence[Node]]) -> Node:
    total: Node = ZERO if rows else ONE
    for index, entry in enumerate(rows[0] if rows else ()):
        minor = _determinant([[*row[:index], *row[index + 1 :]] for row in rows[1:]])
        total = call("-" if index % 2 else "+", total, call("*", entry, minor))
    return total
