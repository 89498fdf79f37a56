"""The code of one Runge-Kutta or Rosenbrock step: its stages, its error and its interpolant."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from retrodict.compiled.code import (
    ADDRESS,
    MASK,
    REAL,
    REALS,
    WHOLE,
    WHOLES,
    Code,
    Memory,
    Module,
    Operand,
    Value,
    Variable,
    dot,
)
from retrodict.compiled.functions import whole_power
from retrodict.compiled.host import WIDTH
from retrodict.compiled.kernel import Block
from retrodict.models.solver.stepping.system_code import SECOND_INPUT, TIME
from retrodict.models.solver.stepping.tableaux import Tableau

NUM_VECTORS, NUM_PER_COMPONENT = 12, 4
"""The scratch has so many vectors of the state's size, then so many for the components, and then the system's own."""
_INTERPOLATION_WEIGHT = 1e-3
"""Of the interpolant's highest term, as an error. A Rosenbrock step can end right though it is wrong on the way."""
_DERIVATIVE_SLACK, _LEAST_DIFFERENCE = 10, 3e-12
"""Differences between tied lanes get so much more tolerance than the state, plus this share of the state's size."""
_LEAST_CHANGE = 1e-9  # Relative. Over the long steps of a system at rest, rounding alone moves it by less.
_OFFSET_SLACK, _ROUNDING = 3, 1e-15
"""A component that varies little about an offset is held to so many times its variation, but not past rounding."""


@dataclass(frozen=True)
class Estimate:
    error: Value
    """The worst component's, over what is allowed. NaN if any is not finite."""
    stability: Value | None
    """For an explicit method, the step times an estimate of the fastest rate."""


def _call(code: Code, system: Memory, name: str, array: Memory) -> None:
    table = code.argument("linear" if name in ("factor", "solve") else "system", ADDRESS)
    code.call(code.argument(name, ADDRESS), [table, system.address, array.address])


def _switches(system: Memory) -> Memory:
    """Their scratch. If branches are held, it begins with a number that is added to each, and then the branches."""
    return system + system.code.argument("switches_at")


