"""The notes of failed runs, kept to explain them and to stop a fit in which none works."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from retrodict.errors import ProblemError
from retrodict.models.simulator.arguments import RunGroup
from retrodict.models.simulator.workers.job import QUICK_SECONDS, RunResults
from retrodict.problem.dataset import label_of

HOPELESS_AFTER_BATCH, HOPELESS_SLOW, HOPELESS_QUICK = 12, 24, 500
"""With no success, stop after this many failures: at the end of a batch, unless runs are quick, or in any case."""
MAX_REMEMBERED = 20_000
"""The latest failures are kept, which lie nearest the posterior."""


class FailureLog:
    def __init__(self, group: RunGroup) -> None:
        self.group, self._seconds = group, 0.0
        self.notes: dict[tuple[float, ...], str] = {}
        """By the row of parameters."""

    def record(self, rows: np.ndarray, results: RunResults, failed: np.ndarray) -> None:
        for row in rows[~failed].tolist() if self.notes else ():
            self.notes.pop(tuple(row), None)
        for index in np.flatnonzero(failed).tolist():
            self.notes[tuple(rows[index].tolist())] = self._note(results.values[index], results.notes.get(index, ""))
            self._seconds += results.seconds
        if len(self.notes) > 2 * MAX_REMEMBERED:
            self.notes = dict(list(self.notes.items())[-MAX_REMEMBERED:])

    def _note(self, outputs: np.ndarray, note: str) -> str:
        if note and not note.startswith("\n"):
            return note
        spec, faulty = self.group.spec, ~np.isfinite(outputs) & self.group.needed
        output, point = divmod(int(faulty.argmax()), faulty.shape[1])
        where = ", ".join(f"{name} = {label_of(column[point])}" for name, column in spec.columns.items())
        what = f"{outputs[output, point]} for {spec.outputs[output]}".replace("nan ", "NaN ", 1)
        return f"it gave {what} at {where}{note}" if where and not faulty.all() else f"it gave {what}{note}"

    def stop_if_hopeless(self, *, batch_done: bool) -> None:
        """For a group of which no run has worked."""
        quick = self._seconds < QUICK_SECONDS * len(self.notes)
        enough = HOPELESS_AFTER_BATCH if batch_done else HOPELESS_QUICK if quick else HOPELESS_SLOW
        if len(self.notes) >= (enough if self.group.spec.names else 1):
            raise ProblemError(
                f"[model]: all of the first {len(self.notes):,} runs failed. Correct the model, or narrow the priors "
                f"to where it works. The first was {_describe(self.group, *next(iter(self.notes.items())))}"
            )


def failure_example(logs: Iterable[FailureLog]) -> str:
    """The failure about which most is known, and how often each kind of failure occurs."""
    every = [(log.group, row, note) for log in logs for row, note in sorted(log.notes.items())]
    if not every:
        return ""
    kinds = Counter(note.partition("\n")[0][:100] for _, _, note in every).most_common(4)
    causes = "; ".join(f"{kind} ({count:,})" for kind, count in kinds)
    example = f"One run failed {_describe(*max(every, key=lambda failure: len(failure[2])))}"
    return f"Causes: {causes}. {example}" if len(kinds) > 1 else example


def _describe(group: RunGroup, row: Sequence[float], note: str) -> str:
    given = group.spec.assignments(row) + [f"{name} = {label_of(column[0])}" for name, column in group.labels.items()]
    headline, _, printed = note.partition("\n")
    place = f"at {', '.join(given)}" if given else "with no parameters"
    return f"{place}: {headline.rstrip('.')}." + (f"\n{textwrap.indent(printed, '    ')}" if printed else "")
