"""Metropolis proposals that are fitted to earlier draws. Points are (chain, unknown, group)."""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import ndtr

from retrodict.language.arrays import Floats
from retrodict.numerics.linalg import cholesky, inverse, times

FREEDOM = 7
_SCORES = np.array([-2.2, -1.2, 0, 1.2, 2.2])
_STRETCH = 1.15  # Chains that have yet to explore a tail make it look short, and a short one holds them fast.


class CrankNicolson(NamedTuple):
    """Reversible for a Student's t (Kamatani 2018; Grumitt, Karamanis and Seljak 2024).

    With a `reach` of 1 only the distance from the mean is remembered, and with a small one it is a random walk.
    """

    mean: Floats
    root: Floats
    inverse: Floats

    @classmethod
    def about(cls, mean: Floats, root: Floats) -> "CrankNicolson":
        return cls(mean, root, inverse(root.T).T)

    @classmethod
    def fitted(cls, draws: Floats) -> "CrankNicolson":
        mean = draws.mean(0)
        offsets = draws - mean
        covariances = np.einsum("nig,njg->gij", offsets, offsets) / len(offsets)
        return cls.about(mean, np.moveaxis(cholesky(covariances), 0, -1))

    def propose(self, x: Floats, reach: float, rng: Generator) -> tuple[Floats, Floats]:
        """With the log of each group's Hastings ratio."""
        old, freedom = times(self.inverse, x - self.mean), FREEDOM + x.shape[1]
        spread = FREEDOM + (old**2).sum(1)
        scale = np.sqrt(spread / rng.chisquare(freedom, spread.shape))
        new = math.sqrt(1 - reach**2) * old + reach * scale[:, None] * rng.standard_normal(old.shape)
        return self.mean + times(self.root, new), freedom / 2 * np.log((FREEDOM + (new**2).sum(1)) / spread)


class Warped(NamedTuple):
    """The same for one block (chain, axis), in its normal scores. A spread or a correlation often has one long tail."""

    knots: Floats
    """(knot, axis): about the quantiles at `_SCORES`."""
    mean: Floats
    root: Floats
    inverse: Floats

    @classmethod
    def about(cls, mean: Floats, root: Floats) -> "Warped":
        return cls(_SCORES[:, None] + 0 * mean, *CrankNicolson.about(mean[:, None], root[..., None]))

    @classmethod
    def fitted(cls, draws: Floats) -> "Warped":
        knots = np.quantile(draws, ndtr(_SCORES), axis=0)
        knots[[0, -1]] += (_STRETCH - 1) * (knots[[0, -1]] - knots[2])
        return cls(knots, *CrankNicolson.fitted(_piecewise(draws, knots, _SCORES[:, None])[0][..., None]))

    def propose(self, x: Floats, reach: float, rng: Generator) -> tuple[Floats, Floats]:
        scores, into = _piecewise(x, self.knots, _SCORES[:, None])
        moved, log_ratio = CrankNicolson(*self[1:]).propose(scores[..., None], reach, rng)
        trial, back = _piecewise(moved[..., 0], _SCORES[:, None], self.knots)
        return trial, log_ratio + np.log(into * back).sum(1, keepdims=True)


def _piecewise(x: Floats, knots: Floats, values: Floats) -> tuple[Floats, Floats]:
    """Linear interpolation along each axis that carries on past the ends, and its slope."""
    knots, values = np.broadcast_arrays(knots, values)
    piece = (x[:, None] > knots[1:-1]).sum(1), np.arange(x.shape[1])
    slopes = (np.diff(values, axis=0) / np.diff(knots, axis=0))[piece]
    return values[piece] + slopes * (x - knots[piece]), slopes
