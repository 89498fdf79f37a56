"""A table's runs, matched with a fit's readings and interpolated: globally, and about the posterior where needed."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from retrodict.inference.model import Scope
from retrodict.inference.parts import Predictor, RunSource
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.models.table.reading import TableContents, TableSettings
from retrodict.models.table.rows import TableQuery, uncertainty_of
from retrodict.models.table.scales import InputScales, choices_of_scales, inside
from retrodict.numerics.modes import NEGLIGIBLE
from retrodict.numerics.rows import nearest, take
from retrodict.surrogate.emulation import MAX_KEPT, Emulation, InputTransform, emulate
from retrodict.surrogate.interpolant import succeeded

ON_EDGE, OFF_PRIOR = 3.0, 30.0
"""The `z` that stands for a run on the edge of a prior, and for one beyond it."""
WINDOW_LEVELS = (8, 6)
"""How many levels of each parameter a local surrogate spans, in the order tried."""


class MatchedRuns:
    """Only complete runs count: those with a row for each condition of the data."""

    def __init__(self, settings: TableSettings, contents: TableContents, scope: Scope) -> None:
        self.settings, self.contents, self.prior, self.likelihood = settings, contents, scope.prior, scope.likelihood
        self.query = TableQuery(contents.rows, self.likelihood.probes)
        self.complete_runs = self.query.complete_runs()
        self.values = take(contents.rows.values, self.complete_runs)
        self.predictions = self._terms(self.query.gather(self.complete_runs))
        """(run, term), sorted by the runs' values."""
        self.good_values = take(self.values, succeeded(self.predictions))
        unknown = Predictor(lambda z: np.full((len(z), self.likelihood.num_terms), np.nan))
        self.scorer = Target(self.prior, self.likelihood, unknown)
        """Scores predictions, but makes none."""

    @cached_property
    def scales(self) -> list[InputScales]:
        return choices_of_scales(self.prior, self.values)

    @cached_property
    def global_surrogate(self) -> Emulation | None:
        """Over all runs. None if too few give numbers."""
        return self._emulate(np.arange(len(self.predictions))) if len(self.predictions) > 1 else None

    def local_surrogates(self, z: Floats) -> Iterator[Emulation]:
        """Over the runs about the draws `z`. One kernel cannot suit a model that is sharp here and gentle there.

        They take in every run that fits well too, since the draws may have stopped short of it.
        """
        assert self.global_surrogate
        whole = self.global_surrogate
        scores = whole.target.score(whole.z, whole.interpolant.outputs)
        plausible = whole.runs[scores > np.median(whole.target.score(z, whole.mean(z))) - NEGLIGIBLE]
        drawn, distances = self.prior.values(z), np.zeros(len(self.predictions))
        for name, column in self.values.items():
            levels, level = np.unique(column, return_inverse=True)
            reached = np.append(np.quantile(drawn[name], [0.005, 0.995]), column[plausible])
            low, high = np.interp([reached.min(), reached.max()], levels, np.arange(len(levels)))
            distances = np.maximum(distances, np.maximum(low - level, level - high))
        ordered, tried = np.sort(distances), {len(distances)}
        for width in WINDOW_LEVELS:
            count = min(width ** len(self.values), MAX_KEPT) + np.count_nonzero(ordered == 0)
            window = np.flatnonzero(distances <= ordered[min(count, len(ordered)) - 1])
            if len(window) not in tried and (emulation := self._emulate(window)):
                yield emulation
            tried.add(len(window))

    def predict(self, z: Floats, local: Emulation | None) -> Floats:
        assert self.global_surrogate
        predictions, values = self.global_surrogate.predict(z), self.prior.values(z)
        if local:
            near = inside(take(self.values, local.runs), values) & ~np.isnan(predictions[:, 0])
            predictions[near] = local.mean(z[near])
        if levels := self.levels:
            index = {name: nearest(x, values[name]) for name, x in levels.items()}
            gaps = [np.abs(x[index[name]] - values[name]) / np.diff(x).min() for name, x in levels.items()]
            if (tabled := np.max(gaps, axis=0) < 1e-9).any():
                runs = np.ravel_multi_index(list(index.values()), [len(x) for x in levels.values()])
                predictions[tabled] = self.predictions[runs[tabled]]
        return predictions

    @cached_property
    def levels(self) -> dict[str, Floats] | None:
        """Of each parameter, if the runs fill a grid."""
        levels = {name: np.unique(column) for name, column in self.values.items()}
        counts = [len(column) for column in levels.values()]
        return levels if min(counts) > 1 and np.prod(counts, dtype=float) == len(self.predictions) else None

    def source(self) -> RunSource:
        has_errors = {uncertainty_of(probe.output) for probe in self.likelihood.probes} <= set(self.query.rows.outputs)
        return RunSource(is_closed=True, levels=self.levels, uncertainty=self._uncertainty if has_errors else None)

    def _emulate(self, runs: np.ndarray) -> Emulation | None:
        def transform(scales: InputScales) -> InputTransform:
            return InputTransform(scales(self.values)[runs], lambda z: scales(self.prior.values(z)))

        emulation = emulate(self.scorer, self.z[runs], self.predictions[runs], list(map(transform, self.scales)))
        return emulation and replace(emulation, runs=runs[emulation.runs])

    @cached_property
    def z(self) -> Floats:
        z = self.prior.to_z(self.prior.values(np.zeros((len(self.predictions), self.prior.dimension))) | self.values)
        finite = np.nan_to_num(z, nan=0.0, posinf=OFF_PRIOR, neginf=-OFF_PRIOR)
        back = self.prior.values(finite)
        for name, column in self.values.items():
            axis = self.prior.unknowns[name].axes.start
            on_edge = np.isinf(z[:, axis]) & np.isclose(back[name], column, rtol=1e-4, atol=1e-12 * np.ptp(column))
            finite[on_edge, axis] *= ON_EDGE / OFF_PRIOR
        return finite

    def _uncertainty(self, z: Floats) -> Floats:
        assert self.global_surrogate
        columns = [uncertainty_of(probe.output) for probe in self.likelihood.probes]
        transform = self.global_surrogate.transform
        outputs, errors = self.query.gather(self.complete_runs), self.query.gather(self.complete_runs, columns)
        changes = np.abs(self._terms(list(map(np.add, outputs, errors))) - self.predictions)
        return changes[KDTree(transform.of_runs).query(transform.of_z(z))[1]]

    def _terms(self, probed: list[Floats]) -> Floats:
        others = self.prior.values(np.zeros((1, self.prior.dimension)))
        return self.likelihood.predictions(others | self.values, probed, len(self.complete_runs))
