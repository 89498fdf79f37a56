"""Initial-value ODEs, as a system of one point for the time stepper."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from retrodict.compiled.kernel import Threads
from retrodict.language.algebra import call
from retrodict.language.arrays import Floats
from retrodict.language.tree import ONE, Name, Node, Number, symbols_in
from retrodict.models.solver.ode.delays import Delays
from retrodict.models.solver.ode.equilibration import Equilibration
from retrodict.models.solver.ode.initial_state import InitialState
from retrodict.models.solver.shared.backend import Request
from retrodict.models.solver.shared.batch import SolveBatch
from retrodict.models.solver.shared.stages import SemiDiscrete, Stage, Wiring
from retrodict.models.solver.stepping.integration import Layout, TimeIntegration
from retrodict.models.solver.stepping.jumps import after_jumps, jump_times, trigger_stage, with_boluses
from retrodict.models.solver.stepping.schedule import Schedule
from retrodict.priors.prior import Values

_RESTED = "rested:"
"""Among the values, (draw, solve, component): the states that equilibration gave."""


class InitialValue(TimeIntegration):
    plain_floor = 1e-3

    def __init__(self, initial: InitialState, at_rest: InitialState | None, request: Request) -> None:
        """`at_rest` is for the system that is equilibrated first."""
        form, system = initial.form, initial.form.system
        targets: list[Node] = list(map(system.state, system.dosing.into)) if system.dosing else []
        self._boluses, self._infusions = (
            [Name(f"{kind}:{i}") for i in range(len(targets))] for kind in ("bolus", "rate")
        )
        super().__init__(form := form.with_sources(list(zip(targets, self._infusions, strict=True))), request)
        self.initial, self.floor = initial, 1e-12 if self.in_logs else self.plain_floor
        self._equilibration = at_rest and Equilibration(form, request, lambda own: InitialValue(at_rest, None, own))
        self._is_searched = initial.is_at_rest or not initial.is_explicit or bool(at_rest)
        """Whether NumPy finds the first state, and passes it among the extras."""
        self._found: list[Node] = [Name(f"first:{index}") for index in range(len(form.components) * self._is_searched)]
        is_at_rest = initial.is_at_rest or (bool(at_rest) and system.rests_where is ONE)
        self._delays = delays = Delays(form, self._found or initial.values, is_at_rest)
        self._rates = Stage(list(map(delays.resolved, form.rates)))
        jumped = with_boluses(form, after_jumps(form), targets, self._boluses)
        self._jump = Stage(list(map(delays.resolved, jumped))) if system.jumps or targets else None
        trigger, self._were = trigger_stage(form)
        results, tests = (list(map(delays.resolved, trees)) for trees in (trigger.results, trigger.tests))
        self._trigger = replace(trigger, results=results, tests=tests) if tests else None
        self._pasts = [delays.history(use) if request.may_be_early(use) else None for use in request.uses]
        self._trees = [delays.resolved(form.tree_of(use)) for use in request.uses]
        is_early = call("<", form.clock, Number(form.start))
        self._trees = [
            call("where", is_early, old, new) if old else new for old, new in zip(self._pasts, self._trees, strict=True)
        ]
        self._read = Stage([tree for tree in self._trees if tree not in form.components])

    @cached_property
    def schedule(self) -> Schedule:
        form, delays = self.form, self._delays
        roots = [*form.system.roots, *self._rates.results, *(self._trigger.tests if self._trigger else ())]
        return Schedule(form, self.request, roots, delays.delays, [past is not None for past in self._pasts])

    def system(self) -> SemiDiscrete:
        form, delays = self.form, self._delays
        lengths: list[Node] = [Name(f"delay:{index}") for index in range(len(delays.looked_up))]
        variables: dict[str, Sequence[Node]] = {
            "were": self._were,
            "dosed": [*self._boluses, *self._infusions],
            "delays": lengths,
        }
        return SemiDiscrete(
            first=Stage(self._found or self.initial.values),
            rates=[self._rates],
            jump=self._jump,
            trigger=self._trigger,
            read=[self._read],
            extras=[*jump_times(form), *lengths, *self._found],
            variables=variables | {"delayed": [*delays.rates, *delays.rates.values()]},
            delayed=delays.rates,
            delayed_components=[form.components.index(component) for component, _ in delays.looked_up],
        )

    def has_moving_layout(self) -> bool:
        used = symbols_in(*self.initial.values, *self.initial.residuals)
        return bool(self._equilibration or (self._is_searched and used & self.form.system.parameters))

    def layout(self, batch: SolveBatch, refinement: float) -> Layout:
        return Layout(None, self._first(batch, refinement) if self._is_searched else np.empty((1, 0)), *self._stencils)

    def solve(self, values: Values, refinement: float, threads: Threads, tied: int = 1) -> tuple[Floats, np.ndarray]:
        if not self._equilibration:
            return super().solve(values, refinement, threads, tied)
        states, gave_up = self._equilibration.states(values, refinement, threads, tied)
        answers, stopped = super().solve(values | {_RESTED: states}, refinement, threads, tied)
        return answers, gave_up | stopped

    def causes(self, values: Values, refinement: float) -> list[str]:
        before = self._equilibration.backend.causes(values, refinement) if self._equilibration else []
        return list(dict.fromkeys([*before, *super().causes(values, refinement)]))

    def seconds(self, refinement: float) -> float:
        return super().seconds(refinement) + (self._equilibration.seconds(refinement) if self._equilibration else 0)

    def wiring(self, key: None) -> Wiring:
        size, stages = len(self.form.components), self._code.system.stages
        return Wiring(size=size, num_points=dict.fromkeys(stages, 1), offsets={self._read: size}, stencils={})

    def tolerances(self, refinement: float) -> tuple[float, float]:
        relative, absolute = super().tolerances(refinement)
        return relative, absolute / refinement**2

    def _first(self, batch: SolveBatch, refinement: float) -> Floats:
        if not self._equilibration:
            return self.initial.state(batch)
        if (states := batch.values.get(_RESTED)) is None:
            states = self._equilibration.states(batch.values, refinement, Threads(), 1)[0]
        first = states[batch.draws, batch.solves]
        if len(others := np.flatnonzero(~self._equilibration.applies[batch.solves])):
            first[others] = self.initial.state(batch.select(others))
        return first

    @cached_property
    def _stencils(self) -> tuple[np.ndarray, np.ndarray]:
        buffer = [*self.form.components, *self._read.results]
        index = np.array([buffer.index(tree) for tree in self._trees], int)[None, self.request.use_at, None]
        return index, np.ones(index.shape)
