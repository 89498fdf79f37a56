"""One line of `equations`: an equation that holds everywhere, a condition at a place, a jump or a history."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from retrodict.errors import ProblemError, choices, did_you_mean
from retrodict.language.algebra import call, differentiate, expand_derivatives, is_affine, plug_in, sum_of
from retrodict.language.parser import Equation
from retrodict.language.printer import show
from retrodict.language.resolver import Resolver
from retrodict.language.tree import (
    ONE,
    ZERO,
    Apply,
    Call,
    Name,
    Node,
    Number,
    applications,
    is_call,
    names_in,
    substitute,
    symbols_in,
    transform,
    walk,
)
from retrodict.models.equations.geometry import Face

PAST = "past:"
"""Before a state's name, in `Apply(name, (t - delay,), orders)`: that state at an earlier time."""


def normal_name(coordinate: str) -> str:
    """What a condition calls one component of the outward unit normal."""
    return f"normal:{coordinate}"


@dataclass(frozen=True, eq=False, kw_only=True)
class Statement:
    """`residual` = 0. In it a state is `Apply(state, coordinates, orders)`, always taken at the point itself.

    A `Name` is a coordinate, a parameter, one of the system's columns or, in a condition, a `normal_name`.
    """

    line: str
    """Its place and text, to put before a message."""
    stated: Node
    """Left minus right, with each `d(expression, x)` as the user wrote it."""
    faces: tuple[Face, ...] = ()
    """Where a condition holds. An interior equation has none."""
    hides_step: bool = False
    """Whether a `d(...)` holds a step, as in layered media. Then `residual` misses what happens at the step."""

    @property
    def text(self) -> str:
        return self.line[self.line.index("(") + 1 : -1]

    @cached_property
    def residual(self) -> Node:
        return expand_derivatives(self.stated)


@dataclass(frozen=True, eq=False, kw_only=True)
class Jump:
    """`target += amount`, or `target = amount`, each time that `test` becomes true.

    Jumps with the same test, or with none, see the states just before them all.
    """

    line: str
    target: Apply
    amount: Node
    test: Node | None = None
    adds: bool = True


@dataclass(frozen=True, eq=False, kw_only=True)
class TimedJump(Jump):
    """One whose time is known beforehand. A reading at that time sees it made."""

    when: Node
    """A number, or an expression in parameters and columns."""


@dataclass(frozen=True, eq=False)
class Line:
    """An equation with its names resolved, before its place is looked up in the geometry."""

    label: str
    left: Node
    right: Node
    jump: bool
    at: Mapping[str, Node]
    surface: str | None
    before: bool = False
    when: Node | None = None

    @property
    def nodes(self) -> list[Node]:
        return [self.left, self.right, *self.at.values(), *filter(None, [self.when])]

    @property
    def is_statement(self) -> bool:
        return not (self.jump or self.before or self.when)

    def changed(self, change: Callable[[Node], Node]) -> "Line":
        """With each of its trees changed."""
        at, when = {name: change(place) for name, place in self.at.items()}, self.when and change(self.when)
        return replace(self, left=change(self.left), right=change(self.right), at=at, when=when)


