"""Stages run by NumPy, for steady equations, whose time goes to linear algebra."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from retrodict.language.arrays import Array, Floats
from retrodict.language.tree import Node
from retrodict.models.solver.shared.batch import Bound, SolveBatch, Staged
from retrodict.models.solver.shared.stages import MAX_ITERATIONS, SETTLED, Stage, Wiring


class Interpreter:
    def __init__(self, wiring: Wiring, components: Sequence[Node], batch: SolveBatch, extras: Floats) -> None:
        self.wiring, self.components, self.batch, self.extras = wiring, components, batch, extras
        self._bound: dict[Stage, Bound] = {}

    def select(self, index: Array) -> "Interpreter":
        extras = self.extras if len(self.extras) == 1 else self.extras[index]
        return Interpreter(self.wiring, self.components, self.batch.select(index), extras)

    def run(self, stages: Sequence[Stage], state: Floats) -> Floats:
        """The buffer (lane, entry). A stage that gives a whole state leaves it in place of this one."""
        wiring, count = self.wiring, len(self.components)
        buffer = np.empty((wiring.buffer_size, len(state)))
        buffer[: wiring.size] = state.T
        for stage in stages:
            inputs = [buffer[index : wiring.size : count].T for index in range(count)]
            inputs += [(wiring.stencils[stage][node] @ buffer).T for node in stage.gathered]
            shape, start = (len(state), wiring.num_points[stage]), wiring.offsets.get(stage, 0)
            results = [np.broadcast_to(result, shape).T for result in self._computed(stage, inputs)]
            if results:
                buffer[start : start + shape[1] * len(results)] = np.stack(results, axis=1).reshape(-1, len(state))
        return buffer.T

    def _computed(self, stage: Stage, inputs: list[Array]) -> list[Array]:
        if stage not in self._bound:
            placed = [(self.wiring.stencils[stage][node] @ self.extras.T).T for node in stage.placed]
            self._bound[stage] = _staged(stage, tuple(self.components)).bind(self.batch, placed)
        compute = self._bound[stage]
        if not stage.guesses:
            return compute(inputs)
        found = [inputs[len(self.components) + stage.gathered.index(first)] for first in stage.guesses.values()]
        for _ in range(MAX_ITERATIONS):
            before, found = found, compute([*inputs, *found])
            moving = [np.abs(new - old) > SETTLED * np.abs(new) for new, old in zip(found, before, strict=True)]
            if not any(map(np.any, moving)):
                break
        return [np.where(still, np.nan, each) for still, each in zip(moving, found, strict=True)]


@lru_cache(maxsize=64)
def _staged(stage: Stage, components: Sequence[Node]) -> Staged:
    return Staged(stage.results, [*components, *stage.gathered, *stage.guesses], stage.placed)
