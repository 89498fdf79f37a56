"""Cache validation: a few known runs are made again before stored runs, or a stored posterior, are relied on.

Code may differ and mean the same, as after a new comment, or be the same and read a file that has changed.
"""

import itertools
from collections.abc import Collection

from retrodict.errors import ProblemError
from retrodict.models.simulator.cache.partition import Partition
from retrodict.models.simulator.workers.job import QUICK_SECONDS, RunSpec
from retrodict.models.simulator.workers.pool import WorkerPool
from retrodict.models.simulator.workers.repeats import ReferenceRun, first_change
from retrodict.runtime.serialisation import Schema, State

REUSE_TOLERANCE = 1e-7
"""Tight, since a false alarm costs only runs."""
FIT_TOLERANCE = 1e-5
"""Wide enough for another machine's rounding."""
MIN_REPEATS, MAX_REPEATS, REPEAT_SECONDS = 3, 32, 0.1
"""How many stored runs to repeat: as many as take that long, within limits."""
DONORS_TRIED = 3
"""Each costs up to MIN_REPEATS runs."""
_SPEC = Schema(RunSpec, "names", "constants", "columns", "outputs", "arrays", "wholes")


def confirm_stored_runs(partitions: Collection[Partition], pool: WorkerPool) -> None:
    """Runs that no longer hold are set aside, and stay in the store."""
    while any(partitions):
        seconds = max(sum(partition.seconds() for partition in partitions), QUICK_SECONDS * len(partitions))
        count = int(min(max(REPEAT_SECONDS / seconds, MIN_REPEATS), MAX_REPEATS))
        if not (change := first_change(pool, samples(partitions, count), REUSE_TOLERANCE)):
            return
        if change.fails:
            raise ProblemError(
                f"[model] fails at a stored run that once worked: {change.message}. If the cause lies outside the "
                "model, mend it and repeat the command. If the model has changed, fit with --fresh."
            )
        for partition in partitions:
            partition.retire()


def adopt_runs(partitions: Collection[Partition], pool: WorkerPool) -> None:
    """Fill each empty partition from one with more conditions, if runs at ours alone give the same there."""
    for partition in itertools.filterfalse(None, partitions):
        donors = partition.donors(of_format_1=pool.code.in_process() is not None)
        for donor, index in itertools.islice(donors, DONORS_TRIED):
            spec = partition.group.spec
            runs = [ReferenceRun(spec, run.row, run.outputs[:, index]) for run in donor.samples(MIN_REPEATS)]
            if len(donor) > MIN_REPEATS and not first_change(pool, runs, REUSE_TOLERANCE):
                partition.copy_from(donor, index)
                break


def samples(partitions: Collection[Partition], count: int) -> list[ReferenceRun]:
    return [run for partition in partitions for run in partition.samples(count)]


def reference_state(partitions: Collection[Partition]) -> State:
    """The state of a fit: for each group, a run that worked."""
    runs = [{"request": _SPEC.dump(run.spec), "row": run.row, "outputs": run.outputs} for run in samples(partitions, 1)]
    return {"witness": {"runs": runs}}


def check_reference_runs(state: State, pool: WorkerPool) -> None:
    stored = (state.get("witness") or {}).get("runs", ())
    runs = [ReferenceRun(_SPEC.load(run["request"]), run["row"], run["outputs"]) for run in stored]
    if change := first_change(pool, runs, FIT_TOLERANCE):
        raise ProblemError(
            f"[model] is not the one that was fitted: {change.message}. Use the model as it was, or fit again."
        )
