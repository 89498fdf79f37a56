"""ODEs and PDEs in time: tolerances that follow each state's own size, and readings along the way."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from retrodict.inference.model import Scope
from retrodict.language.arrays import Array, Floats
from retrodict.models.solver.lanes import Ask, Lanes, Staged
from retrodict.models.solver.lsoda import Tolerance
from retrodict.models.solver.marching import Course, March
from retrodict.models.solver.plan import MeshPlan
from retrodict.models.solver.reading import read
from retrodict.models.solver.start import Start
from retrodict.models.solver.switches import Switches
from retrodict.models.solver.volumes import Scheme, Volumes

_LOOKS = 16
"""At so many even times the states are also taken, to learn their sizes."""
_MOST_RESCALINGS = 8


class Evolution(MeshPlan):
    def __init__(self, scheme: Scheme, initial: Start, scope: Scope, typical: Lanes) -> None:
        super().__init__(scheme, scope, typical)
        system, time = self.form.system, str(self.form.time)
        self.start, self.end = system.geometry.domain[time]
        self._column = system.coordinates.index(time)
        switches = Switches(scheme.roots, time, self.form, scope.prior.inputs, kinks=True)
        self.course = Course(self.start, initial, switches, Staged([jump.when for jump in system.jumps]))
        self.traceable = not self.meshed and switches.traceable and initial.is_algebraic
        self.floor = (1e-6 if self.in_logs else 1e-1) if self.meshed else (1e-12 if self.in_logs else 1e-3)

    def tolerance(self, refinement: float) -> float:
        return 1e-5 / refinement if self.meshed else max(1e-5 / refinement**2, 1e-13)

    def describe(self, refinement: float) -> dict[str, Array]:
        return super().describe(refinement) | {"tolerance": self.tolerance(refinement)}

    def seconds(self, refinement: float) -> float:
        size, band = self.extent(refinement)
        steps = 200 + 100 * self.meshed + 20 * self._num_events
        # Each restart also costs a millisecond, however few lanes share it.
        return size * (steps * (1e-7 + 5e-9 * band) + 2e-8 * band**2) + 1.5e-5 * self._num_events

    @cached_property
    def _num_events(self) -> int:
        events = self.course.events(self.volumes(self.typical, 1))[1]
        return int(((events > self.start) & (events < self.end)).sum(1).max())

    def times(self, asks: Sequence[Ask]) -> list[Floats]:
        return [np.clip(ask.points[:, self._column], self.start, self.end) for ask in asks]

    def solve(self, lanes: Lanes, asks: Sequence[Ask], refinement: float) -> tuple[list[Array], np.ndarray]:
        volumes = self.volumes(lanes, refinement)
        if lanes.xp is not np:
            from retrodict.models.solver.traced import traced_solve

            return traced_solve(self, volumes, asks, refinement), np.zeros(len(lanes), bool)
        times = np.concatenate(self.times(asks))
        looks = np.linspace(self.start, times.max(), _LOOKS + 1)
        answers, gave_up, _ = self._rescaling(volumes, asks, np.union1d(times, looks), refinement, self.sizes(volumes))
        return answers, gave_up

    def sizes(self, volumes: Volumes) -> Array:
        """(lane, component): a guess at how large each gets, erring low. A small start may be a seed that grows."""
        xp, state = volumes.lanes.xp, self.course.first_state(volumes)
        first, pace = (
            xp.abs(each).reshape(len(state), -1, volumes.num_components).max(1)
            for each in (state, volumes.rates(self.start, state))
        )
        typical = self._typical_sizes
        reach = xp.where(pace > 0, xp.maximum(pace * (self.end - self.start), 1e-20 * typical), typical)
        return xp.minimum(xp.where(first > 0, first, reach), typical)

    def absolute(self, sizes: Array, refinement: float) -> Array:
        return sizes * (self.floor * self.tolerance(refinement) / (1 if self.meshed else refinement**2))

    @cached_property
    def _typical_sizes(self) -> Floats:
        volumes = self.volumes(self.typical, 0.5)
        looks = self.start + (self.end - self.start) * np.union1d(np.linspace(0, 1, 33), np.geomspace(1e-6, 1, 13))
        for guess in (1.0, 1e-15):
            sizes = np.full((len(self.typical), volumes.num_components), guess)
            peaks = self._rescaling(volumes, [], looks, 0.5, sizes)[2].max(0)
            if peaks.any():
                break
        return np.where(peaks > 0, peaks, peaks[peaks > 0].min(initial=1.0))

    def _rescaling(
        self, volumes: Volumes, asks: Sequence[Ask], times: Floats, refinement: float, sizes: Floats
    ) -> tuple[list[Floats], np.ndarray, Floats]:
        """Solve, and solve again the lanes in which a state turned out far smaller than was guessed."""
        answers = [np.empty((len(sizes), len(ask.points))) for ask in asks]
        gave_up, peaks, index = np.zeros(len(sizes), bool), np.zeros(sizes.shape), np.arange(len(sizes))
        for _ in range(_MOST_RESCALINGS):
            some = volumes if len(index) == len(gave_up) else volumes.select(index)
            parts, gave_up[index], found = self._march(some, asks, times, refinement, sizes)
            peaks[index] = found
            for answer, part in zip(answers, parts, strict=True):
                answer[index] = part
            small = (found > 0) & (found < sizes * self.floor * (0.1 if self.meshed else 1))
            # What is left when the equations cancel to rounding has no size of its own.
            small &= (found > 1e-13 * found.max(1, keepdims=True)) | (found > 1e-3 * self.absolute(sizes, refinement))
            if not (again := small.any(1)).any():
                break
            index, sizes = index[again], np.where(small, found, sizes)[again]
        return answers, gave_up, peaks

    def _march(
        self, volumes: Volumes, asks: Sequence[Ask], times: Floats, refinement: float, sizes: Floats
    ) -> tuple[list[Floats], np.ndarray, Floats]:
        absolute = np.tile(np.maximum(self.absolute(sizes, refinement), 1e-200), volumes.num_cells)
        march = March(self.course, volumes, Tolerance(self.tolerance(refinement), absolute))
        answers = [np.empty((len(sizes), len(ask.points))) for ask in asks]
        peaks, asked = np.zeros(sizes.shape), self.times(asks)
        for block, states in march.through(times):
            peaks = np.fmax(peaks, np.fmax.reduce(np.abs(states).reshape(len(sizes), -1, sizes.shape[1]), axis=1))
            within = [np.flatnonzero((t >= block[0]) & (t <= block[-1])) for t in asked]
            if not any(map(len, within)):
                continue
            wanted = np.unique(np.concatenate([t[index] for t, index in zip(asked, within, strict=True)]))
            some = [Ask(ask.use, ask.points[index]) for ask, index in zip(asks, within, strict=True)]
            moments = [np.searchsorted(wanted, t[index]) for t, index in zip(asked, within, strict=True)]
            parts = read(volumes, wanted, states[:, np.searchsorted(block, wanted)], some, moments)
            for answer, index, part in zip(answers, within, parts, strict=True):
                answer[:, index] = part
        for answer in answers:
            answer[~np.isfinite(march.state).all(1)] = np.nan
        return answers, march.gave_up, peaks

    @cached_property
    def stiff(self) -> bool:
        """Whether an explicit method would need thousands of steps, at the middle of the prior, just to be stable."""
        volumes = self.volumes(self.typical, 1)
        sizes = self.sizes(volumes)
        march = March(self.course, volumes, Tolerance(self.tolerance(1), self.absolute(sizes, 1)))
        fastest = 0.0
        for times, states in march.through(np.linspace(self.start, self.end, _LOOKS + 1)):
            for time, state in list(zip(times, states.swapaxes(0, 1), strict=True))[:: max(1, len(times) // _LOOKS)]:
                nudges = 1e-6 * np.eye(state.shape[1])[:, None] * np.maximum(np.abs(state), 1e-3 * sizes)
                rises = [volumes.rates(time, state + nudge) - volumes.rates(time, state) for nudge in nudges]
                jacobian = np.stack(rises, axis=2) / nudges.sum(0)[:, None]
                fastest = max(fastest, -np.linalg.eigvals(np.nan_to_num(jacobian, posinf=0, neginf=0)).real.min())
        return fastest * (self.end - self.start) > 2000
