"""A table's runs, interpolated: over the whole prior, and more closely about the posterior where that is needed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.models.table.scales import Scales, choices_of_scales, outside
from retrodict.numerics.rows import nearest
from retrodict.priors.prior import Values
from retrodict.surrogate.emulation import MAX_KEPT, Emulation, InputTransform, emulate

ON_EDGE, OFF_PRIOR = 3.0, 30.0
"""The `z` that stands for a run on the edge of a prior, and for one beyond it."""
WINDOW_LEVELS = (8, 6)
"""How many levels of each parameter a close-up spans, in the order tried."""


@dataclass(frozen=True, eq=False)
class Interpolation:
    target: Target
    values: Values
    predictions: Floats
    """(run, term), sorted by the runs' values."""

    @cached_property
    def scales(self) -> list[Scales]:
        return choices_of_scales(self.target.prior, self.values)

    @cached_property
    def survey(self) -> Emulation | None:
        """Over all runs. None if too few give numbers."""
        return self._emulate(np.arange(len(self.predictions))) if len(self.predictions) > 1 else None

    def close_ups(self, z: Floats) -> Iterator[Emulation]:
        """Over the runs about the draws `z`. One kernel cannot suit a model that is sharp here and gentle there."""
        drawn, distances = self.target.prior.values(z), np.zeros(len(self.predictions))
        for name, column in self.values.items():
            levels, level = np.unique(column, return_inverse=True)
            low, high = np.interp(np.quantile(drawn[name], [0.005, 0.995]), levels, np.arange(len(levels)))
            distances = np.maximum(distances, np.maximum(low - level, level - high))
        ordered, tried = np.sort(distances), {len(distances)}
        for width in WINDOW_LEVELS:
            count = min(width ** len(self.values), MAX_KEPT) + np.count_nonzero(ordered == 0)
            window = np.flatnonzero(distances <= ordered[min(count, len(ordered)) - 1])
            if len(window) not in tried and (emulation := self._emulate(window)):
                yield emulation
            tried.add(len(window))

    def predict(self, z: Floats, close_up: Emulation | None) -> Floats:
        assert self.survey
        predictions, values = self.survey.predict(z), self.target.prior.values(z)
        if close_up:
            window = {name: column[close_up.runs] for name, column in self.values.items()}
            inside = ~np.any(list(outside(window, values).values()), axis=0) & ~np.isnan(predictions[:, 0])
            predictions[inside] = close_up.mean(z[inside])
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

    def _emulate(self, runs: np.ndarray) -> Emulation | None:
        def transform(scales: Scales) -> InputTransform:
            return InputTransform(scales(self.values)[runs], lambda z: scales(self.target.prior.values(z)))

        emulation = emulate(self.target, self._z[runs], self.predictions[runs], list(map(transform, self.scales)))
        return emulation and replace(emulation, runs=runs[emulation.runs])

    @cached_property
    def _z(self) -> Floats:
        prior = self.target.prior
        z = prior.to_z(prior.values(np.zeros((len(self.predictions), self.target.dimension))) | self.values)
        finite = np.nan_to_num(z, nan=0.0, posinf=OFF_PRIOR, neginf=-OFF_PRIOR)
        back = prior.values(finite)
        for name, column in self.values.items():
            axis = prior.unknowns[name].axes.start
            on_edge = np.isinf(z[:, axis]) & np.isclose(back[name], column, rtol=1e-4, atol=1e-12 * np.ptp(column))
            finite[on_edge, axis] *= ON_EDGE / OFF_PRIOR
        return finite
