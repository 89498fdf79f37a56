"""Computer algebra on trees: simplification, symbolic differentiation, and solving linear equations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial, reduce
from typing import cast

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.functions import CONSTANTS, OPERATIONS
from retrodict.language.parser import COMPARISONS, parse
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
    is_call,
    placeholders,
    substitute,
    transform,
    walk,
)

MAX_NODES = 50_000
JUMPS = (*COMPARISONS, "sign", "floor", "ceil", "mod")
"""The functions whose value jumps."""
_CENTRAL_STEP = 1e-5  # Relative. It leaves errors of truncation and of rounding that are both near 1e-10.
_STEP_IF_SINGULAR = 2e-3  # Rounding leaves such an integral an error of 1e-6.


def call(function: str, *args: Node) -> Node:
    """`Call`, with constants folded and sums and products with 0 and 1 dropped."""
    numbers = [arg.value for arg in args if isinstance(arg, Number)]
    if len(numbers) == len(args) and function in OPERATIONS:
        with np.errstate(all="ignore"):
            return Number(float(OPERATIONS[function].compute(np, *numbers)))
    match function, args:
        case ("+", (Number(0), kept)) | ("+" | "-", (kept, Number(0))) | ("*", (Number(1), kept)):
            return kept
        case ("*" | "/" | "^", (kept, Number(1))) | ("neg", (Call("neg", (kept,)),)):
            return kept
        case ("*" | "/", (Number(0), _)) | ("*", (_, Number(0))) | ("where", (_, Number(0), Number(0))):
            return ZERO
        case ("-", (Number(0), negated)) | ("*", (Number(-1), negated)):
            return call("neg", negated)
        case ("^", (_, Number(0))):
            return ONE
        case ("where", (Number(truth), chosen, other)):
            return chosen if truth else other
    return Call(function, args)


def sum_of(terms: Iterable[Node]) -> Node:
    return reduce(partial(call, "+"), [ZERO, *terms])


def dot(first: Iterable[Node], second: Iterable[Node]) -> Node:
    """As far as the shorter goes."""
    return sum_of(call("*", a, b) for a, b in zip(first, second, strict=False))


def simplify(root: Node) -> Node:
    return transform(root, lambda node: call(node.function, *node.args) if isinstance(node, Call) else node)


def plug_in(root: Node, replacements: Mapping[Node, Node]) -> Node:
    return simplify(substitute(root, replacements))


def check_size(*roots: Node) -> None:
    if len(walk(*roots)) > MAX_NODES:
        raise ProblemError(
            f"With its definitions and derivatives written out, the expression has more than {MAX_NODES:,} parts. "
            "Simplify it, or write the model as a Python function."
        )


def differentiate(root: Node, variable: Node) -> Node:
    """The derivative in a `Name`, or in one `Apply` (such as u_xx) with every other held fixed.

    Call `expand_derivatives` first if the tree holds `d(...)`.
    """
    (derivative,) = tangents([root], {variable: ONE})
    check_size(derivative)
    return derivative


def tangents(roots: Sequence[Node], seeds: Mapping[Node, Node], or_differences: bool = False) -> list[Node]:
    """Forward-mode differentiation: how fast each tree changes, given how fast the `seeds` do.

    With `or_differences`, a function that has no formula for its derivative gets a central difference.
    """
    found = dict(seeds)
    for node in walk(*roots, stop=seeds.__contains__):
        if node in seeds:
            continue
        inner = [found[child] for child in node.children]
        if is_call(node, "where"):
            # Not a sum of products, so that a NaN in the branch not taken stays out.
            found[node] = call("where", node.args[0], *inner[1:])
        elif isinstance(node, Call | Apply):
            moving = [(index, tangent) for index, tangent in enumerate(inner) if tangent is not ZERO]
            found[node] = sum_of(call("*", _partial(node, i, or_differences), tangent) for i, tangent in moving)
        else:
            found[node] = ZERO
    return [found[root] for root in roots]


def adjoints(root: Node, variables: Sequence[Node]) -> dict[Node, Node]:
    """Reverse-mode differentiation: the derivative in each of the variables, which may hold one another.

    In the chain rule zero absorbs NaN and infinity, so neither a branch not taken nor sqrt(D*t) at t = 0 spoils it.
    """
    nodes, moving = walk(root), set(variables)
    for node in nodes:
        if not moving.isdisjoint(node.children):
            moving.add(node)
    found: dict[Node, Node] = {root: ONE}
    for node in reversed(nodes):
        for index, child in enumerate(node.children):
            if child in moving and isinstance(node, Call | Apply):
                factors = found.get(node, ZERO), _partial(node, index, or_differences=True)
                is_plain = any(isinstance(factor, Number) and np.isfinite(factor.value) for factor in factors)
                found[child] = call("+", found.get(child, ZERO), call("*" if is_plain else "absorbing*", *factors))
    return {variable: found.get(variable, ZERO) for variable in variables}


def expand_derivatives(root: Node) -> Node:
    """Carry out each `d(expression, x)` by the chain rule, leaving derivatives only on `Apply` nodes.

    A step inside `d`, such as `where(x < 1, a, b)`, is given a derivative of zero: its jump is not represented.
    """
    return transform(root, lambda n: differentiate(*n.args) if is_call(n, "d") else n)


def is_affine(root: Node, variables: Iterable[Node]) -> bool:
    """Whether the tree is a constant plus a linear combination of the variables, judged from its form."""
    chosen = set(variables)
    degrees: dict[Node, int] = {}
    for node in walk(root, stop=chosen.__contains__):
        inner = [] if node in chosen else [degrees[child] for child in node.children]
        match node.function if isinstance(node, Call) else None:
            case _ if not any(inner):
                degrees[node] = int(node in chosen)
            case "+" | "-" | "neg":
                degrees[node] = max(inner)
            case "*":
                degrees[node] = min(sum(inner), 2)
            case "/" if not inner[1]:
                degrees[node] = inner[0]
            case "where" if not inner[0]:
                degrees[node] = max(inner)
            case _:
                degrees[node] = 2
    return degrees[root] <= 1


def solved_for(residual: Node, unknown: Node) -> Node | None:
    """What `unknown` must equal for the residual to vanish, if the residual is affine in it."""
    if not is_affine(residual, [unknown]) or (coefficient := differentiate(residual, unknown)) is ZERO:
        return None
    return call("/", call("neg", plug_in(residual, {unknown: ZERO})), coefficient)


def isolate(residuals: Sequence[Node], unknowns: Sequence[Node]) -> dict[Node, Node] | None:
    """Gaussian elimination: each unknown as an expression free of them all, or None where that is not possible."""
    if len(residuals) != len(unknowns):
        return None
    rank = {unknown: index for index, unknown in enumerate(unknowns)}

    def held(root: Node) -> list[Node]:
        return [node for node in walk(root, stop=rank.__contains__) if node in rank]

    pending = {index: (residual, held(residual)) for index, residual in enumerate(residuals)}
    steps: list[tuple[Node, Node]] = []
    while pending:
        pivots = (
            (index, unknown, value)
            for index, (residual, holds) in sorted(pending.items(), key=lambda item: len(item[1][1]))
            for unknown in sorted(holds, key=lambda node: (_may_vanish(residual, node), rank[node] != index))
            if (value := solved_for(residual, unknown))
        )
        if (pivot := next(pivots, None)) is None:
            return None
        index, unknown, value = pivot
        del pending[index]
        steps.append((unknown, value))
        for index, (residual, holds) in pending.items():
            if unknown in holds:
                rest = plug_in(residual, {unknown: value})
                pending[index] = rest, held(rest)
    solved: dict[Node, Node] = {}
    for unknown, value in reversed(steps):
        solved[unknown] = plug_in(value, solved)
    return solved


def _may_vanish(residual: Node, unknown: Node) -> bool:
    return not isinstance(differentiate(residual, unknown), Number)


def _partial(node: Call | Apply, index: int, or_differences: bool) -> Node:
    if isinstance(node, Apply):
        return Apply(node.name, node.args, tuple(order + (i == index) for i, order in enumerate(node.orders)))
    if isinstance(node.function, Routine):
        return _routine_partial(node, node.function, index)
    if or_differences and not (node.function in OPERATIONS and OPERATIONS[node.function].partials[index]):
        return _central_difference(node, index)
    formula = _derivative_rule(node.function, index)
    arguments: dict[Node, Node] = {Name(letter): arg for letter, arg in zip("abc", node.args, strict=False)}
    filled = dict(arguments)
    for part in walk(formula, stop=arguments.__contains__):
        if part not in arguments:
            filled[part] = call(part.function, *(filled[arg] for arg in part.args)) if isinstance(part, Call) else part
    return filled[formula]


def _routine_partial(node: Call, routine: Routine, index: int) -> Node:
    """By Leibniz's rule, or for a root by the implicit function theorem."""
    if index < 2:
        edge = routine.opened(routine.body, node.args[index], node.args) if routine.kind == "integral" else ZERO
        return edge if index else call("neg", edge)
    argument = placeholders(index - 1)[-1]
    (slope,) = tangents([routine.body], {argument: ONE}, or_differences=True)
    if routine.kind == "root":
        (along,) = tangents([routine.body], {VARIABLE: ONE}, or_differences=True)
        return routine.opened(call("neg", call("/", slope, along)), node, node.args)
    jumps = [part for part in walk(routine.body) if is_call(part, *JUMPS) or isinstance(part, Apply)]
    if routine.kind == "integral" and any({argument, VARIABLE} <= set(walk(part)) for part in jumps):
        return _central_difference(node, index)  # The rule would miss what a moving jump adds.
    if slope is ZERO:
        return ZERO
    found = _with_body(node, slope)
    if routine.kind == "sum":
        return found
    # The derivative of an integrand may overflow, or be too singular to integrate, where the integrand is not.
    if not (distance := _singular_distance(routine, argument)):
        return _or_else(found, node, lambda spare: _central_difference(spare, index))
    found = _or_else(found, node, lambda spare: _following(spare, routine, argument, distance))
    return _or_else(found, node, lambda spare: _central_difference(spare, index, _STEP_IF_SINGULAR))


