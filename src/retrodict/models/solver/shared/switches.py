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
from retrodict.models.solver.shared.sampling import first_samples, resolved
from retrodict.problem.series import Series

MAX_SWITCHES = 100_000
_MOST_SAMPLES = 8_000_000  # In all lanes at once. A sine needs about 100 in each period.
_HALVINGS = 52  # The bits of a float.
_ORIGIN = np.zeros(1)


@dataclass(frozen=True, eq=False)
class _Switch:
    """It happens where `argument` crosses one of `levels`, or any whole number if that is None."""

    argument: Staged
    levels: Floats | None
    line: Staged | None
    """The argument's value at zero and its slope, if it is affine."""

    def band(self, value: Floats) -> Array:
        """A number that changes where it switches."""
        return np.floor(value) if self.levels is None else np.searchsorted(self.levels, value, side="right")

    def distance(self, value: Floats) -> Floats:
        """From the nearest level."""
        if self.levels is None or len(self.levels) == 1:
            return np.abs(value - (np.round(value) if self.levels is None else self.levels[0]))
        above = np.clip(self.band(value), 1, len(self.levels) - 1)
        return np.minimum(np.abs(value - self.levels[above - 1]), np.abs(value - self.levels[above]))


class Switches:
    """Those that depend on one coordinate and on no state. With `kinks`, also corners and the peaks of bells."""

    def __init__(
        self, roots: Sequence[Node], coordinate: str, form: Form, inputs: Mapping[str, Series], kinks: bool
    ) -> None:
        self.low, self.high = form.system.geometry.domain[coordinate]
        variable: Node = Name(coordinate)
        others = {*form.names, *form.system.coordinates, *symbols_in(*form.divergences)} - {coordinate}
        others |= {name for name in symbols_in(*roots) if ":" in name}  # Such as a state in the past.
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

        def argument(places: Floats) -> Floats:
            return np.nan_to_num(np.atleast_2d(compute([places])[0]))

        def band(places: Floats) -> Floats:
            return switch.band(argument(places))

        inner = np.clip(np.nan_to_num(known, nan=self.low), self.low, self.high)
        beside = [inner - self._margin(inner), inner + self._margin(inner)]
        samples = np.sort(side_by_side([first_samples(self.low, self.high), *beside]))
        if switch.line:
            bands = band(samples)
        elif sampled := resolved(argument, switch.distance, samples, lambda x: 4 * self._margin(x), _MOST_SAMPLES):
            samples, bands = sampled[0], switch.band(sampled[1])
        elif len(batch) > 1:
            halves = np.array_split(np.arange(len(batch)), 2)
            return [_stacked([self._search(switch, batch.select(h), _rows(known, h)) for h in halves], halves)]
        else:
            raise _too_many()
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
                raise _too_many()
        return found

    def _margin(self, places: Floats) -> Floats:
        """More than rounding moves a switch."""
        return 1e-13 * np.maximum(np.abs(places), 1e-3 * (self.high - self.low))


def _too_many() -> ProblemError:
    return ProblemError(f"The equations switch more than the limit of {MAX_SWITCHES:,} times. Use the average effect.")


def _rows(table: Floats, lanes: np.ndarray) -> Floats:
    return table if len(table) == 1 else table[lanes]


def _stacked(parts: Sequence[list[Floats]], lanes: Sequence[np.ndarray]) -> Floats:
    """The places that were found for separate lanes, padded with NaN."""
    tables = [side_by_side(part) for part in parts]
    found = np.full((sum(map(len, lanes)), max(table.shape[1] for table in tables)), np.nan)
    for table, rows in zip(tables, lanes, strict=True):
        found[rows, : table.shape[1]] = table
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
