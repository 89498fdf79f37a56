"""`integral`, `sum`, `root` and `convolve`, which each run over a variable of their own.

Most become a `Routine`, whose loop is compiled. Where the variable reaches into a model's output, a field or an array,
the terms are written out instead, since those must stay in sight of the rest of the tree.
"""

import math
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.algebra import (
    MAX_NODES,
    call,
    differentiate,
    expand_derivatives,
    is_affine,
    plug_in,
    solved_for,
    sum_of,
)
from retrodict.language.complex_numbers import as_real, complex_call, is_complex, pair, parts
from retrodict.language.parser import parse
from retrodict.language.printer import show
from retrodict.language.tree import (
    ONE,
    VARIABLE,
    ZERO,
    Apply,
    Call,
    Name,
    Node,
    Number,
    Routine,
    Text,
    is_call,
    largest_without,
    placeholders,
    routine_of,
    substitute,
    symbols_in,
    walk,
)

USAGES = {
    "integral": "integral(f, x, low, high)",
    "sum": "sum(f, i, first, last)",
    "root": "root(f, x, low, high)",
    "convolve": "convolve(f, response, t)",
}
MAX_TERMS = 1_000_000
_FEW_PARTS, _MOST_WRITTEN = 1000, 2047  # A small sum is quicker written out.
_USUAL_POINTS, _FIXED_TOLERANCE = 127, 1e-4
_COSINE = "min(max(1 - 2*(x - low)/(high - low), -1), 1)"
_CARDINAL = f"sin(n*acos({_COSINE}))/max(sqrt(1 - {_COSINE}*{_COSINE}), 1e-9)/({_COSINE} - node)"
_FAILURES = {
    "integral": "does not converge there, or its integrand is not a number. Split it where the integrand is singular",
    "sum": f"needs whole limits, with at most {MAX_TERMS:,} terms that are all numbers. Correct its limits",
    "root": "has no zero between its limits there, or several. Move the limits to hold exactly one",
    "checked": "changes too quickly for its fixed rule. Split its range at any jump, or add points=511",
}


def first_point(name: str, axis: int) -> str:
    """The name under which an input's first point is declared."""
    return f"{name}:first{axis}"


def why_it_fails(nodes: Iterable[Node]) -> str | None:
    """For the last of these that gives NaN where it cannot be accurate: a clause that says so, and the remedy."""
    for node in reversed(list(nodes)):
        if routine := routine_of(node):
            return f"{show(node, 80)} {_FAILURES[routine.kind]}"
        if is_call(node, "checked"):
            return f"an integral of a model's output or a field {_FAILURES['checked']}"
    return None


def bound(written: Call, inputs: Collection[str], parameters: Collection[str]) -> Node:
    """The meaning of a call whose arguments are resolved."""
    kind, args = written.function, written.args[: len(written.args) - len(written.keywords)]
    options = ((), ("points",)) if kind in ("integral", "convolve") else ((),)
    if len(args) != 3 + (kind != "convolve") or written.keywords not in options or Text in map(type, written.args):
        raise ProblemError(f"{show(written, 120)} has the wrong arguments. Write {USAGES[kind]}.")
    points = written.args[-1] if written.keywords else Number(_USUAL_POINTS)
    if not isinstance(points, Number) or not 3 <= points.value <= _MOST_WRITTEN:
        raise ProblemError(f"points is {show(points)}. Give a number from 3 to {_MOST_WRITTEN:,}.")
    if kind == "convolve":
        body, variable, limits = _convolution(args[0], args[1], args[2], inputs)
    elif isinstance(args[1], Name) and args[1].name not in parameters:
        body, variable = substitute(expand_derivatives(args[0]), {args[1]: VARIABLE}), args[1].name
        limits = [as_real(limit, f"A limit of {kind}") for limit in args[2:]]
    else:
        raise ProblemError(
            f"In {USAGES[kind]} the second argument must be a name of its own, but it is {show(args[1], 60)}. Choose "
            "one that is not declared."
        )
    if any(is_call(node, "lag") and VARIABLE in walk(node) for node in walk(body)):
        raise ProblemError(f"lag(...) cannot depend on the variable of {kind}. Take it of a column.")
    if Name("inf") in walk(*limits):
        raise ProblemError(f"{kind} needs finite limits. Give one beyond which the rest is negligible.")
    if kind == "root":
        return _root(as_real(body, "root"), variable, limits, inputs)
    if kind == "sum":
        found = [_sum(part, variable, limits, inputs) for part in parts(body)]
    else:
        found = [
            _by_fixed_rule(part, limits, int(points.value), inputs, parameters)
            if _hidden(part, inputs)
            else _integral(part, variable, limits)
            for part in parts(body)
        ]
    return pair(*found) if is_complex(body) else found[0]


