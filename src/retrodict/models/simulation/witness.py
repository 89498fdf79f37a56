"""Telling whether a model is still the one that was fitted.

Code may differ and mean the same, as after a new comment or a move to a notebook. So where the digests differ, a run of
the fit is made again and compared.
"""

import numpy as np

from retrodict.core.plain import State
from retrodict.errors import ProblemError
from retrodict.models.simulation.bench import Bench
from retrodict.models.simulation.job import Outcomes, Request
from retrodict.models.simulation.pool import Pool

CANDIDATES = 64
TOLERANCE = 1e-5


def witness_of(bench: Bench) -> State:
    """The model's digest, and for each group a run that worked."""
    runs = []
    for group, shelf in bench.shelves.items():
        rows = shelf.first_rows(CANDIDATES)
        outputs = shelf.fetch(rows)[1].values
        for index in np.flatnonzero(~bench.plan.failed(group, outputs))[-1:]:
            runs.append({"request": vars(group.request), "row": rows[index], "outputs": outputs[index]})
    return {"digest": bench.digest, "runs": runs}


def check_witness(witness: State, pool: Pool) -> None:
    for run in witness["runs"]:
        request, fitted = Request(**run["request"]), run["outputs"]
        again = _repeat(pool, request, run["row"])
        # A model that does not repeat itself cannot be judged by one run.
        if (differs := _differs(again.values[0], fitted)).any() and not (
            _differs(_repeat(pool, request, run["row"]).values[0], again.values[0]).any()
        ):
            output, point = np.argwhere(differs)[0]
            place = ", ".join(f"{name} = {value:.6g}" for name, value in zip(request.names, run["row"], strict=True))
            fault = again.notes.get(0, "").partition("\n")[0] or (
                f"it gives {again.values[0, output, point]:.7g} for {request.outputs[output]} "
                f"where the fit had {fitted[output, point]:.7g}"
            )
            raise ProblemError(
                f"[model] is not the one that was fitted: at {place}, {fault}. Use the model as it was, or fit again."
            )


def _repeat(pool: Pool, request: Request, row: np.ndarray) -> Outcomes:
    ((_, outcomes),) = pool.run(iter([(None, request, row[None])]))
    return outcomes


def _differs(outputs: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """(output, condition). What should be zero may be off by the rounding of the output's largest value."""
    known = np.isfinite(expected)
    expected = np.where(known, expected, 0)
    return known & ~np.isclose(outputs, expected, TOLERANCE, 1e-12 * np.abs(expected).max(1, keepdims=True))
