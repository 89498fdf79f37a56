"""MathML and PEtab's formulas as trees of our language, whose names are still the identifiers of the files."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import Any

from retrodict.errors import ProblemError
from retrodict.language.algebra import call, check_size
from retrodict.language.parser import BINDING, parse
from retrodict.language.tree import ONE, ZERO, Call, Name, Node, Number, substitute, transform

TIME = Name("model:time")
"""No identifier has a colon in it."""
_HUGE = 1e300  # Stands for infinity, which our language has no word for.
_AVOGADRO = 6.02214179e23  # As SBML Level 3 fixes it.
_TRIGONOMETRY = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_RECIPROCALS = {"sec": "cos", "csc": "sin", "cot": "tan", "sech": "cosh", "csch": "sinh", "coth": "tanh"}
_SAME = {name: name for name in (*_TRIGONOMETRY, "exp", "sqrt", "abs", "sign", "floor", "log10", "log2", "neg", "not")}
_SAME |= {f"arc{name}": f"a{name}" for name in _TRIGONOMETRY} | {"ln": "log", "ceiling": "ceil", "not_": "not"}
_COMPARISONS = {"lt": "<", "leq": "<=", "gt": ">", "geq": ">=", "eq": "==", "neq": "!="}
_CHAINED = {"+": ZERO, "*": ONE, "and": ONE, "or": ZERO, "min": Number(_HUGE), "max": Number(-_HUGE)}
_CONSTANTS = {"true": 1.0, "false": 0.0, "pi": math.pi, "exponentiale": math.e, "inf": _HUGE}


def number(value: float) -> Number:
    if math.isnan(value):
        raise ProblemError("It holds NaN. Give a number.")
    return Number(max(-_HUGE, min(_HUGE, float(value))))


def _truncated(a: Node, b: Node) -> Node:
    return call("*", call("sign", ratio := call("/", a, b)), call("floor", call("abs", ratio)))


def _piecewise(*args: Node) -> Node:
    """With nothing for otherwise, the value is then undefined."""
    found = args[-1] if len(args) % 2 else Call("/", (ZERO, ZERO))
    for value, test in reversed(list(zip(args[::2], args[1::2], strict=False))):
        found = call("where", test, value, found)
    return found


_RULES: dict[tuple[str, int], Callable[..., Node]] = {
    **{(name, 1): partial(call, ours) for name, ours in _SAME.items()},
    **{(name, 1): partial(lambda f, a: call("/", ONE, call(f, a)), f) for name, f in _RECIPROCALS.items()},
    **{
        (f"arc{name}", 1): partial(lambda f, a: call(f"a{f}", call("/", ONE, a)), f) for name, f in _RECIPROCALS.items()
    },
    **{(name, 2): partial(call, name) for name in BINDING},
    ("-", 1): partial(call, "neg"),
    ("pow", 2): partial(call, "^"),
    ("power", 2): partial(call, "^"),
    ("log", 1): partial(call, "log"),
    ("log", 2): lambda a, base: (
        call("log10", a) if base is Number(10.0) else call("/", call("log", a), call("log", base))
    ),
    ("root", 2): lambda degree, a: call("^", a, call("/", ONE, degree)),
    ("factorial", 1): lambda a: call("gamma", call("+", a, ONE)),
    ("quotient", 2): _truncated,
    ("rem", 2): lambda a, b: call("-", a, call("*", b, _truncated(a, b))),
    ("xor", 2): lambda a, b: call("or", call("and", a, call("not", b)), call("and", b, call("not", a))),
    ("implies", 2): lambda a, b: call("or", call("not", a), b),
    ("rateOf", 1): lambda a: Call("d", (a, TIME)),
}


def _applied(function: str, args: Sequence[Node]) -> Node:
    if function in _CHAINED:
        return reduce(partial(call, function), args) if args else _CHAINED[function]
    if function in _COMPARISONS and len(args) > 1:
        return _applied("and", [call(_COMPARISONS[function], *pair) for pair in pairwise(args)])
    if function == "piecewise" and args:
        return _piecewise(*args)
    if function == "xor" and len(args) > 2:
        return reduce(_RULES["xor", 2], args)
    if (function, len(args)) not in _RULES:
        raise ProblemError(f"{function}(...) with {len(args)} arguments is not supported. Write it another way.")
    return _RULES[function, len(args)](*args)


def from_mathml(root: Any, functions: Mapping[str, tuple[Sequence[str], Node]], local: Mapping[str, Node]) -> Node:
    """From libSBML's tree. `functions` have their arguments' names and their bodies; `local` names hide others."""
    import libsbml

    def convert(node: Any, args: list[Node]) -> Node:
        kind, name = node.getType(), node.getName() or node.getCharacter()
        if node.isNumber():
            return number(node.getValue())
        if kind == libsbml.AST_NAME:
            return local.get(name) or Name(name)
        if kind in (libsbml.AST_NAME_TIME, libsbml.AST_NAME_AVOGADRO):
            return TIME if kind == libsbml.AST_NAME_TIME else Number(_AVOGADRO)
        if node.isConstant():
            return Number(_CONSTANTS[name])
        if kind == libsbml.AST_FUNCTION:
            if name not in functions or len(functions[name][0]) != len(args):
                raise ProblemError(f"No function {name} of {len(args)} arguments is defined. Define it.")
            arguments, body = functions[name]
            body = substitute(body, dict(zip(map(Name, arguments), args, strict=True)))
            check_size(body)
            return body
        if kind == libsbml.AST_FUNCTION_DELAY:
            raise ProblemError(
                "SBML's delay(...) is not supported. Import the model without it, and write x(time - tau)."
            )
        if kind == libsbml.AST_FUNCTION_LOG:  # MathML has the base first, and 10 if there is none.
            args = [args[-1], args[0] if len(args) > 1 else Number(10.0)]
        return _applied("rateOf" if kind == libsbml.AST_FUNCTION_RATE_OF else name, args)

    # libSBML nests a long sum, term within term, too deeply for recursion.
    stack, done = [(root, False)], list[Node]()
    while stack:
        node, is_entered = stack.pop()
        count = node.getNumChildren()
        if is_entered:
            done[len(done) - count :] = [convert(node, done[len(done) - count :])]
        else:
            stack += [(node, True), *((node.getChild(i), False) for i in reversed(range(count)))]
    return done[0]


def from_formula(text: str) -> Node:
    """A cell of a PEtab table."""
    _check_logic(text)
    text = re.sub(r"!\s*(\w+\b(?!\s*\())", r"!(\1)", text)
    text = re.sub(r"!(?!=)", " not_", text).replace("&&", " and ").replace("||", " or ")

    def convert(node: Node) -> Node:
        if isinstance(node, Name):
            word = node.name.lower()
            if word in ("true", "false", "inf"):
                return Number(_CONSTANTS[word])
            return TIME if node.name == "time" else node
        if isinstance(node, Call) and not node.keywords:
            return _applied(node.function.lower(), node.args)
        if not isinstance(node, Number):
            raise ProblemError(f"{text!r} is not a formula of PEtab's. Correct it.")
        return node

    return transform(parse(text), convert)


def _check_logic(text: str) -> None:
    """PEtab gives && and || one rank, where most languages do not."""
    has_or = [False]
    for token in re.findall(r"&&|\|\||[(),]", text):
        if token == "&&" and has_or[-1]:
            raise ProblemError(f"{text!r} mixes || and &&, which can be read in two ways. Add brackets.")
        if token in "()":
            has_or = [*has_or, False] if token == "(" else has_or[:-1] or [False]
        else:
            has_or[-1] = token == "||"
