"""Taking up an ODE's solve where it was left, as machine code.

One that turns stiff goes on by the implicit method, past the transient. One that outlasts the rest of its block is
paused, and goes on among others like it. It then takes the very steps that it would have taken.
"""

from collections.abc import Iterator, Sequence

from retrodict.compiled.code import REAL, WHOLE, WHOLES, Memory, Operand, Value, Variable
from retrodict.compiled.host import WIDTH
from retrodict.models.solver.stepping.step import Step

_NUM_VARIABLES = 13
_PAUSE_STEPS, _PAUSE_SHARE = 4, 0.05
"""A block pauses once its idle lanes have wasted so many whole steps, and this share of all that it has taken."""


class Handover:
    """Each job has a row: the stepper's `variables`, then the state, its peaks and its guessed sizes."""

    def __init__(self, step: Step, jobs: Value, variables: Sequence[Variable]) -> None:
        assert len(variables) == _NUM_VARIABLES
        self.step, self.code, self.variables = step, step.code, variables
        self.rows = jobs * (step.size * 3 + _NUM_VARIABLES)
        self.waste = step.code.variable(0.0, REAL)

    @staticmethod
    def row_size(size: int) -> int:
        return 3 * size + _NUM_VARIABLES

    def should_pause(self, live: Value) -> Value:
        """After each step. Whether a lane may mend is not handed over, so such a lane runs on."""
        idle = live.choose(0.0, 1 / WIDTH).sum()
        self.waste.value = (self.waste.value + idle - _PAUSE_SHARE).at_least(0.0)
        may_pause = self.code.argument("may_pause").differs(0) & ~(live & self.step.may_mend.value).any()
        return may_pause & (self.waste.value > _PAUSE_STEPS)

    def save(self, lanes: Value) -> None:
        code, flags = self.code, lanes.choose(1.0, 0.0)
        for lane in code.range(WIDTH):
            with code.when(flags[lane] > 0.0):
                row = self.rows[lane]
                for place, table, column in self._places():
                    table[row + column] = place[0][lane] if place in self.variables else place.viewed_as(REAL)[lane]

    def restore(self, lanes: Value) -> None:
        for place, table, column in self._places():
            place[0] = lanes.choose(table[self.rows + column], place[0])

    def _places(self) -> Iterator[tuple[Memory, Memory, Operand]]:
        """Each number's place in the stepper, the table as of its kind, and its column there."""
        step, table = self.step, self.code.array("handovers")
        for column, variable in enumerate(self.variables):
            yield variable, table.viewed_as(WHOLE if variable.kind == WHOLES else REAL), column
        for number, vector in enumerate([step.state, step.peaks, step.guesses]):
            for index in self.code.range(step.size):
                yield vector + index, table, step.size * number + index + _NUM_VARIABLES
