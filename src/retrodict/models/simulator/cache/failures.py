"""Keeping the notes of failed runs, to explain them and to stop a fit in which none works."""

import textwrap
from collections import Counter
from collections.abc import Sequence

import numpy as np

from retrodict.models.simulator.arguments import Group
from retrodict.models.simulator.workers.job import QUICK_SECONDS, Outcomes
from retrodict.problem.dataset import label_of

HOPELESS_AFTER_BATCH = 12
HOPELESS_SLOW = 24
HOPELESS_QUICK = 500
"""With no success, stop after this many failures: at the end of a batch, unless runs are quick, or in any case."""
MAX_REMEMBERED = 20_000


class FailureLog:
    def __init__(self) -> None:
        self.succeeded: set[Group] = set()
        self.seen: dict[Group, dict[tuple[float, ...], str]] = {}
        """For each group, the note of each failed row. Only the latest are kept, which lie nearest the posterior."""
        self._seconds = 0.0

    def count(self, group: Group, rows: np.ndarray, outcomes: Outcomes, made: np.ndarray | bool = True) -> None:
        failed = ~(np.isfinite(outcomes.values) | ~group.needed).all((1, 2))
        if (~failed & made).any():
            self.succeeded.add(group)
            for row in rows[~failed & made].tolist() if group in self.seen else ():
                self.seen[group].pop(tuple(row), None)
        for index in np.flatnonzero(failed & made).tolist():
            seen = self.seen.setdefault(group, {})
            seen[tuple(rows[index].tolist())] = self._note(group, outcomes, index)
            self._seconds += outcomes.seconds
            if len(seen) > 2 * MAX_REMEMBERED:
                self.seen[group] = dict(list(seen.items())[-MAX_REMEMBERED:])

    def note_of(self, group: Group, row: np.ndarray) -> str:
        return self.seen[group].get(tuple(row.tolist()), "") if group in self.seen else ""

    def _note(self, group: Group, outcomes: Outcomes, index: int) -> str:
        note = outcomes.notes.get(index, "")
        if note and not note.startswith("\n"):
            return note
        faulty = ~np.isfinite(outcomes.values[index]) & group.needed
        output, point = divmod(int(faulty.argmax()), faulty.shape[1])
        where = ", ".join(f"{name} = {label_of(column[point])}" for name, column in group.request.columns.items())
        what = f"{outcomes.values[index, output, point]} for {group.request.outputs[output]}".replace("nan ", "NaN ", 1)
        return f"it gave {what}{f' at {where}' * bool(where and not faulty.all())}{note}"

    def hopeless(self, group: Group, *, batch_done: bool) -> str | None:
        """The reason to stop, if every run has failed and there have been enough of them."""
        seen = self.seen.get(group, {})
        quick = self._seconds < QUICK_SECONDS * len(seen)
        enough = HOPELESS_AFTER_BATCH if batch_done else HOPELESS_QUICK if quick else HOPELESS_SLOW
        if group in self.succeeded or len(seen) < (enough if group.request.names else 1):
            return None
        return (
            f"[model]: all of the first {len(seen):,} runs failed. Correct the model, or narrow the priors to where it "
            f"works. The first was {describe(group, *next(iter(seen.items())))}"
        )

    def example(self) -> str:
        """The failure about which most is known, and how often each kind of failure occurs."""
        every = [(group, row, note) for group, seen in self.seen.items() for row, note in sorted(seen.items())]
        if not every:
            return ""
        kinds = Counter(note.partition("\n")[0][:100] for _, _, note in every).most_common(4)
        causes = "; ".join(f"{kind} ({count:,})" for kind, count in kinds)
        example = describe(*max(every, key=lambda failure: len(failure[2])))
        return f"Causes: {causes}. " * (len(kinds) > 1) + f"One run failed {example}"


def describe(group: Group, row: Sequence[float], note: str) -> str:
    given = [f"{name} = {value:.6g}" for name, value in zip(group.request.names, row, strict=True)]
    given += [f"{name} = {label_of(column[0])}" for name, column in group.labels.items()]
    headline, _, printed = note.partition("\n")
    place = f"at {', '.join(given)}" if given else "with no parameters"
    return f"{place}: {headline.rstrip('.')}." + (f"\n{textwrap.indent(printed, '    ')}" if printed else "")
