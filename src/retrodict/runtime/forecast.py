"""The time left in a fit: the work that its engine still expects, over the recent rate of work."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Literal, NamedTuple

Bound = Literal["about", "at least", "up to"]
_SECONDS_BETWEEN_SAMPLES = 0.2
_LEAST_SPAN = 1.0  # In seconds. A rate over less is mostly start-up.
_RECENT_SHARE = 0.4  # Of the time so far, over which the rate is taken. Runs cost less as a search closes in.


class TimeLeft(NamedTuple):
    seconds: float
    bound: Bound


class Forecast:
    """Only ever shown, since a fit that consulted a clock would not repeat. `report` gets None if nothing is known."""

    def __init__(self, report: Callable[[TimeLeft | None], None] | None = None) -> None:
        self._report, self._lock = report, threading.Lock()
        self._goal: tuple[float, Bound] | None = None
        self._restart("runs")

    def _restart(self, unit: str) -> None:
        self._unit, self._start = unit, time.monotonic()
        self._samples: deque[tuple[float, float]] = deque()

    def expect(self, done: float, left: float, bound: Bound = "about", unit: str = "runs") -> None:
        """So much work is `left` before the engine ends."""
        if unit != self._unit:
            self._restart(unit)
        self._goal = done + left, bound
        self.reach(done, unit)

    def forget(self) -> None:
        self._goal = None
        self._restart("runs")
        if self._report:
            self._report(None)

    def reach(self, done: float, unit: str = "runs") -> None:
        """`done` is a running total."""
        if not self._report or unit != self._unit:
            return
        with self._lock:
            now, samples = time.monotonic(), self._samples
            if not samples or now - samples[-1][0] > _SECONDS_BETWEEN_SAMPLES:
                samples.append((now, done))
            while len(samples) > 2 and now - samples[1][0] > max(_LEAST_SPAN, _RECENT_SHARE * (now - self._start)):
                samples.popleft()
            span, work = now - samples[0][0], done - samples[0][1]
            goal, bound = self._goal or (0, "about")
            is_known = span >= _LEAST_SPAN and work > 0 and goal > done
            self._report(TimeLeft((goal - done) * span / work, bound) if is_known else None)
