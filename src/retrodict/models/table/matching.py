"""A table's runs, matched with the readings of one fit."""

import numpy as np
from scipy.spatial import KDTree

from retrodict.inference.model import Scope
from retrodict.inference.parts import Predictor, RunSource
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.models.table.answers import Query
from retrodict.models.table.interpolation import Interpolation
from retrodict.models.table.reading import Contents, TableSettings
from retrodict.models.table.rows import uncertainty_of
from retrodict.priors.prior import Values, take
from retrodict.surrogate.interpolant import succeeded


class MatchedRuns:
    """Only complete runs count: those with a row for each condition of the data."""

    def __init__(self, settings: TableSettings, contents: Contents, scope: Scope) -> None:
        self.settings, self.contents, self.prior, self.likelihood = settings, contents, scope.prior, scope.likelihood
        self.query = Query(contents.rows, self.likelihood.probes)
        self.complete_runs = self.query.lookup.complete()
        self.values = take(dict(contents.rows.values), self.complete_runs)
        unknown = Predictor(lambda z: np.full((len(z), self.likelihood.num_terms), np.nan))
        self.scorer = Target(self.prior, self.likelihood, unknown)
        """Scores predictions, but makes none."""
        self.table = Interpolation(self.scorer, self.values, self._terms(self.query.gather(self.complete_runs)))

    def source(self) -> RunSource:
        has_errors = {uncertainty_of(probe.output) for probe in self.likelihood.probes} <= set(self.query.rows.outputs)
        return RunSource(
            stored=lambda: (self.values, self.table.predictions),
            is_closed=True,
            levels=self.table.levels,
            uncertainty=self._uncertainty if has_errors else None,
        )

    def good_values(self) -> Values:
        """Of the runs that did not fail."""
        return take(self.values, succeeded(self.table.predictions))

    def _uncertainty(self, z: Floats) -> Floats:
        assert self.table.survey
        columns = [uncertainty_of(probe.output) for probe in self.likelihood.probes]
        transform = self.table.survey.transform
        outputs, errors = self.query.gather(self.complete_runs), self.query.gather(self.complete_runs, columns)
        changes = np.abs(self._terms(list(map(np.add, outputs, errors))) - self.table.predictions)
        return changes[KDTree(transform.of_runs).query(transform.of_z(z))[1]]

    def _terms(self, probed: list[Floats]) -> Floats:
        others = self.prior.values(np.zeros((1, self.prior.dimension)))
        return self.likelihood.predictions(others | self.values, probed, len(self.complete_runs))
