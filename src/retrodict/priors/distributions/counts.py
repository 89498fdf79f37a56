"""The families on whole numbers."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from retrodict.language.arrays import Array, Namespace, special
from retrodict.priors.distributions.base import Distribution

_VARIANCE_FLOOR = 0.1  # Where almost nothing is expected, one count would otherwise look infinitely far off.
_POISSON_PHI = 1e10  # Beyond this a negative binomial is Poisson, and its gamma functions only add rounding error.


class Count(Distribution):
    discrete = True
    support = (0.0, np.inf)

    def contains(self, x: Array) -> Array:
        return super().contains(x) & (x == self.xp.floor(x))

    def residual(self, x: Array) -> Array:
        return (x - self.centre) / self.xp.sqrt(self.scale**2 + _VARIANCE_FLOOR)

    def quantile(self, log_tail: Array, is_lower: Array) -> Array:
        high = np.minimum(np.ceil(self.centre + 60 * self.scale + 200), self.support[1])
        return count_at(self, log_tail, is_lower, -1.0, high)


def count_at(counts: Distribution, log_tail: Array, is_lower: Array, low: Array, high: Array) -> Array:
    """The quantile, which lies above `low` and at most at `high`. By bisection; in NumPy only."""
    low = low + np.zeros(np.broadcast(high, log_tail).shape)
    for _ in range(64):
        if not np.any(high - low > 1):
            break
        middle = np.ceil((low + high) / 2)
        passed = np.where(is_lower, counts.log_cdf(middle) >= log_tail, counts.log_sf(middle) <= log_tail)
        low, high = np.where(passed, low, middle), np.where(passed, middle, high)
    return high + np.zeros_like(low)


class Integer(Count):
    """Equally likely whole numbers, the ends included."""

    arguments = signal = ("low", "high")

    def __init__(self, xp: Namespace, low: Array, high: Array) -> None:
        super().__init__(xp, low, high)
        self.size = high - low + 1
        self.support, self.centre, self.scale = (low, high), (low + high) / 2, self.size / 12**0.5

    def rules(self) -> list[tuple[Array, str]]:
        xp, (low, high) = self.xp, self.args
        are_whole = (low == xp.floor(low)) & (high == xp.floor(high))
        return [(are_whole, "its low and high must be whole numbers"), (low <= high, "its low must not pass its high")]

    def _log_density(self, x: Array) -> Array:
        return -self.xp.log(self.size)

    def log_cdf(self, x: Array) -> Array:
        return self.xp.log((self.xp.floor(x) - self.args[0] + 1) / self.size)

    def log_sf(self, x: Array) -> Array:
        return self.xp.log((self.args[1] - self.xp.floor(x)) / self.size)

    def quantile(self, log_tail: Array, is_lower: Array) -> Array:
        inset = self.xp.floor(self.size * self.xp.exp(log_tail))
        return self.xp.where(is_lower, self.args[0] + inset, self.args[1] - inset)


class Poisson(Count):
    arguments = signal = ("mean",)

    def __init__(self, xp: Namespace, *args: Array) -> None:
        super().__init__(xp, *args)
        self.centre = args[0]

    @cached_property
    def scale(self) -> Array:
        return self.xp.sqrt(self.centre)

    def rules(self) -> list[tuple[Array, str]]:
        return [(self.centre >= 0, "its mean must not be negative")]

    def _log_density(self, x: Array) -> Array:
        return special(self.xp).xlogy(x, self.centre) - self.centre - special(self.xp).gammaln(x + 1)

    def log_cdf(self, x: Array) -> Array:
        return self.xp.log(special(self.xp).gammaincc(self.xp.floor(x) + 1, self.centre))

    def log_sf(self, x: Array) -> Array:
        return self.xp.log(special(self.xp).gammainc(self.xp.floor(x) + 1, self.centre))

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        is_valid = (self.centre >= 0) & (self.centre < 1e18)
        return np.where(is_valid, rng.poisson(np.where(is_valid, self.centre, 0), shape), np.nan)


class Binomial(Count):
    arguments, signal = ("n", "p"), ("p",)

    def __init__(self, xp: Namespace, n: Array, p: Array) -> None:
        super().__init__(xp, n, p)
        self.support, self.centre = (0.0, n), n * p

    @cached_property
    def scale(self) -> Array:
        return self.xp.sqrt(self.centre * (1 - self.args[1]))

    def rules(self) -> list[tuple[Array, str]]:
        n, p = self.args
        return [(n >= 0, "its n must not be negative"), ((p >= 0) & (p <= 1), "its p must be from 0 to 1")]

    def _log_density(self, x: Array) -> Array:
        f, (n, p) = special(self.xp), self.args
        return f.gammaln(n + 1) - f.gammaln(x + 1) - f.gammaln(n - x + 1) + f.xlogy(x, p) + f.xlog1py(n - x, -p)

    def log_cdf(self, x: Array) -> Array:
        return self._log_tail(special(self.xp).betaincc, x, 0.0)

    def log_sf(self, x: Array) -> Array:
        return self._log_tail(special(self.xp).betainc, x, -np.inf)

    def _log_tail(self, integral: Callable[..., Array], x: Array, at_end: float) -> Array:
        xp, (n, p), k = self.xp, self.args, self.xp.floor(x)
        return xp.where(k >= n, at_end, xp.log(integral(k + 1, xp.where(k >= n, 1.0, n - k), p)))

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        n, p = self.args
        is_valid = (n >= 0) & (n < 1e18) & (p >= 0) & (p <= 1)
        drawn = rng.binomial(np.where(is_valid, n, 0).astype(np.int64), np.where(is_valid, p, 0), shape)
        return np.where(is_valid, drawn, np.nan)


class NegativeBinomial(Poisson):
    """Counts with variance mean + mean²/phi."""

    arguments, positive = ("mean", "phi"), ("phi",)  # type: ignore[assignment]

    @cached_property
    def scale(self) -> Array:
        return self.xp.sqrt(self.centre + self.centre**2 / self.args[1])

    def rules(self) -> list[tuple[Array, str]]:
        return super().rules() + Distribution.rules(self)

    def _log_density(self, x: Array) -> Array:
        xp, f, mean = self.xp, special(self.xp), self.centre
        phi = xp.minimum(self.args[1], _POISSON_PHI)
        ways = f.gammaln(x + phi) - f.gammaln(phi) - f.gammaln(x + 1)
        return ways - phi * xp.log1p(mean / phi) + f.xlogy(x, mean / (mean + phi))

    def log_cdf(self, x: Array) -> Array:
        mean, phi = self.args
        return self.xp.log(special(self.xp).betaincc(self.xp.floor(x) + 1, phi, mean / (mean + phi)))

    def log_sf(self, x: Array) -> Array:
        mean, phi = self.args
        return self.xp.log(special(self.xp).betainc(self.xp.floor(x) + 1, phi, mean / (mean + phi)))

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        # As a gamma-Poisson mixture, since the tail can be far longer than the bisection's bracket.
        mean, phi = self.args
        return Poisson(np, mean * rng.standard_gamma(np.broadcast_to(np.abs(phi), shape)) / phi).sample(rng, shape)
