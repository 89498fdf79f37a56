"""Doses, as machine code. Each stop has a row of `dose_stops`, which says what happens there.

For a steady-state dose, one interval is run again and again, unseen by the readings, until the state repeats.
"""

from collections.abc import Callable

from retrodict.compiled.code import MASK, WHOLES, Value
from retrodict.models.solver.stepping.step import Step

PLAIN, RESETS, BEGINS_CYCLE, BEGINS_ADDED_CYCLE, ENDS_CYCLE = range(5)
"""The first number of a row. Then come the bolus for each state, and the rate of infusion into each from there on."""
_MOST_CYCLES = 5000


class Doses:
    def __init__(self, step: Step) -> None:
        self.step, self.code = step, (code := step.code)
        self.count, self.values = code.argument("num_dosed") // 2, step.variables("dosed")
        self.before, self.kept = step.variables("cycle"), step.variables("cycle") + step.size
        """The state at the start of this turn of a cycle, and what is to be added once it has settled."""
        self.in_cycle, self.first_stop = code.variable(False, MASK), code.variable(0, WHOLES)
        self.cycle_time, self.num_turns = code.variable(0.0), code.variable(0.0)

    @staticmethod
    def scratch_size(size: int) -> int:
        return 2 * size

    def begin(self) -> None:
        self.in_cycle.value = False
        for index in self.code.range(self.count * 2):
            self.values[index] = 0.0

    def give(self, lanes: Value, stop_index: Value) -> Value:
        """Set the boluses for the next jump, and the rates. It gives the kind of each lane's stop."""
        code = self.code
        table, row = code.array("dose_stops"), stop_index * (self.count * 2 + 1)
        for index in code.range(self.count):
            rate = self.count + index
            self.values[index] = lanes.choose(table[row + index + 1], 0.0)
            self.values[rate] = lanes.choose(table[row + rate + 1], self.values[rate])
        return lanes.choose(table[row], float(PLAIN))

    def reset(self, kind: Value, time: Value, stop_index: Value, first_state: Callable[[], None]) -> None:
        """Where a stop resets the state or begins a cycle. `first_state` leaves the initial values in `step.new`."""
        code, step = self.code, self.step
        with code.when(resets := (kind > float(PLAIN)) & (kind < float(ENDS_CYCLE))):
            begins, adds = resets & (kind > float(RESETS)), kind.equals(float(BEGINS_ADDED_CYCLE))
            first_state()
            for index in code.range(step.size):
                self.kept[index] = begins.choose(adds.choose(step.state[index], 0.0), self.kept[index])
            step.copy(step.new, step.state, resets)
            step.copy(step.new, self.before, begins)
            self.in_cycle.value = self.in_cycle.value | begins
            self.cycle_time.update(begins, time)
            self.first_stop.update(begins, stop_index)
            self.num_turns.update(begins, 0.0)

    def turn(self, ends: Value) -> tuple[Value, Value]:
        """At the end of a cycle: the lanes that run it again, and those for which it never settles.

        A state that settles slowly changes little in each turn, so the change is weighed by the number of turns.
        """
        step = self.step
        self.num_turns.update(ends, self.num_turns.value + 1.0)
        is_settled = ends & step.tied_mask(step.change(self.before, step.state) * self.num_turns.value <= 1.0)
        step.copy(step.state, self.before, ends)
        for index in self.code.range(step.size):
            step.state[index] = step.state[index] + is_settled.choose(self.kept[index], 0.0)
        self.in_cycle.value = self.in_cycle.value & ~is_settled
        return ends & ~is_settled, ends & (self.num_turns.value > float(_MOST_CYCLES))
