"""The model's runs, each made once and kept."""

import numpy as np

from retrodict.engines.grid.axes import Axes
from retrodict.language.arrays import Floats
from retrodict.runtime.context import Context

MAX_KEPT = 2**25
"""How many predicted numbers are kept in memory. Later runs are made again when they are next needed."""
NOT_KEPT = -1


class KeptRuns:
    """Rows are only ever added, so an earlier `kept` stays true."""

    def __init__(self, axes: Axes, context: Context) -> None:
        self.axes, self.target, self.context = axes, axes.target, context
        self.width = self.target.likelihood.num_terms + self.target.predictor.has_correction
        self._table, self._count = np.empty((MAX_KEPT // max(self.width, 1), self.width)), 0  # Unused until written to.
        # `require` may involve noise parameters too, so a point is ruled out only if no value of those helps.
        varied = self.target.prior.requirements and len(axes.noise)
        self._noises = self.target.prior.sample(context.rng("allowed"), 8)[:, axes.noise] if varied else [0.0]

    @property
    def kept(self) -> Floats:
        return self._table[: self._count]

    def restore(self, kept: Floats) -> None:
        if len(kept) != self._count:
            self._table[: len(kept)], self._count = kept, len(kept)

    def allowed(self, x: Floats) -> np.ndarray:
        return np.any([self.target.allowed(self.axes.z(x, noise)) for noise in self._noises], axis=0)

    def make(self, x: Floats) -> Floats:
        """(point, term): new runs. NaN where one fails, and where `require` forbids it."""
        predictions = np.full((len(x), self.width), np.nan)
        if len(x) and (allowed := self.allowed(x)).any():
            predictions[allowed] = self.target.in_batches(self.target.predict, self.axes.z(x[allowed]))
        return predictions

    def fetch(self, x: Floats, rows: np.ndarray) -> tuple[Floats, np.ndarray]:
        """The predictions at points (..., axis), from their `rows` (...) or else from new runs; and their rows now."""
        new, rows = rows == NOT_KEPT, rows.copy()
        made = self.make(x[new])
        predictions = self._table[np.maximum(rows, 0)]
        predictions[new] = made
        if (end := self._count + len(made)) <= len(self._table):
            self._table[self._count : end], rows[new], self._count = made, np.arange(self._count, end), end
        return predictions, rows
