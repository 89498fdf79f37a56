"""What every distribution can do. Tails are kept in logs, so that a posterior far out in its prior stays exact."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from retrodict.language.arrays import Array, Namespace, special

LOG_HALF = float(np.log(0.5))


def log_complement(xp: Namespace, log_p: Array) -> Array:
    """log1mexp: log(1 - p), accurate at both ends (Maechler 2012)."""
    near_one = log_p > LOG_HALF
    small = xp.log1p(-xp.exp(xp.where(near_one, LOG_HALF, log_p)))
    return xp.where(near_one, xp.log(-xp.expm1(xp.where(near_one, log_p, LOG_HALF))), small)


class Distribution(ABC):
    """A distribution with its arguments given as arrays, which broadcast with the point asked about."""

    arguments: ClassVar[tuple[str, ...]] = ()
    positive: ClassVar[tuple[str, ...]] = ()
    """The arguments that must be above zero."""
    signal: ClassVar[tuple[str, ...]] = ()
    """The arguments through which a model predicts a reading; the rest only describe the scatter."""
    discrete = False
    support: tuple[Array, Array] = (-np.inf, np.inf)
    centre: Array
    """The typical value, on the scale on which the noise acts (logs for a lognormal)."""
    scale: Array
    """The typical distance from `centre`, on the same scale."""

    def __init__(self, xp: Namespace, *args: Array) -> None:
        self.xp, self.args = xp, args

    @abstractmethod
    def _log_density(self, x: Array) -> Array:
        """Only needs to be right inside the support, for valid arguments."""

    @abstractmethod
    def log_cdf(self, x: Array) -> Array:
        """log P(X <= x), for x inside the support."""

    @abstractmethod
    def log_sf(self, x: Array) -> Array:
        """log P(X > x), for x inside the support."""

    @abstractmethod
    def quantile(self, log_tail: Array, is_lower: Array) -> Array:
        """The point with a probability of at most 1/2 below it where `is_lower`, and above it elsewhere."""

    @property
    def curve(self) -> Array:
        """`centre` in the reading's own units: the model's curve, without noise."""
        return self.centre

    def rules(self) -> list[tuple[Array, str]]:
        """Where each requirement on the arguments holds, and the requirement in words."""
        named = dict(zip(self.arguments, self.args, strict=True))
        return [(named[name] > 0, f"its {name} must be positive") for name in self.positive]

    def contains(self, x: Array) -> Array:
        low, high = self.support
        return (x >= low) & (x <= high)

    def log_density(self, x: Array) -> Array:
        """Minus infinity outside the support and for impossible arguments."""
        possible = self.contains(x)
        for holds, _ in self.rules():
            possible = possible & holds
        return self.xp.where(possible, self._log_density(x), -np.inf)

    def log_total(self, x: Array) -> Array:
        """The log density summed over the last axis."""
        return self.log_density(x).sum(-1)

    def residual(self, x: Array) -> Array:
        """The standardised residual, which least squares should minimise."""
        return (x - self.centre) / self.scale

    def from_normal(self, z: Array) -> Array:
        """Inverse transform: the value at the same quantile as the standard normal z."""
        return self.quantile(special(self.xp).log_ndtr(self.xp.where(z < 0, z, -z)), z < 0)

    def to_normal(self, x: Array) -> Array:
        """The normal score, or inverse of `from_normal`. A count is put at the middle of its step."""
        xp, (low, high) = self.xp, self.support
        x = xp.clip(x, low, high)
        log_p, log_q = self.log_cdf(x), self.log_sf(x)
        if self.discrete:
            half = self.log_density(x) + LOG_HALF
            log_p, log_q = log_p + log_complement(xp, half - log_p), xp.logaddexp(log_q, half)
        return xp.where(log_p < log_q, 1.0, -1.0) * special(xp).ndtri_exp(xp.minimum(log_p, log_q))

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return self.from_normal(rng.standard_normal(shape))
