"""The priors of unknowns that are tied to earlier ones, each given those before it."""

from functools import cache

import numpy as np

from retrodict.language.arrays import Array, Floats, Namespace, special
from retrodict.priors.distributions.base import Distribution
from retrodict.priors.distributions.continuous import Beta, Normal
from retrodict.priors.distributions.limits import Wrapper

FARTHEST = 1e6
"""The normal score of a value on the edge of its prior."""
_KNOTS = np.linspace(-8, 8, 8001)  # Between them a straight line is within 1e-6 of the quantile, in atanh.


class Conditioned(Wrapper):
    """A copula's conditional distribution: the normal score of `inner` follows `score`, not the standard normal."""

    def __init__(self, inner: Distribution, score: Distribution) -> None:
        super().__init__(inner)
        self.score = score

    def rules(self) -> list[tuple[Array, str]]:
        valid = "its correlations must lie between -1 and 1, and together make a positive definite matrix"
        return [*super().rules(), (self.score.scale > 0, valid)]

    def _own(self, x: Array) -> Array:
        return self.xp.clip(self.inner.to_normal(x), -FARTHEST, FARTHEST)

    def _log_density(self, x: Array) -> Array:
        own = self._own(x)
        return self.inner._log_density(x) + self.score._log_density(own) - Normal(self.xp, 0.0, 1.0)._log_density(own)

    def log_cdf(self, x: Array) -> Array:
        return self.score.log_cdf(self._own(x))

    def log_sf(self, x: Array) -> Array:
        return self.score.log_sf(self._own(x))

    def quantile(self, log_tail: Array, is_lower: Array) -> Array:
        return self.inner.from_normal(self.score.quantile(log_tail, is_lower))

    def from_normal(self, z: Array) -> Array:
        return self.inner.from_normal(self.score.from_normal(z))

    def to_normal(self, x: Array) -> Array:
        return self.score.to_normal(self._own(x))


class VineEntry(Wrapper):
    """An entry of an LKJ matrix given those before it: a symmetric beta distribution on `middle` ± `reach`.

    Lewandowski, Kurowicka and Joe (2009), "Generating random correlation matrices based on vines".
    """

    arguments = ("shape", "middle", "reach")

    def __init__(self, xp: Namespace, shape: float, middle: Array, reach: Array) -> None:
        super().__init__(Beta(xp, shape, shape))
        self.args, self.centre, self.scale = (shape, middle, reach), middle, 2 * reach * self.inner.scale
        self.support = (middle - reach, middle + reach)

    def _share(self, x: Array) -> Array:
        return 0.5 + (x - self.centre) / (2 * self.args[2])

    def contains(self, x: Array) -> Array:
        return Distribution.contains(self, x)

    def _log_density(self, x: Array) -> Array:
        return self.inner._log_density(self._share(x)) - self.xp.log(2 * self.args[2])

    def log_cdf(self, x: Array) -> Array:
        return self.inner.log_cdf(self._share(x))

    def log_sf(self, x: Array) -> Array:
        return self.inner.log_sf(self._share(x))

    def quantile(self, log_tail: Array, is_lower: Array) -> Array:
        return self.centre + self.args[2] * (2 * self.inner.quantile(log_tail, is_lower) - 1)

    def from_normal(self, z: Array) -> Array:
        """From a table, since JAX has no beta quantile."""
        return self.centre + self.args[2] * self.xp.tanh(self.xp.interp(z, _KNOTS, _atanh_quantiles(self.args[0])))


@cache
def _atanh_quantiles(shape: float) -> Floats:
    share = special(np).betaincinv(shape, shape, special(np).ndtr(-np.abs(_KNOTS))).clip(1e-15)
    return np.sign(_KNOTS) * (np.log1p(-share) - np.log(share)) / 2
