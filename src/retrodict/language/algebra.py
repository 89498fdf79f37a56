"""Building and differentiating trees, simplifying on the way."""

from functools import cache

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.functions import CONSTANTS, FUNCTIONS
from retrodict.language.parser import parse
from retrodict.language.tree import ONE, ZERO, Apply, Call, Name, Node, Number, substitute, transform, walk

MAX_NODES = 50_000


def call(function: str, *args: Node) -> Node:
    """`Call`, with constants folded and sums and products with 0 and 1 dropped."""
    numbers = [arg.value for arg in args if isinstance(arg, Number)]
    if len(numbers) == len(args) and function in FUNCTIONS:
        with np.errstate(all="ignore"):
            return Number(float(FUNCTIONS[function].compute(np, *numbers)))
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


def simplify(root: Node) -> Node:
    return transform(root, lambda node: call(node.function, *node.args) if isinstance(node, Call) else node)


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
    slopes: dict[Node, Node] = {variable: ONE}
    for node in walk(root, stop=lambda node: node is variable):
        if node is variable:
            continue
        inner = [slopes[child] for child in node.children]
        total: Node = ZERO
        if isinstance(node, Call) and node.function == "where":
            # Not a sum of products, so that a NaN in the branch not taken stays out.
            total = call("where", node.args[0], *inner[1:])
        elif isinstance(node, Call | Apply):
            for index, slope in enumerate(inner):
                if slope is not ZERO:
                    total = call("+", total, call("*", _partial(node, index), slope))
        slopes[node] = total
    check_size(slopes[root])
    return slopes[root]


def expand_derivatives(root: Node) -> Node:
    """Carry out each `d(expression, x)` by the chain rule, leaving derivatives only on `Apply` nodes.

    A step inside `d`, such as `where(x < 1, a, b)`, is given slope zero: its jump is not represented.
    """
    return transform(root, lambda n: differentiate(*n.args) if isinstance(n, Call) and n.function == "d" else n)


def is_affine(root: Node, variables: list[Node] | list[Apply]) -> bool:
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


def _partial(node: Call | Apply, index: int) -> Node:
    if isinstance(node, Apply):
        return Apply(node.name, node.args, tuple(order + (i == index) for i, order in enumerate(node.orders)))
    formula = _slope(node.function, index)
    arguments: dict[Node, Node] = {Name(letter): arg for letter, arg in zip("abc", node.args, strict=False)}
    filled = dict(arguments)
    for part in walk(formula, stop=arguments.__contains__):
        if part not in arguments:
            filled[part] = call(part.function, *(filled[arg] for arg in part.args)) if isinstance(part, Call) else part
    return filled[formula]


@cache
def _slope(function: str, index: int) -> Node:
    text = FUNCTIONS[function].slopes[index] if function in FUNCTIONS else None
    if text is None:
        raise ProblemError(f"{function}(...) cannot be differentiated in argument {index + 1}. Write it another way.")
    return substitute(parse(text), {Name(name): Number(value) for name, value in CONSTANTS.items()})
