"""A table's outputs between its runs, at any of its conditions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.arrays import Floats
from retrodict.likelihood.signature import Probe, distinct_points
from retrodict.models.table.rows import Rows
from retrodict.models.table.scales import Scales, outside
from retrodict.priors.prior import Values, take
from retrodict.problem.dataset import label_of
from retrodict.runtime.serialisation import Schema, State
from retrodict.surrogate.gaussian_process import GaussianProcess, squared_distances
from retrodict.surrogate.interpolant import Interpolant, succeeded, train_interpolant

NUM_NEIGHBOURS = 150
MOST_ERROR = 0.2
"""Of a prediction, in its own sds."""
_ROWS = Schema(Rows, "values", "conditions", "run", "setting", "outputs")
_SCALES = Schema(Scales, "names", "in_logs", "widths")
_PROCESS = Schema(GaussianProcess, "x", "centre", "metric", "nuggets")


class Query:
    """Probes, matched with a table's rows."""

    def __init__(self, rows: Rows, probes: Sequence[Probe]) -> None:
        for probe in probes:
            if any(probe.orders):
                raise ProblemError(
                    f"{probe.place}: a table gives no derivatives of {probe.output}. Table the derivative as an output."
                )
        self.rows, self.probes = rows, probes
        self.points, self.positions = distinct_points(probes, list(rows.conditions))
        self.size = max(int(position.max(initial=-1)) for position in self.positions) + 1
        self.lookup = rows.lookup(self.points, self.size)

    def gather(self, runs: np.ndarray, columns: Sequence[str] | None = None) -> list[Floats]:
        """(run, point) for each probe: of its output, or of another column."""
        columns = columns or [probe.output for probe in self.probes]
        dense = {name: self.lookup.gather(self.rows.outputs[name], runs) for name in dict.fromkeys(columns)}
        return [dense[name][:, position] for name, position in zip(columns, self.positions, strict=True)]

    def describe(self, point: int) -> str:
        """Who asks for a point, and its conditions."""
        probe, position = next(pair for pair in zip(self.probes, self.positions, strict=True) if point in pair[1])
        conditions = ", ".join(f"{name} = {label_of(column[point])}" for name, column in self.points.items())
        return f"{conditions} ({probe.locate(int(np.argmax(position == point)))})"

    def split(self, outputs: Floats) -> list[Floats]:
        return np.split(outputs, np.cumsum([probe.size for probe in self.probes])[:-1], axis=1)

    def check(self) -> None:
        if not self.rows.num_runs:
            raise ProblemError(
                "The table holds no runs yet. `retrodict fit` writes next_runs.csv with the first to make."
            )
        if len(absent := self.lookup.absent()):
            raise ProblemError(
                f"The table has no runs at {self.describe(absent[0])}, and conditions are never interpolated. "
                "Use conditions that it holds, or add runs at these and fit again."
            )


@dataclass(frozen=True, eq=False)
class Fitted:
    """The runs that a fit rested on, best first, and how it weighed them."""

    rows: Rows
    scales: Scales
    process: GaussianProcess

    @classmethod
    def load(cls, state: State) -> "Fitted":
        return cls(_ROWS.load(state["rows"]), _SCALES.load(state["scales"]), _PROCESS.load(state["process"]))

    def dump(self) -> State:
        return {
            "rows": _ROWS.dump(self.rows),
            "scales": _SCALES.dump(self.scales),
            "process": _PROCESS.dump(self.process),
        }

    def answer(self, query: Query, values: Values, is_checked: bool) -> list[Floats]:
        outputs, x = np.concatenate(query.gather(np.arange(self.rows.num_runs)), axis=1), self.scales(values)
        kept = np.flatnonzero(succeeded(outputs))
        process = self.process.of_runs(kept)
        if len(kept) < len(outputs) and (
            len(kept) < 2 or np.median(process.variance(x[:200]) / self.process.variance(x[:200])) > 25
        ):
            raise ProblemError(
                "The runs near the posterior lack some of these conditions, or failed at them. Use the conditions of "
                "the data, or add rows for those runs and fit again."
            )
        both = [Interpolant(process, outputs[kept], in_logs) for in_logs in (False, True)]
        # Each output is taken on the scale that predicts the best runs better.
        errors = [np.median(np.abs(each.left_out() - each.outputs)[: max(8, len(kept) // 4)], axis=0) for each in both]
        in_logs = errors[1] < errors[0]
        answers = np.where(in_logs, both[1](x), both[0](x))
        if is_checked and len(x) > 20:
            some = x[:: len(x) // 200 + 1]
            error = np.where(in_logs, _likely_error(both[1], some), _likely_error(both[0], some))
            allowed = MOST_ERROR * answers.std(0) + 1e-3 * np.abs(answers).max(0)
            for point in np.concatenate(query.positions)[error > allowed][:1]:
                raise ProblemError(
                    f"The table's runs lie too far apart to predict at {query.describe(point)}, though they suit "
                    "the data. Name that value under [define] and fit again, which asks for the runs that it needs."
                )
        return query.split(answers)


def _likely_error(interpolant: Interpolant, x: Floats) -> Floats:
    """(output,): the error of leaving a near run out, scaled to the process's variance at `x`."""
    process, near = interpolant.process, slice(max(8, len(interpolant.outputs) // 4))
    misses = (process.loo_residuals(interpolant.deviations) * np.sqrt(np.diag(process.precision))[:, None])[near]
    error = np.sqrt(np.median(misses**2, axis=0) * process.variance(x).mean())
    return np.where(interpolant.logged, error * np.abs(interpolant(x)).mean(0), error)


def answer_unfitted(query: Query, choices: list[Scales], values: Values) -> list[Floats]:
    """With no readings to say which runs matter, each draw is interpolated from its neighbours. NaN off the table."""
    runs = query.lookup.complete()
    outputs = np.concatenate(query.gather(runs), axis=1)
    good, tabled = succeeded(outputs), take(dict(query.rows.values), runs)
    answers = np.full((len(choices[0](values)), outputs.shape[1]), np.nan)
    if good.sum() < 2:
        return query.split(answers)
    inputs = [scales(tabled) for scales in choices]
    for draw in np.flatnonzero(~np.any(list(outside(tabled, values).values()), axis=0)):
        x = [scales(take(values, [draw])) for scales in choices]
        order = np.argsort(squared_distances(x[0], inputs[0])[0], kind="stable")
        if good[order[0]]:
            near = order[good[order]][:NUM_NEIGHBOURS]
            sizes = 1e-3 * np.abs(outputs[near[:8]]).mean(0) + 1e-300
            trained = train_interpolant([each[near] for each in inputs], outputs[near], lambda y, s=sizes: y / s)  # type: ignore[misc]
            answers[draw] = trained.interpolant(x[trained.transform])[0]
    return query.split(answers)
