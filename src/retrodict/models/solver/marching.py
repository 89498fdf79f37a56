"""Initial-value problems: from switch to switch, with jumps between."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from retrodict.language.arrays import Array, Floats
from retrodict.models.solver.lanes import Staged
from retrodict.models.solver.lsoda import Tolerance, advance
from retrodict.models.solver.start import Start
from retrodict.models.solver.switches import Switches, side_by_side
from retrodict.models.solver.volumes import Volumes

_NUMBERS_AT_ONCE = 2_000_000


@dataclass(frozen=True, eq=False)
class Course:
    """How the state begins, and when something happens to it."""

    start: float
    initial: Start
    switches: Switches
    jump_times: Staged

    def first_state(self, volumes: Volumes) -> Array:
        return self.initial.state(volumes)

    def events(self, volumes: Volumes) -> tuple[Array, Array]:
        """The times (lane or 1, any) of the jumps, and of all that a step must not straddle."""
        xp = volumes.lanes.xp
        jumps = side_by_side([np.empty((1, 0)), *map(xp.atleast_2d, self.jump_times.bind(volumes.lanes)([]))], xp)
        return jumps, side_by_side([jumps, self.switches.places(volumes.lanes)], xp)

    def jumper(self, volumes: Volumes) -> Callable[[Array, Array, Array], Array]:
        """From the time, the state and which jumps are due (lane or 1, jump) to the state after them."""
        form, xp = volumes.scheme.form, volumes.lanes.xp
        amounts = volumes.evaluator([jump.amount for jump in form.system.jumps], with_slopes=False)

        def jump(time: Array, state: Array, due: Array) -> Array:
            parts = volumes.split(state)
            for index, amount in enumerate(amounts(time, state)):
                target = form.components.index(form.system.jumps[index].target)
                parts[target] = parts[target] + xp.where(due[:, index : index + 1], amount, 0.0)
            return volumes.join(parts)

        return jump


class March:
    """One pass through time for some lanes."""

    def __init__(self, course: Course, volumes: Volumes, tolerance: Tolerance) -> None:
        self.course, self.volumes, self.tolerance = course, volumes, tolerance
        self.state, self._jump = course.first_state(volumes), course.jumper(volumes)
        self._jump_times, events = course.events(volumes)
        self._pending = np.broadcast_to(self._jump_times >= course.start, (len(self.state), self._jump_times.shape[1]))
        events = np.nan_to_num(events, nan=np.inf, posinf=np.inf)
        shared = (events == events[0]).all(0)
        self._shared, self._own = events[0, shared], events[:, ~shared]
        self.gave_up = np.zeros(len(self.state), bool)

    def through(self, times: Floats) -> Iterator[tuple[Floats, Floats]]:
        """Rising times, and the states (lane, time, size) at them, a block at a time. Others may come between."""
        start, shared = self.course.start, self._shared
        grid = np.unique(np.concatenate([[start], times, shared[(shared > start) & (shared < times[-1])]]))
        # Where lanes switch at times of their own, they go from one reading to the next at their own pace.
        after = np.searchsorted(grid, self._own[(self._own > start) & (self._own <= grid[-1])])
        block = max(1, _NUMBERS_AT_ONCE // self.state.size)
        stops = [np.flatnonzero(np.isin(grid, shared)), after - 1, after, np.arange(0, len(grid), block)]
        stops = np.unique(np.concatenate([*stops, [len(grid) - 1]])).tolist()
        self._arrive(start)
        paths, first = [self.state[:, None]], 0
        for begin, end in itertools.pairwise(stops):
            if end - first > block:
                yield grid[first : begin + 1], np.concatenate(paths, axis=1)
                paths, first = [], begin + 1
            paths.append(self._leg(grid[begin], grid[begin + 1 : end + 1]))
        yield grid[first:], np.concatenate(paths, axis=1)

    def _leg(self, start: Array, times: Floats) -> Floats:
        end, shares = times[-1], (times - start) / (times[-1] - start)
        inside = (self._own > start) & (self._own < end)
        if inside.any():
            for stop in np.sort(np.where(inside, self._own, end), axis=1).T[: inside.sum(1).max(), :, None]:
                self._move(start, stop, shares)
                start = stop
        path = self._move(start, np.broadcast_to(end, np.shape(start)), shares)
        path[:, -1] = self.state
        return path

    def _move(self, start: Array, end: Array, shares: Floats) -> Floats:
        path, gave_up = advance(self.volumes, self.state, start, end, shares, self.tolerance)
        self.state = path[:, -1]
        self.gave_up |= gave_up
        self._arrive(end)
        return path

    def _arrive(self, time: Array) -> None:
        if (due := self._pending & (self._jump_times <= time)).any():
            self.state, self._pending = self._jump(time, self.state, due), self._pending & ~due
