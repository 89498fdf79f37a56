"""The code of the functions that a problem declares: measured inputs, arrays and unknown fields."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from retrodict.compiled.code import REALS, WHOLES, Memory, Operand, Value
from retrodict.compiled.elementary import sine
from retrodict.compiled.functions import whole_power
from retrodict.compiled.host import WIDTH
from retrodict.language.functions import is_text
from retrodict.language.indexing import Shape
from retrodict.priors.fields.basis import FieldBasis
from retrodict.problem.series import Series


def series_arguments(series: Series) -> dict[str, Any]:
    knots = {f"{series.name}:{axis}": knots for axis, knots in enumerate(series.knots) if not is_text(knots)}
    return knots | {f"{series.name}:": series.table}


def write_series(series: Series, args: Sequence[Value], orders: Sequence[int]) -> Value:
    """Multilinear or stepwise interpolation. Along an axis of text, the argument is the label's position."""
    code = args[0].code
    table, total = code.array(f"{series.name}:"), code.cast(0.0, REALS)
    for corner in itertools.product(*(_neighbours(series, *each) for each in zip(itertools.count(), args, orders))):
        index = corner[0][0]
        for (along, _), size in zip(corner[1:], series.table.shape[1:], strict=True):
            index = index * size + along
        total = total + math.prod((weight for _, weight in corner), start=table[index])  # type: ignore[type-var,operator]
    return total


def _neighbours(series: Series, axis: int, x: Value, order: int) -> list[tuple[Value, Operand]]:
    if is_text(known := series.knots[axis]):
        return [(x.convert("fptosi", WHOLES), 1.0)]
    knots = x.code.array(f"{series.name}:{axis}")
    if series.step or len(known) == 1 or order > 1:
        return [(last_knot(known, knots, x, len(known) - 1), float(order == 0))]
    left = last_knot(known, knots, x, len(known) - 2)
    low, right = knots[left], left + 1
    gap = knots[right] - low
    share = (x - low) / gap
    if order:
        slope = ((share >= 0.0) & (share <= 1.0)).choose(1.0 / gap, 0.0)
        return [(left, -slope), (right, slope)]
    share = share.at_least(0.0).at_most(1.0)
    return [(left, 1.0 - share), (right, share)]


def last_knot(known: np.ndarray, knots: Memory, x: Value, last: int) -> Value:
    """Bisection, from 0 to `last`, within as far of a linear guess as these knots can be. NaN counts as largest."""
    code = x.code
    if not last:
        return code.cast(0, WHOLES)
    rate = (len(known) - 1) / (known[-1] - known[0])
    reach = int(np.abs((known - known[0]) * rate - np.arange(len(known))).max() + 1.01)
    x = (x < known[-1]).choose(x, known[-1]).at_least(known[0])
    guess = ((x - known[0]) * rate).convert("fptosi", WHOLES)
    found, depth = code.variable((guess - reach).at_least(0).at_most(last), WHOLES), (2 * reach).bit_length()
    for turn in code.range(depth):
        tried = (found.value + (code.cast(1 << (depth - 1), WHOLES) >> turn)).at_most(last)
        found.update(knots[tried] <= x, tried)
    return found.value


def write_element(shape: Shape, numbers: Memory, args: Sequence[Value], orders: Sequence[int]) -> Value:
    """As `indexing.element`. The `numbers` may be each lane's own."""
    place, is_number = _flat_index(shape, args)
    if numbers.kind == REALS:
        found = numbers.code.lanes([numbers[place[lane]][lane] for lane in range(WIDTH)])
    else:
        found = numbers[place]
    return is_number.choose(0.0 if any(orders) else found, np.nan)


def write_element_gradient(shape: Shape, sums: Memory, args: Sequence[Value], weight: Value) -> None:
    place, _ = _flat_index(shape, args)
    for lane in range(WIDTH):
        before = sums[place[lane]]
        is_shared = sums.kind != REALS
        sums[place[lane]] = before + weight[lane] if is_shared else before.with_lane(lane, before[lane] + weight[lane])


def _flat_index(shape: Shape, args: Sequence[Value]) -> tuple[Value, Value]:
    flat = args[0].code.cast(0.0, REALS)
    for size, index in zip(shape, args, strict=True):
        flat = flat * size + (index + 0.5).apply("floor").at_least(0.0).at_most(size - 1.0)
    return flat.equals(flat).choose(flat, 0.0).convert("fptosi", WHOLES), flat.equals(flat)


def field_arguments(name: str, basis: FieldBasis) -> dict[str, Any]:
    return {f"{name}:": basis.frequencies}


def write_field(name: str, basis: FieldBasis, numbers: Memory, args: Sequence[Value], orders: Sequence[int]) -> Value:
    """The sum of `FieldBasis.sines`, or a derivative of it, from the mean and then the scaled coefficients."""
    total = numbers.code.variable(0.0)
    for term, shape in _sines(name, basis, args, orders):
        total.value = total.value + numbers[term + 1] * shape
    return total.value if any(orders) else total.value + numbers[0]


def write_field_gradient(
    name: str, basis: FieldBasis, sums: Memory, args: Sequence[Value], orders: Sequence[int], weight: Value
) -> None:
    """Add to `sums` the derivatives of `weight` times the field in its `numbers`. They may be each lane's own."""

    def add(place: Value | int, amount: Value) -> None:
        sums[place] = sums[place] + (amount if sums.kind == REALS else amount.sum())

    if not any(orders):
        add(0, weight)
    for term, shape in _sines(name, basis, args, orders):
        add(term + 1, weight.equals(0.0).choose(0.0, weight * shape))


def _sines(
    name: str, basis: FieldBasis, args: Sequence[Value], orders: Sequence[int]
) -> Iterator[tuple[Value | int, Value]]:
    """A loop over the terms."""
    code = args[0].code
    frequencies = code.array(f"{name}:")
    offsets = [x - origin for x, origin in zip(args, basis.origin, strict=True)]
    scale = float(np.sqrt(2 / basis.widths).prod())
    if len(args) == 1:  # The frequencies are multiples of the first, so each wave is a rotation of the last.
        angle, phase = offsets[0] * frequencies[0], orders[0] * np.pi / 2
        turn = sine(angle + np.pi / 2), sine(angle)
        cos, sin = code.variable(scale * np.cos(phase)), code.variable(scale * np.sin(phase))
        for term in code.range(len(basis)):
            cos.value, sin.value = cos.value * turn[0] - sin.value * turn[1], sin.value * turn[0] + cos.value * turn[1]
            yield term, sin.value * whole_power(frequencies[term], orders[0]) if orders[0] else sin.value
        return
    for term in code.range(len(basis)):
        product = code.cast(scale, REALS)
        for axis, (offset, order) in enumerate(zip(offsets, orders, strict=True)):
            frequency = frequencies[term * len(args) + axis]
            product = product * sine(offset * frequency + order * np.pi / 2)
            product = product * whole_power(frequency, order) if order else product
        yield term, product
