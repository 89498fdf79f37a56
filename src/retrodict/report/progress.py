"""What a progress bar says, and the bar of a notebook."""

import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing
from functools import wraps
from html import escape
from typing import Any, TypeVar, cast

from retrodict.runtime.forecast import TimeLeft

_MOST_FILLED = 0.95  # The checks that follow an engine may yet ask for another pass.
_SECONDS_BETWEEN_UPDATES = 0.2
Function = TypeVar("Function", bound=Callable[..., Any])


class ProgressBar(ABC):
    """It follows each task's own count or, with `is_whole_fit`, the share of the expected time that has passed."""

    def __init__(self, is_whole_fit: bool = False) -> None:
        self._is_whole_fit, self._lock, self._start = is_whole_fit, threading.Lock(), time.monotonic()
        self._label, self._filled = "Starting", 0.0
        self._left: TimeLeft | None = None
        self._forecast_at = self._start

    @property
    def options(self) -> dict[str, Any]:
        """Those that make a fit report to it."""
        return {"progress": self} | ({"time_left": self.time_left} if self._is_whole_fit else {})

    def __call__(self, task: str, done: float, total: float | None) -> None:
        with self._lock:
            is_new = self._label.partition(":")[0] != task
            self._label = task + (f": {done:.0f} of {total:.0f}" if total else "")
            if not self._is_whole_fit:
                self._filled = min(done / total, 1) if total else 0.0
            self._refresh(is_new)

    def time_left(self, left: TimeLeft | None) -> None:
        with self._lock:
            self._left, self._forecast_at = left, time.monotonic()
            if left:
                elapsed = self._forecast_at - self._start
                # A lower bound on the time may leave out most of it. When an estimate grows, the bar waits.
                most = _MOST_FILLED / 2 if left.bound == "at least" else _MOST_FILLED
                self._filled = max(self._filled, most * elapsed / (elapsed + left.seconds))
            self._refresh(is_new=False)

    def _refresh(self, is_new: bool) -> None:
        now = time.monotonic()
        seconds = self._left.seconds - (now - self._forecast_at) if self._left else 0
        left = f", {self._left.bound} {duration(seconds)} left" if self._left and seconds >= 1 else ""
        self._show(left, now - self._start, is_new)

    @abstractmethod
    def _show(self, left: str, elapsed: float, is_new: bool) -> None:
        """`left` is a clause on the time left, or empty. `is_new` says that the task has changed."""

    @abstractmethod
    def close(self) -> None: ...


class NotebookBar(ProgressBar):
    """Plain HTML that is updated in place, so that it needs no widgets. It leaves nothing in the saved notebook."""

    _handle: Any = None
    _next_update = 0.0

    def _show(self, left: str, elapsed: float, is_new: bool) -> None:
        from IPython.display import HTML, display

        # Each display stays in the cell as an empty output, so quick work other than a fit makes none.
        is_due = elapsed >= self._next_update + _SECONDS_BETWEEN_UPDATES
        if is_due or (is_new and self._is_whole_fit and not self._next_update):
            self._next_update, value = elapsed, f' value="{self._filled:.3f}"' if self._filled else ""
            bar = HTML(f"<progress{value}></progress> {duration(elapsed)}{left}. {escape(self._label)}")
            if self._handle:
                self._handle.update(bar)
            else:
                self._handle = display(bar, display_id=True)

    def close(self) -> None:
        if self._handle:
            self._handle.update({"text/html": "", "text/plain": ""}, raw=True)


def with_notebook_bar(is_whole_fit: bool = False) -> Callable[[Function], Function]:
    """In a notebook, the function's option `progress` defaults to a bar."""

    def decorate(function: Function) -> Function:
        @wraps(function)
        def shown(*args: Any, **options: Any) -> Any:
            ipython = sys.modules.get("IPython")  # A kernel has imported it.
            if "progress" in options or not ipython or not hasattr(ipython.get_ipython(), "kernel"):
                return function(*args, **options)
            with closing(NotebookBar(is_whole_fit)) as bar:
                return function(*args, **bar.options | options)

        return cast(Function, shown)

    return decorate


def duration(seconds: float) -> str:
    """No more exactly than an estimate deserves."""
    if seconds < 90:
        return f"{seconds if seconds < 20 else 5 * round(seconds / 5):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
