"""Jumps that a test triggers, as machine code. `Events` ends a step wherever a test may change."""

from retrodict.compiled.code import MASK, Value
from retrodict.models.solver.stepping.step import Step

_CHATTER = 1e-6  # A test that fires twice within this share of the time so far would do so without end, as Zeno's.
_STEP_IN_GAPS = 10.0  # The next step is no longer than so many of the last gap, so that a shrinking one is still seen.


class Triggers:
    def __init__(self, step: Step) -> None:
        self.step, self.code = step, step.code
        self.count, self.were = step.code.argument("num_were"), step.variables("were")
        self.last_fired = step.variables("triggers")
        self.results = self.last_fired + self.count

    @staticmethod
    def scratch_size(size: int, count: int) -> int:
        return size + 3 * count

    def begin(self, time: Value) -> None:
        """A test that is true at the start has not become so."""
        for index in self.code.range(self.count):
            self.were[index] = 1.0
        self.step.copy(self.step.state, self.step.system)
        self.step.earliest.value = self.step.latest.value = time
        self.step.call_at("trigger", time, self.results)
        for index in self.code.range(self.count):
            self.were[index], self.last_fired[index] = self.results[self.step.size + index], -float("inf")

    def forget(self, lanes: Value) -> None:
        """For when time is turned back."""
        for index in self.code.range(self.count):
            self.last_fired[index] = lanes.choose(-float("inf"), self.last_fired[index])

    def fire(self, lanes: Value, time: Value, elapsed: Value) -> tuple[Value, Value]:
        """Until no more tests become true. It gives the longest next step, and the lanes that chatter."""
        code, step = self.code, self.step
        pending, gap = code.variable(lanes, MASK), code.variable(float("inf"))
        with code.repeat() as go_on_if:
            step.copy(step.state, step.system)
            step.call_at("trigger", time, self.results)
            truths, has_fired = self.results + step.size, code.variable(False, MASK)
            for index in code.range(self.count):
                fires = pending.value & (truths[self.count + index] > 0.0)
                self.were[index] = pending.value.choose(truths[index], self.were[index])
                gap.update(fires, gap.value.at_most(time - self.last_fired[index]))
                self.last_fired[index] = fires.choose(time, self.last_fired[index])
                has_fired.value = has_fired.value | fires
            step.copy(self.results, step.state, has_fired.value)
            pending.value = has_fired.value & (gap.value > elapsed * _CHATTER)
            go_on_if(pending.value)
        return gap.value * _STEP_IN_GAPS, gap.value <= elapsed * _CHATTER
