"""Progress on standard error: a bar on a terminal, an occasional line in a log."""

import sys
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

_SECONDS_BETWEEN_LINES = 10.0


class Display:
    def __init__(self) -> None:
        self._bar: Any = None
        self._task, self._lock = "", threading.Lock()
        self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

    def __call__(self, task: str, done: float, total: float | None) -> None:
        with self._lock:
            if sys.stderr.isatty():
                self._draw(task, done, total)
            elif time.monotonic() > self._next_line or task.startswith("Resuming"):
                print(task + (f": {done:.0f} of {total:.0f}" if total else ""), file=sys.stderr, flush=True)
                self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

    def _draw(self, task: str, done: float, total: float | None) -> None:
        from tqdm import tqdm

        if task != self._task or self._bar.total != total:
            self.close()
            layout = "{desc} {percentage:3.0f}% |{bar:30}| {elapsed}" if total else "{desc} {elapsed}"
            self._bar, self._task = tqdm(desc=task, total=total, leave=False, bar_format=layout, miniters=0), task
        self._bar.update(min(done, total or done) - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


@contextmanager
def working(arguments: Namespace) -> Iterator[dict[str, Any]]:
    """The fit options that were typed, with a display. Meanwhile, what a user's model prints goes to standard error."""
    names = ("seed", "engine", "ess", "workers", "scheduler", "audit", "fresh")
    given = {name: value for name in names if (value := getattr(arguments, name, None)) is not None}
    display = Display()
    try:
        with redirect_stdout(sys.stderr):
            yield given | {"progress": display}
    finally:
        display.close()
