"""The code of `integral`: adaptive Gauss-Legendre quadrature, in which each lane marches from one limit to the other.

A step is judged by how far the polynomial through its nodes misses the integrand at three more points. Two lie right
by its ends, where Gauss-Kronrod pairs are blind to a spike or a jump. Steps end where the integrand may jump or peak.

A measured input that is a factor is integrated exactly against that polynomial (product integration), over cells of
2, 4, 8, ... of its intervals. So the work grows with the logarithm of its length, however rough it is.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, lru_cache, partial, reduce
from typing import TypeAlias

import numpy as np
from numpy.polynomial import legendre

from retrodict.compiled.code import MASK, REALS, WHOLE, WHOLES, Value
from retrodict.compiled.declared import last_knot, write_series
from retrodict.language.algebra import call, differentiate, is_affine, plug_in, solved_for
from retrodict.language.arrays import Floats
from retrodict.language.parser import COMPARISONS
from retrodict.language.tree import ONE, VARIABLE, ZERO, Apply, Call, Node, Number, Routine, is_call, walk
from retrodict.problem.series import Series

Body: TypeAlias = Callable[[Node, Value], Value]
"""Writes a tree of a routine's, at a value of its variable."""

TOLERANCE = 1e-8
"""Of a step, as a share of the integral of the absolute value."""
_MOST_UNRESOLVED = 1e-4  # The share that may lie within rounding of a singularity. A few percent of that is then lost.
_NUM_NODES, _PROBES, _MAX_STEPS = 12, (1e-6, 0.5, 1 - 1e-6), 20_000
_NODES, _WEIGHTS = (legendre.leggauss(_NUM_NODES) + np.array([[1.0], [0.0]])) / 2
_INVERSES = {"log": "exp", "exp": "log", "neg": "neg"}


def write_integral(routine: Routine, low: Value, high: Value, body: Body, inputs: Mapping[str, Series]) -> Value:
    """NaN where it does not converge."""
    code, start, finish = low.code, low.apply("minimum", high), low.apply("maximum", high)
    span, weight = finish - start, inputs.get(routine.weight)
    marks = [body(mark, start) for mark in dict.fromkeys(_marks(routine.body))]
    lines = [(inputs[name], axis, body(a, start), body(b, start)) for name, axis, a, b in _lines(routine.body)]
    periods = [(body(a, start), body(b, start)) for a, b in _periods(routine.body)]
    most = _MAX_STEPS + 4 * sum(len(knots) for series in inputs.values() for knots in series.knots)
    place, proposal = code.variable(start), code.variable(span if weight else span * 0.5)
    total, mass, scale, unresolved = (code.variable(0.0) for _ in range(4))
    running, turn = code.variable((span > 0.0) & span.is_finite(), MASK), code.variable(0, WHOLE)
    with code.repeat() as go_on_if:
        go_on_if(running.value & (turn.value < most))
        x, stop = place.value, finish
        least = (abs(x) * 1e-12).at_least(span * 1e-40)
        ahead = [_next_knot(*line, x + least) for line in lines] + [_next_whole(*each, x + least) for each in periods]
        for mark in [*marks, *ahead]:
            stop = ((mark > x + least) & (mark < stop)).choose(mark, stop)
        length = proposal.value.at_least(least)
        end = (x + length * 1.1 < stop).choose(x + length, stop)
        factor = _Weight(weight, x, end) if weight else None
        end = factor.end if factor else end
        part, size, miss = _step(routine.body, body, x, end, factor)
        scale.update(size.is_finite(), scale.value.at_least(mass.value + size))
        is_good = miss <= scale.value * TOLERANCE
        is_taken = running.value & (is_good | (end - x <= least * 1.2))
        root = (scale.value * TOLERANCE / miss).apply("sqrt").apply("sqrt").apply("sqrt")
        longer = (end - x) * (root < 20.0).choose(root.apply("sqrt") * 0.9, 4.0)
        longer = longer.at_least((end < x + length).choose(length, 0.0))
        proposal.value = is_good.choose(longer, (end - x) * (root > 0.25).choose(root * 0.8, 0.2))
        total.update(is_taken, total.value + part)
        mass.update(is_taken, mass.value + size)
        unresolved.update(is_taken & ~is_good, unresolved.value + size)
        place.update(is_taken, end)
        running.value, turn.value = running.value & (place.value < finish) & total.value.is_finite(), turn.value + 1
    is_done = (place.value >= finish) & (unresolved.value <= mass.value * _MOST_UNRESOLVED) & total.value.is_finite()
    return is_done.choose((low <= high).choose(total.value, -total.value), np.nan)


