"""Adaptive time integration: which method takes each solve, and with what tolerances.

Every solve begins with the explicit method. One that proves stiff, or fails, is solved again by the implicit method,
and then with a tighter tolerance. Absolute tolerances follow each component's own size, whatever its units.
"""

from abc import abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from retrodict.compiled.host import WIDTH
from retrodict.compiled.kernel import Threads
from retrodict.language.arrays import Array, Floats
from retrodict.language.tree import symbols_in
from retrodict.models.solver.shared import costs
from retrodict.models.solver.shared.backend import Backend, Request
from retrodict.models.solver.shared.batch import MAX_LANES, SolveBatch, side_by_side
from retrodict.models.solver.shared.form import Form
from retrodict.models.solver.shared.stages import SemiDiscrete, Wiring
from retrodict.models.solver.shared.switches import Switches
from retrodict.models.solver.stepping.integrator import Attempt, Integrator
from retrodict.models.solver.stepping.schedule import reading_tables, sorted_stops
from retrodict.models.solver.stepping.stepper import GAVE_UP, NUM_STEPS, PEAKS, SOLVED, STATUS
from retrodict.models.solver.stepping.system_code import SystemCode
from retrodict.models.solver.stepping.tableaux import RODAS5P, TSIT5, Tableau
from retrodict.numerics.rows import size_of, take
from retrodict.priors.prior import Values

FIRST_TOLERANCE, _TIGHTEST_TOLERANCE = 1e-5, 1e-13  # Relative. Rounding is not far below the second.
_ATTEMPTS = ((TSIT5, 1.0), (RODAS5P, 1.0), (RODAS5P, 0.01))  # Each method, with a factor on the tolerance.
_ROUND, _MAX_ROUNDS = 500, 200  # Steps at the first tolerance; and so many rounds may lie between two readings.
_MAX_STEPS = 20_000_000
_LEAST_FORCED_STEPS = 50  # So that smooth forcing is seen even from rest.
_USUAL_STEPS = 60  # Of the implicit method, before a trial has shown how many are needed.
_STEP_GROWTH = 0.4  # Steps grow as this power of the refinement, for a method of order 5.
_MOST_GROWTH = 7  # At the first refinement, a step exceeds the last by at most so many times its length.
_FRONT_STEP_GROWTH = 1.1
_TRIAL_REFINEMENT = 0.5
_STILL, _LITTLE = 1e-13, 0.03  # A component has an offset if its range lies between these shares of its size.
_MOST_CANCELLED = 1e3, 1e6  # Differences allow for no larger ratio of size to range; the second if it is read.


@dataclass(frozen=True, eq=False)
class Layout:
    """A system at one refinement, for some lanes."""

    key: Hashable
    """The same wherever the wiring is."""
    extras: Floats
    """(lane or 1, extra), to follow the times of the jumps."""
    index: np.ndarray
    weight: Floats
    """(draw or 1, point, entry): each of the request's points as a weighted sum over the buffer."""


@dataclass(frozen=True, eq=False)
class _Trial:
    """What a solve at the middle of the prior showed."""

    sizes: Floats
    num_steps: float
    method: Tableau = RODAS5P
    spreads: Floats | None = None
    """The range of each component that varies little about an offset, and infinity for the others."""
    offsets: Floats | None = None


