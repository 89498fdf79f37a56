"""What equations in time may have besides: jumps, a history for their delays, and a run to rest beforehand."""

from collections.abc import Callable, Mapping, Sequence

from retrodict.errors import ProblemError, did_you_mean, located
from retrodict.language.algebra import expand_derivatives
from retrodict.language.parser import parse
from retrodict.language.printer import show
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
    substitute,
    symbols_in,
    transform,
    walk,
)
from retrodict.models.equations.geometry import Geometry
from retrodict.models.equations.statements import PAST, Jump, Line, TimedJump
from retrodict.problem.problem import Problem

_REPLACED = "replaced_at_rest__"  # Before a definition's name, it stands for that name until the lines are read.


def read_jump(line: Line, states: Sequence[str], geometry: Geometry) -> Jump:
    time, moving = geometry.time or geometry.coordinates[0], {*_with_pasts(states), *geometry.coordinates}
    with located(line.label):
        target, amount = expand_derivatives(line.left), expand_derivatives(line.right)
        places = [] if line.when else [time]
        if not (isinstance(target, Apply) and target.name in states) or line.surface or [*line.at] != places:
            raise ProblemError("Write a jump as 'state += amount at t = time', or as 'state = value when test'.")
        if line.when:
            test = expand_derivatives(line.when)
            when = _time_of(test, Name(time), moving)
            for part in [] if when else walk(test):
                if is_call(part, "==", "!=") and symbols_in(part) & moving:
                    raise ProblemError(f"{show(part)} could be true for an instant only. Compare with < or >.")
            jump = Jump(line=line.label, target=target, amount=amount, test=test, adds=line.jump)
            return TimedJump(**vars(jump), when=when) if when else jump
        if symbols_in(when := line.at[time]) & moving:
            raise ProblemError("The time of a jump cannot depend on states or coordinates. Write 'when' and a test.")
        if isinstance(when, Number):
            geometry.faces({time: when.value})
    return TimedJump(line=line.label, target=target, amount=amount, when=when)


def _time_of(test: Node, clock: Node, moving: set[str]) -> Node | None:
    """When a test such as `t >= 5` becomes true."""
    match test:
        case Call(">" | ">=" | "==", (time, when)) if time is clock and not symbols_in(when) & moving:
            return when
        case Call("<" | "<=" | "==", (when, time)) if time is clock and not symbols_in(when) & moving:
            return when
    return None


def read_histories(lines: Sequence[Line], states: Sequence[str], geometry: Geometry) -> dict[str, Node]:
    """Each state's value before the start, as a function of time."""
    found: dict[str, Node] = {}
    time = geometry.time or geometry.coordinates[0]
    start = geometry.domain[time][0]
    for line in lines:
        with located(line.label):
            state, value = line.left, expand_derivatives(line.right)
            is_state = isinstance(state, Apply) and state.name in states
            if line.jump or not is_state or dict(line.at) != {time: Number(start)} or line.surface:
                raise ProblemError(f"Write a history as 'state = value before {time} = {start:g}', the domain's start.")
            if applications([value], _with_pasts(states)):
                raise ProblemError("A history cannot use the states. Write it in time, parameters and columns.")
            assert isinstance(state, Apply)
            if found.setdefault(state.name, value) is not value:
                raise ProblemError(f"{state.name} has a history already. Keep one.")
    return found


def resting(
    problem: Problem,
    replacements: Mapping[str, float | str],
    lines: Sequence[Line],
    states: Sequence[str],
    coordinates: Sequence[str],
) -> tuple[Problem, Callable[[list[Line]], list[Line]]]:
    """The problem that is run to rest, and the change to its lines.

    Names are replaced, time stands still at the start, and no jump is made at a given time.
    """
    if len(coordinates) > 1:
        raise ProblemError("[model] equilibrate serves only ODEs. Start the domain early enough for the state to rest.")
    used = symbols_in(*(node for line in lines for node in line.nodes))
    used |= set(problem.reaching([problem.model.get("equations", "")]).define)
    used -= {*_with_pasts(states), *coordinates}
    clock, start = Name(coordinates[0]), problem.model["domain"][coordinates[0]][0]
    resolver, values = problem.reaching([start, *replacements.values()]).resolver(states, coordinates), {}
    for name, value in replacements.items():
        with located(f"[model] equilibrate {name}"):
            if name not in used:
                hint = did_you_mean(name, used) or " Name a constant, a column, an input or a parameter that they use."
                raise ProblemError(f"The equations do not use it.{hint}")
            values[name] = resolver.resolve(parse(value)) if isinstance(value, str) else Number(float(value))
    held = resolver.resolve(parse(start)) if isinstance(start, str) else Number(float(start))

    def replaced(node: Node) -> Node:
        if not isinstance(node, Name | Apply) or (name := node.name.removeprefix(_REPLACED)) not in values:
            return node
        return ZERO if isinstance(node, Apply) and any(node.orders) else values[name]

    def still(root: Node) -> Node:
        root = transform(root, replaced)
        root = substitute(root, {clock: held} | {use: use for use in applications([root], _with_pasts(states))})
        return transform(root, lambda node: Call("d", (node.args[0], clock)) if is_call(node, "d") else node)

    def change(lines: list[Line]) -> list[Line]:
        moving = {*_with_pasts(states), clock.name}
        is_timed = [_time_of(line.when, clock, moving) if line.when else line.jump for line in lines]
        return [line.changed(still) for line, timed in zip(lines, is_timed, strict=True) if not timed]

    model = {key: x for key, x in problem.model.items() if key not in ("equilibrate", "equilibrate_where", "doses")}
    placeholders = {name: _REPLACED + name for name in values if name in problem.define}
    return problem.replace(model=model, define={**problem.define, **placeholders}), change


def resting_test(problem: Problem, text: str | None) -> Node:
    if text is None:
        return ONE
    with located("[model] equilibrate_where"):
        test = problem.reaching([text]).resolver().resolve_test(parse(text))
        if unknown := sorted(symbols_in(test) & {*problem.parameters, *problem.model["domain"]}):
            raise ProblemError(f"{unknown[0]} is not a column. It can use only columns and constants.")
    return test


def _with_pasts(states: Sequence[str]) -> list[str]:
    return [*states, *(PAST + state for state in states)]
