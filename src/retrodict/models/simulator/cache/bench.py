"""Getting runs: from the store where it has them, from the pool otherwise."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from retrodict.errors import ProblemError
from retrodict.models.simulator.arguments import Group, Plan
from retrodict.models.simulator.cache.failures import FailureLog
from retrodict.models.simulator.cache.outages import Outages
from retrodict.models.simulator.cache.shelf import Shelf, row_keys
from retrodict.models.simulator.workers.job import Outcomes, Request
from retrodict.models.simulator.workers.pool import Pool
from retrodict.priors.prior import Values

GOLDEN_RATIO = (1 + 5**0.5) / 2
QUIET_SECONDS = 1.0
"""A batch that takes less shows no progress of its own."""


@dataclass(frozen=True, eq=False)
class Order:
    """Runs to be made for one shelf."""

    shelf: Shelf
    rows: np.ndarray
    values: np.ndarray
    """(run, output, condition), filled in as runs finish."""
    missing: np.ndarray
    """Which of the rows are to be run."""
    group: Group


class Bench:
    """Makes the runs of one plan."""

    def __init__(self, plan: Plan, shelves: Mapping[Group, Shelf], pool: Pool, lock: threading.RLock) -> None:
        self.plan, self.shelves, self.pool, self.lock = plan, shelves, pool, lock
        self.failures = FailureLog()
        self.failures.succeeded |= {group for group, shelf in shelves.items() if shelf}
        self.outages = Outages(shelves, pool)
        self.seconds = 0.0
        """What the last batch took, summed over its runs, whenever they were made."""

    @property
    def num_reused(self) -> int:
        """How many runs from earlier fits have been served."""
        return max(len(shelf.reused) for shelf in self.shelves.values())

    def run(self, values: Values) -> list[np.ndarray]:
        """Each probe's (draw, point)."""
        with self.lock:
            orders, outputs, seconds = [], [], 0.0
            for group, shelf in self.shelves.items():
                rows, index = _distinct(self.plan.rows(values, group))
                found, stored = shelf.fetch(rows)
                self.failures.count(group, rows, stored, found)
                seconds += stored.seconds * found.sum()
                orders.append(Order(shelf, rows, stored.values, np.flatnonzero(~found), group))
                outputs.append((stored.values, index))
            self.seconds = seconds + self._fill(orders)
            self._retry_failures(orders)
            self._stop_if_hopeless(batch_done=True)
            return self.plan.answers([part[index] for part, index in outputs])

    def stored(self, values: Values, horizon: int | None) -> tuple[np.ndarray, list[np.ndarray]]:
        """Which draws have all their runs in the store, and each probe's (draw, point)."""
        with self.lock:
            parts = [shelf.fetch(self.plan.rows(values, group), horizon) for group, shelf in self.shelves.items()]
        return np.all([part[0] for part in parts], axis=0), self.plan.answers([part[1].values for part in parts])

    def recall_failures(self, since: int) -> None:
        """Those from before an interruption are known only to the store."""
        with self.lock:
            for group, shelf in self.shelves.items():
                for rows, outcomes in shelf.failures_since(since):
                    self.failures.count(group, rows, outcomes)

    def _retry_failures(self, orders: Sequence[Order]) -> None:
        """Make the batch's failed runs again if an outage may have caused them, for as long as that helps."""
        num_made, idle = sum(len(order.missing) for order in orders), 0
        while idle < self.outages.patience and (orders := list(_failed(orders))):
            notes = [self.failures.note_of(order.group, row) for order in orders for row in order.rows[order.missing]]
            if not self.outages.may_explain(notes, all_failed=len(notes) == num_made > 1):
                return
            self.outages.await_model()
            self._fill(orders)
            num_left = sum(len(order.missing) for order in _failed(orders))
            self.outages.learn(notes, recovered=num_left < len(notes))
            idle = idle + 1 if num_left == len(notes) else 0

    def _fill(self, orders: Sequence[Order]) -> float:
        """Returns the time that the runs took, summed."""
        done, total, seconds = 0, sum(len(order.missing) for order in orders), 0.0
        while done < total:
            left: list[Order] = []
            with closing(self.pool.run(self._chunks(orders))) as finished:
                for (order, chosen), outcomes in finished:
                    count = len(outcomes.values)
                    seconds += count * self._keep(order, chosen[:count], outcomes).seconds
                    left += [replace(order, missing=chosen[count:])] if count < len(chosen) else []
                    done += count
                    if seconds > QUIET_SECONDS:
                        self.pool.context.progress("Running the model", done, total)
            orders = left
        return seconds

    def _keep(self, order: Order, chosen: np.ndarray, outcomes: Outcomes) -> Outcomes:
        order.shelf.add(order.rows[chosen], outcomes)
        order.values[chosen] = outcomes.values
        self.failures.count(order.group, order.rows[chosen], outcomes)
        self._stop_if_hopeless(batch_done=False)
        return outcomes

    def _chunks(self, orders: Sequence[Order]) -> Iterator[tuple[tuple[Order, np.ndarray], Request, np.ndarray]]:
        for order in orders:
            waiting, request = order.missing, order.shelf.request
            if order.group not in self.failures.succeeded:
                # Spread out, so that a failing corner of a grid is not taken for a model that always fails.
                waiting = waiting[np.argsort((np.arange(len(waiting)) * GOLDEN_RATIO + 0.5) % 1)]
            while len(waiting):
                size = self.pool.chunk_size(request, len(order.missing))
                chosen, waiting = waiting[:size], waiting[size:]
                yield (order, chosen), request, order.rows[chosen]

    def _stop_if_hopeless(self, *, batch_done: bool) -> None:
        for group in self.failures.seen:
            if message := self.failures.hopeless(group, batch_done=batch_done):
                raise ProblemError(message)


def _failed(orders: Sequence[Order]) -> Iterator[Order]:
    for order in orders:
        if len(failed := order.missing[order.shelf.failed(order.values[order.missing])]):
            yield replace(order, missing=failed)


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | slice]:
    """Draws that differ only in unknowns which the run does not get share one run."""
    keys = row_keys(rows)
    last = dict(zip(keys, range(len(keys)), strict=True))
    if len(last) == len(keys):
        return rows, slice(None)
    rank = {key: index for index, key in enumerate(last)}
    return rows[list(last.values())], np.array([rank[key] for key in keys])
