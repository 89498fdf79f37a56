"""Progress on standard error: one bar on a terminal, an occasional line in a log."""

import sys
from typing import Any

from retrodict.report.progress import ProgressBar

_SECONDS_BETWEEN_LINES = 10.0


class ProgressDisplay(ProgressBar):
    def __init__(self, is_whole_fit: bool = False) -> None:
        super().__init__(is_whole_fit)
        self._is_terminal, self._next_line = sys.stderr.isatty(), _SECONDS_BETWEEN_LINES
        self._bar: Any = None

    def _show(self, left: str, elapsed: float, is_new: bool) -> None:
        if self._is_terminal:
            self._draw(f"{left}  {self._label}", is_new)
        elif (is_new and self._label.startswith("Resuming")) or elapsed > self._next_line:
            print(self._label + left, file=sys.stderr, flush=True)
            self._next_line = elapsed + _SECONDS_BETWEEN_LINES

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