def _with_body(node: Call, body: Node) -> Node:
    routine = cast(Routine, node.function)
    return Call(Routine(routine.kind, body, routine.variable, routine.weight), node.args)


def _or_else(first: Node, integral: Call, other: Callable[[Call], Node]) -> Node:
    """Where `first` is NaN, what `other` makes of the integral. Elsewhere a limit of NaN spares it the work."""
    is_number, (low, *rest) = call("==", first, first), integral.args
    spare = Call(integral.function, (call("where", is_number, Number(np.nan), low), *rest))
    return call("where", is_number, first, other(spare))


def _singular_distance(routine: Routine, argument: Node) -> Node | None:
    """A part such as `x - a` in `log(abs(x - a))`, which vanishes at a singularity that the argument moves."""
    for node in walk(routine.body) if not routine.weight else ():
        match node:
            case Call("^", (_, Number(power))) if power % 1 == 0:
                pass
            case Call("^" | "sqrt" | "cbrt" | "log" | "log2" | "log10", (inner, *_)):
                is_even = is_call(inner, "abs") or (is_call(inner, "^") and inner.args[1] is Number(2.0))
                if (is_even or node.function == "cbrt") and {argument, VARIABLE} <= set(walk(inner)):
                    return inner.children[0] if is_even else inner
    return None


