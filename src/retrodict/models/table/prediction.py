"""A table's outputs between its runs, at any of its conditions."""

from collections.abc import Sequence

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.arrays import Floats
from retrodict.likelihood.signature import Forward, Probe
from retrodict.models.table.rows import LongTable, TableQuery
from retrodict.models.table.scales import InputScales, inside
from retrodict.numerics.rows import take, thinned
from retrodict.priors.prior import Values
from retrodict.runtime.serialisation import Schema, State
from retrodict.surrogate.gaussian_process import GaussianProcess, squared_distances
from retrodict.surrogate.interpolant import Interpolant, succeeded, train_interpolant

MAX_ERROR, RELATIVE_SLACK = 0.2, 1e-3
"""The error allowed in a prediction: a share of its sd, and of its size, for one that hardly varies."""
MAX_VARIANCE_RATIO = 25
"""By which runs that lack the asked conditions may raise the process's variance: five times its sd."""
MIN_CHECKED, MAX_CHECKED = 20, 200
"""Fewer draws give no sd to check against, and more add only time."""
MIN_NEAR, NUM_NEIGHBOURS = 8, 150
"""The least runs that stand for a neighbourhood, and those that an unfitted draw rests on, at a cubic cost."""
_ROWS = Schema(LongTable, "values", "conditions", "run", "setting", "outputs")
_SCALES = Schema(InputScales, "names", "in_logs", "widths")
_PROCESS = Schema(GaussianProcess, "x", "centre", "metric", "nuggets")


def fitted_state(rows: LongTable, scales: InputScales, process: GaussianProcess) -> State:
    """The runs that a fit rested on, best first, and how it weighed them."""
    return {"rows": _ROWS.dump(rows), "scales": _SCALES.dump(scales), "process": _PROCESS.dump(process)}


def bind_fitted(probes: Sequence[Probe], state: State, *, is_checked: bool) -> Forward:
    query = TableQuery(_ROWS.load(state["rows"]), probes)
    query.check()
    scales, process = _SCALES.load(state["scales"]), _PROCESS.load(state["process"])
    return lambda values, xp: _predict_fitted(query, process, scales(values), is_checked)


def _predict_fitted(query: TableQuery, whole: GaussianProcess, x: Floats, is_checked: bool) -> list[Floats]:
    outputs = np.concatenate(query.gather(np.arange(query.rows.num_runs)), axis=1)
    kept = np.flatnonzero(succeeded(outputs))
    process, first = whole.of_runs(kept), x[:MAX_CHECKED]
    if len(kept) < len(outputs) and (
        len(kept) < 2 or np.median(process.variance(first) / whole.variance(first)) > MAX_VARIANCE_RATIO
    ):
        raise ProblemError(
            "The runs near the posterior lack some of these conditions, or failed at them. Use the conditions of "
            "the data, or add rows for those runs and fit again."
        )
    both = [Interpolant(process, outputs[kept], in_logs) for in_logs in (False, True)]
    # Each output is taken on the scale that predicts the best runs better.
    near = slice(max(MIN_NEAR, len(kept) // 4))
    errors = [np.median(np.abs(each.left_out() - each.outputs)[near], axis=0) for each in both]
    in_logs = errors[1] < errors[0]
    answers = np.where(in_logs, both[1](x), both[0](x))
    if is_checked and len(x) > MIN_CHECKED:
        some = thinned(x, MAX_CHECKED)
        error = np.where(in_logs, _likely_error(both[1], near, some), _likely_error(both[0], near, some))
        allowed = MAX_ERROR * answers.std(0) + RELATIVE_SLACK * np.abs(answers).max(0)
        if (error > allowed).any():
            point = np.concatenate(query.positions)[np.argmax(error > allowed)]
            raise ProblemError(
                f"The table's runs lie too far apart to predict at {query.describe(point)}, though they suit "
                "the data. Name that value under [define] and fit again, which asks for the runs that it needs."
            )
    return query.split(answers)


def _likely_error(interpolant: Interpolant, near: slice, x: Floats) -> Floats:
    """(output,): the leave-one-out error of the near runs, scaled to the process's variance at `x`."""
    process = interpolant.process
    residuals = (process.loo_residuals(interpolant.deviations) * np.sqrt(np.diag(process.precision))[:, None])[near]
    error = np.sqrt(np.median(residuals**2, axis=0) * process.variance(x).mean())
    return np.where(interpolant.logged, error * np.abs(interpolant(x)).mean(0), error)


def predict_unfitted(query: TableQuery, choices: list[InputScales], values: Values) -> list[Floats]:
    """With no readings to say which runs matter, each draw is interpolated from its neighbours. NaN off the table."""
    runs = query.complete_runs()
    outputs = np.concatenate(query.gather(runs), axis=1)
    good, tabled = succeeded(outputs), take(query.rows.values, runs)
    answers = np.full((len(choices[0](values)), outputs.shape[1]), np.nan)
    if good.sum() < 2:
        return query.split(answers)
    inputs = [scales(tabled) for scales in choices]
    for draw in np.flatnonzero(inside(tabled, values)):
        x = [scales(take(values, [draw])) for scales in choices]
        order = np.argsort(squared_distances(x[0], inputs[0])[0], kind="stable")
        if good[order[0]]:
            near = order[good[order]][:NUM_NEIGHBOURS]
            sizes = 1e-3 * np.abs(outputs[near[:MIN_NEAR]]).mean(0) + 1e-300
            trained = train_interpolant([each[near] for each in inputs], outputs[near], lambda y, s=sizes: y / s)  # type: ignore[misc]
            answers[draw] = trained.interpolant(x[trained.transform])[0]
    return query.split(answers)
