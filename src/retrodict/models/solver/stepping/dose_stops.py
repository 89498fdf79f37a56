"""From a dosing table to the stops of each solve, with what happens at each."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.arrays import Array, Floats
from retrodict.language.program import Program
from retrodict.models.equations.dosing import DOSE, DOSES, MAX_DOSES, READING, RESET, RESET_AND_DOSE
from retrodict.models.solver.shared.backend import Request
from retrodict.models.solver.shared.batch import SolveBatch, side_by_side
from retrodict.models.solver.shared.form import Form
from retrodict.models.solver.stepping.doses import BEGINS_ADDED_CYCLE, BEGINS_CYCLE, ENDS_CYCLE, RESETS
from retrodict.numerics.rows import members
from retrodict.problem.dataset import as_text

_APART = 8e-15  # Rows at the same time are moved apart by this share of it, a few times what rounding could undo.
_MOST_OVERLAPPING = 100  # Earlier doses of a steady state that are still to arrive, or still running.
_BEFORE_ROW, _AT_ROW, _IN_CYCLE, _AFTER_CYCLE, _AFTER_ROW = 0.0, 1.0, 2.0, 4.0, 5.0
"""The order of stops at one time. All those of a cycle count as at its start, and add their phase."""


class _Doses(NamedTuple):
    """(solve, dose), padded with doses of nothing at infinity. Only what falls from `low` to `high` is given."""

    time: Floats
    amount: Floats
    rate: Floats
    duration: Floats
    target: Floats
    low: Floats
    high: Floats
    in_cycle: Floats


class _Stops(NamedTuple):
    """(lane, stop)."""

    time: Floats
    key: Floats
    order: Floats
    kind: Floats
    target: Floats
    bolus: Floats
    rate_change: Floats


@dataclass(frozen=True)
class _Row:
    time: float
    """Moved by its order among the rows of that time."""
    stated_time: float
    kind: float
    amount: float
    rate: float
    duration: float
    """If that is what was stated, and not the rate; otherwise 0."""
    target: float
    num_more: int
    interval: float
    steady: float


class DoseStops:
    def __init__(self, form: Form, request: Request) -> None:
        dosing = form.system.dosing
        assert dosing
        self.form, self.num_targets, self._program = form, len(dosing.into), Program(dosing.nodes)
        table, label = request.scope.input_tables[DOSES], form.system.experiments
        columns, self._span = table.columns, form.end - form.start
        times, acts = columns[dosing.time], np.isin(columns["EVID"], [DOSE, RESET, RESET_AND_DOSE])
        if (early := acts & (times < form.start)).any():
            raise ProblemError(
                f"{DOSES}: row {table.rows[early][0]} of {table.label} is at {dosing.time} = {times[early][0]:g}, "
                "before the domain starts. Start [model] domain earlier."
            )
        subjects = as_text(columns[label]) if label else np.full(len(times), "")
        asked = as_text(request.columns[label]) if label else np.full(request.num_solves, "")
        _check_known(asked, subjects, request, label or "")
        names, codes = np.unique(subjects, return_inverse=True)
        rows_of = {names[code]: rows for code, rows in members(codes).items()}
        self._rows: list[list[_Row]] = []
        ranks: dict[tuple[int, int, float], int] = {}
        self._most_tied = 0
        for solve, name in enumerate(asked):
            counts, own = dict[float, int](), []
            for i in rows_of.get(name, ()):
                time, rank = times[i], counts.get(times[i], 0)
                if columns["EVID"][i] == READING:
                    ranks[solve, int(table.rows[i]), time] = rank
                elif acts[i] and time <= form.end:
                    counts[time], x = rank + 1, {key: column[i] for key, column in columns.items()}
                    moved = self._moved(time, 2 * rank + 1)
                    dose = x["AMT"], x["RATE"], x["DUR"], x["CMT"] - 1
                    own.append(_Row(moved, time, x["EVID"], *dose, int(x["ADDL"]), x["II"], x["SS"]))
            self._most_tied = max([self._most_tied, *counts.values()])
            self._rows.append(sorted(own, key=lambda row: row.time))
        places = zip(request.solve_at.tolist(), request.rows.tolist(), request.points[:, 0].tolist(), strict=True)
        self._reading_ranks = np.array([ranks.get(place, self._most_tied + 1) for place in places])
        every = [row for rows in self._rows for row in rows]
        self._steady = [row for row in every if row.steady and row.amount]
        self.has_infusions = any(row.rate for row in every)
        self._doses = cache(self._listed)
        self._marks = _Stops(*_padded([self._marks_of(rows) for rows in self._rows], (np.inf, np.inf, 0, 0, 0, 0, 0)))

    def reading_times(self, times: Floats) -> Floats:
        """A reading of the same table follows the rows above it, and precedes a repeat. Any other follows them all."""
        return self._moved(times, 2 * self._reading_ranks)

    def times(self, batch: SolveBatch) -> Floats:
        """(lane, any): where the state or its rate jumps."""
        return self._stops(batch).time

    def is_impossible(self, batch: SolveBatch) -> np.ndarray:
        """(lane,): whether a lag or a bioavailability is negative, or no number."""
        return ~(side_by_side([np.zeros((len(batch), 1)), *batch.constants(self._program)]) >= 0).all(1)

    def tables(self, batch: SolveBatch, others: Floats) -> tuple[Floats, Floats]:
        """The stops (lane, stop) with the `others`, in order and then infinity; and the row of each."""
        others = np.broadcast_to(others, (len(batch), others.shape[1]))
        plain = _Stops(others, others, *np.zeros((5, *others.shape)))
        stops = _Stops(*map(np.hstack, zip(plain, self._stops(batch), strict=True)))
        order = np.lexsort([stops.order, stops.key], axis=1)[:, : np.isfinite(stops.key).sum(1).max()]
        stops = _Stops(*(np.take_along_axis(part, order, 1) for part in stops))
        is_target = stops.target[..., None] == np.arange(self.num_targets)
        changes = is_target * stops.rate_change[..., None]
        # Rates that are added and taken away again need not cancel exactly.
        rates = np.where(np.cumsum(np.sign(changes), axis=1) > 0, np.cumsum(changes, axis=1), 0.0)
        rows = np.concatenate([stops.kind[..., None], is_target * stops.bolus[..., None], rates], axis=2)
        times = np.where(np.isfinite(stops.key), stops.time, np.inf)
        return np.pad(times, [(0, 0), (0, 1)], constant_values=np.inf), np.pad(rows, [(0, 0), (0, 1), (0, 0)])

    def _moved(self, time: Array, steps: Array) -> Array:
        return time + steps * _APART * np.maximum(np.abs(time), 1e-3 * self._span)

    def _stops(self, batch: SolveBatch) -> _Stops:
        numbers = np.nan_to_num(side_by_side([np.empty((len(batch), 0)), *batch.constants(self._program)]))
        lags, shares = np.hsplit(np.maximum(numbers, 0), 2)
        longest = (
            lags.max() + max(shares.max(), 1) * (row.amount / row.rate if row.rate else 0) for row in self._steady
        )
        overlap = max((length / row.interval for length, row in zip(longest, self._steady, strict=True)), default=0)
        doses = _Doses(*(part[batch.solves] for part in self._doses(min(int(overlap) + 1, _MOST_OVERLAPPING))))
        lag, share = (np.take_along_axis(each, doses.target.astype(int), 1) for each in (lags, shares))
        rate = doses.rate * np.where(doses.duration > 0, share, 1)
        is_endless, is_infused = np.isinf(doses.amount), rate > 0
        start = doses.time + np.where(is_endless, 0, lag)
        amount = np.where(is_endless, np.inf, doses.amount * share)
        end = np.minimum(start + np.where(is_infused, amount / rate, 0), doses.high)
        is_given = np.where(is_infused, np.maximum(start, doses.low) < end, (doses.low <= start) & (start < doses.high))

        def stops(time: Floats, is_made: np.ndarray, order: float, bolus: Floats, rate_change: Floats) -> _Stops:
            key = np.where(is_made, np.where(doses.in_cycle, doses.low, time), np.inf)
            orders = np.where(doses.in_cycle, _IN_CYCLE + (time - doses.low) / (doses.high - doses.low), order)
            bolus, rate_change = (np.where(is_made, each, 0.0) for each in (bolus, rate_change))
            return _Stops(np.where(is_made, time, np.inf), key, orders, 0 * bolus, doses.target, bolus, rate_change)

        parts = [_Stops(*(part[batch.solves] for part in self._marks))]
        parts.append(stops(np.maximum(start, doses.low), is_given, _AFTER_ROW, np.where(is_infused, 0, amount), rate))
        if self.has_infusions:
            parts.append(stops(end, is_given & is_infused, _BEFORE_ROW, 0 * rate, -rate))
        return _Stops(*map(np.hstack, zip(*parts, strict=True)))

    def _marks_of(self, rows: list[_Row]) -> list[tuple[float, ...]]:
        """The resets, and the ends of cycles."""
        found: list[tuple[float, ...]] = []
        for row in rows:
            if row.steady:
                kind = BEGINS_ADDED_CYCLE if row.steady == 2 and row.kind == DOSE else BEGINS_CYCLE
                found.append((row.time, row.time, _AT_ROW, kind, 0, 0, 0))
                found.append((row.time + (row.interval or self._span), row.time, _AFTER_CYCLE, ENDS_CYCLE, 0, 0, 0))
            elif row.kind != DOSE:
                found.append((row.time, row.time, _AT_ROW, RESETS, 0, 0, 0))
        return found

    def _listed(self, num_earlier: int) -> _Doses:
        """Each dose by itself. A steady state has `num_earlier` before it, of which only the remains are given."""
        found = []
        for rows in self._rows:
            own: list[tuple[float, ...]] = []
            resets = np.array([*(row.time for row in rows if row.kind != DOSE or row.steady == 1), np.inf])
            for row in (row for row in rows if row.kind != RESET):
                high = resets[np.searchsorted(resets, row.time, "right")]
                what = (row.amount, row.rate, row.duration, row.target)
                count = min(row.num_more, int((self.form.end - row.stated_time) / (row.interval or 1)) + 1)
                more = self._moved(row.stated_time + row.interval * np.arange(1, count + 1), 2 * self._most_tied + 1)
                earlier = row.time - row.interval * np.arange(1 + num_earlier * bool(row.steady))
                if row.amount:
                    own += [(time, *what, row.time, high, 0) for time in (*earlier, *more)]
                if row.steady:
                    cycle = (row.amount or np.inf, *what[1:], row.time, row.time + (row.interval or self._span), 1)
                    own += [(time, *cycle) for time in (earlier if row.amount else [row.time])]
                if len(own) > MAX_DOSES:
                    raise ProblemError(f"{DOSES}: one experiment has over {MAX_DOSES:,} doses. Use their mean rate.")
            found.append(own)
        return _Doses(*_padded(found, (np.inf, 0, 0, 0, 0, 0, 1, 0)))


def _padded(lists: list[list[tuple[float, ...]]], blank: tuple[float, ...]) -> Floats:
    """(field, list, entry)."""
    longest = max(map(len, lists))
    table = np.array([own + [blank] * (longest - len(own)) for own in lists], float)
    return table.reshape(len(lists), longest, len(blank)).transpose(2, 0, 1)


def _check_known(asked: np.ndarray, subjects: np.ndarray, request: Request, label: str) -> None:
    """An experiment in the data may have had no dose. One that is new to both tables is a slip."""
    seen = {name for data in request.scope.datasets if label in data.columns for name in as_text(data.columns[label])}
    for name in sorted(set(asked) - set(subjects) - seen):
        raise ProblemError(f"{label} = {name} is in neither the data nor the doses. Use one that is.")
