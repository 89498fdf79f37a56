"""Truncation, where values beyond a limit cannot occur, and censoring, where they are recorded as the limit."""

import numpy as np

from retrodict.language.arrays import Array, special
from retrodict.priors.distributions.base import LOG_HALF, Distribution, log_complement


class Wrapper(Distribution):
    """A distribution that is `inner` but for what a subclass changes."""

    def __init__(self, inner: Distribution) -> None:
        super().__init__(inner.xp, *inner.args)
        self.inner, self.discrete = inner, inner.discrete
        self.support, self.centre, self.scale = inner.support, inner.centre, inner.scale

    @property
    def curve(self) -> Array:
        return self.inner.curve

    def rules(self) -> list[tuple[Array, str]]:
        return self.inner.rules()

    def contains(self, x: Array) -> Array:
        return self.inner.contains(x)

    def residual(self, x: Array) -> Array:
        return self.inner.residual(x)

    def _log_density(self, x: Array) -> Array:
        return self.inner._log_density(x)

    def log_cdf(self, x: Array) -> Array:
        return self.inner.log_cdf(x)

    def log_sf(self, x: Array) -> Array:
        return self.inner.log_sf(x)

    def quantile(self, log_tail: Array, is_lower: Array) -> Array:
        return self.inner.quantile(log_tail, is_lower)

    def log_tails(self, x: Array) -> tuple[Array, Array]:
        """log P(X <= x) and log P(X > x) of `inner`, for any x."""
        xp, (low, high) = self.xp, self.inner.support
        under, over = (x < low) if self.discrete else (x <= low), x >= high
        safe = xp.where(under | over, low if self.discrete else self.inner.from_normal(0.0), x)
        log_p = xp.where(under, -np.inf, xp.where(over, 0.0, self.inner.log_cdf(safe)))
        return log_p, xp.where(under, 0.0, xp.where(over, -np.inf, self.inner.log_sf(safe)))

    def _just_under(self, x: Array) -> Array:
        return self.xp.ceil(x) - 1 if self.discrete else x


class Truncated(Wrapper):
    def __init__(self, inner: Distribution, lower: Array | None, upper: Array | None) -> None:
        super().__init__(inner)
        xp, (low, high) = self.xp, inner.support
        self.support = (
            low if lower is None else xp.maximum(low, lower),
            high if upper is None else xp.minimum(high, upper),
        )
        self._start = (-np.inf, 0.0) if lower is None else self.log_tails(self._just_under(lower))
        self._end = (0.0, -np.inf) if upper is None else self.log_tails(upper)
        if lower is None or upper is None:
            self._log_mass = self._end[0] if lower is None else self._start[1]
        else:
            self._log_mass = self._log_between(self._start, self._end)

    def _log_between(self, start: tuple[Array, Array], end: tuple[Array, Array]) -> Array:
        xp, upper_tail = self.xp, start[1] < end[0]
        larger, smaller = xp.where(upper_tail, start[1], end[0]), xp.where(upper_tail, end[1], start[0])
        return xp.where(smaller < larger, larger + log_complement(xp, smaller - larger), -np.inf)

    def rules(self) -> list[tuple[Array, str]]:
        return [*super().rules(), (self._log_mass > -np.inf, "its lower and upper must leave it some probability")]

    def contains(self, x: Array) -> Array:
        return self.inner.contains(x) & Distribution.contains(self, x)

    def _log_density(self, x: Array) -> Array:
        return self.inner._log_density(x) - self._log_mass

    def log_cdf(self, x: Array) -> Array:
        return self._log_between(self._start, self.log_tails(x)) - self._log_mass

    def log_sf(self, x: Array) -> Array:
        return self._log_between(self.log_tails(x), self._end) - self._log_mass

    def quantile(self, log_tail: Array, is_lower: Array) -> Array:
        xp, log_rest = self.xp, log_complement(self.xp, log_tail)
        log_p = xp.logaddexp(self._start[0], xp.where(is_lower, log_tail, log_rest) + self._log_mass)
        log_q = xp.logaddexp(self._end[1], xp.where(is_lower, log_rest, log_tail) + self._log_mass)
        return xp.clip(self.inner.quantile(xp.where(log_p < log_q, log_p, log_q), log_p < log_q), *self.support)


class Censored(Wrapper):
    """A reading at or beyond a detection limit says only that the value lay there."""

    def __init__(self, inner: Distribution, low: Array | None, high: Array | None) -> None:
        super().__init__(inner)
        self.low, self.high = -np.inf if low is None else low, np.inf if high is None else high
        self._log_under = -np.inf if low is None else self.log_tails(low)[0]
        self._log_over = -np.inf if high is None else self.log_tails(self._just_under(high))[1]

    def rules(self) -> list[tuple[Array, str]]:
        return [*super().rules(), (self.low < self.high, "its censored_below must be below its censored_above")]

    def contains(self, x: Array) -> Array:
        return self.inner.contains(x) | (x <= self.low) | (x >= self.high)

    def _recorded(self, x: Array) -> Array:
        return self.xp.clip(x, self.low, self.high)

    def _log_density(self, x: Array) -> Array:
        seen = self.inner._log_density(self._recorded(x))
        return self.xp.where(x <= self.low, self._log_under, self.xp.where(x >= self.high, self._log_over, seen))

    def residual(self, x: Array) -> Array:
        xp, inner = self.xp, self.inner.residual(self._recorded(x))
        return xp.where(x <= self.low, xp.minimum(inner, 0.0), xp.where(x >= self.high, xp.maximum(inner, 0.0), inner))

    def to_normal(self, x: Array) -> Array:
        """A censored reading is put at the middle of its share of probability."""
        from_tail = special(self.xp).ndtri_exp
        under, over = from_tail(self._log_under + LOG_HALF), -from_tail(self._log_over + LOG_HALF)
        return self.xp.where(x <= self.low, under, self.xp.where(x >= self.high, over, self.inner.to_normal(x)))

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return self._recorded(self.inner.sample(rng, shape))
