"""Discontinuity detection: where along a coordinate the equations switch, which no step or cell may straddle."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.algebra import call, differentiate, is_affine, plug_in
from retrodict.language.arrays import Array, Floats
from retrodict.language.functions import is_text
from retrodict.language.parser import COMPARISONS
from retrodict.language.tree import ZERO, Apply, Call, Name, Node, Number, is_call, symbols_in, walk
from retrodict.models.solver.shared.batch import SolveBatch, Staged, side_by_side
from retrodict.models.solver.shared.form import Form
from retrodict.problem.series import Series

MAX_SWITCHES = 100_000
_SAMPLES = 4097  # More would find narrower pulses, at the cost of an evaluation each.
_HALVINGS = 52  # The bits of a float.
_ORIGIN = np.zeros(1)


@dataclass(frozen=True, eq=False)
class _Switch:
    """It happens where `argument` crosses one of `levels`, or any whole number if that is None."""

    argument: Staged
    levels: Floats | None
    line: Staged | None
    """The argument's value at zero and its slope, if it is affine."""


class Switches:
    """Those that depend on one coordinate and on no state. With `kinks`, also corners and the peaks of bells."""

    def __init__(
        self, roots: Sequence[Node], coordinate: str, form: Form, inputs: Mapping[str, Series], kinks: bool
    ) -> None:
        self.low, self.high = form.system.geometry.domain[coordinate]
        variable: Node = Name(coordinate)
        others = {*form.names, *form.system.coordinates, *symbols_in(*form.divergences)} - {coordinate}
        found: dict[tuple[Node, int], _Switch] = {}
        for node in walk(*roots):
            for argument, levels in _crossings(node, variable, inputs, kinks):
                if coordinate in (symbols := symbols_in(argument)) and not symbols & others:
                    line = None
                    if is_affine(argument, [variable]):
                        line = Staged([plug_in(argument, {variable: ZERO}), differentiate(argument, variable)])
                    found[argument, id(levels)] = _Switch(Staged([argument], [variable]), levels, line)
        self._switches = list(found.values())
        self.symbols = symbols_in(*(argument for argument, _ in found))

    def places(self, batch: SolveBatch) -> Array:
        """(lane or 1, switch), in no order. Some may lie outside the domain or be NaN."""
        found = []
        for switch in self._switches:
            if switch.line and switch.levels is not None:
                offset, slope = switch.line.bind(batch)([])
                found.append((switch.levels - offset) / slope)
            else:
                found += self._search(switch, batch, side_by_side(found))
        return side_by_side(found)

    def _search(self, switch: _Switch, batch: SolveBatch, known: Floats) -> list[Floats]:
        """Bisect between samples. Inner switches are among these, which finds pulses like mod(t, 24) < 0.001."""
        compute = switch.argument.bind(batch)

        def band(places: Floats) -> Floats:
            value = np.nan_to_num(np.atleast_2d(compute([places])[0]))
            return np.floor(value) if switch.levels is None else np.searchsorted(switch.levels, value, side="right")

        known = np.clip(np.nan_to_num(known, nan=self.low), self.low, self.high)
        margin = 1e-13 * np.maximum(np.abs(known), 1e-3 * (self.high - self.low))
        samples = np.sort(side_by_side([np.linspace(self.low, self.high, _SAMPLES), known - margin, known + margin]))
        bands = band(samples)
        changes = bands[:, 1:] != bands[:, :-1]
        if not (count := changes.sum(1).max()):
            return []
        order = np.argsort(~changes, axis=1, kind="stable")[:, :count]
        samples = np.broadcast_to(samples, bands.shape)
        left, end = (np.take_along_axis(samples, order + side, 1) for side in (0, 1))
        found: list[Floats] = []
        while (open_ := (before := band(left)) != band(end)).any():
            right = end
            for _ in range(_HALVINGS):
                same = band(middle := (left + right) / 2) == before
                left, right = np.where(same, middle, left), np.where(same, right, middle)
            found.append(np.where(open_, right, np.nan))
            left = right
            if len(found) * max(count, 100) > MAX_SWITCHES:
                raise ProblemError(
                    f"The equations switch more than the limit of {MAX_SWITCHES:,} times. Use the average effect."
                )
        return found


def _crossings(
    node: Node, variable: Node, inputs: Mapping[str, Series], kinks: bool
) -> Iterator[tuple[Node, Floats | None]]:
    match node:
        case Apply(name, args, orders) if name in inputs and (kinks or inputs[name].step or any(orders)):
            yield from ((arg, knots) for arg, knots in zip(args, inputs[name].knots, strict=True) if not is_text(knots))
        case Call(function, (a, b)) if function in COMPARISONS or (kinks and function in ("min", "max")):
            yield call("-", a, b), _ORIGIN
        case Call(function, (a,)) if function == "sign" or (kinks and function == "abs"):
            yield a, _ORIGIN
        case Call("floor" | "ceil", (a,)):
            yield a, None
        case Call("mod", (a, b)):
            yield call("/", a, b), None
        case Call("exp", (exponent,)) if kinks:
            for part in walk(exponent):
                if is_call(part, "^") and part.args[1] is Number(2.0):
                    yield from [(part.args[0], _ORIGIN)] if is_affine(part.args[0], [variable]) else []
