"""What a time stepper knows of a problem: its rates, and the times that no step may straddle. For NumPy and JAX."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.language.tree import Node
from retrodict.models.solver.shared.batch import SolveBatch, StateQuery, side_by_side
from retrodict.models.solver.shared.form import Form
from retrodict.models.solver.shared.switches import Switches


@dataclass(frozen=True, eq=False)
class SemiDiscrete(ABC):
    """dy/dt = rhs(t, y) in each lane of a batch. A state is (lane, size), with the form's components fastest."""

    form: Form
    batch: SolveBatch

    @property
    @abstractmethod
    def size(self) -> int: ...

    @property
    @abstractmethod
    def band(self) -> int:
        """The half-bandwidth of the Jacobian."""

    @cached_property
    @abstractmethod
    def first_state(self) -> Array:
        """Before any jump. NaN for a lane that has none."""

    @cached_property
    def rhs(self) -> Callable[[Array, Array], Array]:
        evaluate = self._evaluator(self.form.rates)
        return lambda time, state: self._join(evaluate(time, state))

    @cached_property
    def jump(self) -> Callable[[Array, Array, Array], Array]:
        """From the time, the state and which jumps are due (lane or 1, jump) to the state after them."""
        components, jumps = self.form.components, self.form.system.jumps
        evaluate = self._evaluator([*components, *(jump.amount for jump in jumps)])

        def apply(time: Array, state: Array, due: Array) -> Array:
            parts = evaluate(time, state)
            for index, amount in enumerate(parts[len(components) :]):
                target = components.index(jumps[index].target)
                parts[target] = parts[target] + self.batch.xp.where(due[:, index : index + 1], amount, 0.0)
            return self._join(parts[: len(components)])

        return apply

    @abstractmethod
    def read(self, times: Floats, states: Array, queries: Sequence[StateQuery]) -> list[Array]:
        """Each query, (lane, point), from `states` (lane, time, size) at rising times that include the points'."""

    def select(self, index: Array) -> Self:
        return replace(self, batch=self.batch.select(index))

    @abstractmethod
    def _evaluator(self, roots: Sequence[Node]) -> Callable[[Array, Array], list[Array]]:
        """From the time and the state to the trees, wherever the state is held."""

    @abstractmethod
    def _join(self, parts: Sequence[Array]) -> Array:
        """A state, from what `_evaluator` gives for each component."""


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
