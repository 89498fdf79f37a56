"""The posterior of a table: its runs, interpolated."""

import copy
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from retrodict.core.context import Context
from retrodict.core.engine import Draws
from retrodict.core.prior import Values, take
from retrodict.core.runs import Runs
from retrodict.core.setup import Setup
from retrodict.core.surrogate.accuracy import TOLERANCE
from retrodict.core.surrogate.emulation import Chart, Emulation, emulate
from retrodict.core.target import Review, Target
from retrodict.errors import ProblemError
from retrodict.language.arrays import Array, Floats
from retrodict.models.table.answers import Fitted, Request
from retrodict.models.table.rounding import nearest
from retrodict.models.table.rows import uncertainty_of
from retrodict.models.table.scales import choices_of_scales
from retrodict.models.table.verdict import review_table

if TYPE_CHECKING:
    from retrodict.models.table.model import RunTable

ON_EDGE, OFF_PRIOR = 3.0, 30.0
"""The `z` that stands for a run on the edge of a prior, and for one beyond it."""


class TableTarget(Target):
    """With too few runs to learn from, the likelihood is flat, so that engines draw from the prior."""

    def __init__(self, model: "RunTable", setup: Setup, context: Context) -> None:
        super().__init__(setup, context)
        if not self.likelihood.probes:
            raise ProblemError(
                f"Nothing uses the table's output {model.outputs[0]}. Observe it, as in 'y ~ normal({model.outputs[0]}, sd)'."
            )
        self.model, self.request = model, Request(model.contents.rows, self.likelihood.probes)
        self.complete_runs = self.request.lookup.complete()
        self.values = take(dict(model.contents.rows.values), self.complete_runs)
        self._scorer = Target(setup, context)
        self._verdict: Review | None = None
        """Set on the twin whose noise is widened by the error of a table that was found wanting."""
        self.batch_size = max(2**20 * self.likelihood.num_terms // (self.likelihood.num_terms + 300), 1)

    @property
    def has_evidence(self) -> bool:  # type: ignore[override]
        return self.emulation is not None and self._verdict is None

    @cached_property
    def _predictions(self) -> Floats:
        return self._terms(self.request.gather(self.complete_runs))

    def _terms(self, probed: list[Floats]) -> Floats:
        count = len(self.complete_runs)
        others = self.prior.values(np.zeros((1, self.dimension)))
        return self.likelihood.predictions(others | self.values, probed, count)

    @cached_property
    def emulation(self) -> Emulation | None:
        if len(self.complete_runs) < 2:
            return None
        self.context.progress("Interpolating the table", 0, None)
        choices = choices_of_scales(self.prior, self.values)
        charts = [Chart(scales(self.values), lambda z, s=scales: s(self.prior.values(z))) for scales in choices]  # type: ignore[misc]
        emulation = emulate(self._scorer, self._z_of_runs(), self._predictions, charts)
        if emulation:
            rows = self.request.rows.of_runs(self.complete_runs[emulation.runs])
            self._fitted = Fitted(rows, choices[emulation.learnt.chart], emulation.interpolant.process)
        return emulation

    def _z_of_runs(self) -> Floats:
        values = self.prior.values(np.zeros((len(self.complete_runs), self.dimension))) | self.values
        z = self.prior.to_z(values)
        edge = np.nan_to_num(z, nan=0.0, posinf=OFF_PRIOR, neginf=-OFF_PRIOR)
        back = self.prior.values(edge)
        for name, column in self.values.items():
            axis = self.prior.unknowns[name].axes.start
            on_edge = (np.abs(edge[:, axis]) > 2 * ON_EDGE) & np.isclose(back[name], column, rtol=1e-4, atol=0)
            edge[on_edge & np.isinf(z[:, axis]), axis] /= OFF_PRIOR / ON_EDGE
        return edge

    def predict(self, z: Floats) -> Floats:
        if not self.emulation:
            return np.full((len(z), self.likelihood.num_terms), np.nan)
        predictions = self.emulation.predict(z)
        if levels := self.levels():
            values = self.prior.values(z)
            index = [nearest(levels[name], values[name]) for name in levels]
            gaps = [
                np.abs(x[i] - values[name]) / np.diff(x).min()
                for (name, x), i in zip(levels.items(), index, strict=True)
            ]
            if (tabled := np.max(gaps, axis=0) < 1e-9).any():
                runs = np.ravel_multi_index(index, [len(x) for x in levels.values()])
                predictions[tabled] = self._predictions[runs[tabled]]
        return predictions

    def score(self, z: Array, predictions: Array) -> Floats:
        if self.emulation:
            return self._scorer.score(z, predictions)
        flat = np.zeros(np.broadcast_shapes(z.shape[:-1], predictions.shape[:-1]))
        return np.where(self.prior.allowed(self.prior.values(z)), flat, -np.inf)

    def residuals(self, z: Array, predictions: Array) -> Floats:
        residuals = self._scorer.residuals(z, predictions)
        return residuals if self.emulation else np.zeros_like(residuals)

    def stored_runs(self) -> Runs:
        return Runs(self.values, self._predictions)

    def levels(self) -> Mapping[str, Floats] | None:
        return self._levels

    @cached_property
    def _levels(self) -> dict[str, Floats] | None:
        """Runs are sorted by their values, so on a full grid they lie in the order of its cells."""
        levels = {name: np.unique(column) for name, column in self.values.items()}
        counts = [len(column) for column in levels.values()]
        return levels if min(counts) > 1 and np.prod(counts, dtype=float) == len(self.complete_runs) else None

    def uncertainty(self, z: Floats) -> Floats | None:
        from scipy.spatial import KDTree

        columns = [uncertainty_of(probe.output) for probe in self.likelihood.probes]
        if not self.emulation or not set(columns) <= set(self.request.rows.outputs):
            return None
        pairs = zip(
            self.request.gather(self.complete_runs), self.request.gather(self.complete_runs, columns), strict=True
        )
        changes = np.abs(self._terms([output + error for output, error in pairs]) - self._predictions)
        return changes[KDTree(self.emulation.chart.of_runs).query(self.emulation.chart.of_z(z))[1]]

    def review(self, draws: Draws, context: Context) -> Review:
        if self._verdict:
            return self._verdict
        self.model.fitted = self._fitted if self.emulation else None
        verdict = review_table(self, draws.flat, context)
        error = verdict.details.get("table_error", 0.0)
        if not (self.emulation and draws.converged and error > TOLERANCE):
            return verdict
        widened = copy.copy(self)
        widened._scorer, widened._verdict = self.emulation.stand_in(verdict.details["weight_of_readings"]), verdict
        return Review(converged=False, refined=widened)

    def good_values(self) -> Values:
        """Of the runs that did not fail."""
        return take(self.values, np.isfinite(self._predictions).all(1))
