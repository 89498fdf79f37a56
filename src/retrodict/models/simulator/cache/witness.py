"""Telling whether a model is still the one that was fitted, by making a run of the fit again.

Code may differ and mean the same, as after a new comment, or be the same and read a file that has changed.
"""

from retrodict.errors import ProblemError
from retrodict.models.simulator.cache.bench import Bench
from retrodict.models.simulator.workers.job import Request
from retrodict.models.simulator.workers.pool import Pool
from retrodict.models.simulator.workers.repeats import KnownRun, first_change
from retrodict.runtime.serialisation import State

TOLERANCE = 1e-5
"""Wide enough for another machine's rounding."""


def witness_of(bench: Bench) -> State:
    """The state of a fit: for each group, a run that worked."""
    runs = [run for shelf in bench.shelves.values() for run in shelf.samples(1)]
    return {"witness": {"runs": list(map(_stored, runs))}}


def _stored(run: KnownRun) -> State:
    request = run.request
    asked = {"names": request.names, "constants": request.constants, "columns": request.columns}
    return {"request": asked | {"outputs": request.outputs}, "row": run.row, "outputs": run.outputs}


def _restored(run: State) -> KnownRun:
    asked = run["request"]
    request = Request(asked["names"], asked["constants"], asked["columns"], asked["outputs"])
    return KnownRun(request, run["row"], run["outputs"])


def check_witness(state: State, pool: Pool) -> None:
    runs = list(map(_restored, (state.get("witness") or {}).get("runs", ())))
    if change := first_change(pool, runs, TOLERANCE):
        raise ProblemError(
            f"[model] is not the one that was fitted: {change.message}. Use the model as it was, or fit again."
        )
