"""The code of a `Routine`: a sum, a root or an integral, with its own limits in each lane."""

from collections.abc import Mapping

import numpy as np

from retrodict.compiled.code import MASK, WHOLE, Value
from retrodict.compiled.quadrature import Body, write_integral
from retrodict.language.binders import MAX_TERMS
from retrodict.language.tree import Node, Routine
from retrodict.problem.series import Series

_SCANNED = np.array([0, 1e-9, *np.arange(1, 16) / 16, 1 - 1e-9, 1])  # An end may be a root, or have no value.
_MAX_ITERATIONS = 300
_LEAST_FALL = 1e-6
"""At a root the function is at most this share of its size at the scan. At a jump or a pole it is not."""


def write_routine(routine: Routine, low: Value, high: Value, body: Body, inputs: Mapping[str, Series]) -> Value:
    if routine.kind == "integral":
        return write_integral(routine, low, high, body, inputs)
    return (_write_sum if routine.kind == "sum" else _write_root)(routine.body, low, high, body)


def _write_sum(tree: Node, first: Value, last: Value, body: Body) -> Value:
    code = first.code
    is_valid = first.equals(first.apply("floor")) & last.equals(last.apply("floor")) & (last - first < MAX_TERMS)
    total, step = code.variable(0.0), code.variable(0.0)
    with code.repeat() as go_on_if:
        go_on_if(running := is_valid & (step.value <= last - first))
        total.update(running, total.value + body(tree, first + step.value))
        step.value = step.value + 1.0
    return is_valid.choose(total.value, np.nan)


def _write_root(tree: Node, low: Value, high: Value, body: Body) -> Value:
    """A scan that must show one change of sign, and then the method of Chandrupatla (1997), to rounding."""
    code = low.code
    a, fa, b, fb, c, fc, zero = (code.variable(np.nan) for _ in range(7))
    changes, largest, shares = code.variable(0.0), code.variable(0.0), code.constant("root:", _SCANNED)
    for index in code.range(len(_SCANNED)):
        f = body(tree, x := low * (1.0 - shares[index]) + high * shares[index])
        crosses = ((f > 0.0) & (fc.value < 0.0)) | ((f < 0.0) & (fc.value > 0.0))
        for variable, new in ((a, x), (fa, f), (b, c.value), (fb, fc.value), (changes, changes.value + 1.0)):
            variable.update(crosses, new)
        zero.update(f.equals(0.0), x)
        largest.update(f.is_finite(), largest.value.at_least(abs(f)))
        c.update(abs(f) > 0.0, x)
        fc.update(abs(f) > 0.0, f)
    share, running, turn = code.variable(0.5), code.variable(changes.value.equals(1.0), MASK), code.variable(0, WHOLE)
    with code.repeat() as go_on_if:
        go_on_if(running.value & (turn.value < _MAX_ITERATIONS))
        f = body(tree, x := a.value + share.value * (b.value - a.value))
        crosses = running.value & ((f > 0.0) ^ (fa.value > 0.0))
        for newest, opposite, dropped, new in ((a, b, c, x), (fa, fb, fc, f)):
            dropped.value = crosses.choose(opposite.value, newest.value)
            opposite.update(crosses, newest.value)
            newest.update(running.value, new)
        least = (abs(x) * 4e-16 + abs(high - low) * 1e-60) / abs(b.value - a.value)
        quadratic, is_smooth = _inverse_quadratic(*(each.value for each in (a, b, c, fa, fb, fc)))
        share.value = is_smooth.choose(quadratic, 0.5).at_least(least).at_most(1.0 - least)
        running.value, turn.value = running.value & (least < 0.5) & (abs(f) > 0.0), turn.value + 1
    is_root = changes.value.equals(1.0) & ~running.value & (abs(fa.value) <= largest.value * _LEAST_FALL)
    return is_root.choose(a.value, changes.value.equals(0.0).choose(zero.value, np.nan))


def _inverse_quadratic(a: Value, b: Value, c: Value, fa: Value, fb: Value, fc: Value) -> tuple[Value, Value]:
    """The share of the way from a to b at which it crosses zero, and whether it is monotonic there."""
    xi, phi = (a - b) / (c - b), (fa - fb) / (fc - fb)
    share = fa / (fb - fa) * fc / (fb - fc) + (c - a) / (b - a) * fa / (fc - fa) * fb / (fc - fb)
    return share, (phi * phi < xi) & ((1.0 - phi) * (1.0 - phi) < 1.0 - xi) & share.is_finite()
