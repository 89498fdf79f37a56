"""Telling whether a model is still the one that was fitted, by making a run of the fit again.

Code may differ and mean the same, as after a new comment, or be the same and read a file that has changed.
"""

from retrodict.core.plain import State
from retrodict.errors import ProblemError
from retrodict.models.simulation.bench import Bench
from retrodict.models.simulation.job import Request
from retrodict.models.simulation.pool import Pool
from retrodict.models.simulation.repeats import KnownRun, first_change

TOLERANCE = 1e-5
"""Wide enough for another machine's rounding."""


def witness_of(bench: Bench) -> State:
    """For each group, a run that worked."""
    runs = [run for shelf in bench.shelves.values() for run in shelf.samples(1)]
    return {"runs": [{"request": vars(run.request), "row": run.row, "outputs": run.outputs} for run in runs]}


def check_witness(witness: State, pool: Pool) -> None:
    runs = [KnownRun(Request(**run["request"]), run["row"], run["outputs"]) for run in witness["runs"]]
    if change := first_change(pool, runs, TOLERANCE):
        raise ProblemError(
            f"[model] is not the one that was fitted: {change.message}. Use the model as it was, or fit again."
        )