class TimeIntegration(Backend):
    """A subclass supplies the semi-discrete system."""

    has_derivatives = True
    lanes = costs.USUAL_LANES
    plain_floor: float
    """The `floor` of components that are not seen in logs."""
    rescale_below = 1.0
    """A lane is solved again if a component stays under this share of its floor times its guessed size."""

    def __init__(self, form: Form, request: Request) -> None:
        super().__init__(form, request)
        self.switches = Switches(form.system.roots, str(form.time), form, self.prior.inputs, kinks=True)
        self._is_forced = form.is_forced()
        self._integrators: dict[Hashable, Integrator] = {}
        self._fixed = cache(partial(self._attempts, request.middle))
        """Unless the tables move with the unknowns, those of one draw serve for all."""

    @abstractmethod
    def system(self) -> SemiDiscrete: ...

    @abstractmethod
    def layout(self, batch: SolveBatch, refinement: float) -> Layout: ...

    @abstractmethod
    def wiring(self, key: Any) -> Wiring: ...

    @abstractmethod
    def has_moving_layout(self) -> bool:
        """Whether it depends on the unknowns."""

    def tolerances(self, refinement: float) -> tuple[float, float]:
        """The relative one, and the absolute one as a share of a component's size and of its floor."""
        relative = max(FIRST_TOLERANCE / refinement**2, _TIGHTEST_TOLERANCE)
        return relative, relative

    def describe(self, refinement: float) -> dict[str, Array]:
        return {"tolerance": self.tolerances(refinement)[0]}

    def cancellation(self) -> float:
        trial, read = self._trial, {use.name for use in self.request.uses}
        assert trial.offsets is not None and trial.spreads is not None
        most = [_MOST_CANCELLED[component.name in read] for component in self.form.components]
        return float(np.minimum(np.abs(trial.offsets) / trial.spreads, most).max(initial=1.0))

    def moving_stops(self, values: Values) -> Floats:
        if not self._has_moving_stops:
            return super().moving_stops(values)
        batch = self.request.batch(values)
        stops = side_by_side([self._jump_times(batch), self.switches.places(batch)])
        return np.broadcast_to(stops, (len(batch), stops.shape[1])).reshape(size_of(values), -1)

    def seconds(self, refinement: float) -> float:
        integrator = self._integrator(self.layout(self.request.typical.select([0]), refinement))
        options = [
            self._num_steps(self._trial, each, refinement) * integrator.step_seconds[each]
            for each in integrator.methods
        ]
        return (min(options) if self._trial.method is TSIT5 else options[-1]) / costs.USUAL_LANES

    def can_refine_to(self, refinement: float) -> bool:
        if not super().can_refine_to(refinement):
            return False
        return self._trial.method in self._integrator(self.layout(self.request.typical.select([0]), refinement)).methods

    def solve(self, values: Values, refinement: float, threads: Threads, tied: int = 1) -> tuple[Floats, np.ndarray]:
        count, most = size_of(values), max(MAX_LANES // self.request.num_solves // WIDTH, 1) * WIDTH
        if count > most and self._is_moving:
            parts = [
                self.solve(take(values, slice(i, i + most)), refinement, threads, tied) for i in range(0, count, most)
            ]
            return np.concatenate([part[0] for part in parts]), np.concatenate([part[1] for part in parts])
        answers, records, _ = self._run(values, refinement, self._trial, threads, tied)
        statuses = records[:, STATUS].reshape(count, -1)
        answers[statuses.any(1)] = np.nan
        return answers, (statuses == GAVE_UP).any(1)

    @cached_property
    def _code(self) -> SystemCode:
        return SystemCode(self.system(), self.form, self.prior, self.request.columns, self.request.num_solves)

    @cached_property
    def _has_moving_stops(self) -> bool:
        timing = self.switches.symbols | symbols_in(*(jump.when for jump in self.form.system.jumps))
        return bool(timing & self.form.system.parameters)

    @cached_property
    def _is_moving(self) -> bool:
        return self._has_moving_stops or self.has_moving_layout()

    @cached_property
    def _settings(self) -> dict[str, Any]:
        form, span = self.form, self.form.end - self.form.start
        fine = {use.name for name in self.in_logs for use in form.uses(form.reduced(form.system.state(name)))}
        return reading_tables(form, self.request) | {
            "num_solves": self.request.num_solves,
            "start": form.start,
            "span": span,
            "max_rounds": _MAX_ROUNDS,
            "max_steps": _MAX_STEPS,
            "has_jumps": bool(form.system.jumps),
            "has_state_jump": not self.has_derivatives,
            "floors": [self.floor if c.name in fine else self.plain_floor for c in form.components],
            "rescale_below": self.rescale_below,
            "dip": self.plain_floor,
        }

    def _integrator(self, layout: Layout) -> Integrator:
        if layout.key not in self._integrators:
            num_extras = len(self.form.system.jumps) + layout.extras.shape[1]
            self._integrators[layout.key] = Integrator(self._code, self.wiring(layout.key), num_extras, self._settings)
        return self._integrators[layout.key]

    def _jump_times(self, batch: SolveBatch) -> Floats:
        return side_by_side([np.empty((len(batch), 0)), *batch.constants(self.form.jump_times)])

    def _tables(self, values: Values, refinement: float) -> tuple[Integrator, dict[str, Any]]:
        """What NumPy works out for each lane."""
        batch = self.request.batch(values)
        layout, slots = self.layout(batch, refinement), self._settings["slots"]
        jumps = self._jump_times(batch)
        stops = sorted_stops(
            side_by_side([jumps, self.switches.places(batch)]), self.form.start, not self._has_moving_stops
        )
        rows, width = self._is_moving * self.request.num_solves, layout.index.shape[2]
        tables = {"stops": stops, "num_stops": stops.shape[1], "stops_per_draw": rows}
        tables |= {"extras": side_by_side([jumps, layout.extras]), "extras_per_draw": rows}
        tables |= {"index": np.take(layout.index, slots, 1), "weight": np.take(layout.weight, slots, 1)}
        tables |= {"stencil_width": width, "own_stencils": (len(layout.index) > 1) * len(slots) * width}
        # These shrink as the other steps do, so that two refinements do not share one error.
        longest = (self.form.end - self.form.start) / _LEAST_FORCED_STEPS / refinement**_STEP_GROWTH
        tables["max_step"] = longest if self._is_forced else np.inf
        tables["most_factor"] = 1 + _MOST_GROWTH / refinement**_STEP_GROWTH
        return self._integrator(layout), tables

    def _run(
        self, values: Values, refinement: float, trial: _Trial, threads: Threads, tied: int = 1
    ) -> tuple[Floats, Floats, Tableau]:
        """The answers, the record of each draw in each experiment, and the last method that was needed."""
        numbers, num_solves = self._code.leaves.table(values), self.request.num_solves
        answers = np.empty((len(numbers), len(self.request.points)))
        records = np.empty((len(numbers) * num_solves, PEAKS + 3 * len(trial.sizes)))
        # Lanes of one experiment go together, as they share their readings and their stops.
        jobs = np.arange(len(records)).reshape(-1, num_solves).T.reshape(-1, tied)
        attempts = (
            self._attempts(values, refinement, trial, tied) if self._is_moving else self._fixed(refinement, trial, tied)
        )
        for make in attempts:
            (attempt := make()).run(jobs, numbers, answers, records, threads)
            if not records[:, STATUS].any() or not len(jobs := jobs[records[jobs[:, 0], STATUS] != SOLVED]):
                break
        return answers, records, attempt.method

    def _attempts(self, values: Values, refinement: float, trial: _Trial, tied: int) -> list[Callable[[], Attempt]]:
        """Each is made when it is first needed."""
        (integrator, tables), (relative, absolute) = self._tables(values, refinement), self.tolerances(refinement)
        seconds = {
            each: self._num_steps(trial, each, refinement) * integrator.step_seconds[each]
            for each in integrator.methods
        }
        tables |= {"typical": trial.sizes, "patience": seconds.get(RODAS5P, np.inf) / integrator.step_seconds[TSIT5]}
        tables["measures_ranges"] = trial.spreads is None
        tables["spreads"] = np.full(len(trial.sizes), np.inf) if trial.spreads is None else trial.spreads
        tables["offsets"] = np.zeros(len(trial.sizes)) if trial.offsets is None else trial.offsets
        found: list[Callable[[], Attempt]] = []
        for method, factor in _ATTEMPTS:
            if method in seconds:
                tolerance = max(relative * factor, _TIGHTEST_TOLERANCE)
                own = {"relative": tolerance, "absolute": absolute * tolerance / relative, "seconds": seconds[method]}
                own["round"] = int(_ROUND * max(1, FIRST_TOLERANCE / tolerance) ** 0.2)
                found.append(cache(partial(integrator.bound, method, tied, tables | own)))
        return found

    def _num_steps(self, trial: _Trial, method: Tableau, refinement: float) -> float:
        """Explicit steps go as the cells' width for waves, and as its square for diffusion.

        Implicit ones follow the tolerance alone, unless they must follow a front from cell to cell.
        """
        power = 1.5 if self.meshed and method.is_explicit else _STEP_GROWTH
        if self.carries_fronts and trial.method is TSIT5:
            power = _FRONT_STEP_GROWTH
        return trial.num_steps * (refinement / _TRIAL_REFINEMENT) ** power

    @cached_property
    def _trial(self) -> _Trial:
        for guess in (1.0, 1e-15):
            solved, method = self._measured(self.request.middle, np.full(len(self.form.components), guess))
            if (peaks := np.hsplit(solved[:, PEAKS:], 3)[0].max(0, initial=0)).any():
                break
        sizes = np.where(peaks > 0, peaks, peaks[peaks > 0].min(initial=1.0))
        offsets, spreads = _offsets(solved)
        if (spreads < _STILL * np.abs(offsets)).any() and self.prior.dimension:
            # What moves it may be an amplitude that is zero at the middle of the prior.
            aside = self.prior.values(self.prior.start()[None] + 0.5)
            spreads = np.maximum(spreads, _offsets(self._measured(aside, sizes)[0])[1])
        has_offset = (spreads > _STILL * np.abs(offsets)) & (spreads < _LITTLE * np.abs(offsets))
        ranges = np.where(has_offset, spreads, np.inf), np.where(has_offset, offsets, 0.0)
        if not len(solved):
            return _Trial(sizes, _USUAL_STEPS, RODAS5P, *ranges)
        return _Trial(sizes, solved[:, NUM_STEPS].mean(), method, *ranges)

    def _measured(self, values: Values, sizes: Floats) -> tuple[Floats, Tableau]:
        """The records of the experiments that could be solved, with their ranges."""
        with np.errstate(all="ignore"):
            _, records, method = self._run(values, _TRIAL_REFINEMENT, _Trial(sizes, _USUAL_STEPS), Threads())
        return records[records[:, STATUS] == SOLVED], method


def _offsets(records: Floats) -> tuple[Floats, Floats]:
    """The middle of each component's values, and their widest range in any experiment."""
    _, lows, highs = np.hsplit(records[:, PEAKS:], 3)
    return ((lows + highs) / 2).sum(0) / max(len(records), 1), (highs - lows).max(0, initial=0)
