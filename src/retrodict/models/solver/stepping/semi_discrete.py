"""What a time stepper knows of a problem."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from retrodict.language.arrays import Array, Floats
from retrodict.language.tree import Node
from retrodict.models.solver.shared.batch import SolveBatch, StateQuery
from retrodict.models.solver.shared.form import Form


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
