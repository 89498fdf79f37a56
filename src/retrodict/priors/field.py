"""An unknown function with a squared-exponential Gaussian process prior, as a finite sum of sines.

The expansion is that of Solin and Särkkä (2020), "Hilbert space methods for reduced-rank Gaussian process
regression": the sines do not depend on `sd` or `length`, which only weigh them and so may be unknown.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.arrays import Array, Namespace

MAX_TERMS = 4000
_MAX_CACHED = 4_000_000  # The numbers in one cached table of sines: 32 MB.
# In lengths. Each leaves the covariance wrong by under 1e-4 of the variance.
_MARGIN, _HIGHEST_FREQUENCY = 2.3, 5.0


class FieldBasis:
    """Sines for a box, accurate for any length from `shortest` to `longest`."""

    def __init__(self, box: Sequence[tuple[float, float]], shortest: float, longest: float) -> None:
        self.box, self.shortest, self.longest = box, shortest, longest
        low, high = np.array(box, float).T
        self.origin, self.widths = low - _MARGIN * longest, high - low + 2 * _MARGIN * longest
        highest = _HIGHEST_FREQUENCY / shortest
        counts = np.ceil(highest * self.widths / np.pi)
        if np.prod(counts) * (np.pi / 4) ** (len(box) - 1) > MAX_TERMS:
            raise ProblemError(
                f"With a length as short as {shortest:.3g} and as long as {longest:.3g}, the field needs more than "
                f"the limit of {MAX_TERMS:,} terms. Give it a longer length, or a narrower prior on its length."
            )
        frequencies = (np.indices(counts.astype(int)).reshape(len(box), -1).T + 1) * np.pi / self.widths
        size = np.linalg.norm(frequencies, axis=1)
        self.frequencies = frequencies[np.argsort(size, kind="stable")[: np.count_nonzero(size <= highest)]]
        """(term, coordinate), the smoothest first."""

    def __len__(self) -> int:
        return len(self.frequencies)

    def is_cached_for(self, num_points: int) -> bool:
        return num_points * len(self) <= _MAX_CACHED

    def amplitudes(self, sd: Array, length: Array, xp: Namespace) -> Array:
        """The prior sd of each sine's coefficient, (..., term), from `sd` and `length` of shape (..., 1)."""
        squares = (self.frequencies**2).sum(1)
        return sd * (2 * np.pi * length**2) ** (len(self.box) / 4) * xp.exp(-squares * length**2 / 4)

    def pull_back(self, terms: Array, sd: Array, length: Array, cotangents: Array) -> tuple[Array, Array, Array]:
        """From a function's derivatives in `terms * amplitudes(sd, length)` to those in the three."""
        unscaled = cotangents * self.amplitudes(1.0, length, np)
        log_slopes = len(self.box) / (2 * length) - (self.frequencies**2).sum(1) * length / 2
        in_length = (unscaled * terms * sd * log_slopes).sum(-1, keepdims=True)
        return unscaled * sd, (unscaled * terms).sum(-1, keepdims=True), in_length

    def evaluate(self, coefficients: Array, args: Sequence[Array], orders: Sequence[int], xp: Namespace) -> Array:
        """The sum, or a derivative of it, from coefficients (..., term) at points that broadcast to (..., point)."""
        if xp is np and all(np.ndim(x) <= 1 and self.is_cached_for(np.size(x)) for x in args):
            places = tuple(np.add(x, 0.0).tobytes() for x in args)  # Text raises TypeError, as in any function.
            return coefficients @ _cached_sines(self, places, tuple(orders)).T
        sines = self.sines(args, orders, xp)
        return coefficients @ sines.T if sines.ndim == 2 else (coefficients[..., None, :] * sines).sum(-1)

    def sines(self, args: Sequence[Array], orders: Sequence[int], xp: Namespace) -> Array:
        """(..., point, term)"""
        sines: Array = 1.0
        for x, order, origin, width, frequency in zip(
            args, orders, self.origin, self.widths, self.frequencies.T, strict=True
        ):
            phase = frequency * (xp.atleast_1d(x)[..., None] - origin) + order * np.pi / 2
            sines = sines * (np.sqrt(2 / width) * frequency**order) * xp.sin(phase)
        return sines


@lru_cache(maxsize=8)
def _cached_sines(basis: FieldBasis, places: tuple[bytes, ...], orders: tuple[int, ...]) -> Array:
    """Batch after batch asks about the same points, and their sines cost far more than the sum."""
    return basis.sines([np.frombuffer(x) for x in places], orders, np)
