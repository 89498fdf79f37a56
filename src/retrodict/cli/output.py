"""What several commands share: progress, tables, and work built on a stored fit."""

import re
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from retrodict.cli.main import CONVERGED, NOT_CONVERGED
from retrodict.numerics.rows import Columns
from retrodict.posterior import Posterior, load
from retrodict.results.folder import check_replaceable
from retrodict.results.prediction import Question
from retrodict.results.result import Result
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import replacing
from retrodict.tables import write_csv
from retrodict.tables.write import as_integers

_SECONDS_BETWEEN_LINES = 10.0  # Of progress in a log.


def ask(
    arguments: Namespace, answer: Callable[[Result, Question, Context], Columns], what: list[str] | None = None
) -> tuple[Posterior, Columns]:
    """The stored fit, and its answer at the rows of the table that was named."""
    question = Question(table=arguments.table, what=what, num_draws=arguments.draws, new_groups=arguments.new_groups)
    with working(arguments) as options:
        posterior = load(arguments.fit, arguments.problem)
        with posterior.running(**options) as context:
            return posterior, answer(posterior.result, question, context)


def status_of(posterior: Posterior) -> int:
    """What is built on a fit that did not converge is no better than that fit."""
    if posterior.converged:
        return CONVERGED
    print("The fit did not converge, so these figures are not from the posterior. See its findings.", file=sys.stderr)
    return NOT_CONVERGED


def refuse_to_overwrite(out: Path | None, mark: str) -> None:
    """Only an earlier output of the same command, which has the cell `mark` in its first line, may be replaced."""
    if out:
        check_replaceable(out, rf"([^\n]*,)?{re.escape(mark)}[,\r\n]|\n\Z".encode())


def write_table(columns: Mapping[str, Any], out: Path | None) -> None:
    columns = {name: as_integers(np.asarray(column)) for name, column in columns.items()}
    if out is None:
        write_csv(sys.stdout, columns)
        return
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as scratch:
        write_csv(scratch, columns)
    print(f"Wrote {out}", file=sys.stderr)


class ProgressDisplay:
    """On standard error: a bar on a terminal, an occasional line in a log."""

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
    with closing(ProgressDisplay()) as display, redirect_stdout(sys.stderr):
        yield given | {"progress": display}
