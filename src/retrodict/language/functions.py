"""The operators and functions of the language: how to compute each, and its partial derivatives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from retrodict.language.arrays import Array, Namespace, special

WHOLE_TOLERANCE = 1e-9
"""An index may be so far from a whole number, as 0.1*30 is."""


@dataclass(frozen=True)
class BuiltIn:
    compute: Callable[..., Array]
    """Takes `xp`, then the arguments."""
    partials: tuple[str | None, ...]
    """The derivative in each argument (a, b, c), in the language itself; None where there is no formula."""


def _numpy(name: str, *partials: str | None) -> BuiltIn:
    return BuiltIn(lambda xp, *args: getattr(xp, name)(*args), partials)


def _special(name: str, *partials: str | None) -> BuiltIn:
    return BuiltIn(lambda xp, *args: getattr(special(xp), name)(*args), partials)


def is_text(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, np.ndarray) and value.dtype.kind == "U")


def _test(name: str, num_args: int = 2) -> BuiltIn:
    """Truth is 1.0 or 0.0, so that `(t > 5) - (t > 9)` is ordinary arithmetic."""
    return BuiltIn(
        lambda xp, *args: getattr(np if any(map(is_text, args)) else xp, name)(*args) * 1.0, ("0",) * num_args
    )


def _power(xp: Namespace, base: Array, exponent: Array) -> Array:
    # Small whole powers as products: faster than pow, and differentiable at zero.
    if isinstance(exponent, float) and exponent in (2, 3, 4):
        square = base * base
        return square if exponent == 2 else square * (base if exponent == 3 else square)
    return xp.power(base, exponent)


def _lambertw(xp: Namespace, x: Array) -> Array:
    w = special(xp).lambertw(x)
    return xp.where(xp.imag(w) == 0, xp.real(w), np.nan)


FUNCTIONS: dict[str, BuiltIn] = {
    "+": _numpy("add", "1", "1"),
    "-": _numpy("subtract", "1", "-1"),
    "*": _numpy("multiply", "b", "a"),
    "/": _numpy("divide", "1/b", "-a/b^2"),
    "^": BuiltIn(_power, ("b*a^(b - 1)", "where(a == 0, 0, a^b*log(a))")),
    "neg": _numpy("negative", "-1"),
    "<": _test("less"),
    "<=": _test("less_equal"),
    ">": _test("greater"),
    ">=": _test("greater_equal"),
    "==": _test("equal"),
    "!=": _test("not_equal"),
    "and": _test("logical_and"),
    "or": _test("logical_or"),
    "not": _test("logical_not", 1),
    "where": _numpy("where", "0", "a != 0", "a == 0"),
    "min": _numpy("minimum", "a <= b", "a > b"),
    "max": _numpy("maximum", "a >= b", "a < b"),
    "abs": _numpy("abs", "sign(a)"),
    "sign": _numpy("sign", "0"),
    "floor": _numpy("floor", "0"),
    "ceil": _numpy("ceil", "0"),
    "mod": _numpy("mod", "1", "-floor(a/b)"),
    "sqrt": _numpy("sqrt", "0.5/sqrt(a)"),
    "cbrt": _numpy("cbrt", "1/(3*cbrt(a)^2)"),
    "hypot": _numpy("hypot", "a/hypot(a, b)", "b/hypot(a, b)"),
    "exp": _numpy("exp", "exp(a)"),
    "expm1": _numpy("expm1", "exp(a)"),
    "log": _numpy("log", "1/a"),
    "log1p": _numpy("log1p", "1/(1 + a)"),
    "log2": _numpy("log2", "1/(a*log(2))"),
    "log10": _numpy("log10", "1/(a*log(10))"),
    "logistic": BuiltIn(lambda xp, a: xp.exp(-xp.logaddexp(0.0, -a)), ("logistic(a)*logistic(-a)",)),
    "sin": _numpy("sin", "cos(a)"),
    "cos": _numpy("cos", "-sin(a)"),
    "tan": _numpy("tan", "1 + tan(a)^2"),
    "asin": _numpy("arcsin", "1/sqrt(1 - a^2)"),
    "acos": _numpy("arccos", "-1/sqrt(1 - a^2)"),
    "atan": _numpy("arctan", "1/(1 + a^2)"),
    "atan2": _numpy("arctan2", "b/(a^2 + b^2)", "-a/(a^2 + b^2)"),
    "sinh": _numpy("sinh", "cosh(a)"),
    "cosh": _numpy("cosh", "sinh(a)"),
    "tanh": _numpy("tanh", "1 - tanh(a)^2"),
    "asinh": _numpy("arcsinh", "1/sqrt(a^2 + 1)"),
    "acosh": _numpy("arccosh", "1/sqrt(a^2 - 1)"),
    "atanh": _numpy("arctanh", "1/(1 - a^2)"),
    "erf": _special("erf", "2/sqrt(pi)*exp(-a^2)"),
    "erfc": _special("erfc", "-2/sqrt(pi)*exp(-a^2)"),
    "erfcx": _special("erfcx", "2*a*erfcx(a) - 2/sqrt(pi)"),
    "exp1": _special("exp1", "-exp(-a)/a"),
    "expi": _special("expi", "exp(a)/a"),
    "lambertw": BuiltIn(_lambertw, ("1/(a + exp(lambertw(a)))",)),
    "gamma": _special("gamma", "gamma(a)*digamma(a)"),
    "lgamma": _special("gammaln", "digamma(a)"),
    "digamma": _special("digamma", None),
    "besselj": _special("jv", None, "(besselj(a - 1, b) - besselj(a + 1, b))/2"),
    "bessely": _special("yv", None, "(bessely(a - 1, b) - bessely(a + 1, b))/2"),
    "besseli": _special("iv", None, "(besseli(a - 1, b) + besseli(a + 1, b))/2"),
    "besselk": _special("kv", None, "-(besselk(a - 1, b) + besselk(a + 1, b))/2"),
    "j0": _special("j0", "-j1(a)"),
    "j1": _special("j1", "(j0(a) - besselj(2, a))/2"),
    "y0": _special("y0", "-y1(a)"),
    "y1": _special("y1", "(y0(a) - bessely(2, a))/2"),
    "i0": _special("i0", "i1(a)"),
    "i1": _special("i1", "(i0(a) + besseli(2, a))/2"),
    "k0": _special("k0", "-k1(a)"),
    "k1": _special("k1", "-(k0(a) + besselk(2, a))/2"),
}


def _absorbing_product(xp: Namespace, a: Array, b: Array) -> Array:
    return xp.where((a == 0) | (b == 0), 0.0, a * b)


def _index(xp: Namespace, index: Array, size: Array) -> Array:
    whole = xp.floor(index + 0.5)
    return xp.where((xp.abs(index - whole) <= WHOLE_TOLERANCE) & (whole >= 0) & (whole < size), whole, np.nan)


OPERATIONS = FUNCTIONS | {
    "checked": BuiltIn(lambda xp, value, margin: xp.where(margin >= 0, value, np.nan), ("1", "0")),
    "index": BuiltIn(_index, ("0", "0")),
    "absorbing*": BuiltIn(_absorbing_product, ("b", "a")),
    "xlogy": _special("xlogy", "log(b)", "where(a == 0, 0, a/b)"),
    "xlog1py": _special("xlog1py", "log1p(b)", "where(a == 0, 0, a/(1 + b))"),
    "ndtr": _special("ndtr", "exp(-a^2/2)/sqrt(2*pi)"),
    "log_ndtr": _special("log_ndtr", "sqrt(2/pi)/erfcx(-a/sqrt(2))"),
    **{name: _special(name, None) for name in ("ndtri_exp", "erfinv")},
    **{name: _special(name, None, None) for name in ("stdtr", "stdtrit", "gammaincinv", "gammainccinv")},
    "gammainc": _special("gammainc", None, "exp((a - 1)*log(b) - b - lgamma(a))"),
    "gammaincc": _special("gammaincc", None, "-exp((a - 1)*log(b) - b - lgamma(a))"),
    **{name: _special(name, None, None, None) for name in ("betainc", "betaincc", "betaincinv", "betainccinv")},
}
"""With those that only densities and gradients use, and that users cannot write."""

ALIASES = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "ln": "log",
    "pow": "^",
    "minimum": "min",
    "maximum": "max",
    "gammaln": "lgamma",
    "expit": "logistic",
    "jv": "besselj",
    "yv": "bessely",
    "iv": "besseli",
    "kv": "besselk",
}
CONSTANTS = {"pi": np.pi, "π": np.pi}