def read_line(label: str, written: Equation, resolver: Resolver, states: Sequence[str]) -> Line:
    coordinates = resolver.functions[states[0]]
    at = {name: resolver.resolve(value) for name, value in written.at if value}
    surfaces = [name for name, value in written.at if not value]
    if len(surfaces) > 1 or len(at) + len(surfaces) < len(written.at):
        raise ProblemError("It names several places. Write one line for each.")
    for name in at:
        _check_coordinate(name, coordinates)
    sides = [resolver.resolve(written.left), resolver.resolve(written.right)]
    sides += [resolver.resolve_test(written.when)] if written.when else []
    sides = [transform(side, lambda node: _in_past(node, states, coordinates)) for side in sides]
    _check_derivatives(sides, resolver, states, is_condition=bool(written.at))
    # u(x, 0) = ... is another way to write u = ... at t = 0.
    local: dict[Node, Node] = {}
    uses = applications(sides, states)
    for name, places in zip(coordinates, zip(*(use.args for use in uses), strict=True), strict=False):
        if len(set(places)) == 1 and isinstance(places[0], Number):
            at.setdefault(name, places[0])
    for use in uses:
        if any(arg not in (Name(name), at.get(name)) for name, arg in zip(coordinates, use.args, strict=True)):
            raise ProblemError(
                f"{show(use)} is taken at another point than the rest. Only ODEs can have delays, and only ones that "
                "do not change, as in N(t - tau). Write the model as a Python function."
            )
        local[use] = Apply(use.name, tuple(map(Name, coordinates)), use.orders)
    left, right, *test = (substitute(side, local) for side in sides)
    return Line(label, left, right, written.jump, at, next(iter(surfaces), None), written.before, *test)


def delay_of(past: Apply, time: str) -> Node:
    return call("neg", plug_in(past.args[0], {Name(time): ZERO}))


def _in_past(node: Node, states: Sequence[str], coordinates: Sequence[str]) -> Node:
    """A state of an ODE that is taken a fixed time earlier gets its name in the `PAST`."""
    if not (isinstance(node, Apply) and node.name in states and len(coordinates) == 1):
        return node
    (place,), clock = node.args, Name(coordinates[0])
    if symbols_in(place) & {*states, *(PAST + state for state in states)} or not is_affine(place, [clock]):
        return node
    if differentiate(place, clock) is not ONE:
        return node
    past = Apply(PAST + node.name, node.args, node.orders)
    if isinstance(delay := delay_of(past, clock.name), Number) and delay.value < 0:
        raise ProblemError(f"{show(node)} lies in the future. Subtract a delay, as in {node.name}({clock.name} - 1).")
    return Apply(node.name, (clock,), node.orders) if delay is ZERO else past


def along_normal(root: Node, space: Sequence[str]) -> Node:
    """Write out each `d(expression, normal)`."""

    def change(node: Node) -> Node:
        if not (is_call(node, "d") and node.args[1] is Name("normal")):
            return node
        return sum_of(call("*", Name(normal_name(name)), Call("d", (node.args[0], Name(name)))) for name in space)

    return transform(root, change)


def _check_coordinate(name: str, coordinates: Sequence[str]) -> None:
    if name not in coordinates:
        raise ProblemError(f"{name!r} is not a coordinate.{choices(name, coordinates)}")


def _check_derivatives(sides: Sequence[Node], resolver: Resolver, states: Sequence[str], is_condition: bool) -> None:
    coordinates = resolver.functions[states[0]]
    for node in walk(*sides):
        if is_call(node, "lag"):
            raise ProblemError("lag(...) belongs in the correlation of a noise distribution. Remove it here.")
        if is_call(node, "/"):
            _check_not_leibniz(node, states, coordinates)
        if not is_call(node, "d"):
            continue
        inner, variable = node.args[0], show(node.args[1])
        if variable != "normal":
            _check_coordinate(variable, coordinates)
        elif not is_condition:
            raise ProblemError("d(..., normal) has a meaning only on an edge. Add a place, such as 'at boundary'.")
        if isinstance(inner, Name) and (name := inner.name) not in (*resolver.parameters, *coordinates):
            raise ProblemError(f"{name!r} is not a state.{did_you_mean(name, states) or ' Add it to states.'}")


def _check_not_leibniz(quotient: Node, states: Sequence[str], coordinates: Sequence[str]) -> None:
    above, below = (names_in(part) for part in quotient.children)
    for name in (name for name in coordinates if {f"d{name}", f"d{name}2"} & set(below)):
        for state in (state for state in states if {f"d{state}", f"d2{state}"} & set(above)):
            raise ProblemError(f"{show(quotient)} reads as a division. Write a derivative as d({state}, {name}).")