def _convolution(first: Node, second: Node, time: Node, inputs: Collection[str]) -> tuple[Node, str, list[Node]]:
    """Each factor starts at zero or at its input's first point, so their order does not matter."""
    if isinstance(time, Number) or is_complex(time) or time not in walk(first, second):
        raise ProblemError(
            f"In {USAGES['convolve']} the last argument must be the variable of the other two, but they do not use "
            f"{show(time, 60)}. Write a shift into one of them, as in response(t - shift)."
        )
    first, second = (substitute(expand_derivatives(each), {time: VARIABLE}) for each in (first, second))
    low, high = _start(second, inputs), call("-", time, _start(first, inputs))
    body = complex_call("*", substitute(first, {VARIABLE: call("-", time, VARIABLE)}), second)
    return body, "s", [call("min", low, high), high]


def _start(factor: Node, inputs: Collection[str]) -> Node:
    starts = [
        start
        for use in _uses(factor)
        for axis, arg in enumerate(use.args if use.name in inputs else ())
        if (start := solved_for(call("-", arg, Apply(first_point(use.name, axis), (), ())), VARIABLE))
    ]
    for other in starts[1:]:
        starts[0] = call("min", starts[0], other)
    return starts[0] if starts else ZERO


def _uses(body: Node) -> list[Apply]:
    """The declared functions that the variable reaches into."""
    return [use for use in walk(body) if isinstance(use, Apply) and VARIABLE in walk(use)]


def _hidden(body: Node, inputs: Collection[str]) -> str | None:
    return next((use.name for use in _uses(body) if use.name not in inputs), None)


def _routine(kind: str, body: Node, variable: str, limits: Sequence[Node], weight: str = "") -> Node:
    """Lambda lifting: the parts of the body that are free of the variable become arguments."""
    free = [node for node in largest_without([body], [VARIABLE]) if not isinstance(node, Number)]
    closed = substitute(body, dict(zip(free, placeholders(len(free)), strict=True)))
    return Call(Routine(kind, closed, variable, weight), (*limits, *free))


def _root(body: Node, variable: str, limits: Sequence[Node], inputs: Collection[str]) -> Node:
    if name := _hidden(body, inputs):
        raise ProblemError(f"root cannot search along {name}, which is not a formula or an input. Use one that is.")
    if VARIABLE not in walk(body):
        raise ProblemError(f"In root, {show(body, 80)} does not use {variable}. Name the variable to solve for.")
    return _routine("root", body, variable, limits)


def _sum(body: Node, variable: str, limits: Sequence[Node], inputs: Collection[str]) -> Node:
    ends, name = [limit.value for limit in limits if isinstance(limit, Number)], _hidden(body, inputs)
    count = ends[1] - ends[0] + 1 if len(ends) == 2 else math.nan
    if any(end % 1 != 0 for end in ends) or count > MAX_TERMS:
        raise ProblemError(f"The sum over {variable} {_FAILURES['sum']}.")
    if count <= _MOST_WRITTEN if name else count * len(walk(body)) <= _FEW_PARTS:
        _check_room(body, count)
        return sum_of(plug_in(body, {VARIABLE: Number(ends[0] + step)}) for step in range(int(count)))
    if name:
        raise ProblemError(
            f"A sum over {name} needs constant limits, with at most {_MOST_WRITTEN:,} terms. To end it sooner, sum "
            f"where({variable} <= last, ..., 0)."
        )
    return ZERO if body is ZERO else _routine("sum", body, variable, limits)


