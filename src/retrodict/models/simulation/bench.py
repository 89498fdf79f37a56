"""Getting runs: from the store where it has them, from the pool otherwise."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from retrodict.core.prior import Values
from retrodict.errors import ProblemError
from retrodict.models.simulation.arguments import Group, Plan
from retrodict.models.simulation.failures import Failures
from retrodict.models.simulation.job import Outcomes, Request
from retrodict.models.simulation.pool import Pool
from retrodict.models.simulation.store import Shelf, Store, row_keys

GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True, eq=False)
class Order:
    """Runs to be made for one group."""

    group: Group
    shelf: Shelf
    rows: np.ndarray
    values: np.ndarray
    """(run, output, condition), filled in as runs finish."""
    missing: np.ndarray


class Bench:
    """Makes the runs of one plan."""

    def __init__(self, plan: Plan, digest: str, store: Store, pool: Pool, lock: threading.RLock) -> None:
        self.plan, self.store, self.pool, self.lock = plan, store, pool, lock
        self.shelves = [Shelf(store, digest, group.request, pool.code.timeout) for group in plan.groups]
        self.failures = Failures(plan)
        self.seconds = 0.0
        """What the last batch took, summed over its runs, whenever they were made."""

    def run(self, values: Values) -> list[np.ndarray]:
        """Each probe's (draw, point)."""
        with self.lock:
            self.seconds, orders, copies = 0.0, [], []
            for group, shelf in zip(self.plan.groups, self.shelves, strict=True):
                rows, index = _distinct(self.plan.rows(values, group))
                found, stored = shelf.fetch(rows)
                self.seconds += stored.seconds * found.sum()
                self.failures.count(group, rows, stored, found)
                orders.append(Order(group, shelf, rows, stored.values, np.flatnonzero(~found)))
                copies.append(index)
            self._fill(orders)
            return self.plan.answers([order.values[index] for order, index in zip(orders, copies, strict=True)])

    def stored(self, values: Values, horizon: int | None) -> tuple[np.ndarray, list[np.ndarray]]:
        """Which draws have all their runs in the store, and each probe's (draw, point)."""
        with self.lock:
            pairs = zip(self.plan.groups, self.shelves, strict=True)
            found, outcomes = zip(*(shelf.fetch(self.plan.rows(values, group), horizon) for group, shelf in pairs))
            return np.all(found, axis=0), self.plan.answers([part.values for part in outcomes])

    def _fill(self, orders: Sequence[Order]) -> None:
        done, total = 0, sum(len(order.missing) for order in orders)
        with closing(self.pool.run(self._chunks(orders))) as finished:
            for (order, chosen), outcomes in finished:
                order.shelf.add(order.rows[chosen], outcomes)
                order.values[chosen] = outcomes.values
                self.seconds += outcomes.seconds * len(chosen)
                self.failures.count(order.group, order.rows[chosen], outcomes)
                self._stop_if_hopeless(batch_done=False)
                done += len(chosen)
                if self.seconds > 1:
                    self.pool.context.progress("Running the model", done, total)
        self._stop_if_hopeless(batch_done=True)

    def _chunks(self, orders: Sequence[Order]) -> Iterator[tuple[tuple[Order, np.ndarray], Request, np.ndarray]]:
        for order in orders:
            waiting = order.missing
            if not self.failures.has_succeeded(order.group):
                # Spread out, so that a failing corner of a grid is not taken for a model that always fails.
                waiting = waiting[np.argsort((np.arange(len(waiting)) * GOLDEN_RATIO + 0.5) % 1)]
            while len(waiting):
                size = self.pool.chunk_size(order.group.request, len(order.missing))
                chosen, waiting = waiting[:size], waiting[size:]
                yield (order, chosen), order.group.request, order.rows[chosen]

    def _stop_if_hopeless(self, *, batch_done: bool) -> None:
        for group, shelf in zip(self.plan.groups, self.shelves, strict=True) if self.failures.seen else ():
            if (message := self.failures.hopeless(group, batch_done=batch_done)) and not self._holds_success(
                group, shelf
            ):
                # The cause may lie outside the model, such as a missing licence, so these are to be tried again.
                shelf.clear()
                self.failures = Failures(self.plan)
                raise ProblemError(message)

    def _holds_success(self, group: Group, shelf: Shelf) -> bool:
        rows, outcomes = shelf.failures()
        if worked := len(shelf) > self.plan.failed(group, outcomes.values).sum():
            self.failures.succeeded.add(group)
        return bool(worked)


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | slice]:
    """Draws that differ only in unknowns which the run does not get share one run."""
    keys = row_keys(rows)
    last = dict(zip(keys, range(len(keys)), strict=True))
    if len(last) == len(keys):
        return rows, slice(None)
    rank = {key: index for index, key in enumerate(last)}
    return rows[list(last.values())], np.array([rank[key] for key in keys])
