"""The posterior of a table."""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.spatial import KDTree

from retrodict.core.context import Context
from retrodict.core.engine import Draws
from retrodict.core.prior import Values, take
from retrodict.core.runs import Runs
from retrodict.core.setup import Setup
from retrodict.core.surrogate.accuracy import TOLERANCE
from retrodict.core.surrogate.crowd import SIZE
from retrodict.core.surrogate.emulation import Emulation
from retrodict.core.surrogate.interpolant import succeeded
from retrodict.core.surrogate.selection import MAX_KEPT
from retrodict.core.target import Review, Target
from retrodict.errors import ProblemError
from retrodict.language.arrays import Array, Floats
from retrodict.models.table.answers import Fitted, Query
from retrodict.models.table.interpolation import Interpolation
from retrodict.models.table.leaving_out import largest_error
from retrodict.models.table.rows import uncertainty_of
from retrodict.models.table.verdict import review_empty, review_table, weight_of_readings

if TYPE_CHECKING:
    from retrodict.models.table.model import RunTable


class TableTarget(Target):
    """With too few runs to learn from, the likelihood is flat, so that engines draw from the prior."""

    close_up: Emulation | None = None
    verdict: Review | None = None
    """Set on the twin whose noise is widened by the error of a table that was found wanting."""

    def __init__(self, model: "RunTable", setup: Setup, context: Context) -> None:
        super().__init__(setup, context)
        if not self.likelihood.probes:
            output = model.outputs[0]
            raise ProblemError(f"Nothing uses the table's output {output}. Observe it: 'y ~ normal({output}, sd)'.")
        self.model, self.query = model, Query(model.contents.rows, self.likelihood.probes)
        self.complete_runs = self.query.lookup.complete()
        self.values = take(dict(model.contents.rows.values), self.complete_runs)
        self.scorer = Target(setup, context)
        self.table = Interpolation(self.scorer, self.values, self._terms(self.query.gather(self.complete_runs)))
        self.batch_size = max(2**20 * self.likelihood.num_terms // (self.likelihood.num_terms + MAX_KEPT), 1)

    @property
    def has_evidence(self) -> bool:  # type: ignore[override]
        return self.table.survey is not None and self.verdict is None

    def predict(self, z: Floats) -> Floats:
        if self.table.survey:
            return self.table.predict(z, self.close_up)
        return np.ones((len(z), self.likelihood.num_terms))  # Engines would take NaN for a failed run.

    def fitted(self, z: Floats, values: Values) -> Floats:
        return self.predict(z) * (1 if self.table.survey else np.nan)

    def score(self, z: Array, predictions: Array) -> Floats:
        if self.table.survey:
            return self.scorer.score(z, predictions)
        flat = np.zeros(np.broadcast_shapes(z.shape[:-1], predictions.shape[:-1]))
        return np.where(self.prior.allowed(self.prior.values(z)), flat, -np.inf)

    def residuals(self, z: Array, predictions: Array) -> Floats:
        residuals = self.scorer.residuals(z, predictions)
        return residuals if self.table.survey else np.zeros_like(residuals)

    def stored_runs(self) -> Runs:
        return Runs(self.values, self.table.predictions)

    def levels(self) -> Mapping[str, Floats] | None:
        return self.table.levels

    def uncertainty(self, z: Floats) -> Floats | None:
        columns, survey = [uncertainty_of(probe.output) for probe in self.likelihood.probes], self.table.survey
        if not survey or not set(columns) <= set(self.query.rows.outputs):
            return None
        outputs, errors = self.query.gather(self.complete_runs), self.query.gather(self.complete_runs, columns)
        changes = np.abs(self._terms(list(map(np.add, outputs, errors))) - self.table.predictions)
        return changes[KDTree(survey.chart.of_runs).query(survey.chart.of_z(z))[1]]

    def good_values(self) -> Values:
        """Of the runs that did not fail."""
        return take(self.values, succeeded(self.table.predictions))

    def review(self, draws: Draws, context: Context) -> Review:
        """Where the error is too large, fit again: with a close-up if that is accurate, else with wider noise."""
        rng, emulation = context.rng("table"), self.close_up or self.table.survey
        if self.verdict or not emulation:
            return self.verdict or review_empty(self, rng)
        rows = self.query.rows.of_runs(self.complete_runs[emulation.runs])
        self.model.fitted = Fitted(rows, self.table.scales[emulation.learnt.chart], emulation.interpolant.process)
        z = draws.flat[:: len(draws.flat) // SIZE + 1]
        error, omitted = largest_error(emulation, self.values, z, rng)
        refit = error > TOLERANCE and draws.converged
        for close_up in self.table.close_ups(z) if refit and not self.close_up else ():
            if largest_error(close_up, self.values, z, rng)[0] <= 2 * TOLERANCE:
                return self._again(close_up=close_up)
        share = weight_of_readings(emulation, z, error)
        verdict = review_table(self, emulation, draws.flat, (error, omitted, share), rng)
        return self._again(scorer=emulation.stand_in(share), verdict=verdict) if refit else verdict

    def _again(self, **changes: Any) -> Review:
        twin = copy.copy(self)
        vars(twin).update(changes)
        return Review(converged=False, refined=twin)

    def _terms(self, probed: list[Floats]) -> Floats:
        others = self.prior.values(np.zeros((1, self.dimension)))
        return self.likelihood.predictions(others | self.values, probed, len(self.complete_runs))
