"""Tests that end a solve early, as machine code: it has turned stiff, or it makes no progress."""

from retrodict.compiled.code import Value
from retrodict.models.solver.stepping.step import Step

_MOST_UNDEFINED = 16  # Trials in a row that give no number. By then the step is lost in rounding.
_UNSTABLE, _STIFF_STEPS = 1.5, 6
"""An explicit step is limited by stability if it times the fastest rate exceeds the first; so many make it stiff."""
_STALLED_ROUNDS = 4  # A spike looks like a pole or like chatter, but only for a round or two.


class Watchdog:
    def __init__(self, step: Step) -> None:
        self.step = step
        self.variables = [step.code.variable(0.0) for _ in range(6)]
        self.num_steps, self.num_undefined, self.num_unstable, self.num_stalls, self.countdown, self.mark = (
            self.variables
        )
        """`mark` is the time at which the present round of steps began, and `countdown` the steps left of it."""

    def begin(self, start: Value) -> None:
        for counter in (self.num_steps, self.num_undefined, self.num_unstable, self.num_stalls):
            counter.value = 0.0
        self.countdown.value, self.mark.value = self.step.real("round"), start

    def count_step(self, live: Value) -> None:
        self.num_steps.update(live, self.num_steps.value + 1.0)
        self.countdown.value = self.countdown.value - 1.0

    def turn_back(self, lanes: Value, time: Value) -> None:
        self.mark.update(lanes, time)
        self.num_stalls.update(lanes, 0.0)

    def stays_undefined(self, is_undefined: Value) -> Value:
        self.num_undefined.value = is_undefined.choose(self.num_undefined.value + 1.0, 0.0)
        return self.num_undefined.value >= _MOST_UNDEFINED

    def is_stiff(self, stepped: Value, stability: Value) -> Value:
        """Hairer and Wanner's test."""
        count = self.num_unstable.value
        self.num_unstable.update(stepped, (stability > _UNSTABLE).choose(count + 1.0, (count - 0.5).at_least(0.0)))
        return stepped & (self.num_unstable.value >= _STIFF_STEPS)

    def ends_round(self) -> Value:
        return self.countdown.value <= 0.0

    def gives_up(self, lanes: Value, now: Value, since: Value, goal: Value) -> Value:
        """After a round: a lane stalls if at that pace its `goal`, the next reading or stop, is out of reach."""
        real, gain = self.step.real, now - self.mark.value
        is_slow = (goal - now).at_most(real("span") * (1 / 16)) > gain * real("max_rounds")
        self.num_stalls.update(lanes, (is_slow & (gain < since * 0.05)).choose(self.num_stalls.value + 1.0, 0.0))
        self.mark.update(lanes, now)
        self.countdown.update(lanes, real("round"))
        return lanes & ((self.num_stalls.value >= _STALLED_ROUNDS) | (self.num_steps.value > real("max_steps")))