class Step:
    def __init__(self, block: Block, tableau: Tableau) -> None:
        self.code = code = block.code
        self.tableau = tableau
        self.size, self.num_components = code.argument("size"), code.argument("num_components")
        vectors = [block.work + self.size * index for index in range(NUM_VECTORS + 1)]
        self.state, self.new, self.spare, self.in_time, self.slope = vectors[:5]
        self.stages = vectors[4:][: len(tableau.nodes)]
        """Explicit ones are kept as rates, without their factor of the step."""
        self.peaks, self.guesses = vectors[-1], vectors[-1] + self.num_components
        """The largest size of each component so far, and the least to which it is held."""
        self.lows, self.highs = self.guesses + self.num_components, self.guesses + self.num_components * 2
        self.system = block.work + code.argument("system_at")
        self.earliest, self.latest, self.may_mend = code.variable(0.0), code.variable(0.0), code.variable(False, MASK)
        self.time_runs: Variable | None = None
        """1 or 0, if a lane's time can stand still."""
        self.look_up: Callable[[Value], None] = lambda time: None
        """Sets whatever else the system needs to know at a time."""

    def call(self, name: str, array: Memory) -> None:
        _call(self.code, self.system, name, array)

    def real(self, name: str) -> Value:
        """An argument, in every lane."""
        return self.code.cast(self.code.argument(name, REAL), REALS)

    @property
    def switches(self) -> Memory:
        return _switches(self.system)

    def variables(self, role: str) -> Memory:
        """Where the system has those of a role, or the scratch of a part of the stepper."""
        return self.system + self.code.argument(f"{role}_at")

    def call_at(self, name: str, time: Value, out: Memory) -> None:
        """At the system's input, and at a time within the present interval."""
        self.set_time(time.at_least(self.earliest.value).at_most(self.latest.value))
        self.call(name, out)

    def set_time(self, time: Value) -> None:
        self.system[TIME] = time
        self.look_up(time)

    def copy(self, source: Memory, target: Memory, lanes: Value | None = None) -> None:
        for index in self.code.range(self.size):
            target[index] = source[index] if lanes is None else lanes.choose(source[index], target[index])

    def largest(self, vector: Memory, component: Operand) -> Value:
        found = self.code.variable(0.0)
        for index in _cells(self.code, component):
            found.value = found.value.at_least(abs(vector[index]))
        return found.value

    def widen_ranges(self, is_first: bool) -> None:
        for component in self.code.range(self.num_components):
            if is_first:
                self.lows[component] = self.highs[component] = self.state[component]
            for index in _cells(self.code, component):
                self.lows[component] = self.lows[component].at_most(self.state[index])
                self.highs[component] = self.highs[component].at_least(self.state[index])

    def refresh(self, time: Value) -> None:
        """The rates at the state."""
        self.copy(self.state, self.system)
        self._evaluate(time, self.slope)

    def take(self, base: Value, since: Value, length: Value, holds_reading: Value) -> Estimate:
        """From the state and its `slope` to `new`."""
        code, tableau, stages = self.code, self.tableau, self.stages
        if not tableau.is_explicit:
            self.system[SECOND_INPUT] = (inverse := 1.0 / length) * (1 / tableau.gamma)
            self.call("factor", self.in_time)
            for index in code.range(self.size) if self.time_runs else ():
                self.in_time[index] = self.in_time[index] * self.time_runs.value  # type: ignore[union-attr]
        for number, (stage, node, row) in enumerate(zip(stages, tableau.nodes, tableau.a, strict=True)):
            if number:
                self._combine(row, length)
                self._evaluate(base + (since + length * node), stage)
            if not tableau.is_explicit:
                for index in code.range(self.size):
                    total = stage[index] + self._sum(tableau.c[number], index) * inverse if number else stage[index]
                    forcing = tableau.d[number]
                    stage[index] = total + self.in_time[index] * (length * forcing) if forcing else total
                self.call("solve", stage)
        return self._judge(length, holds_reading)

    def interpolate(self, share: Value, length: Value) -> None:
        """The state at a share of the step, as the system's input."""
        bulge, columns = share * (1.0 - share), zip(self.tableau.b, *self.tableau.dense, strict=True)
        self._combine(
            [share * b + bulge * (first + share * (second + share * third)) for b, first, second, third in columns],
            length,
        )

    def polynomial(self, index: Operand, length: Value) -> list[Value]:
        """One number of the state as a polynomial in the share of the step, from its constant term up."""
        b, (first, second, third) = np.array(self.tableau.b), np.array(self.tableau.dense)
        terms = [self._sum(row.tolist(), index) for row in (b + first, second - first, third - second, -third)]
        return [self.state[index], *(term * length if self.tableau.is_explicit else term for term in terms)]

    def commit(self, accepted: Value) -> None:
        code = self.code
        for component in code.range(self.num_components):
            peak = code.variable(self.peaks[component])
            for index in _cells(code, component):
                self.state[index] = value = accepted.choose(self.new[index], self.state[index])
                peak.value = peak.value.at_least(abs(value))
                if self.tableau.is_explicit:
                    self.slope[index] = accepted.choose(self.stages[-1][index], self.slope[index])
            self.peaks[component] = peak.value

    def _sum(self, weights: Sequence[Operand], index: Operand) -> Value:
        return dot(weights, [stage[index] for stage in self.stages[: len(weights)]])

    def _combine(self, weights: Sequence[Operand], length: Value) -> None:
        for index in self.code.range(self.size):
            change = self._sum(weights, index)
            self.system[index] = self.state[index] + (change * length if self.tableau.is_explicit else change)

    def _evaluate(self, time: Value, out: Memory) -> None:
        code = self.code
        self.call_at("rates", time, out)
        with code.when(self.may_mend.value):
            self.spare[0] = self.may_mend.value.choose(1.0, 0.0)
            code.call("mend", [code.table, *(each.address for each in (self.system, out, self.spare, self.peaks))])

    def _judge(self, length: Value, holds_reading: Value) -> Estimate:
        code, tableau = self.code, self.tableau
        worst, poison = code.variable(0.0), code.variable(0.0)
        rises, gaps = ([code.variable(0.0) for _ in range(2)] for _ in range(2))
        relative, share = code.argument("relative", REAL), code.argument("absolute", REAL)
        rough = holds_reading.choose(_INTERPOLATION_WEIGHT, 0.0)
        for component in code.range(self.num_components):
            size = self.peaks[component].at_least(self.guesses[component])
            absolute, unit = (size * (share * code.array("floors")[component])).at_least(1e-200), 1.0 / size
            offset, spread = code.array("offsets")[component], code.array("spreads")[component]
            for index in _cells(code, component):
                error, new = self._sum(tableau.error, index), self.system[index]
                if tableau.is_explicit:
                    error = abs(error) * length
                else:
                    new, error = new + error, abs(error).at_least(abs(self._sum(tableau.dense[-1], index)) * rough)
                self.new[index] = new
                allowed = abs(new).at_least(abs(self.state[index])) * relative + absolute
                about_offset = (abs(new - offset) + spread) * (relative * _OFFSET_SLACK) + abs(offset) * _ROUNDING
                weight = 1.0 / allowed.at_most(about_offset)
                worst.value = worst.value.at_least(error * weight)
                if tableau.is_explicit:
                    # The last two stages are at the same time, so their rates differ only as their states do.
                    apart = [last - other for last, other in zip(tableau.a[-1], [*tableau.a[-2], 0], strict=True)]
                    moved, changed = abs(self._sum(apart, index)), abs(self.stages[-1][index] - self.stages[-2][index])
                    for rise, gap, scale in zip(rises, gaps, (unit, weight), strict=True):
                        gap.value, rise.value = gap.value.at_least(moved * scale), rise.value.at_least(changed * scale)
                poison.value = poison.value + (new + error) * 0.0
        if not tableau.is_explicit:
            return Estimate(worst.value + poison.value, None)
        with code.when(code.argument("tied") > 1):
            worst.value = worst.value.at_least(self._error_of_differences(length))
        # At the edge of stability, noise grows until the estimate shows it, and the estimate shows but a little of it.
        stability, as_judged = (rise.value / gap.value for rise, gap in zip(rises, gaps, strict=True))
        weight = whole_power(code.cast(1.0, REALS).at_least(stability).at_most(2.0), 5)
        # What limits the step may be a component that has decayed to nothing, which only the error's own norm sees.
        return Estimate(worst.value * weight + poison.value, stability.at_least(as_judged))

    def of_leader(self, value: Value) -> Value:
        leaders = self.code.array("leaders", WHOLES)[0]
        return self.code.lanes([value[leaders[lane]] for lane in range(WIDTH)])

    def tied(self, value: Value) -> Value:
        """As `of_leader`, at no cost where no lanes are tied."""
        found = self.code.variable(value)
        with self.code.when(self.code.argument("tied") > 1):
            found.value = self.of_leader(value)
        return found.value

    def tied_mask(self, mask: Value) -> Value:
        return self.tied(mask.choose(1.0, 0.0)) > 0.0

    def any_tied(self, mask: Value) -> Value:
        return self.largest_of_tied(mask.choose(1.0, 0.0)) > 0.0

    def _error_of_differences(self, length: Value) -> Value:
        """The worst among tied lanes. Noise that the state can bear would swamp its derivatives."""
        code, worst = self.code, self.code.variable(0.0)
        relative = code.argument("relative", REAL) * _DERIVATIVE_SLACK
        for component in code.range(self.num_components):
            size = self.peaks[component].at_least(self.guesses[component])
            for index in _cells(code, component):
                error, new = self._sum(self.tableau.error, index), self.new[index]
                allowed = abs(new - self.of_leader(new)) * relative + size.at_least(abs(new)) * _LEAST_DIFFERENCE
                worst.value = worst.value.at_least(abs(error - self.of_leader(error)) / allowed)
        return self.largest_of_tied(worst.value * length)

    def largest_of_tied(self, value: Value) -> Value:
        for stride in (1 << power for power in range(WIDTH.bit_length() - 1)):
            partner = self.code.lanes([value[lane ^ stride] for lane in range(WIDTH)])
            value = (self.code.argument("tied") > stride).choose(value.at_least(partner), value)
        return value

    def distance(self, one: Memory, other: Memory) -> Value:
        """The largest difference between two vectors of an ODE, over the tolerance of each component's size."""
        worst = self.code.variable(0.0)
        for index in self.code.range(self.size):
            size = self.peaks[index].at_least(self.guesses[index])
            worst.value = worst.value.at_least(abs(one[index] - other[index]) / size)
        return worst.value / self.code.argument("relative", REAL)

    def change(self, one: Memory, other: Memory) -> Value:
        """The largest difference between two states, over what counts as none. NaN if either is no number."""
        code, worst, poison = self.code, self.code.variable(0.0), self.code.variable(0.0)
        relative = code.argument("relative", REAL).at_least(_LEAST_CHANGE)
        for component in code.range(self.num_components):
            share = code.argument("absolute", REAL).at_least(_LEAST_CHANGE) * code.array("floors")[component]
            absolute = (self.peaks[component].at_least(self.guesses[component]) * share).at_least(1e-200)
            offset, spread = code.array("offsets")[component], code.array("spreads")[component]
            for index in _cells(code, component):
                about_offset = (abs(other[index] - offset) + spread) * relative + abs(offset) * (100 * _ROUNDING)
                gap = abs(one[index] - other[index]) / (abs(other[index]) * relative + absolute).at_most(about_offset)
                worst.value, poison.value = worst.value.at_least(gap), poison.value + gap * 0.0
        return worst.value + poison.value

    @staticmethod
    def write_mend(module: Module, holds_branches: bool) -> None:
        """A state that tends to zero dips below it by its error, which a root or a power cannot take.

        Where the rates are not numbers, `mend` takes them again with such dips as zero. `spare[0]` marks its lanes.
        If that fails, a held branch may have no continuation past its switch, and the true branches are taken.
        """
        with module.function("mend", *[ADDRESS] * 4) as code:
            system, out, spare, peaks = (Memory(parameter, REALS) for parameter in code.parameters)
            size, count = code.argument("size"), code.argument("num_components")

            def is_undefined() -> Value:
                poison = code.variable(0.0)
                for index in code.range(size):
                    poison.value = poison.value + out[index] * 0.0
                return ~poison.value.is_finite()

            with code.when(lanes := (spare[0] > 0.0) & is_undefined()):
                for component in code.range(count):
                    lowest = -peaks[component].at_least(peaks[count + component]) * code.argument("dip", REAL)
                    for index in _cells(code, component):
                        spare[index] = value = system[index]
                        system[index] = (lanes & (value < 0.0) & (value > lowest)).choose(0.0, value)
                _call(code, system, "rates", out)
                if holds_branches:
                    with code.when(left := lanes & is_undefined()):
                        _switches(system)[0] = left.choose(float("nan"), 0.0)
                        _call(code, system, "rates", out)
                        _switches(system)[0] = 0.0
                for place in code.range(size):
                    system[place] = spare[place]


def _cells(code: Code, component: Operand) -> Iterator[Value]:
    """A loop over where a component lies in the state."""
    index, size, stride = code.variable(component, WHOLE), code.argument("size"), code.argument("num_components")
    with code.repeat() as go_on_if:
        yield index.value
        index.value = index.value + stride
        go_on_if(index.value < size)
