"""The event schedule: the times that no step may straddle, and the jumps made there. For NumPy and for JAX."""

import numpy as np

from retrodict.language.arrays import Array, Namespace
from retrodict.models.solver.shared.batch import side_by_side
from retrodict.models.solver.shared.switches import Switches
from retrodict.models.solver.stepping.semi_discrete import SemiDiscrete


class EventSchedule:
    """`times` (lane or 1, event) are those of jumps and switches, in no order. Some may be out of range, or NaN."""

    def __init__(self, system: SemiDiscrete, switches: Switches) -> None:
        self.system, self.start, batch = system, system.form.start, system.batch
        self._jump_times = side_by_side(batch.constants(system.form.jump_times), batch.xp)
        self.times = side_by_side([self._jump_times, switches.places(batch)], batch.xp)

    def first_state(self) -> Array:
        """After any jumps at the very start."""
        return self._jumped(self.start, self.system.first_state, self._jump_times == self.start)

    def arrive(self, state: Array, start: Array, end: Array) -> Array:
        """The state that was integrated from `start` to `end`, after the jumps that fell due."""
        return self._jumped(end, state, (self._jump_times > start) & (self._jump_times <= end))

    def _jumped(self, time: Array, state: Array, due: Array) -> Array:
        may_jump = due.any() if self.system.batch.xp is np else due.size
        return self.system.jump(time, state, due) if may_jump else state


def just_inside(start: Array, end: Array, xp: Namespace = np) -> tuple[Array, Array]:
    """The ends of an interval, moved in by more than rounding, so that each is read on this side of a switch."""
    margin = xp.minimum(1e-14 * xp.maximum(xp.abs(start), xp.abs(end)), (end - start) / 2)
    return start + margin, end - margin
