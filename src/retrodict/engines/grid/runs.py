"""The model's runs, each made once and kept."""

import numpy as np

from retrodict.core.context import Context
from retrodict.engines.grid.axes import Axes
from retrodict.language.arrays import Floats

MAX_KEPT = 2**25
"""How many predicted numbers are kept in memory. Later runs are made again when they are next needed."""
NOT_KEPT = -1


class Runs:
    """Rows are only ever added, so an earlier `kept` stays true."""

    def __init__(self, axes: Axes, context: Context) -> None:
        self.axes, self.target, self.context = axes, axes.target, context
        self.width = self.target.likelihood.num_terms
        self._table, self._count = np.empty((MAX_KEPT // max(self.width, 1), self.width)), 0
        # `require` may involve noise parameters too, so a point is ruled out only if no value of those helps.
        varied = self.target.prior.requirements and len(axes.noise)
        self._noises = self.target.prior.sample(context.rng("allowed"), 8)[:, axes.noise] if varied else None

    @property
    def kept(self) -> Floats:
        return self._table[: self._count]

    def restore(self, kept: Floats) -> None:
        if len(kept) != self._count:
            self._table[: len(kept)], self._count = kept, len(kept)

    def left(self) -> float:
        """How many more runs `max_runs` allows."""
        return np.inf if self.context.max_runs is None else self.context.max_runs - self.context.tally["runs"]

    def make(self, x: Floats) -> Floats:
        """(point, term): new runs. NaN where one fails, and where `require` forbids it."""
        z = self.axes.z(x)
        trials = [z] if self._noises is None else [self.axes.z(x, noise) for noise in self._noises]
        allowed = np.any([self.target.allowed(trial) for trial in trials], axis=0)
        predictions = np.full((len(x), self.width), np.nan)
        if allowed.any():
            predictions[allowed] = self.target.in_batches(self.target.predict, z[allowed])
        return predictions

    def fetch(self, x: Floats, rows: np.ndarray) -> tuple[Floats, np.ndarray]:
        """The predictions at points (..., axis), from their `rows` (...) or else from new runs; and their rows now."""
        new, rows = rows == NOT_KEPT, rows.copy()
        predictions = self._table[np.maximum(rows, 0)]
        if new.any():
            predictions[new] = made = self.make(x[new])
            if (end := self._count + len(made)) <= len(self._table):
                self._table[self._count : end], rows[new], self._count = made, np.arange(self._count, end), end
        return predictions, rows