class _Weight:
    """An input over one step, which it shortens to the largest cell that starts there, or else to one interval."""

    def __init__(self, series: Series, x: Value, end: Value) -> None:
        code, (known,) = x.code, series.knots
        knots, last, snap = code.array(f"{series.name}:0"), len(known) - 1, 1e-13 * float(np.abs(known).max())
        first, reached = (last_knot(known, knots, at + snap, last) for at in (x, end))
        is_on_knot, offset = abs(x - knots[first]) <= snap, 0
        far, self._cell = code.cast(0, WHOLES), code.cast(0, WHOLES)
        for level in range(1, last.bit_length()):
            fits = is_on_knot & (first & (2**level - 1)).equals(0) & (first + 2**level <= reached)
            far, self._cell = fits.choose(first + 2**level, far), fits.choose((first >> level) + offset, self._cell)
            offset += last >> level
        following = _knot_after(series, 0, x + snap)
        self._is_cell = far > 0
        self.end = self._is_cell.choose(knots[far].at_most(end), end.at_most(following))
        self._table, middle = code.constant(f"{series.name}:cells", _cells(series)), (x + self.end) * 0.5
        self._level, slope = (write_series(series, [middle], [order]) for order in (0, 1))
        self._rise = slope * (self.end - x)

    def at(self, node: "Value | int", share: Value) -> Value:
        tabled = self._table[self._cell * (_NUM_NODES + 1) + node]
        return self._is_cell.choose(tabled, self._level + self._rise * (share - 0.5))

    def size(self) -> Value:
        """Its mean absolute value, or a little more."""
        tabled = self._table[self._cell * (_NUM_NODES + 1) + _NUM_NODES]
        return self._is_cell.choose(tabled, abs(self._level) + abs(self._rise) * 0.5)


def _step(tree: Node, body: Body, x: Value, end: Value, factor: _Weight | None) -> tuple[Value, Value, Value]:
    """The integral, that of the absolute value, and a bound on the error."""
    code, length = x.code, end - x
    rule, part, size = code.constant("quadrature:", _rule()), code.variable(0.0), code.variable(0.0)
    misses = [code.variable(0.0) for _ in _PROBES]
    for turn in code.range(_NUM_NODES + len(_PROBES)):
        row = rule + (node := code.cast(turn, WHOLE)) * (2 + len(_PROBES))
        value = body(tree, x + length * row[0])
        for column, miss in enumerate(misses, 2):
            miss.value = miss.value + value * row[column]
        with code.when(node < _NUM_NODES):
            term = value * row[1] * factor.at(node, row[0]) if factor else value * row[1]
            part.value, size.value = part.value + term, size.value + abs(term)
    worst = sum((abs(miss.value) for miss in misses), code.cast(0.0, REALS))
    return part.value * length, size.value * length, worst * length * (factor.size() if factor else 1.0)


def _lagrange(shares: Floats) -> Floats:
    """(..., node): each node's cardinal polynomial."""
    return legendre.legvander(2 * shares - 1, _NUM_NODES - 1) @ np.linalg.inv(
        legendre.legvander(2 * _NODES - 1, _NUM_NODES - 1)
    )


@cache
def _rule() -> Floats:
    """A row for each node, then each probe: its place, its weight, and its part in the miss at each probe."""
    nodes = np.column_stack([_NODES, _WEIGHTS, _lagrange(np.array(_PROBES)).T])
    return np.vstack([nodes, np.column_stack([_PROBES, np.zeros(len(_PROBES)), -np.eye(len(_PROBES))])])


@lru_cache(maxsize=8)
def _cells(series: Series) -> Floats:
    """A row for each cell, level by level: the input's projection on polynomials at the nodes, then its mean size."""
    edges = series.knots[0]
    values = series([edges[:-1, None] + np.diff(edges)[:, None] * _NODES], [0], np)
    sizes, rows = np.abs(values) @ _WEIGHTS, [np.zeros((1, _NUM_NODES + 1))]
    while count := len(values) // 2:
        widths = np.diff(edges)[: 2 * count].reshape(count, 2, 1)
        widths = widths / widths.sum(1, keepdims=True)
        shares = (np.cumsum(widths, 1) - widths + widths * _NODES).reshape(count, -1)
        masses = (values[: 2 * count].reshape(count, 2, -1) * widths * _WEIGHTS).reshape(count, -1)
        blocks = [slice(start, start + 4096) for start in range(0, count, 4096)]
        values = np.vstack([np.einsum("cp,cpn->cn", masses[b], _lagrange(shares[b])) for b in blocks]) / _WEIGHTS
        sizes, edges = (sizes[: 2 * count].reshape(count, 2) * widths[..., 0]).sum(1), edges[: 2 * count + 1 : 2]
        rows.append(np.column_stack([values, sizes]))
    return np.vstack([*rows[1:], rows[0]])


