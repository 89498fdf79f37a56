"""Elementary functions in all lanes at once, by range reduction and Taylor series (Cody and Waite 1980).

They are good to a few units in the last place, and treat NaN, infinity and zero as NumPy does. Other functions are
those of the C library or of SciPy, one lane at a time.
"""

import math
from collections.abc import Sequence

import numpy as np

from retrodict.compiled.code import ADDRESS, REAL, REALS, WHOLE, WHOLES, Value
from retrodict.compiled.host import WIDTH
from retrodict.runtime.native import address_of, signature_of

_ROUNDER = 1.5 * 2.0**52  # Adding it rounds to a whole number, which then stands in the low bits.
# Each constant in parts so short that their products with a whole number are exact, and what is left of it.
_LOG_2 = (0.6931471803691238, 1.9082149292705877e-10)
_HALF_PI = (1.5707963267341256, math.pi / 2 - 1.5707963267341256, 6.123233995736766e-17)
_LARGEST_ANGLE = 1e6  # Past it those products are no longer exact.


def bits(x: Value) -> Value:
    return x.convert("bitcast", WHOLES)


def from_bits(pattern: Value) -> Value:
    return pattern.convert("bitcast", REALS)


def bits_of(number: float) -> int:
    return int(np.float64(number).view(np.int64))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Estrin's scheme, whose chain of dependent operations is short. The constant term comes first."""
    terms = [x.code.cast(coefficient, REALS) for coefficient in coefficients]
    while len(terms) > 1:
        pairs = [terms[i : i + 2] for i in range(0, len(terms), 2)]
        terms, x = [pair[0] + pair[1] * x if pair[1:] else pair[0] for pair in pairs], x * x
    return terms[0]


def _reduced(x: Value, period: Sequence[float]) -> tuple[Value, Value]:
    """The nearest whole number of periods, and the rest."""
    shifted = x * (1 / sum(period)) + _ROUNDER
    count = shifted - _ROUNDER
    for part in period:
        x = x - count * part
    return bits(shifted) - bits_of(_ROUNDER), x


def _exp_and_expm1(x: Value) -> tuple[Value, Value]:
    count, rest = _reduced(x.at_least(-746.0).at_most(710.0), _LOG_2)
    excess = rest + rest * rest * _polynomial(rest, [1 / math.factorial(n) for n in range(2, 14)])
    half = count >> 1  # In two factors, so that it overflows and underflows only when it should.
    whole = (excess + 1.0) * from_bits((half + 1023) << 52) * from_bits((count - half + 1023) << 52)
    return whole, count.equals(0).choose(excess, whole - 1.0)


def exp(x: Value) -> Value:
    return _exp_and_expm1(x)[0]


def expm1(x: Value) -> Value:
    return _exp_and_expm1(x)[1]


def log(x: Value) -> Value:
    is_subnormal = x < 2.0**-1022
    pattern = bits(is_subnormal.choose(x * 2.0**54, x))
    power = (pattern - bits_of(0.5**0.5)) >> 52
    near_one = from_bits(pattern - (power << 52))
    count = from_bits(power + bits_of(_ROUNDER)) - is_subnormal.choose(_ROUNDER + 54, _ROUNDER)
    s = (near_one - 1.0) / (near_one + 1.0)
    found = count * _LOG_2[0] + (count * _LOG_2[1] + s * _polynomial(s * s, [2 / n for n in range(1, 23, 2)]))
    return ((x > 0.0) & (x < math.inf)).choose(found, x.equals(0.0).choose(-math.inf, (x < 0.0).choose(math.nan, x)))


def log1p(x: Value) -> Value:
    """With Kahan's correction for the rounding of 1 + x."""
    rounded = x + 1.0
    return (rounded.equals(1.0) | x.equals(math.inf)).choose(x, log(rounded) * (x / (rounded - 1.0)))


def tanh(x: Value) -> Value:
    excess = expm1((abs(x) * 2.0).at_most(50.0))
    return (excess / (excess + 2.0)).apply("copysign", x)


def power(base: Value, exponent: Value) -> Value:
    size = abs(base)
    found = (size.equals(1.0) | exponent.equals(0.0)).choose(1.0, exp(exponent * log(size)))
    is_whole, half = exponent.apply("floor").equals(exponent), exponent * 0.5
    signed = (is_whole & half.apply("floor").differs(half)).choose(found.apply("copysign", base), found)
    return ((base < 0.0) & (base > -math.inf) & ~is_whole).choose(math.nan, signed)


def sine(x: Value, is_cosine: bool = False) -> Value:
    quarters, rest = _reduced(x, _HALF_PI)
    quarters, square = quarters + int(is_cosine), rest * rest
    odd = rest * _polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in range(9)])
    even = _polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in range(9)])
    size = (quarters & 1).equals(0).choose(odd, even)
    found = x.code.variable((quarters & 2).equals(0).choose(size, -size))
    with x.code.when(is_far := abs(x) > _LARGEST_ANGLE):
        found.update(is_far, from_libm("cos" if is_cosine else "sin", x))
    return found.value


def lambertw(x: Value) -> Value:
    """The principal branch, by the iteration of Iacono and Boyd (2017) from a series or from Winitzki's guess."""
    p, rough = ((x * math.e + 1.0) * 2.0).apply("sqrt"), log1p(x)
    series = _polynomial(p, [-1, 1, -1 / 3, 11 / 72, -43 / 540, 769 / 17280])
    w = x.code.variable((x < -0.25).choose(series, rough * (1.0 - log1p(rough) / (rough + 2.0))))
    for _ in x.code.range(4):
        w.value = w.value / (w.value + 1.0) * (log(x / w.value) + 1.0)
    return (x.equals(0.0) | x.equals(math.inf)).choose(x, (p < 5e-3).choose(series, w.value))


def from_libm(name: str, *args: Value) -> Value:
    return _lane_by_lane(name, args, [])


def from_scipy(name: str, *args: Value) -> Value:
    """Through `scipy.special.cython_special`, which exports each function for reals to compiled code."""
    from scipy.special import cython_special

    signature = f"double ({'double, ' * len(args)}int __pyx_skip_dispatch)"
    # Cython numbers the versions of a function that takes several types, as in __pyx_fuse_1_0jv.
    exported = cython_special.__pyx_capi__.items()
    versions = [each for key, each in exported if key.removeprefix("__pyx_fuse_").lstrip("0123456789_") == name]
    capsule = next(each for each in versions if signature_of(each) == signature)
    code = args[0].code
    address = code.cast(address_of(capsule), WHOLE)
    return _lane_by_lane(address.convert("inttoptr", ADDRESS), args, [code.cast(0, "i32")])


def _lane_by_lane(function: str | Value, args: Sequence[Value], rest: Sequence[Value]) -> Value:
    code = args[0].code
    found = code.variable(0.0)
    for lane in code.range(WIDTH):
        found.value = found.value.with_lane(lane, code.call(function, [*(arg[lane] for arg in args), *rest], REAL))
    return found.value
