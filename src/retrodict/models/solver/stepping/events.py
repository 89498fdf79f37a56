"""Event location for ODEs, as machine code (Shampine and Thompson 2000).

Each switch that depends on a state keeps its branch throughout a step. The step's interpolant is then searched for the
first change of branch, and the step ends there. Tied lanes all end at the earliest of their events, so they stay on one
grid while each meets its own.
"""

import numpy as np

from retrodict.compiled.code import MASK, REAL, WHOLE, Memory, Operand, Value
from retrodict.models.solver.stepping.step import Step

_BEND = 0.2  # Three samples resolve a function if they bend by less than this share of its rise, or of its least size.
_ROUNDING = 1e-14
_FIRST_SPACING, _LEAST_SPACING, _LOCATED = 1e-3, 1e-5, 1e-15  # As shares of a step.
_MOST_SAMPLINGS = 200  # In one step, which ends where they have got to.
_NO_PROGRESS = 1e-6  # An event within this share of a step is one more of a run.
_SHORT_RUN, _LONG_RUN = 3, 30
"""After the first, a switch that does not move the rates is released. After the second, the solution is sliding."""
_RELEASED_STEPS = 32


class Events:
    def __init__(self, step: Step) -> None:
        self.step, self.code = step, step.code
        code = step.code
        self.count = code.argument("num_switches")
        self.held = step.switches + 1
        self.before, self.between, self.watched = (self.held + self.count * index for index in (1, 2, 3))
        self.spacing, self.run_length, self.released_for = (code.variable(0.0) for _ in range(3))
        self.has_crossed = code.variable(False, MASK)

    @staticmethod
    def scratch_size(num_switches: int, num_points: int) -> int:
        return 1 + 6 * num_switches

    def begin(self, first_length: Value) -> None:
        self.spacing.value, self.run_length.value, self.released_for.value = first_length * _FIRST_SPACING, 0.0, 0.0

    def hold(self, lanes: Value, time: Value, but_released: bool = False) -> None:
        """The branches that are true at the state."""
        self.step.switches[0] = 0.0
        self.step.copy(self.step.state, self.step.system)
        self.step.call_at("watch", time, self.watched)
        for index in self.code.range(self.count):
            self.before[index] = old = self.held[index]
            self.held[index] = (lanes & old.equals(old) if but_released else lanes).choose(self.watched[index * 3], old)

    def locate(self, accepted: Value, base: Value, since: Value, length: Value) -> Value:
        """The share of the step to keep. The step's `new` state is moved back to there."""
        code, step = self.code, self.step

        def sample(share: Operand, functions: Memory | None = None) -> Value:
            """Whether any switch has left its branch."""
            step.interpolate(code.cast(share, length.kind), length)
            step.call_at("watch", base + (since + length * share), self.watched)
            has_left = code.variable(False, MASK)
            for index in code.range(self.count):
                has_left.value = has_left.value | (abs(self.watched[index * 3] - self.held[index]) > 0.0)
                if functions is not None:
                    functions[index] = self.watched[index * 3 + 1]
            return has_left.value

        left, right, turn = code.variable(0.0), code.variable(1.0), code.variable(0, WHOLE)
        scanning, self.has_crossed.value = code.variable(accepted, MASK), False
        sample(0.0, self.before)
        with code.repeat() as go_on_if:
            go_on_if(scanning.value & (turn.value < _MOST_SAMPLINGS))
            width = (self.spacing.value / length).at_most(0.5).at_least(_LEAST_SPACING)
            end = (left.value + width).at_most(1.0)
            middle = (left.value + end) * 0.5
            is_early, is_late = sample(middle, self.between), sample(end)
            roughness, taken = self._roughness(), (end - left.value) * length
            is_resolved = scanning.value & ((roughness <= 1.0) | (width <= _LEAST_SPACING))
            self.spacing.update(scanning.value & ~is_resolved, taken * 0.5)
            self.spacing.update(is_resolved & (roughness < 0.4), self.spacing.value.at_least(taken * 2.0))
            found, is_clear = is_resolved & (is_early | is_late), is_resolved & ~(is_early | is_late)
            right.update(found, is_early.choose(middle, end))
            left.update(is_clear, end)
            for index in code.range(self.count):
                self.before[index] = is_clear.choose(self.watched[index * 3 + 1], self.before[index])
            self.has_crossed.value = self.has_crossed.value | found
            scanning.value, turn.value = scanning.value & ~found & (left.value < 1.0), turn.value + 1
        right.update(scanning.value, left.value)
        with code.repeat() as go_on_if:
            go_on_if(is_open := self.has_crossed.value & (right.value - left.value > _LOCATED))
            has_left = sample(middle := (left.value + right.value) * 0.5)
            right.update(is_open & has_left, middle)
            left.update(is_open & ~has_left, middle)
        share = -step.largest_of_tied(-right.value)
        self.has_crossed.value = self.has_crossed.value & right.value.equals(share) & (share < 1.0)
        with code.when(share < 1.0):
            step.interpolate(share, length)
            for index in code.range(step.size):
                step.new[index] = (share < 1.0).choose(step.system[index], step.new[index])
        return share

    def _roughness(self) -> Value:
        """Over 1 if the last three samples could hide a crossing."""
        worst = self.code.variable(0.0)
        for index in self.code.range(self.count):
            first, middle, last = self.before[index], self.between[index], self.watched[index * 3 + 1]
            room = abs(first).at_most(abs(middle)).at_most(abs(last)).at_least(abs(last - first))
            allowed = room * _BEND + self.watched[index * 3 + 2] * _ROUNDING
            is_held = self.held[index].equals(self.held[index])
            worst.value = worst.value.at_least(is_held.choose(abs(first + last - middle * 2.0) / allowed, 0.0))
        return worst.value

    def switch(self, accepted: Value, share: Value, time: Value, length: Value) -> Value:
        """Change branches after a step is committed. It gives the lanes that slide along a switch."""
        code, step, crossed = self.code, self.step, self.has_crossed.value
        self.run_length.update(accepted & (share > _NO_PROGRESS), 0.0)
        self.run_length.update(crossed, self.run_length.value + 1.0)
        self.released_for.update(accepted, self.released_for.value - 1.0)
        with code.when(is_due := accepted & self.released_for.value.equals(0.0)):
            self.hold(is_due, time)
        with code.when(crossed):
            chatters = crossed & (self.run_length.value >= _SHORT_RUN)
            with code.when(chatters):
                step.refresh(time)
                step.copy(step.slope, step.new)
            self.hold(crossed, time, but_released=True)
            with code.when(chatters):
                step.refresh(time)
                self._release(chatters & (step.distance(step.slope, step.new) * length <= 1.0))
        longest = code.argument("num_switches").convert("sitofp", REAL) * 2.0 + _LONG_RUN
        return crossed & (self.run_length.value > longest)

    def _release(self, lanes: Value) -> None:
        """A solution may rest on a kink, as in sign(u)*sqrt(abs(u)). The error test alone then serves.

        It would not see a trigger, so their switches stay held.
        """
        self.released_for.update(lanes, _RELEASED_STEPS)
        for index in self.code.range(self.count, self.code.argument("num_tested")):
            self.held[index] = (lanes & self.held[index].differs(self.before[index])).choose(np.nan, self.held[index])