def _check_room(body: Node, count: float) -> None:
    if count * (len(walk(body)) - len(walk(*largest_without([body], [VARIABLE])))) > MAX_NODES:
        raise ProblemError(
            f"Written out, its {count:,.0f} terms would pass the limit of {MAX_NODES:,} parts. Take fewer, as with "
            "points=31 in an integral."
        )


def _integral(body: Node, variable: str, limits: Sequence[Node]) -> Node:
    if VARIABLE not in walk(body):
        return call("*", body, call("-", limits[1], limits[0]))
    for use in reversed(_uses(body)):
        # An input that is a factor becomes the rule's weight function, and its argument the variable.
        is_plain = use.orders == (0,) and is_affine(use.args[0], [VARIABLE]) and is_affine(body, [use])
        if is_plain and isinstance(slope := differentiate(use.args[0], VARIABLE), Number) and slope.value:
            offset = plug_in(use.args[0], {VARIABLE: ZERO})
            factor = plug_in(differentiate(body, use), {VARIABLE: call("/", call("-", VARIABLE, offset), slope)})
            ends = [plug_in(use.args[0], {VARIABLE: limit}) for limit in limits]
            weighted = call("/", _routine("integral", factor, variable, ends, use.name), slope)
            return call("+", weighted, _integral(plug_in(body, {use: ZERO}), variable, limits))
    return _routine("integral", body, variable, limits)


def _by_fixed_rule(
    body: Node, limits: Sequence[Node], points: int, inputs: Collection[str], parameters: Collection[str]
) -> Node:
    """Fejér's second rule, checked against that on every other point.

    An input that is a factor at known places goes into the weights, so that it need not be smooth.
    """
    _check_room(body, points)
    factor: Node = ONE
    count, width = points // 2 * 2 + 2, call("-", limits[1], limits[0])
    for use in _uses(body):
        is_known = use.name in inputs and symbols_in(use, *limits).isdisjoint(parameters) and not _hidden(use, inputs)
        if is_known and is_affine(body, [use]) and plug_in(body, {use: ZERO}) is ZERO:
            factor, body = call("*", factor, use), differentiate(body, use)
    shares = (1 - np.cos(np.pi * np.arange(1, count) / count)) / 2
    terms = [plug_in(body, {VARIABLE: call("+", limits[0], call("*", Number(x), width))}) for x in shares.tolist()]
    fine, coarse = (
        [call("*", weight, term) for weight, term in zip(_weights(n, factor, limits), some, strict=True)]
        for n, some in ((count, terms), (count // 2, terms[1::2]))
    )
    allowed = call("*", Number(_FIXED_TOLERANCE), sum_of(call("abs", term) for term in fine))
    margin = call("-", allowed, call("abs", call("-", sum_of(fine), sum_of(coarse))))
    return call("*", width if factor is ONE else ONE, call("checked", sum_of(fine), margin))


def _weights(count: int, factor: Node, limits: Sequence[Node]) -> list[Node]:
    """The integral of the factor times each node's cardinal polynomial; with no factor, from 0 to 1."""
    angles, odd = np.pi * np.arange(1, count) / count, np.arange(1, count, 2)
    if factor is ONE:
        return list(map(Number, (2 * np.sin(angles) / count * (np.sin(np.outer(angles, odd)) / odd).sum(1)).tolist()))
    node, meant = Name("node:"), (VARIABLE, Number(float(count)), *limits)
    known = dict[Node, Node](zip(map(Name, ("node", "x", "n", "low", "high")), (node, *meant), strict=True))
    cardinal = substitute(parse(_CARDINAL), known)
    each = _integral(call("*", cardinal, factor), "x", limits)
    scales = (-1.0) ** np.arange(count - 1) * np.sin(angles) ** 2 / count
    pairs = zip(scales.tolist(), np.cos(angles).tolist(), strict=True)
    return [call("*", Number(scale), substitute(each, {node: Number(cosine)})) for scale, cosine in pairs]