def _knot_after(series: Series, axis: int, y: Value) -> Value:
    known, knots = series.knots[axis], y.code.array(f"{series.name}:{axis}")
    after = knots[(last_knot(known, knots, y, len(known) - 1) + 1).at_most(len(known) - 1)]
    return (y < known[0]).choose(known[0], (y < known[-1]).choose(after, np.inf))


def _next_knot(series: Series, axis: int, slope: Value, offset: Value, x: Value) -> Value:
    """Where past x the argument `slope*x + offset` next meets a knot. After the last, behind x or at infinity."""
    known, y = series.knots[axis], slope * x + offset
    knots = x.code.array(f"{series.name}:{axis}")
    knot = (slope > 0.0).choose(_knot_after(series, axis, y), knots[last_knot(known, knots, y, len(known) - 1)])
    return (knot - offset) / slope


def _next_whole(slope: Value, offset: Value, x: Value) -> Value:
    y = slope * x + offset
    return ((slope > 0.0).choose(y.apply("floor") + 1.0, y.apply("ceil") - 1.0) - offset) / slope


def _lines(tree: Node) -> Iterator[tuple[str, int, Node, Node]]:
    """Each argument of an input that is a straight line in the variable, with its slope and offset."""
    for use in walk(tree):
        for axis, arg in enumerate(use.args if isinstance(use, Apply) else ()):
            if line := _line(arg):
                yield use.name, axis, *line  # type: ignore[attr-defined]


def _line(tree: Node) -> tuple[Node, Node] | None:
    if VARIABLE in walk(tree) and is_affine(tree, [VARIABLE]):
        return differentiate(tree, VARIABLE), plug_in(tree, {VARIABLE: ZERO})
    return None


def _marks(tree: Node) -> Iterator[Node]:
    """Where the tree may jump, bend or peak, as far as that can be solved for: where any difference in it vanishes."""
    for node in walk(tree):
        match node:
            case Call(function, (a, b)) if function in (*COMPARISONS, "min", "max"):
                yield from _solved(call("-", a, b), ZERO)
            case Call("+" | "-" | "log" | "log10"):
                yield from _solved(node, ZERO)
            case Call("abs" | "sign" | "^" | "*" | "cosh" | "tanh", args) if VARIABLE in args:
                yield ZERO


def _periods(tree: Node) -> Iterator[tuple[Node, Node]]:
    """The slope and offset of each straight line at whose whole values the tree jumps."""
    for node in walk(tree):
        if is_call(node, "floor", "ceil", "mod") and (line := _line(reduce(partial(call, "/"), node.args))):
            yield line


def _solved(tree: Node, value: Node) -> Iterator[Node]:
    """The variable at which the tree has that value, by undoing its operations one by one."""
    if found := solved_for(call("-", tree, value), VARIABLE):
        yield found
        return
    moves = [VARIABLE in walk(child) for child in tree.children]
    match tree, moves:
        case (Call("+" | "*" as sign, (a, b)), [True, False]) | (Call("+" | "*" as sign, (b, a)), [False, True]):
            yield from _solved(a, call("-" if sign == "+" else "/", value, b))
        case Call("-" | "/" as sign, (a, b)), [True, False]:
            yield from _solved(a, call("+" if sign == "-" else "*", value, b))
        case Call("-" | "/" as sign, (b, a)), [False, True]:
            yield from _solved(a, call(sign, b, value))
        case Call("^", (a, b)), [True, False]:
            yield from _solved(a, call("^", value, call("/", ONE, b)))
        case Call("sqrt", (a,)), [True]:
            yield from _solved(a, call("*", value, value))
        case Call("log10", (a,)), [True]:
            yield from _solved(a, call("^", Number(10.0), value))
        case Call(function, (a,)), [True] if function in _INVERSES:
            yield from _solved(a, call(_INVERSES[function], value))
