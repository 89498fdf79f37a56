"""Each lane's place among its readings, and the answers that it writes, as machine code."""

from retrodict.compiled.code import REAL, WHOLE, WHOLES, Memory, Value, dot
from retrodict.compiled.host import WIDTH
from retrodict.models.solver.stepping.step import Step


class Readings:
    """The tables are those of `Schedule.reading_tables`."""

    def __init__(self, step: Step, draws: Value, solves: Value) -> None:
        self.step, self.code, self.draws, self.solves = step, step.code, draws, solves
        code = step.code
        self.rows = draws * code.argument("own_readings")
        self.finish = code.array("finishes")[self.rows * code.argument("num_solves") + solves]
        self.index, self.time = code.variable(0, WHOLES), code.variable(0.0)
        """Of the next reading."""

    def begin(self) -> None:
        self.index.value = self.code.array("first_times", WHOLE)[self.solves]
        self.look_up()

    def look_up(self) -> None:
        self.time.value = self.code.array("times")[self.rows * self.code.argument("num_times") + self.index.value]

    def write(self, lanes: Value) -> None:
        """From the system's input, which is the state at that time. The lanes then move on to their next."""
        code, step, flags = self.code, self.step, lanes.choose(1.0, 0.0)
        step.call("read", step.system)
        for lane in code.range(WIDTH):
            with code.when(flags[lane] > 0.0):
                self._write_points(step.system.viewed_as(REAL) + lane, self.draws[lane], self.index.value[lane])
        self.index.update(lanes, self.index.value + 1)
        self.look_up()

    def _write_points(self, buffer: Memory, draw: Value, reading: Value) -> None:
        """Those of one lane at one time, each a weighted sum over the buffer."""
        code, starts, width = self.code, self.code.array("first_points", WHOLE), self.code.argument("stencil_width")
        answers, own = code.array("answers") + draw * code.argument("num_points"), draw * code.argument("own_stencils")
        index, weight = code.array("index", WHOLE) + own, code.array("weight") + own
        slots = code.array("slots", WHOLE) + draw * code.argument("own_readings") * code.argument("num_points")
        for point in code.range(starts[reading + 1], starts[reading]):
            total, first = code.variable(0.0, REAL), point * width
            for entry in code.range(first + width, first):
                total.value = dot([weight[entry]], [buffer[index[entry] * WIDTH]], total.value)
            answers[slots[point]] = total.value
