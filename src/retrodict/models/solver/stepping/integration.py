"""Adaptive time integration, with absolute tolerances that follow each component's own size, whatever its units."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from retrodict.inference.model import Scope
from retrodict.language.arrays import Array, Floats
from retrodict.models.solver.shared import costs
from retrodict.models.solver.shared.backend import Backend
from retrodict.models.solver.shared.batch import MAX_LANES, SolveBatch, StateQuery
from retrodict.models.solver.shared.form import Form
from retrodict.models.solver.shared.switches import Switches
from retrodict.models.solver.stepping.lsoda import FIRST_TOLERANCE, StepControl
from retrodict.models.solver.stepping.semi_discrete import EventSchedule, SemiDiscrete
from retrodict.models.solver.stepping.stepper import TimeStepper

NUM_SAMPLES = 17  # Even times at which the states are also taken, to learn their sizes.
_MAX_RESCALINGS = 8
_LEAST_FORCED_STEPS = 50  # So that smooth forcing is seen even from rest.
_WORKING_SET = 100_000  # Numbers in a batch: enough to spread the interpreter's overhead, few enough for the cache.


class TimeIntegration(Backend):
    """A subclass supplies the semi-discrete system. `_stepper` is the one place that picks the time stepper."""

    rescale_below = 1.0
    """A lane is solved again if a component stays under this share of `floor` times its guessed size."""

    def __init__(self, form: Form, scope: Scope, typical: SolveBatch) -> None:
        super().__init__(form, scope, typical)
        self.switches = Switches(form.system.roots, str(form.time), form, scope.prior.inputs, kinks=True)
        self._max_step = (form.end - form.start) / _LEAST_FORCED_STEPS if form.is_forced() else 0.0

    @abstractmethod
    def discretise(self, batch: SolveBatch, refinement: float) -> SemiDiscrete: ...

    def tolerances(self, refinement: float) -> tuple[float, float]:
        """The relative one, and the absolute one as a share of a component's size."""
        return FIRST_TOLERANCE / refinement, self.floor * (FIRST_TOLERANCE / refinement)

    def describe(self, refinement: float) -> dict[str, Array]:
        return {"tolerance": self.tolerances(refinement)[0]}

    def seconds(self, refinement: float) -> float:
        system = self.discretise(self.typical, refinement)
        return costs.time_stepping(system.size, system.band, self._num_events, self.meshed)

    def batch_size(self, refinement: float) -> int:
        system = self.discretise(self.typical, refinement)
        return int(np.clip(_WORKING_SET // (system.size * (system.band + 8)), 1, MAX_LANES))

    def solve(self, batch: SolveBatch, queries: Sequence[StateQuery], refinement: float) -> tuple[list[Array], Array]:
        system = self.discretise(batch, refinement)
        times = np.concatenate([self.form.time_at(query.points) for query in queries])
        times = np.union1d(times, np.linspace(self.form.start, times.max(), NUM_SAMPLES))
        return self._rescaling(system, queries, times, refinement, self._sizes(system))[:2]

    @cached_property
    def _num_events(self) -> int:
        times = EventSchedule(self.discretise(self.typical, 1), self.switches).times
        return int(((times > self.form.start) & (times < self.form.end)).sum(1).max())

    def _sizes(self, system: SemiDiscrete) -> Array:
        """(lane, component): a guess at how large each gets, erring low. A small start may be a seed that grows."""
        form, xp, state, typical = self.form, system.batch.xp, system.first_state, self._typical_sizes
        by_component = (len(state), -1, len(typical))
        first, rate = (xp.abs(each).reshape(by_component).max(1) for each in (state, system.rhs(form.start, state)))
        reach = xp.where(rate > 0, xp.maximum(rate * (form.end - form.start), 1e-20 * typical), typical)
        return xp.minimum(xp.where(first > 0, first, reach), typical)

    @cached_property
    def _typical_sizes(self) -> Floats:
        system, form = self.discretise(self.typical, 0.5), self.form
        times = form.start + (form.end - form.start) * np.union1d(np.linspace(0, 1, 33), np.geomspace(1e-6, 1, 13))
        for guess in (1.0, 1e-15):
            sizes = np.full((len(self.typical), len(form.components)), guess)
            peaks = self._rescaling(system, [], times, 0.5, sizes)[2].max(0)
            if peaks.any():
                break
        return np.where(peaks > 0, peaks, peaks[peaks > 0].min(initial=1.0))

    def _rescaling(
        self, system: SemiDiscrete, queries: Sequence[StateQuery], times: Floats, refinement: float, sizes: Floats
    ) -> tuple[list[Floats], np.ndarray, Floats]:
        """As `_integrate`, and again for the lanes in which a component turned out far smaller than was guessed."""
        answers = [np.empty((len(sizes), len(query.points))) for query in queries]
        gave_up, peaks, index = np.zeros(len(sizes), bool), np.zeros(sizes.shape), np.arange(len(sizes))
        for _ in range(_MAX_RESCALINGS):
            some = system if len(index) == len(gave_up) else system.select(index)
            parts, gave_up[index], found = self._integrate(some, queries, times, refinement, sizes)
            peaks[index] = found
            for answer, part in zip(answers, parts, strict=True):
                answer[index] = part
            small = (found > 0) & (found < sizes * self.floor * self.rescale_below)
            # What is left when the equations cancel to rounding has no size of its own.
            absolute = sizes * self.tolerances(refinement)[1]
            small &= (found > 1e-13 * found.max(1, keepdims=True)) | (found > 1e-3 * absolute)
            if not (again := small.any(1)).any():
                break
            index, sizes = index[again], np.where(small, found, sizes)[again]
        return answers, gave_up, peaks

    def _stepper(self, system: SemiDiscrete, refinement: float, sizes: Floats) -> TimeStepper:
        relative, share = self.tolerances(refinement)
        absolute = np.tile(np.maximum(sizes * share, 1e-200), system.size // sizes.shape[1])
        return TimeStepper(EventSchedule(system, self.switches), StepControl(relative, absolute, self._max_step))

    def _integrate(
        self, system: SemiDiscrete, queries: Sequence[StateQuery], times: Floats, refinement: float, sizes: Floats
    ) -> tuple[list[Floats], np.ndarray, Floats]:
        """The answers, the lanes that were given up, and the largest value (lane, component) at the `times`."""
        stepper, peaks = self._stepper(system, refinement, sizes), np.zeros(sizes.shape)
        answers = [np.empty((len(sizes), len(query.points))) for query in queries]
        asked = [self.form.time_at(query.points) for query in queries]
        for block, states in stepper.through(times):
            peaks = np.fmax(peaks, np.fmax.reduce(np.abs(states).reshape(len(sizes), -1, sizes.shape[1]), axis=1))
            if (wanted := np.isin(block, np.concatenate([[], *asked]))).any():
                within = [(t >= block[0]) & (t <= block[-1]) for t in asked]
                parts = system.read(block[wanted], states[:, wanted], list(map(StateQuery.select, queries, within)))
                for answer, index, part in zip(answers, within, parts, strict=True):
                    answer[:, index] = part
        for answer in answers:
            answer[~np.isfinite(stepper.state).all(1)] = np.nan
        return answers, stepper.gave_up, peaks
