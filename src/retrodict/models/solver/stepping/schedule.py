"""The times of each solve: when its readings fall, and where its steps must end."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from retrodict.language.arrays import Array, Floats
from retrodict.language.program import Program
from retrodict.language.tree import Node, symbols_in
from retrodict.likelihood.signature import moving_unknowns
from retrodict.models.solver.shared.backend import Request
from retrodict.models.solver.shared.batch import SolveBatch, side_by_side
from retrodict.models.solver.shared.form import Form
from retrodict.models.solver.shared.switches import Switches
from retrodict.models.solver.stepping.dose_stops import DoseStops
from retrodict.priors.prior import Values

SAME_TIME = 1e-15
"""Times that differ by less than this share, a few units of rounding, are the same: 0.1 + 0.2 is 0.3."""
_TO_SEE_A_TEST = 16  # Instants. A test is not watched in the last few before a stop.
_NEVER = 1e15  # In lengths of the domain. A state that still moves by then never rests.
_ROUNDING = 1e-9  # Of the domain's length, by which a reading may lie outside it.
_MOST_ECHOES, _DEEPEST_ECHO = 24, 4
"""A jump returns after each delay, one order smoother. Steps end at so many sums of up to so many delays."""


class Schedule:
    """`roots` are the trees that the stepper computes. A use that `has_past` has a value before the start."""

    def __init__(
        self, form: Form, request: Request, roots: Sequence[Node], delays: Sequence[Node], has_past: Sequence[bool]
    ) -> None:
        self.form, self.request, system = form, request, form.system
        self.switches = Switches(roots, str(form.time), form, request.scope.prior.inputs, kinks=True)
        self.doses = DoseStops(form, request) if system.dosing else None
        self._delays, self._has_past = Program(delays), np.array(has_past, bool)[request.use_at]
        timing = [
            *(jump.when for jump in system.jumps),
            *delays,
            *(system.dosing.nodes if system.dosing else ()),
        ]
        self.has_moving_stops = bool((self.switches.symbols | symbols_in(*timing)) & system.parameters)
        self.has_moving_readings = bool(moving_unknowns(probe for _, probe in request.timed))
        self._stated = request.points[:, system.coordinates.index(str(form.time))]
        self.rests = bool(np.isposinf(self._stated).any())
        """Whether any reading is of the state at rest."""
        self.never = form.end + _NEVER * (form.end - form.start)

    def jump_times(self, batch: SolveBatch) -> Floats:
        return side_by_side([np.empty((len(batch), 0)), *batch.constants(self.form.jump_times)])

    def delays(self, batch: SolveBatch) -> Floats:
        """(lane, delay). One that is negative is NaN, so that its solve fails."""
        delays = side_by_side([np.empty((len(batch), 0)), *batch.constants(self._delays)])
        return np.where(delays >= 0, delays, np.nan)

    def moving_times(self, batch: SolveBatch) -> Floats:
        """(draw, any): those of stops and readings, if unknowns move them."""
        count, parts = len(batch) // self.request.num_solves, []
        if self.has_moving_stops:
            stops = side_by_side([self._other_stops(batch), *([self.doses.times(batch)] if self.doses else [])])
            parts.append(stops.reshape(count, -1))
        if self.has_moving_readings:
            parts.append(self._reading_times(batch.values))
        return np.hstack([np.empty((count, 0)), *parts])

    def stop_tables(self, batch: SolveBatch) -> dict[str, Any]:
        stops = sorted_stops(self._other_stops(batch), self.form.start, not self.has_moving_stops)
        if not self.doses:
            return {"stops": stops, "num_stops": stops.shape[1]}
        stops, rows = self.doses.tables(batch, stops)
        return {"stops": stops, "num_stops": stops.shape[1], "dose_stops": rows}

    def is_impossible(self, batch: SolveBatch) -> np.ndarray:
        """(draw,): whether a delay, a lag or a bioavailability is negative."""
        found = np.isnan(self.delays(batch)).any(1) | (self.doses.is_impossible(batch) if self.doses else False)
        return np.asarray(found.reshape(-1, self.request.num_solves).any(1))

    def is_outside(self, values: Values) -> np.ndarray:
        """(draw or 1, point): whether a reading falls where the state is not known."""
        times, slack = self._reading_times(values), _ROUNDING * (self.form.end - self.form.start)
        is_early = (times < self.form.start - slack) & ~self._has_past
        return is_early | ~((times <= self.form.end + slack) | np.isposinf(self._stated))

    def reading_tables(self, values: Values) -> dict[str, Any]:
        """Each solve has its distinct `times` and then infinity; `slots` are the points in order.

        Each table has a row for each draw if the readings move, and those then stay apart.
        """
        if not self.has_moving_readings:
            return self._fixed_readings
        return self._in_order(np.where(self.is_outside(values), self.form.start, self._reading_times(values)))

    @cached_property
    def _fixed_readings(self) -> dict[str, Any]:
        return self._in_order(self._stated[None])

    def _reading_times(self, values: Values) -> Floats:
        if not self.has_moving_readings:
            return self._stated[None]
        times = np.tile(self._stated, (max(map(len, values.values())), 1))
        for span, probe in self.request.timed:
            assert probe.timing
            times[:, span] = self.request.scope.prior.evaluate(probe.timing.program, values, probe.timing.columns)[0]
        return times

    def _in_order(self, times: Floats) -> dict[str, Any]:
        form, request = self.form, self.request
        is_early = self._has_past & (times < form.start - _ROUNDING * (form.end - form.start))
        within = np.clip(times, form.start, form.end)
        within = self.doses.reading_times(within) if self.doses else within
        times = np.where(is_early, times, np.where(np.isposinf(times), self.never, within))
        slots = np.lexsort([times, np.broadcast_to(request.solve_at, times.shape)], axis=1)
        times, solves = np.take_along_axis(times, slots, 1), request.solve_at[slots[0]]
        is_new = (np.diff(times[0]) != 0) | (np.diff(solves) != 0) | self.has_moving_readings
        firsts = np.flatnonzero(np.r_[True, is_new])
        ends = np.searchsorted(solves[firsts], np.arange(request.num_solves), side="right")
        lasts = np.maximum(times[:, firsts[ends - 1]], form.start)
        return {
            "before_start": form.start - _instant(max(abs(form.start), abs(form.end))),
            "slots": slots,
            "num_points": len(solves),
            "own_readings": self.has_moving_readings,
            "times": np.insert(times[:, firsts], ends, np.inf, axis=1),
            "num_times": len(firsts) + len(ends),
            "first_times": np.r_[0, ends[:-1] + np.arange(1, request.num_solves)],
            "first_points": np.insert(firsts, ends, np.append(firsts, len(solves))[ends]),
            # Just past the last reading, which must see any jump at its own time.
            "finishes": lasts + _instant(lasts) * (_TO_SEE_A_TEST if form.system.triggers else 1),
        }

    def _other_stops(self, batch: SolveBatch) -> Floats:
        """(lane, any), in no order: all but the doses."""
        stops = side_by_side([self.jump_times(batch), self.switches.places(batch)])
        if not (delays := self.delays(batch)).shape[1]:
            return stops
        sums = (
            list(chosen)
            for depth in range(1, _DEEPEST_ECHO + 1)
            for chosen in itertools.combinations_with_replacement(range(delays.shape[1]), depth)
        )
        echoes = np.column_stack([delays[:, chosen].sum(1) for chosen in itertools.islice(sums, _MOST_ECHOES)])
        jumps = side_by_side([self.jump_times(batch), *([self.doses.times(batch)] if self.doses else [])])
        later = jumps[:, :, None] + echoes[:, None, : 2 * delays.shape[1]]
        return np.hstack([stops, self.form.start + echoes, later.reshape(len(batch), -1)])


def sorted_stops(times: Floats, start: float, may_merge: bool) -> Floats:
    """(lane, stop), rising to infinity. Those that move with unknowns stay apart, so that tied lanes keep in step."""
    stops = np.sort(np.where(times >= start, times, np.inf), axis=1)
    if may_merge:
        stops = np.sort(np.where(np.diff(stops, prepend=start) > 0, stops, np.inf), axis=1)
    return np.column_stack([stops[:, : np.isfinite(stops).sum(1).max()], np.full(len(stops), np.inf)])


def _instant(time: Array) -> Array:
    """Enough to make another time. It is not subnormal, since JAX's threads take those numbers as zero."""
    return np.maximum(2 * SAME_TIME * np.abs(time), 1e-300)
