"""Switches that depend on a state, as trees: their switching functions, and rates in which their branches are held."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from retrodict.language.algebra import call, sum_of, tangents
from retrodict.language.tree import ONE, ZERO, Apply, Call, Name, Node, Number, is_call, substitute, walk, with_children
from retrodict.problem.series import Series

_KINKS = ("min", "max", "abs")
_MOST_NESTED = 3  # Kinks within one switching function that a mesh watches branch by branch.
_BESIDE_WHOLE = 0.01  # On a mesh, a step must end this near to each whole number that floor or mod passes.


@dataclass(frozen=True)
class _Switch:
    branch: Node
    """A number that changes only where it switches."""
    function: Node
    """Smooth. It switches where this is zero, or any whole number."""
    is_periodic: bool = False


def _switch(node: Node, inputs: Mapping[str, Series]) -> _Switch | None:
    match node:
        case Call("<" | "<=" | ">" | ">=", (a, b)):
            return _Switch(node, call("-", a, b))
        case Call("min" | "max", (a, b)):
            return _Switch(call(">", a, b), call("-", a, b))
        case Call("abs", (a,)):
            return _Switch(call(">", a, ZERO), a)
        case Call("sign", (a,)):
            return _Switch(node, a)
        case Call("floor" | "ceil", (a,)):
            return _Switch(node, a, True)
        case Call("mod", (a, b)):
            return _Switch(call("floor", call("/", a, b)), call("/", a, b), True)
        case Apply(name, args) if name in inputs and inputs[name].step:
            # The table is sampled as if all its intervals were the narrowest.
            gaps = [
                np.diff(knots).min(initial=np.inf) if knots.dtype.kind != "U" else np.inf
                for knots in inputs[name].knots
            ]
            return _Switch(node, sum_of(call("/", a, Number(float(g))) for a, g in zip(args, gaps, strict=True)), True)
    return None


def _on_branch(node: Node, branch: Node) -> Node:
    """The smooth continuation of one branch of a switch."""
    match node:
        case Call("max", (a, b)) | Call("min", (b, a)):
            return call("where", branch, a, b)
        case Call("abs", (a,)):
            return call("where", branch, a, call("neg", a))
        case Call("mod", (a, b)):
            return call("-", a, call("*", b, branch))
    return branch


def _dependent(roots: Sequence[Node], state: Collection[Node]) -> list[Node]:
    """The parts that depend on the state, the inner ones first."""
    moving = set(state)
    found = []
    for node in walk(*roots, stop=set(state).__contains__):
        if node not in moving and not moving.isdisjoint(node.children):
            moving.add(node)
            found.append(node)
    return found


def has_state_jump(roots: Sequence[Node], state: Collection[Node], inputs: Mapping[str, Series]) -> bool:
    """Whether the trees may be discontinuous in the state."""
    return any(_switch(node, inputs) and not is_call(node, *_KINKS) for node in _dependent(roots, state))


class HeldRates:
    """The `rates` with each switch on the branch that its entry of `names` gives, or on its true one if that is NaN.

    `watched` has three trees for each: its true branch, its switching function, and that function's rounding error.
    """

    def __init__(self, rates: Sequence[Node], state: Collection[Node], clock: Node, inputs: Mapping[str, Series]):
        names: dict[Node, Node] = {}
        self.watched: list[Node] = []
        held: dict[Node, Node] = {}
        for node in _dependent(rates, state):
            held[node] = inner = with_children(node, tuple(held.get(child, child) for child in node.children))
            if (free := _switch(node, inputs)) and (switch := _switch(inner, inputs)):
                if free.branch not in names:
                    names[free.branch] = Name(f"held:{len(names)}")
                    function = _wave(switch.function) if switch.is_periodic else switch.function
                    self.watched += [free.branch, function, _rounding(function, [*state, clock])]
                name = names[free.branch]
                held[node] = _on_branch(inner, call("where", call("==", name, name), name, switch.branch))
        self.names, self.rates = list(names.values()), [held.get(rate, rate) for rate in rates]


def switching_functions(roots: Sequence[Node], state: Collection[Node], inputs: Mapping[str, Series]) -> list[Node]:
    """Trees of which one changes sign wherever the roots switch, for when branches are not held."""
    found: list[Node] = []
    for node in _dependent(roots, state):
        if switch := _switch(node, inputs):
            pieces = [switch.function]
            for kink in [part for part in _dependent(pieces, state) if is_call(part, *_KINKS)][::-1][:_MOST_NESTED]:
                pieces = [substitute(piece, {kink: _on_branch(kink, side)}) for piece in pieces for side in (ZERO, ONE)]
            if switch.is_periodic:
                pieces = [_wave(call(sign, piece, Number(_BESIDE_WHOLE))) for piece in pieces for sign in "+-"]
            found += pieces
    return list(dict.fromkeys(found))


def _wave(argument: Node) -> Node:
    """Zero at whole numbers."""
    return call("sin", call("*", Number(np.pi), argument))


def _rounding(root: Node, variables: Sequence[Node]) -> Node:
    """A running error bound (Wilkinson), in units of the rounding of one number."""
    bounds: dict[Node, Node] = {variable: call("abs", variable) for variable in variables}
    for node in _dependent([root], variables):
        terms = [call("abs", node)]
        for child in dict.fromkeys(child for child in node.children if child in bounds):
            seeds = dict.fromkeys(node.children, ZERO) | {child: bounds[child]}
            terms.append(call("abs", *tangents([node], seeds, or_differences=True)))
        bounds[node] = sum_of(terms)
    return bounds.get(root, ZERO)
