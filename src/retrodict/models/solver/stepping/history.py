"""The past of a delay equation, as machine code: a ring of the interpolants of its last steps.

This is the continuous Runge-Kutta method of Bellen and Zennaro (2003). A step is no longer than the shortest delay,
unless that is so short that extrapolating the last step serves.
"""

from retrodict.compiled.code import MASK, REAL, REALS, WHOLE, WHOLES, Operand, Value
from retrodict.compiled.host import WIDTH
from retrodict.models.solver.stepping.step import Step

_CAPACITY = 1 << 14  # Steps within the longest delay.
_NUM_COEFFICIENTS = 5
_FARTHEST = 10.0  # In its own lengths, that a step is extrapolated.
_NO_LENGTH = 1e-100


class History:
    """A record has a step's start and length, and then a polynomial in the share of the step for each delayed value."""

    def __init__(self, step: Step) -> None:
        self.step, self.code = step, (code := step.code)
        self.count, self.delays = code.argument("num_delays"), step.variables("delays")
        self.values = step.variables("delayed")
        """For the system: each delayed value, and then the rate of each."""
        self.cursors = step.variables("history")
        self.ring, self.width = (self.cursors + self.count).viewed_as(REAL), self.count * _NUM_COEFFICIENTS + 2
        self.num_records = code.variable(0, WHOLES)
        self.lanes = code.lanes([code.cast(lane, WHOLE) for lane in range(WIDTH)])

    @staticmethod
    def scratch_size(count: int) -> int:
        return count + _CAPACITY * (count * _NUM_COEFFICIENTS + 2)

    def begin(self, time: Value) -> None:
        """With the state, as a constant."""
        code, first = self.code, self.ring.viewed_as(REALS)
        self.num_records.value, first[0], first[1] = 1, time, 1.0
        for index in code.range(self.count):
            self.cursors[index], own = 0.0, first + (index * _NUM_COEFFICIENTS + 2)
            for power in range(_NUM_COEFFICIENTS):
                own[power] = 0.0 if power else self.step.state[code.array("delayed_components", WHOLE)[index]]

    def longest_step(self) -> Value:
        """It leaves room for a step that is stretched to reach a stop."""
        shortest = self.code.variable(float("inf"))
        for index in self.code.range(self.count):
            shortest.value = shortest.value.at_most(self.delays[index])
        return (shortest.value * 0.95).at_least(self.code.argument("extrapolated_step", REAL))

    def record(self, accepted: Value, start: Value, length: Value) -> Value:
        """A step, before it is committed. It gives the lanes whose ring has lost a record that they need."""
        code, lanes, place = self.code, accepted & (length > _NO_LENGTH), self._place(self.num_records.value)
        is_full = code.variable(False, MASK)
        oldest = self.ring[self._place(self.num_records.value + 1)]
        # A rejected step is written too, past the last record. So only the ring's capacity less one is of use.
        self._scatter(place, start)
        self._scatter(place + WIDTH, length)
        for index in code.range(self.count):
            coefficients = self.step.polynomial(code.array("delayed_components", WHOLE)[index], length)
            for power, coefficient in enumerate(coefficients):
                self._scatter(place + (index * _NUM_COEFFICIENTS + power + 2) * WIDTH, coefficient)
            is_full.value = is_full.value | (oldest > start - self.delays[index])
        self.num_records.update(lanes, self.num_records.value + 1)
        return lanes & is_full.value & (self.num_records.value >= _CAPACITY)

    def look_up(self, time: Value) -> None:
        code, last = self.code, self.num_records.value - 1
        first = (last - (_CAPACITY - 2)).at_least(0)
        for index in code.range(self.count):
            past = time - self.delays[index]
            cursor = code.variable(self.cursors[index].convert("fptosi", WHOLES).at_least(first), WHOLES)
            with code.repeat() as go_on_if:
                onward = (cursor.value < last) & (self.ring[self._place(cursor.value + 1)] <= past)
                back = (cursor.value > first) & (self.ring[self._place(cursor.value)] > past) & ~onward
                cursor.value = onward.choose(cursor.value + 1, back.choose(cursor.value - 1, cursor.value))
                go_on_if(onward | back)
            self.cursors[index], place = cursor.value.convert("sitofp", REALS), self._place(cursor.value)
            length = self.ring[place + WIDTH]
            share = ((past - self.ring[place]) / length).at_least(0.0).at_most(_FARTHEST)
            value: Operand = 0.0
            slope: Operand = 0.0
            for power in reversed(range(_NUM_COEFFICIENTS)):
                slope = share * slope + value
                value = share * value + self.ring[place + (index * _NUM_COEFFICIENTS + power + 2) * WIDTH]
            self.values[index], self.values[self.count + index] = value, slope / length

    def _place(self, record: Value) -> Value:
        return (record & (_CAPACITY - 1)) * (self.width * WIDTH) + self.lanes

    def _scatter(self, places: Value, value: Value) -> None:
        for lane in range(WIDTH):
            self.ring[places[lane]] = value[lane]
