"""Time stepping from event to event, with dense output between them."""

import itertools
from collections.abc import Iterator

import numpy as np

from retrodict.language.arrays import Array, Floats
from retrodict.models.solver.stepping.lsoda import StepControl, advance
from retrodict.models.solver.stepping.semi_discrete import EventSchedule

_BLOCK_SIZE = 2_000_000  # Numbers of the trajectory that are held in memory at once.


class TimeStepper:
    """One pass through time for a batch. `state` is the latest, and `gave_up` marks lanes that took too many steps."""

    def __init__(self, events: EventSchedule, control: StepControl) -> None:
        self.events, self.control, self.state = events, control, events.first_state()
        self.gave_up = np.zeros(len(self.state), bool)
        times = np.nan_to_num(events.times, nan=np.inf, posinf=np.inf)
        shared = (times == times[0]).all(0)
        self._shared, self._own = times[0, shared], times[:, ~shared]

    def through(self, times: Floats) -> Iterator[tuple[Floats, Floats]]:
        """Rising times, and the states (lane, time, size) at them, a block at a time. Others may come between."""
        start, shared = self.events.start, self._shared
        grid = np.unique(np.concatenate([[start], times, shared[(shared > start) & (shared < times[-1])]]))
        # Where lanes switch at times of their own, they go from one reading to the next at their own pace.
        after = np.searchsorted(grid, self._own[(self._own > start) & (self._own <= grid[-1])])
        block = max(1, _BLOCK_SIZE // self.state.size)
        stops = [np.flatnonzero(np.isin(grid, shared)), after - 1, after, np.arange(0, len(grid), block)]
        stops = np.unique(np.concatenate([*stops, [len(grid) - 1]])).tolist()
        paths, first = [self.state[:, None]], 0
        for begin, end in itertools.pairwise(stops):
            if end - first > block:
                yield grid[first : begin + 1], np.concatenate(paths, axis=1)
                paths, first = [], begin + 1
            paths.append(self._interval(grid[begin], grid[begin + 1 : end + 1]))
        yield grid[first:], np.concatenate(paths, axis=1)

    def _interval(self, start: Array, times: Floats) -> Floats:
        end, shares = times[-1], (times - start) / (times[-1] - start)
        inside = (self._own > start) & (self._own < end)
        if inside.any():
            for stop in np.sort(np.where(inside, self._own, end), axis=1).T[: inside.sum(1).max(), :, None]:
                self._advance(start, stop, shares)
                start = stop
        return self._advance(start, np.broadcast_to(end, np.shape(start)), shares)

    def _advance(self, start: Array, end: Array, shares: Floats) -> Floats:
        path, gave_up = advance(self.events.system, self.state, start, end, shares, self.control)
        self.gave_up |= gave_up
        path[:, -1] = self.state = self.events.arrive(path[:, -1], start, end)
        return path
