"""Adaptive time integration: which method takes each solve, and with what tolerances.

Every solve begins with the explicit method. One that proves stiff, or fails, goes to the implicit method, and then
to a tighter tolerance. Absolute tolerances follow each component's own size, whatever its units.
"""

import copy
from abc import abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from retrodict.compiled.host import WIDTH
from retrodict.compiled.kernel import Threads
from retrodict.errors import ProblemError
from retrodict.language.arrays import Array, Floats
from retrodict.models.solver.shared import costs
from retrodict.models.solver.shared.backend import Backend, Request
from retrodict.models.solver.shared.batch import MAX_LANES, SolveBatch, side_by_side
from retrodict.models.solver.shared.form import Form
from retrodict.models.solver.shared.stages import SemiDiscrete, Wiring
from retrodict.models.solver.stepping.handover import Handover
from retrodict.models.solver.stepping.integrator import Attempt, Integrator
from retrodict.models.solver.stepping.records import (
    CHATTERS,
    GAVE_UP,
    NUM_STEPS,
    PEAKS,
    RESTLESS,
    SOLVED,
    STATUS,
    STIFF,
)
from retrodict.models.solver.stepping.schedule import Schedule
from retrodict.models.solver.stepping.system_code import SystemCode
from retrodict.models.solver.stepping.tableaux import RODAS5P, TSIT5, Tableau
from retrodict.models.solver.stepping.trial import USUAL_STEPS, Trial
from retrodict.numerics.rows import size_of, take
from retrodict.priors.prior import Values

FIRST_TOLERANCE, _TIGHTEST_TOLERANCE = 1e-5, 1e-13  # Relative. Rounding is not far below the second.
_ATTEMPTS = ((TSIT5, 1.0), (RODAS5P, 1.0), (RODAS5P, 0.01))  # Each method, with a factor on the tolerance.
_ROUND, _MAX_ROUNDS = 500, 200  # Steps at the first tolerance; and so many rounds may lie between two readings.
_MOST_ODE_LANES = 8192  # At once, where NumPy makes tables for each.
_MAX_STEPS = 20_000_000
_LEAST_FORCED_STEPS = 50  # So that smooth forcing is seen even from rest.
_EXTRAPOLATED = 0.02  # Of the longest forced step. Steps are no shorter than this, however short a delay is.
_STILL_FOR, _STILL_WITH_DELAYS = 1000, 10  # A state is at rest once it has stood for so many lengths of the domain.
_CAUSES = {
    CHATTERS: "A triggered jump repeats ever faster, without end.",
    RESTLESS: "The system never comes to rest: it grows without end, or keeps oscillating.",
}
_MOST_EXPLICIT = 50  # Times the usual steps. Stiffness can hide from its test, as when rounding holds the state still.
_LEFT_TO_DO = 0.5  # Of the implicit method's steps, when it takes over from the explicit one.
_EXPLODED = 1e9  # Times a component's typical size. Steps that get too short there have met a pole.
_STEP_GROWTH = 0.4  # Steps grow as this power of the refinement, for a method of order 5.
_MOST_GROWTH = 7  # At the first refinement, a step exceeds the last by at most so many times its length.
_FRONT_STEP_GROWTH = 1.1
_TRIAL_REFINEMENT = 0.5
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


