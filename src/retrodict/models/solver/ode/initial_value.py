"""Initial-value ODEs: by the shared time stepper, or through diffrax when JAX traces them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from retrodict.inference.model import Scope
from retrodict.language.arrays import Array, Floats
from retrodict.language.tree import Node
from retrodict.models.solver.ode.initial_state import InitialState
from retrodict.models.solver.shared.batch import SolveBatch, StateQuery, interleave
from retrodict.models.solver.stepping.integration import NUM_SAMPLES, TimeIntegration
from retrodict.models.solver.stepping.lsoda import FIRST_TOLERANCE
from retrodict.models.solver.stepping.semi_discrete import EventSchedule, SemiDiscrete
from retrodict.numerics.differences import FORWARD_STEP, forward_jacobian

_TIGHTEST_TOLERANCE = 1e-13  # Rounding is not far below.
_STIFFNESS = 2000  # The fastest decay rate times the duration, past which explicit steps would number thousands.


@dataclass(frozen=True, eq=False)
class OdeSystem(SemiDiscrete):
    initial: InitialState

    @property
    def size(self) -> int:
        return len(self.form.components)

    @property
    def band(self) -> int:
        return self.size - 1

    @cached_property
    def first_state(self) -> Array:
        return self.initial.state(self.batch)

    def read(self, times: Floats, states: Array, queries: Sequence[StateQuery]) -> list[Array]:
        form, xp = self.form, self.batch.xp
        compute = form.staged(*(form.tree_of(query.use) for query in queries)).bind(self.batch)
        return [
            xp.broadcast_to(values, states.shape[:2])[:, np.searchsorted(times, form.time_at(query.points))]
            for query, values in zip(queries, compute([times[None], *xp.moveaxis(states, -1, 0)]), strict=True)
        ]

    def jacobian(self, time: float, state: Floats, least: Floats) -> Floats:
        """(lane, component, rate), by steps in proportion to each component, or to `least` if that is larger."""

        def rates(points: Floats) -> Floats:
            return np.stack([self.rhs(time, each) for each in points.swapaxes(0, 1)], axis=1)

        return forward_jacobian(rates, state, FORWARD_STEP * np.maximum(np.abs(state), least))[1]

    def _evaluator(self, roots: Sequence[Node]) -> Callable[[Array, Array], list[Array]]:
        compute = self.form.staged(*roots).bind(self.batch)
        return lambda time, state: compute([time, *state.T[..., None]])

    def _join(self, parts: Sequence[Array]) -> Array:
        return interleave(parts, len(self.batch), 1, self.batch.xp)


class InitialValue(TimeIntegration):
    def __init__(self, initial: InitialState, scope: Scope, typical: SolveBatch) -> None:
        super().__init__(initial.form, scope, typical)
        self.initial, self.traceable = initial, self.switches.traceable and initial.is_explicit
        self.floor = 1e-12 if self.in_logs else 1e-3

    def discretise(self, batch: SolveBatch, refinement: float) -> OdeSystem:
        return OdeSystem(self.form, batch, self.initial)

    def tolerances(self, refinement: float) -> tuple[float, float]:
        relative = max(FIRST_TOLERANCE / refinement**2, _TIGHTEST_TOLERANCE)
        return relative, self.floor * relative / refinement**2

    def solve(self, batch: SolveBatch, queries: Sequence[StateQuery], refinement: float) -> tuple[list[Array], Array]:
        if batch.xp is np:
            return super().solve(batch, queries, refinement)
        from retrodict.models.solver.ode.traced import traced_solve

        system, (relative, share) = self.discretise(batch, refinement), self.tolerances(refinement)
        events, absolute = EventSchedule(system, self.switches), self._sizes(system) * share
        return traced_solve(events, queries, relative, absolute, self.stiff), np.zeros(len(batch), bool)

    @cached_property
    def stiff(self) -> bool:
        """By the eigenvalues of the Jacobian along the solution, at the middle of the prior."""
        system, start, end = self.discretise(self.typical, 1), self.form.start, self.form.end
        sizes, fastest = self._sizes(system), 0.0
        for times, states in self._stepper(system, 1, sizes).through(np.linspace(start, end, NUM_SAMPLES)):
            for index in range(0, len(times), max(1, len(times) // (NUM_SAMPLES - 1))):
                jacobian = system.jacobian(times[index], states[:, index], 1e-3 * sizes)
                fastest = max(fastest, -np.linalg.eigvals(np.nan_to_num(jacobian, posinf=0, neginf=0)).real.min())
        return fastest * (end - start) > _STIFFNESS
