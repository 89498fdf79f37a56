"""The times of each solve: when its readings fall, and where its steps must end."""

from typing import Any

import numpy as np

from retrodict.language.arrays import Array, Floats
from retrodict.models.solver.shared.backend import Request
from retrodict.models.solver.shared.form import Form

SAME_TIME = 1e-15
"""Times that differ by less than this share, a few units of rounding, are the same: 0.1 + 0.2 is 0.3."""


def reading_tables(form: Form, request: Request) -> dict[str, Any]:
    """For the stepper. Each solve has its distinct `times` and then infinity; `slots` are the points in order."""
    times = form.time_at(request.points)
    slots = np.lexsort([times, request.solve_at])
    times, solves = times[slots], request.solve_at[slots]
    firsts = np.flatnonzero(np.r_[True, (np.diff(times) != 0) | (np.diff(solves) != 0)])
    ends = np.searchsorted(solves[firsts], np.arange(request.num_solves), side="right")
    return {
        "before_start": form.start - _instant(max(abs(form.start), abs(form.end))),
        "slots": slots,
        "num_points": len(slots),
        "times": np.insert(times[firsts], ends, np.inf),
        "first_times": np.r_[0, ends[:-1] + np.arange(1, request.num_solves)],
        "first_points": np.insert(firsts, ends, np.append(firsts, len(slots))[ends]),
        # Just past the last reading, which must see any jump at its own time.
        "finishes": times[firsts[ends - 1]] + _instant(times[firsts[ends - 1]]),
    }


def sorted_stops(times: Floats, start: float, may_merge: bool) -> Floats:
    """(lane, stop), rising to infinity. Those that move with unknowns stay apart, so that tied lanes keep in step."""
    stops = np.sort(np.where(times >= start, times, np.inf), axis=1)
    if may_merge:
        stops = np.sort(np.where(np.diff(stops, prepend=start) > 0, stops, np.inf), axis=1)
    return np.column_stack([stops[:, : np.isfinite(stops).sum(1).max()], np.full(len(stops), np.inf)])


def _instant(time: Array) -> Array:
    """Enough to make another time. It is not subnormal, since JAX's threads take those numbers as zero."""
    return np.maximum(2 * SAME_TIME * np.abs(time), 1e-300)
