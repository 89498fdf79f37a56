"""Cached evaluation of a simulator: runs come from the store where it has them, and from the pool otherwise.

A failure is believed only if it comes again while a control run, one that has worked, still works. Otherwise it is due
to an outage, such as a licence server that is down.
"""

import re
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from retrodict.errors import ProblemError
from retrodict.models.simulator.arguments import RunPlan
from retrodict.models.simulator.cache.partition import Partition, row_keys
from retrodict.models.simulator.cache.store import RunStore
from retrodict.models.simulator.cache.validation import adopt_runs, confirm_stored_runs
from retrodict.models.simulator.sequence import golden_sequence
from retrodict.models.simulator.workers.pool import WorkerPool
from retrodict.models.simulator.workers.repeats import repeat, run_each
from retrodict.priors.prior import Values
from retrodict.runtime.context import Context

QUIET_SECONDS = 1.0
"""A batch that takes less shows no progress of its own."""
OUTAGE_WAITS = (0.1, 0.3, 1.0, 3.0, 0.0)
"""Seconds after each attempt at the control run. A longer outage stops the fit, which can be resumed."""
FLAKY_RETRIES = 4
"""How often a run must fail again to be believed, once any has failed by chance."""
MAX_RETRIED = 128
"""After the fit: for a costly model that is every failure, and for a cheap one a fair sample."""


@dataclass(frozen=True, eq=False)
class RunBatch:
    partition: Partition
    rows: np.ndarray
    values: np.ndarray
    """(run, output, condition), filled in as runs finish."""
    missing: np.ndarray
    """Which of the rows are to be run."""


