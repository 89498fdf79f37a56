"""Simple kriging: the noise of new readings given that of the old ones, by Gaussian conditioning.

Noise is in normal scores here: a reading less its centre, over its sd.
"""

from dataclasses import dataclass

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.likelihood.correlation import NoiseCorrelation
from retrodict.numerics.rows import Columns, joined, take
from retrodict.priors.prior import Values

LEAST_SD = 1e-6
"""Of a reading that the old ones fix exactly. It keeps that reading's density finite."""


@dataclass(frozen=True)
class Conditional:
    """Each (draw, new reading)."""

    mean: Floats
    sd: Floats
    sample: Floats


class Kriging:
    """`needed` are the old readings whose scores matter. `is_joint` also ties the samples of new readings together."""

    def __init__(self, correlation: NoiseCorrelation, columns: Columns, size: int, is_joint: bool) -> None:
        self.correlation, self.is_joint, count = correlation, is_joint, correlation.row_set.size
        both = joined([{name: correlation.row_set.columns[name] for name in correlation.columns}, columns])
        self._places, self._experiments = correlation.places(both, count + size)
        self._new, self.needed = np.arange(count, count + size), np.arange(count)
        if correlation.is_markov:
            # An exponential correlation is Markov, so only the nearest reading on either side counts.
            self._order = np.lexsort((self._places[0], self._experiments))
            turns, is_old = np.arange(count + size), self._order < count
            before = np.maximum.accumulate(np.where(is_old, turns, turns[is_old][-1] - len(turns)))
            after = np.minimum.accumulate(np.where(is_old, turns, turns[is_old][0] + len(turns))[::-1])[::-1]
            at = np.argsort(self._order)[self._new]
            self._sides = self._order[before[at]], self._order[after[at] % len(turns)]
            self._has_side = before[at] >= 0, after[at] < len(turns)
            self.needed = np.union1d(*self._sides)

    def given(self, values: Values, scores: Floats, normals: Floats) -> Conditional:
        """From the scores (draw, needed reading) and independent normals (draw, new reading)."""
        return (self._markov if self.correlation.is_markov else self._dense)(values, scores, normals)

    def _between(self, values: Values, first: np.ndarray, second: np.ndarray) -> Floats:
        """(draw or 1, pair)"""
        gaps = [np.abs(place[first] - place[second]) for place in self._places]
        (found,) = self.correlation.prior.evaluate(self.correlation.program, values, {}, gaps)
        return np.atleast_2d(found * (self._experiments[first] == self._experiments[second]))

    def _markov(self, values: Values, scores: Floats, normals: Floats) -> Conditional:
        sides = zip(self._sides, self._has_side, strict=True)
        left, right = (self._between(values, side, self._new) * exists for side, exists in sides)
        earlier, later = (scores[:, np.searchsorted(self.needed, side)] for side in self._sides)
        mean, sd = _bridge(left, earlier, right, later)
        sample, count = mean + sd * normals, self._new[0]
        follows_new = (self._order[1:] >= count) & (self._order[:-1] >= count) & self.is_joint
        previous, current = self._order[:-1][follows_new], self._order[1:][follows_new]
        rhos = self._between(values, previous, current).T
        for rho, i, j in zip(rhos, previous - count, current - count, strict=True):
            centre, sd_given = _bridge(rho, sample[:, i], right[:, j], later[:, j])
            sample[:, j] = centre + sd_given * normals[:, j]
        return Conditional(mean, np.broadcast_to(sd, mean.shape), sample)

    def _dense(self, values: Values, scores: Floats, normals: Floats) -> Conditional:
        from scipy.linalg import cholesky, solve_triangular

        def matrix(draw: int, rows: np.ndarray, columns: np.ndarray) -> Floats:
            first, second = np.repeat(rows, len(columns)), np.tile(columns, len(rows))
            found = self._between(take(values, [draw]), first, second)[0]
            return np.where(first == second, 1, found).reshape(len(rows), len(columns))

        mean, sd, sample = np.empty((3, *normals.shape))
        old, new = self.needed, self._new
        for draw in range(len(scores)):
            if not draw or self.correlation.program.names:
                factor = cholesky(matrix(draw, old, old), lower=True)
                weights = solve_triangular(factor, matrix(draw, old, new), lower=True)
                sd_given = np.sqrt(np.maximum(1 - (weights**2).sum(0), LEAST_SD**2))
                if self.is_joint:
                    variances, directions = np.linalg.eigh(matrix(draw, new, new) - weights.T @ weights)
                    root = directions * np.sqrt(np.maximum(variances, 0))
            mean[draw] = solve_triangular(factor, scores[draw], lower=True, check_finite=False) @ weights
            sd[draw] = sd_given
            sample[draw] = mean[draw] + (root @ normals[draw] if self.is_joint else sd_given * normals[draw])
        return Conditional(mean, sd, sample)


def _bridge(left: Floats, earlier: Floats, right: Floats, later: Floats) -> tuple[Floats, Floats]:
    """Ornstein-Uhlenbeck bridge: the mean and sd between two scores, given the correlation with each."""
    both = 1 - (left * right) ** 2
    mean = (left * (1 - right**2) * earlier + right * (1 - left**2) * later) / both
    return mean, np.maximum(np.sqrt((1 - left**2) * (1 - right**2) / both), LEAST_SD)
