"""Telling failures that belong to their parameters from those of an outage, such as a licence server that is down.

A failure of the first kind comes again while a run that has worked still works.
"""

import re
import time
from collections.abc import Collection, Mapping

import numpy as np

from retrodict.errors import ProblemError
from retrodict.models.simulator.arguments import Group
from retrodict.models.simulator.cache.shelf import Shelf
from retrodict.models.simulator.workers.pool import Pool
from retrodict.models.simulator.workers.repeats import run_each

WAITS = (0.1, 0.3, 1.0, 3.0, 0.0)
"""Seconds after each attempt at the control run. A longer outage stops the fit, which can be resumed."""
MOST_RETRIED = 128
"""After the fit: for a costly model that is every failure, and for a cheap one a fair sample."""


def outage_error(cause: str) -> ProblemError:
    return ProblemError(
        f"[model] has stopped working, even at a run that worked before: {cause.rstrip('.')}. Mend the cause and "
        "repeat the command. The runs that worked are stored, and those that failed will be made again."
    )


class Outages:
    def __init__(self, shelves: Mapping[Group, Shelf], pool: Pool) -> None:
        self.shelves, self.pool = shelves, pool
        self._repeatable: set[str] = set()
        """The causes of failures that came again. More of these wait for `any_recovers`, which spares the runs."""
        self._is_flaky = False

    @property
    def patience(self) -> int:
        """How often a run must fail again to be believed."""
        return 4 if self._is_flaky else 1

    def may_explain(self, notes: Collection[str], *, all_failed: bool) -> bool:
        if not any(self.shelves.values()):
            return False  # There is no control run yet.
        return self._is_flaky or all_failed or not {*map(_cause, notes)} <= self._repeatable

    def learn(self, notes: Collection[str], *, recovered: bool) -> None:
        self._is_flaky |= recovered
        self._repeatable |= {*map(_cause, notes)}

    def await_model(self) -> None:
        """Return once a run that has worked works again."""
        (control,) = next(shelf for shelf in self.shelves.values() if shelf).samples(1)
        for seconds in WAITS:
            (again,) = run_each(self.pool, [(control.request, control.row)])
            if np.isfinite(again.values).any():
                return
            self._is_flaky = True
            time.sleep(seconds)
        raise outage_error(again.notes.get(0, "").partition("\n")[0] or "it gave no number")

    def any_recovers(self, failed: Mapping[Group, Collection[tuple[float, ...]]]) -> bool:
        """Whether a failure that the engine was told of works now. If so, all are made again when next asked for."""
        runs = [(group, np.array(row)) for group, rows in failed.items() for row in rows]
        runs = runs[:: len(runs) // MOST_RETRIED + 1]
        again = run_each(self.pool, [(group.request, row) for group, row in runs])
        if all(self.shelves[group].failed(each.values)[0] for (group, _), each in zip(runs, again, strict=True)):
            return False
        self._is_flaky = True
        for shelf in self.shelves.values():
            shelf.forget_failures()
        return True


def _cause(note: str) -> str:
    return re.sub(r"[-+.e\d]*\d", "", note.partition("\n")[0])