class CachedEvaluator:
    """Makes the runs of one plan. It starts with the stored runs that still hold."""

    def __init__(self, plan: RunPlan, pool: WorkerPool, context: Context, *, may_adopt: bool = False) -> None:
        self.plan, self.pool, self.context, self.lock = plan, pool, context, context.workspace.lock
        self.store = context.workspace.resource(RunStore, lambda: RunStore(context.workspace.folder))
        with self.lock:
            self.partitions = [Partition(self.store, pool.code.digest, g, fresh=context.fresh) for g in plan.groups]
            confirm_stored_runs(self.partitions, pool)
            if may_adopt and not context.fresh:
                adopt_runs(self.partitions, pool)
        self.seconds = 0.0
        """What the last batch took, summed over its runs, whenever they were made."""
        self._repeatable: set[str] = set()
        """The causes of failures that came again. More of these wait for `any_recovers`, which spares the runs."""
        self._is_flaky = False

    @property
    def num_reused(self) -> int:
        """How many runs from earlier fits have been served."""
        return max(len(partition.reused) for partition in self.partitions)

    def run(self, values: Values) -> list[np.ndarray]:
        """Each probe's (draw, point)."""
        with self.lock:
            batches, outputs, seconds = [], [], 0.0
            for partition in self.partitions:
                rows, index = _distinct(self.plan.rows(values, partition.group))
                found, stored, stored_seconds = partition.fetch(rows)
                missing, seconds = np.flatnonzero(~found), seconds + stored_seconds
                if not partition:  # Spread out, so that a failing corner of a grid is not taken for the whole.
                    missing = missing[np.argsort(golden_sequence(len(missing), start=0.5))]
                batches.append(RunBatch(partition, rows, stored, missing))
                outputs.append((stored, index))
            self.seconds = seconds + self._fill(batches)
            self._retry_failures(batches)
            for partition in self.partitions:
                if not partition:
                    partition.failures.stop_if_hopeless(batch_done=True)
            return self.plan.answers([part[index] for part, index in outputs])

    def stored(self, values: Values, snapshot_id: int | None) -> tuple[np.ndarray, list[np.ndarray]]:
        """Which draws have all their runs in the store, and each probe's (draw, point)."""
        with self.lock:
            parts = [each.fetch(self.plan.rows(values, each.group), snapshot_id) for each in self.partitions]
        return np.all([part[0] for part in parts], axis=0), self.plan.answers([part[1] for part in parts])

    def any_recovers(self) -> bool:
        """Whether a failure that the engine was told of works when it is made again."""
        failed = [(each.group, np.array(row)) for each in self.partitions for row in each.failures.notes]
        failed = failed[:: len(failed) // MAX_RETRIED + 1]
        again = run_each(self.pool, [(group.spec, row) for group, row in failed])
        recovers = not all(group.failed(run.outputs) for (group, _), run in zip(failed, again, strict=True))
        self._is_flaky |= recovers
        return recovers

    def _fill(self, batches: Sequence[RunBatch]) -> float:
        """Returns the time that the runs took, summed."""
        done, total, seconds = 0, _num_runs(batches), 0.0
        with closing(self.pool.run([(b.partition.group.spec, b.rows[b.missing]) for b in batches])) as finished:
            for number, index, results in finished:
                batch = batches[number]
                batch.values[batch.missing[index]] = results.values
                batch.partition.add(batch.rows[batch.missing[index]], results)
                if not batch.partition:
                    batch.partition.failures.stop_if_hopeless(batch_done=False)
                done, seconds = done + len(index), seconds + len(index) * results.seconds
                if seconds > QUIET_SECONDS:
                    self.context.progress("Running the model", done, total)
                    self.context.forecast.reach(self.context.tally["runs"] + done / len(batches))
        return seconds

    def _retry_failures(self, batches: Sequence[RunBatch]) -> None:
        """Make the failed runs again if an outage may have caused them, for as long as that helps."""
        num_made, num_idle, batches = _num_runs(batches), 0, _failed(batches)
        # Until a run has worked there is no control.
        while batches and any(self.partitions) and num_idle < (FLAKY_RETRIES if self._is_flaky else 1):
            num_failed, causes = _num_runs(batches), set().union(*map(_causes, batches))
            if not (self._is_flaky or num_failed == num_made > 1 or causes - self._repeatable):
                return
            self._await_control_run()
            self._fill(batches)
            batches = _failed(batches)
            has_helped = _num_runs(batches) < num_failed
            self._is_flaky |= has_helped
            self._repeatable |= causes
            num_idle = 0 if has_helped else num_idle + 1

    def _await_control_run(self) -> None:
        (control,) = next(filter(None, self.partitions)).samples(1)
        for seconds in OUTAGE_WAITS:
            if not (cause := repeat(self.pool, control)[0].failure):
                return
            self._is_flaky = True
            time.sleep(seconds)
        raise outage_error(str(cause))


def outage_error(cause: str) -> ProblemError:
    return ProblemError(
        f"[model] has stopped working, even at a run that worked before: {cause.rstrip('.')}. Mend the cause and "
        "repeat the command. The runs that worked are stored, and those that failed will be made again."
    )


def _num_runs(batches: Sequence[RunBatch]) -> int:
    return sum(len(batch.missing) for batch in batches)


def _failed(batches: Sequence[RunBatch]) -> list[RunBatch]:
    failed = [replace(b, missing=b.missing[b.partition.group.failed(b.values[b.missing])]) for b in batches]
    return [batch for batch in failed if len(batch.missing)]


def _causes(batch: RunBatch) -> set[str]:
    """The first lines of its notes, without their numbers."""
    notes = (batch.partition.failures.notes.get(tuple(row), "") for row in batch.rows[batch.missing].tolist())
    return {re.sub(r"[-+.e\d]*\d", "", note.partition("\n")[0]) for note in notes}


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | slice]:
    """Draws that differ only in unknowns which the run does not get share one run."""
    keys = row_keys(rows)
    last = dict(zip(keys, range(len(keys)), strict=True))
    if len(last) == len(keys):
        return rows, slice(None)
    rank = {key: index for index, key in enumerate(last)}
    return rows[list(last.values())], np.array([rank[key] for key in keys])
