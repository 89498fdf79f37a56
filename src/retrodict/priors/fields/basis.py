"""An unknown function with a Gaussian process prior, as a finite sum of sines.

The expansion is that of Solin and Särkkä (2020), "Hilbert space methods for reduced-rank Gaussian process
regression": the sines do not depend on `sd` or `length`, which only weigh them and so may be unknown. They span a box
that is wider than the domain, so the prior is stationary right up to the edge of any mesh within it.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.numerics.rows import in_batches
from retrodict.priors.fields.spectra import Matern, Spectrum, SquaredExponential

if TYPE_CHECKING:
    from retrodict.priors.fields.lattice import SineTransform

MAX_TERMS = 250_000
_MAX_CACHED = 4_000_000  # The numbers in one cached table of sines: 32 MB.
_FEW_TERMS, _FEW_ROUGH_TERMS = 4000, 60  # More are summed on a lattice.
_TOLERANCES = ((1e-5, 40), (1e-4, 60), (1e-3, 6000), (3e-3, 12_000), (1e-2, 24_000), (3e-2, MAX_TERMS))
"""The share of the variance that a first basis may leave out, and the most terms that such accuracy is worth."""


class FieldBasis:
    """Sines for a box, accurate for any length from `shortest` to `longest`, and about `least` of them or more."""

    def __init__(
        self,
        box: Sequence[tuple[float, float]],
        shortest: float,
        longest: float,
        smoothness: float | None = None,
        least: int = 0,
    ) -> None:
        self.box, self.shortest, self.longest, self.is_rough = box, shortest, longest, bool(smoothness)
        self.spectrum: Spectrum = Matern(len(box), smoothness) if smoothness else SquaredExponential(len(box))
        low, high = np.array(box, float).T
        ball = np.pi ** (len(box) / 2) / math.gamma(len(box) / 2 + 1)
        for tolerance, most in _TOLERANCES:
            self.margin = self.spectrum.margin(tolerance) * longest
            self.origin, self.widths = low - self.margin, high - low + 2 * self.margin
            highest = self.spectrum.cutoff(tolerance) / shortest
            count = ball * np.prod(highest * self.widths / (2 * np.pi))
            if count <= max(most, least):
                break
        else:
            raise ProblemError(
                f"With a length as short as {shortest:.3g} and as long as {longest:.3g}, the field needs more than "
                f"the limit of {MAX_TERMS:,} terms. Give it a longer length, a narrower prior on its length, or more "
                "smoothness."
            )
        # The sines start at one half wave, so they fall a little short of the ball's volume.
        reach = highest * max(1, least / count) ** (1 / len(box)) + 2 * np.pi / self.widths.min()
        counts = np.ceil(reach * self.widths / np.pi).astype(int)
        waves = np.indices(counts).reshape(len(box), -1).T + 1
        size = np.linalg.norm(waves * np.pi / self.widths, axis=1)
        self._waves = waves[np.argsort(size, kind="stable")[: max(np.count_nonzero(size <= highest), least, 1)]]
        self.frequencies = self._waves * np.pi / self.widths
        """(term, coordinate), the smoothest first."""
        self.squares = (self.frequencies**2).sum(1)

    def __len__(self) -> int:
        return len(self.frequencies)

    @property
    def is_small(self) -> bool:
        """Whether a sampler can hold dense matrices of its terms."""
        return len(self) <= (_FEW_ROUGH_TERMS if self.is_rough else _FEW_TERMS)

    def is_by_matrices(self, num_points: int) -> bool:
        """Whether `evaluate` at so many fixed points is all matrix products."""
        return num_points * len(self) <= _MAX_CACHED or not self.is_small

    def amplitudes(self, sd: Array, length: Array, xp: Namespace) -> Array:
        """The prior sd of each sine's coefficient, (..., term), from `sd` and `length` of shape (..., 1)."""
        if isinstance(length, float):
            return sd * _root_density(self, length)
        return sd * self.spectrum.root_density(self.squares, length, xp)

    def pull_back(self, terms: Array, sd: Array, length: Array, cotangents: Array) -> tuple[Array, Array, Array]:
        """From a function's derivatives in `terms * amplitudes(sd, length)` to those in the three."""
        unscaled = cotangents * self.amplitudes(1.0, length, np)
        in_length = (unscaled * terms * sd * self.spectrum.log_slope(self.squares, length)).sum(-1, keepdims=True)
        return unscaled * sd, (unscaled * terms).sum(-1, keepdims=True), in_length

    def evaluate(self, coefficients: Array, args: Sequence[Array], orders: Sequence[int], xp: Namespace) -> Array:
        """The sum, or a derivative of it, from coefficients (..., term) at points that broadcast to (..., point)."""
        size = max(map(np.size, args))
        if xp is np and all(np.ndim(x) <= 1 for x in args) and self.is_by_matrices(size):
            places = tuple(np.add(x, 0.0).tobytes() for x in args)  # Text raises TypeError, as in any function.
            if size * len(self) <= _MAX_CACHED:
                return coefficients @ _cached_sines(self, places, tuple(orders)).T
            transform, flat = _cached_transform(self, places, tuple(orders)), coefficients.reshape(-1, len(self))
            sums = in_batches(lambda some: transform(some.T).T, _MAX_CACHED // transform.size, flat)
            is_placed = np.isfinite(sum(args))
            return np.where(is_placed, sums.reshape(*coefficients.shape[:-1], size), np.nan)
        sines = self.sines(args, orders, xp)
        return coefficients @ sines.T if sines.ndim == 2 else (coefficients[..., None, :] * sines).sum(-1)

    def transform(self, args: Sequence[Floats], orders: Sequence[int]) -> "SineTransform":
        """For fixed points, given as an array for each coordinate."""
        from retrodict.priors.fields.lattice import SineTransform  # SciPy's sparse matrices are slow to import.

        offsets = np.nan_to_num(np.array(np.broadcast_arrays(*args)) - self.origin[:, None], posinf=0, neginf=0)
        return SineTransform(self._waves, self.widths, list(offsets % (2 * self.widths[:, None])), orders)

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
def _root_density(basis: FieldBasis, length: float) -> Floats:
    return basis.spectrum.root_density(basis.squares, length, np)


@lru_cache(maxsize=8)
def _cached_sines(basis: FieldBasis, places: tuple[bytes, ...], orders: tuple[int, ...]) -> Array:
    """Batch after batch asks about the same points, and their sines cost far more than the sum."""
    return basis.sines([np.frombuffer(x) for x in places], orders, np)


@lru_cache(maxsize=4)
def _cached_transform(basis: FieldBasis, places: tuple[bytes, ...], orders: tuple[int, ...]) -> "SineTransform":
    return basis.transform([np.frombuffer(x) for x in places], orders)
