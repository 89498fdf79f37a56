"""Coming to rest, as machine code: past the domain's end, a solve runs on until its state has long stood still."""

from retrodict.compiled.code import REAL, Value
from retrodict.models.solver.stepping.step import Step

_MOST_MOVES = 20  # Rounds of steps that move the state. A limit cycle would take them without end.


class Rest:
    def __init__(self, step: Step) -> None:
        self.step, self.code, self.anchor = step, step.code, step.variables("anchor")
        self.anchored_at, self.num_moves = step.code.variable(0.0), step.code.variable(0.0)

    def begin(self, time: Value) -> None:
        self.step.copy(self.step.state, self.anchor)
        self.anchored_at.value, self.num_moves.value = time, 0.0

    def judge(self, accepted: Value, is_free: Value, time: Value) -> tuple[Value, Value]:
        """After a step to `time`: the lanes at rest, and those that never will be. `is_free` once no stop is left."""
        code, step = self.code, self.step
        moves = accepted & ~(is_free & (step.change(self.anchor, step.new) <= 1.0))
        step.copy(step.new, self.anchor, moves)
        self.anchored_at.update(moves, time)
        self.num_moves.update(moves & is_free, self.num_moves.value + 1.0)
        most = step.real("round") * _MOST_MOVES
        is_still = time - self.anchored_at.value >= code.argument("still_for", REAL)
        return accepted & is_still, self.num_moves.value > most
