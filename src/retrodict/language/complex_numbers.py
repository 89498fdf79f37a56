"""Complex numbers as pairs of real trees, so that all which computes, compiles or differentiates a tree stays real."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import TypeGuard

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.algebra import call, plug_in
from retrodict.language.parser import PAIR, parse
from retrodict.language.printer import show
from retrodict.language.tree import ONE, ZERO, Apply, Call, Name, Node, Number, is_call, walk

IMAGINARY = ".imag"
"""After the name of a model's output, it names the output that holds its imaginary part."""
PARTS = ("real", "imag", "angle", "conj")
_LARGEST_PRODUCT = 16  # Whole powers up to this are multiplied out.

# Of z = a + bj and w = c + dj.
_REAL = {"real": "a", "imag": "b", "abs": "hypot(a, b)", "angle": "atan2(b, a)"}
_ROOT, _SIDE = "sqrt((where(a < 0, -a, a) + hypot(a, b))/2)", "where(b < 0, -1, 1)"
_IN_PARTS = {
    "+": ("a + c", "b + d"),
    "-": ("a - c", "b - d"),
    "*": ("a*c - b*d", "a*d + b*c"),
    "/": ("(a*c + b*d)/(c^2 + d^2)", "(b*c - a*d)/(c^2 + d^2)"),
    "neg": ("-a", "-b"),
    "conj": ("a", "-b"),
    "exp": ("exp(a)*cos(b)", "exp(a)*sin(b)"),
    "expm1": ("expm1(a)*cos(b) - 2*sin(b/2)^2", "exp(a)*sin(b)"),
    "log": ("log(hypot(a, b))", "atan2(b, a)"),
    # The smaller part comes by division, since a difference would lose it.
    "sqrt": (
        f"where(a < 0, {_SIDE}*b/(2*{_ROOT}), {_ROOT})",
        f"where(a < 0, {_SIDE}*{_ROOT}, b/max(2*{_ROOT}, 1e-300))",
    ),
    "sin": ("sin(a)*cosh(b)", "cos(a)*sinh(b)"),
    "cos": ("cos(a)*cosh(b)", "-sin(a)*sinh(b)"),
    "sinh": ("sinh(a)*cos(b)", "cosh(a)*sin(b)"),
    "cosh": ("cosh(a)*cos(b)", "sinh(a)*sin(b)"),
    "tanh": tuple(f"{top}/(1 + (tanh(a)*tan(b))^2)" for top in ("tanh(a)*(1 + tan(b)^2)", "tan(b)*(1 - tanh(a)^2)")),
}
_IN_OTHERS = {
    "^": "exp(w*log(z))",
    "tan": "-1j*tanh(1j*z)",
    "log1p": "log(1 + z)",
    "log2": "log(z)/log(2)",
    "log10": "log(z)/log(10)",
    "asin": "-1j*log(1j*z + sqrt(1 - z^2))",
    "acos": "acos(0) - asin(z)",
    "atan": "0.5j*(log(1 - 1j*z) - log(1 + 1j*z))",
    "asinh": "log(z + sqrt(z^2 + 1))",
    "acosh": "log(z + sqrt(z + 1)*sqrt(z - 1))",
    "atanh": "(log(1 + z) - log(1 - z))/2",
}


def pair(real: Node, imaginary: Node) -> Node:
    return Call(PAIR, (real, imaginary))


def is_complex(node: Node) -> TypeGuard[Call]:
    return is_call(node, PAIR)


def parts(node: Node) -> Sequence[Node]:
    return node.args if is_complex(node) else (node, ZERO)


def real_valued(node: Node) -> Node | None:
    """The node as a real number; None unless it is one wherever the model's outputs are. Elsewhere it is NaN."""
    real, imaginary = parts(node)
    if imaginary is ZERO:
        return real
    outputs = [use for use in walk(imaginary) if isinstance(use, Apply) and use.name.endswith(IMAGINARY)]
    if outputs and plug_in(imaginary, dict.fromkeys(outputs, ZERO)) is ZERO:
        return call("where", call("==", imaginary, ZERO), real, Number(np.nan))
    return None


def as_real(node: Node, needed_by: str) -> Node:
    if (real := real_valued(node)) is None:
        raise ProblemError(
            f"{needed_by} needs a real number, but {show(node, 60)} is complex. Take real(...), imag(...), abs(...) "
            "or angle(...) of it."
        )
    return real


def complex_call(function: str, *args: Node) -> Node:
    """As `call`, for arguments that may be complex. Logs, roots and powers take their principal values."""
    if not any(map(is_complex, args)) and function not in PARTS:
        return call(function, *args)
    letters = dict(zip("abcd", (part for arg in args for part in parts(arg)), strict=False))
    match function, args:
        case ("where", (test, chosen, other)):
            test = as_real(test, "The test of where")
            return pair(*(call("where", test, x, y) for x, y in zip(parts(chosen), parts(other), strict=True)))
        case ("conj", (z,)) if not is_complex(z):
            return z
        case ("/", (z, w)) if not is_complex(w):
            return pair(*(call("/", part, w) for part in parts(z)))
        case ("^", (z, Number(0.5))):
            return complex_call("sqrt", z)
        case ("^", (z, Number(power))) if power % 1 == 0 and 0 < abs(power) <= _LARGEST_PRODUCT:
            product = z
            for _ in range(int(abs(power)) - 1):
                product = complex_call("*", product, z)
            return product if power > 0 else complex_call("/", ONE, product)
    if function in _REAL:
        return _filled(_REAL[function], letters)
    if function in _IN_PARTS:
        return pair(*(_filled(text, letters) for text in _IN_PARTS[function]))
    if function in _IN_OTHERS:
        return _filled(_IN_OTHERS[function], dict(zip("zw", (pair(*parts(args[0])), *args[1:]), strict=False)))
    return call(function, *(as_real(arg, function) for arg in args))


def _filled(text: str, letters: Mapping[str, Node]) -> Node:
    filled: dict[Node, Node] = {}
    for node in walk(formula := _parsed(text)):
        if isinstance(node, Call):
            filled[node] = complex_call(node.function, *(filled[arg] for arg in node.args))
        else:
            filled[node] = letters[node.name] if isinstance(node, Name) else node
    return filled[formula]


_parsed = cache(parse)
