"""Initial-value ODEs, as a system of one point for the time stepper."""

from functools import cached_property

import numpy as np

from retrodict.language.tree import Name, Node, symbols_in
from retrodict.models.solver.ode.initial_state import InitialState
from retrodict.models.solver.shared.backend import Request
from retrodict.models.solver.shared.batch import SolveBatch
from retrodict.models.solver.shared.stages import SemiDiscrete, Stage, Wiring
from retrodict.models.solver.stepping.integration import Layout, TimeIntegration
from retrodict.models.solver.stepping.jumps import after_jumps, jump_times


class InitialValue(TimeIntegration):
    plain_floor = 1e-3

    def __init__(self, initial: InitialState, request: Request) -> None:
        super().__init__(form := initial.form, request)
        self.initial, self.floor = initial, 1e-12 if self.in_logs else self.plain_floor
        self._is_searched = initial.is_at_rest or not initial.is_explicit
        """Whether NumPy finds the first state, and passes it among the extras."""
        self._trees = [form.tree_of(use) for use in request.uses]
        self._read = Stage([tree for tree in self._trees if tree not in form.components])

    def system(self) -> SemiDiscrete:
        form = self.form
        found: list[Node] = [Name(f"first:{index}") for index in range(len(form.components) * self._is_searched)]
        return SemiDiscrete(
            first=Stage(found or self.initial.values),
            rates=[Stage(form.rates)],
            jump=Stage(after_jumps(form)) if form.system.jumps else None,
            read=[self._read],
            extras=[*jump_times(form), *found],
        )

    def has_moving_layout(self) -> bool:
        used = symbols_in(*self.initial.values, *self.initial.residuals)
        return self._is_searched and bool(used & self.form.system.parameters)

    def layout(self, batch: SolveBatch, refinement: float) -> Layout:
        return Layout(None, self.initial.state(batch) if self._is_searched else np.empty((1, 0)), *self._stencils)

    def wiring(self, key: None) -> Wiring:
        size, stages = len(self.form.components), self._code.system.stages
        return Wiring(size=size, num_points=dict.fromkeys(stages, 1), offsets={self._read: size}, stencils={})

    def tolerances(self, refinement: float) -> tuple[float, float]:
        relative, absolute = super().tolerances(refinement)
        return relative, absolute / refinement**2

    @cached_property
    def _stencils(self) -> tuple[np.ndarray, np.ndarray]:
        buffer = [*self.form.components, *self._read.results]
        index = np.array([buffer.index(tree) for tree in self._trees], int)[None, self.request.use_at, None]
        return index, np.ones(index.shape)