def _following(node: Call, routine: Routine, argument: Node, distance: Node) -> Node:
    """Reynolds's transport theorem, for points that move at the speed v which keeps the distance as it is.

    d/da of the integral of f is the integral of (Df/Da + f dv/dx), less f v between the limits.
    """
    in_argument, along = (tangents([distance], {seed: ONE}, or_differences=True)[0] for seed in (argument, VARIABLE))
    speed, body = call("neg", call("/", in_argument, along)), routine.body
    (carried,) = tangents([body], {argument: ONE, VARIABLE: speed, distance: ZERO}, or_differences=True)
    (stretch,) = tangents([speed], {VARIABLE: ONE}, or_differences=True)
    low, high = (routine.opened(call("*", body, speed), limit, node.args) for limit in node.args[:2])
    return call("+", _with_body(node, call("+", carried, call("*", body, stretch))), call("-", low, high))


def _central_difference(node: Call, index: int, share: float = _CENTRAL_STEP) -> Node:
    x = node.args[index]
    step = call("*", Number(share), call("where", x, call("abs", x), ONE))
    ahead, behind = (Call(node.function, (*node.args[:index], call(s, x, step), *node.args[index + 1 :])) for s in "+-")
    return call("/", call("-", ahead, behind), call("*", Number(2.0), step))


@cache
def _derivative_rule(function: str, index: int) -> Node:
    text = OPERATIONS[function].partials[index] if function in OPERATIONS else None
    if text is None:
        raise ProblemError(f"{function}(...) cannot be differentiated in argument {index + 1}. Write it another way.")
    return substitute(parse(text), {Name(name): Number(value) for name, value in CONSTANTS.items()})