class TimeIntegration(Backend):
    """A subclass supplies the semi-discrete system."""

    has_derivatives = True
    lanes = costs.USUAL_LANES
    most_steps: int | None = None
    """In one solve, if fewer than usual."""
    plain_floor: float
    """The `floor` of components that are not seen in logs."""
    rescale_below = 1.0
    """A lane is solved again if a component stays under this share of its floor times its guessed size."""

    def __init__(self, form: Form, request: Request) -> None:
        super().__init__(form, request)
        self._is_forced = form.is_forced()
        self._integrators: dict[Hashable, Integrator] = {}
        self._fixed = cache(partial(self._attempts, request.middle))
        """Unless the tables move with the unknowns, those of one draw serve for all."""

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(self.form, self.request, self.form.system.roots, (), [False] * len(self.request.uses))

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
        return self.schedule.moving_times(self.request.batch(values))

    def check_points(self) -> None:
        request, form = self.request, self.form
        self.has_causes = bool(self.schedule.rests or form.system.only_solver or request.timed)
        outside = self.schedule.is_outside(request.middle)[0] if request.timed else np.zeros(0, bool)
        for span, probe in request.timed:
            if len(found := np.flatnonzero(outside[span])):
                time = probe.points[str(form.time)][found[0]]
                history = (
                    f" or, for an ODE, add a line such as '{probe.output} = 0 before {form.time} = {form.start:g}'"
                )
                raise ProblemError(
                    f"{probe.locate(found[0])}: {probe.output} is taken at {form.time} = {time:g}, outside the domain "
                    f"({form.start:g} to {form.end:g}). Widen [model] domain{history if time < form.start else ''}."
                )

    def num_steps(self, values: Values, refinement: float, threads: Threads) -> Floats:
        records = self._run(values, refinement, self._trial, threads)[1]
        return records[:, NUM_STEPS].reshape(size_of(values), -1).max(1)

    def capped(self, most_steps: int | None) -> "TimeIntegration":
        other = copy.copy(self)
        other.most_steps, other._fixed = most_steps, cache(partial(other._attempts, self.request.middle))
        return other

    def causes(self, values: Values, refinement: float) -> list[str]:
        statuses = self._run(values, refinement, self._trial, Threads())[1][:, STATUS]
        found = [cause for status, cause in _CAUSES.items() if status in statuses]
        if self.schedule.is_impossible(self.request.batch(values)).any():
            found.append("A delay, a lag or a bioavailability is negative.")
        if self.schedule.is_outside(values).any():
            found.append("A delay takes a reading outside the domain.")
        return found

    def seconds(self, refinement: float) -> float:
        integrator = self._integrator(self.layout(self.request.typical.select([0]), refinement))
        options = [
            self._num_steps(self._trial, each, refinement) * integrator.step_seconds[each]
            for each in integrator.methods
        ]
        share = self._trial.explicit_share
        seconds = share * min(options) + (1 - share) * options[-1]
        return seconds * (costs.WITH_HANDOVER if integrator.needs.handover else 1) / costs.USUAL_LANES

    def can_refine_to(self, refinement: float) -> bool:
        if not super().can_refine_to(refinement):
            return False
        return self._trial.method in self._integrator(self.layout(self.request.typical.select([0]), refinement)).methods

    def solve(self, values: Values, refinement: float, threads: Threads, tied: int = 1) -> tuple[Floats, np.ndarray]:
        lanes = MAX_LANES if self.meshed else _MOST_ODE_LANES
        count, most = size_of(values), max(lanes // self.request.num_solves // WIDTH, 1) * WIDTH
        if count > most and self._is_moving:
            parts = [
                self.solve(take(values, slice(i, i + most)), refinement, threads, tied) for i in range(0, count, most)
            ]
            return np.concatenate([part[0] for part in parts]), np.concatenate([part[1] for part in parts])
        answers, records, _ = self._run(values, refinement, self._trial, threads, tied)
        statuses = records[:, STATUS].reshape(count, -1)
        failed, gave_up = statuses.any(1), ((statuses == GAVE_UP) | (statuses == CHATTERS)).any(1)
        if gave_up.any():
            gave_up &= ~self._blew_up(records).reshape(count, -1).any(1)
        if self.schedule.has_moving_readings:
            gave_up |= self.schedule.is_outside(values).any(1)
        if self.form.system.only_solver:
            failed |= (
                self.schedule.is_impossible(self.request.batch(values)) if self._is_moving else self._is_impossible
            )
        answers[failed | gave_up] = np.nan
        return answers, gave_up

    @cached_property
    def _is_impossible(self) -> bool:
        return bool(self.schedule.is_impossible(self.request.batch(self.request.middle))[0])

    @cached_property
    def _code(self) -> SystemCode:
        return SystemCode(self.system(), self.form, self.prior, self.request.columns, self.request.num_solves)

    @cached_property
    def _is_moving(self) -> bool:
        return self.schedule.has_moving_stops or self.schedule.has_moving_readings or self.has_moving_layout()

    @cached_property
    def _settings(self) -> dict[str, Any]:
        form, span = self.form, self.form.end - self.form.start
        fine = {use.name for name in self.in_logs for use in form.uses(form.reduced(form.system.state(name)))}
        return {
            "num_solves": self.request.num_solves,
            "start": form.start,
            "end": form.end,
            "span": span,
            "never": self.schedule.never,
            "still_for": span * (_STILL_WITH_DELAYS if form.system.pasts else _STILL_FOR),
            "max_rounds": _MAX_ROUNDS,
            "has_jumps": bool(form.system.jumps or form.system.dosing),
            "has_state_jump": not self.has_derivatives,
            "floors": [self.floor if c.name in fine else self.plain_floor for c in form.components],
            "rescale_below": self.rescale_below,
            "dip": self.plain_floor,
        }

    def _integrator(self, layout: Layout) -> Integrator:
        if layout.key not in self._integrators:
            num_extras = len(self.form.system.jumps) + len(self._code.system.delayed) + layout.extras.shape[1]
            wiring, rests = self.wiring(layout.key), self.schedule.rests
            self._integrators[layout.key] = Integrator(self._code, wiring, num_extras, self._settings, rests)
        return self._integrators[layout.key]

    def _tables(self, values: Values, refinement: float) -> tuple[Integrator, dict[str, Any]]:
        """What NumPy works out for each lane."""
        batch, schedule = self.request.batch(values), self.schedule
        layout, rows = self.layout(batch, refinement), self._is_moving * self.request.num_solves
        tables = schedule.reading_tables(values) | schedule.stop_tables(batch)
        extras = side_by_side([schedule.jump_times(batch), schedule.delays(batch), layout.extras])
        tables |= {"stops_per_draw": rows, "extras": extras, "extras_per_draw": rows}
        index, weight = (np.take_along_axis(x, tables["slots"][..., None], 1) for x in (layout.index, layout.weight))
        tables |= {"index": index, "weight": weight, "stencil_width": index.shape[2]}
        tables["own_stencils"] = (len(index) > 1) * index[0].size
        # These shrink as the other steps do, so that two refinements do not share one error.
        longest = (self.form.end - self.form.start) / _LEAST_FORCED_STEPS / refinement**_STEP_GROWTH
        tables["max_step"] = longest if self._is_forced else np.inf
        tables["extrapolated_step"] = longest * _EXTRAPOLATED
        tables["most_factor"] = 1 + _MOST_GROWTH / refinement**_STEP_GROWTH
        return self._integrator(layout), tables

    def _run(
        self, values: Values, refinement: float, trial: Trial, threads: Threads, tied: int = 1
    ) -> tuple[Floats, Floats, np.ndarray]:
        """The answers; the record of each draw in each experiment; and whether its last attempt was explicit."""
        numbers, num_solves = self._code.leaves.table(values), self.request.num_solves
        answers = np.empty((len(numbers), len(self.request.points)))
        records = np.zeros((len(numbers) * num_solves, PEAKS + 3 * len(trial.sizes)))
        handovers = np.empty((len(records), 0 if self.meshed else Handover.row_size(len(trial.sizes))))
        outputs = {"answers": answers, "records": records, "handovers": handovers}
        # Lanes of one experiment go together, as they share their readings and their stops.
        jobs = np.arange(len(records)).reshape(-1, num_solves).T.reshape(-1, tied)
        attempts = (
            self._attempts(values, refinement, trial, tied) if self._is_moving else self._fixed(refinement, trial, tied)
        )
        is_explicit = np.zeros(len(records), bool)
        for make in attempts:
            before = records[jobs[:, 0], STATUS]
            (attempt := make()).run(jobs, numbers, outputs, threads)
            is_explicit[jobs] = attempt.method.is_explicit
            if not records[:, STATUS].any():
                break
            after = records[jobs[:, 0]]
            is_lost = self._is_lost(before, after, attempt.method, trial)
            if not len(jobs := jobs[(after[:, STATUS] >= STIFF) & ~is_lost]):
                break
        return answers, records, is_explicit

    def _is_lost(self, before: Floats, records: Floats, method: Tableau, trial: Trial) -> np.ndarray:
        """The solves that a further attempt would only take longer to give up on. `before` are their last statuses."""
        if not method.is_explicit:
            return self._is_capped(records) | ((before == GAVE_UP) & (records[:, STATUS] == GAVE_UP))
        return self._met_pole(records, trial.sizes) & (trial.spreads is not None)

    def _blew_up(self, records: Floats) -> np.ndarray:
        """The solves that have no solution. Draws far from the prior's middle may all be larger than the trial's."""
        sizes = self._trial.sizes
        solved = records[records[:, STATUS] == SOLVED, PEAKS : PEAKS + len(sizes)]
        return self._met_pole(records, np.maximum(sizes, solved.max(0, initial=0))) & bool(len(solved))

    def _met_pole(self, records: Floats, sizes: Floats) -> np.ndarray:
        has_exploded = (records[:, PEAKS : PEAKS + len(sizes)] > _EXPLODED * sizes).any(1)
        return (records[:, STATUS] == GAVE_UP) & has_exploded & ~self._is_capped(records)

    def _is_capped(self, records: Floats) -> np.ndarray:
        return records[:, NUM_STEPS] > (self.most_steps or _MAX_STEPS)

    def _attempts(self, values: Values, refinement: float, trial: Trial, tied: int) -> list[Callable[[], Attempt]]:
        """Each is made when it is first needed."""
        (integrator, tables), (relative, absolute) = self._tables(values, refinement), self.tolerances(refinement)
        seconds = {
            each: self._num_steps(trial, each, refinement) * integrator.step_seconds[each]
            for each in integrator.methods
        }
        # Where stability limits an ODE's explicit steps, their number says nothing of the implicit method's.
        is_unknown = trial.method is TSIT5 and not self.meshed
        implicit = seconds.get(RODAS5P, np.inf) * (min(2 * USUAL_STEPS / trial.num_steps, 1) if is_unknown else 1)
        worth = implicit / integrator.step_seconds[TSIT5]
        tables |= {"typical": trial.sizes, "patience": worth * (_LEFT_TO_DO if integrator.needs.handover else 1)}
        usual = max(worth, self._num_steps(trial, TSIT5, refinement))
        tables["most_explicit"] = np.inf if self.meshed or trial.spreads is None else _MOST_EXPLICIT * usual
        tables["max_steps"] = self.most_steps or _MAX_STEPS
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

    def _num_steps(self, trial: Trial, method: Tableau, refinement: float) -> float:
        """Explicit steps go as the cells' width for waves, and as its square for diffusion.

        Implicit ones follow the tolerance alone, unless they must follow a front from cell to cell.
        """
        power = 1.5 if self.meshed and method.is_explicit else _STEP_GROWTH
        if self.carries_fronts and trial.method is TSIT5:
            power = _FRONT_STEP_GROWTH
        return trial.num_steps * (refinement / _TRIAL_REFINEMENT) ** power

    @cached_property
    def _trial(self) -> Trial:
        prior = self.prior
        aside = prior.values(prior.start()[None] + 0.5) if prior.dimension else None
        return Trial.of(self._measured, self.request.middle, aside, len(self.form.components))

    def _measured(self, values: Values, sizes: Floats) -> tuple[Floats, np.ndarray]:
        with np.errstate(all="ignore"):
            _, records, is_explicit = self._run(values, _TRIAL_REFINEMENT, Trial(sizes, USUAL_STEPS), Threads())
        is_solved = records[:, STATUS] == SOLVED
        return records[is_solved], is_explicit[is_solved]
