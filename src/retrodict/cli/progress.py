"""Progress on standard error: one bar on a terminal, an occasional line in a log."""

import sys
import threading
import time
from typing import Any

from retrodict.runtime.forecast import TimeLeft

_SECONDS_BETWEEN_LINES = 10.0
_MOST_FILLED = 0.95  # The checks that follow an engine may yet ask for another pass.


class ProgressDisplay:
    """The bar follows each task's own count or, with `is_whole_fit`, the share of the expected time that has passed."""

    def __init__(self, is_whole_fit: bool = False) -> None:
        self._is_whole_fit, self._is_terminal = is_whole_fit, sys.stderr.isatty()
        self._bar: Any = None
        self._lock, self._start = threading.Lock(), time.monotonic()
        self._label, self._filled, self._next_line = "Starting", 0.0, self._start + _SECONDS_BETWEEN_LINES
        self._left: TimeLeft | None = None
        self._forecast_at = self._start

    def __call__(self, task: str, done: float, total: float | None) -> None:
        with self._lock:
            is_new = self._label.partition(":")[0] != task
            self._label = task + (f": {done:.0f} of {total:.0f}" if total else "")
            if not self._is_whole_fit:
                self._filled = min(done / total, 1) if total else 0.0
            self._show(at_once=is_new if self._is_terminal else task.startswith("Resuming"))

    def time_left(self, left: TimeLeft | None) -> None:
        with self._lock:
            self._left, self._forecast_at = left, time.monotonic()
            if left:
                elapsed = self._forecast_at - self._start
                # A lower bound on the time may leave out most of it. When an estimate grows, the bar waits.
                most = _MOST_FILLED / 2 if left.bound == "at least" else _MOST_FILLED
                self._filled = max(self._filled, most * elapsed / (elapsed + left.seconds))
            self._show()

    def _show(self, at_once: bool = False) -> None:
        now = time.monotonic()
        seconds = self._left.seconds - (now - self._forecast_at) if self._left else 0
        left = f", {self._left.bound} {duration(seconds)} left" if self._left and seconds >= 1 else ""
        if self._is_terminal:
            self._draw(f"{left}  {self._label}", at_once)
        elif at_once or now > self._next_line:
            print(self._label + left, file=sys.stderr, flush=True)
            self._next_line = now + _SECONDS_BETWEEN_LINES

    def _draw(self, text: str, at_once: bool) -> None:
        if self._bar is None:
            from tqdm import tqdm

            layout = "|{bar:20}| {elapsed}{desc}"
            self._bar = tqdm(total=1, leave=False, bar_format=layout, miniters=0, dynamic_ncols=True)
        self._bar.n, self._bar.desc = self._filled, text
        if at_once:
            self._bar.refresh()
        else:
            self._bar.update(0)  # Draws at most ten times a second.

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def duration(seconds: float) -> str:
    """No more exactly than an estimate deserves."""
    if seconds < 90:
        return f"{seconds if seconds < 20 else 5 * round(seconds / 5):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
