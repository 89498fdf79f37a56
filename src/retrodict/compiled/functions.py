"""The code for each operator and function of the language."""

import operator
from collections.abc import Callable
from functools import partial

from retrodict.compiled import elementary
from retrodict.compiled.code import Value
from retrodict.language.functions import WHOLE_TOLERANCE


def _test(compare: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *args: compare(*args).choose(1.0, 0.0)


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda first, *others: first.apply(name, *others)


def _times(logarithm: Callable[[Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: (a.equals(0.0) & b.equals(b)).choose(0.0, a * logarithm(b))


def _mod(a: Value, b: Value) -> Value:
    """With the sign of the divisor, as in NumPy."""
    rest = a % b
    return rest.equals(0.0).choose((rest * 0.0).apply("copysign", b), ((rest < 0.0) ^ (b < 0.0)).choose(rest + b, rest))


def _index(index: Value, size: Value) -> Value:
    whole = (index + 0.5).apply("floor")
    return ((abs(index - whole) <= WHOLE_TOLERANCE) & (whole >= 0.0) & (whole < size)).choose(whole, float("nan"))


def whole_power(base: Value, exponent: int) -> Value:
    """By repeated squaring."""
    if exponent < 0:
        return 1.0 / whole_power(base, -exponent)
    if exponent == 1:
        return base
    half = whole_power(base, exponent // 2)
    return half * half * base if exponent % 2 else half * half


_IN_LIBM = ("cbrt", "hypot", "log2", "log10", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh")
_SCIPY_NAMES = {"lgamma": "gammaln", "digamma": "psi"} | {f"bessel{kind}": f"{kind}v" for kind in "jyik"}

_WRITERS: dict[str, Callable[..., Value]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": elementary.power,
    "neg": operator.neg,
    "absorbing*": lambda a, b: (a.equals(0.0) | b.equals(0.0)).choose(0.0, a * b),
    "<": _test(operator.lt),
    "<=": _test(operator.le),
    ">": _test(operator.gt),
    ">=": _test(operator.ge),
    "==": _test(Value.equals),
    "!=": _test(Value.differs),
    "and": _test(lambda a, b: a.differs(0.0) & b.differs(0.0)),
    "or": _test(lambda a, b: a.differs(0.0) | b.differs(0.0)),
    "not": _test(lambda a: a.equals(0.0)),
    "where": lambda a, b, c: a.differs(0.0).choose(b, c),
    "min": _intrinsic("minimum"),
    "max": _intrinsic("maximum"),
    "abs": abs,
    "sign": lambda a: (a > 0.0).choose(1.0, (a < 0.0).choose(-1.0, abs(a))),
    "mod": _mod,
    "index": _index,
    "checked": lambda value, margin: (margin >= 0.0).choose(value, float("nan")),
    "exp": elementary.exp,
    "expm1": elementary.expm1,
    "log": elementary.log,
    "log1p": elementary.log1p,
    "xlogy": _times(elementary.log),
    "xlog1py": _times(elementary.log1p),
    "logistic": lambda a: 1.0 / (elementary.exp(-a) + 1.0),
    "sin": elementary.sine,
    "cos": partial(elementary.sine, is_cosine=True),
    "tanh": elementary.tanh,
    "lambertw": elementary.lambertw,
    **{name: _intrinsic(name) for name in ("floor", "ceil", "sqrt")},
    **{name: partial(elementary.from_libm, name) for name in (*_IN_LIBM, "atanh")},
}


def write_call(function: str, *args: Value) -> Value:
    """A function with no code of its own here is the one in `scipy.special`."""
    if function in _WRITERS:
        return _WRITERS[function](*args)
    return elementary.from_scipy(_SCIPY_NAMES.get(function, function), *args)
