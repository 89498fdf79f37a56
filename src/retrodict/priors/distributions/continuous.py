"""The continuous families."""

from abc import abstractmethod

import numpy as np

from retrodict.language.arrays import Array, Namespace, special
from retrodict.priors.distributions.base import LOG_HALF, Distribution, log_complement

_LOG_ROOT_TWO_PI = 0.5 * float(np.log(2 * np.pi))
_LOG_UNDERFLOW = -650.0  # A little above the log of the least normal float, which is -708.


class Symmetric(Distribution):
    """A symmetric location-scale family, whose last two arguments are the location and the scale."""

    def __init__(self, xp: Namespace, *args: Array) -> None:
        super().__init__(xp, *args)
        self.centre, self.scale = args[-2:]

    @abstractmethod
    def _log_shape(self, r: Array) -> Array: ...

    @abstractmethod
    def _log_tail(self, r: Array) -> Array: ...

    @abstractmethod
    def _tail_point(self, log_p: Array) -> Array: ...

    def _log_density(self, x: Array) -> Array:
        return self._log_shape(self.residual(x)) - self.xp.log(self.scale)

    def log_cdf(self, x: Array) -> Array:
        return self._log_tail(self.residual(x))

    def log_sf(self, x: Array) -> Array:
        return self._log_tail(-self.residual(x))

    def quantile(self, log_tail: Array, is_lower: Array) -> Array:
        return self.centre + self.scale * self.xp.where(is_lower, 1.0, -1.0) * self._tail_point(log_tail)


class Normal(Symmetric):
    arguments, positive, signal = ("mean", "sd"), ("sd",), ("mean",)

    def _log_shape(self, r: Array) -> Array:
        return -0.5 * r * r - _LOG_ROOT_TWO_PI

    def _log_tail(self, r: Array) -> Array:
        return special(self.xp).log_ndtr(r)

    def _tail_point(self, log_p: Array) -> Array:
        return special(self.xp).ndtri_exp(log_p)

    def from_normal(self, z: Array) -> Array:
        return self.centre + self.scale * z

    def to_normal(self, x: Array) -> Array:
        return self.residual(x)

    def log_total(self, x: Array) -> Array:
        xp, (mean, sd) = self.xp, self.args
        if np.ndim(sd) and np.shape(sd)[-1] > 1:
            squares, log_sds = _sum_of_squares(xp, (x - mean) / sd), xp.log(sd).sum(-1)
        else:  # One sd for all readings: trying many values of it then costs nothing per reading.
            sd = sd[..., 0] if np.ndim(sd) else sd
            squares, log_sds = _sum_of_squares(xp, x - mean) / (sd * sd), x.shape[-1] * xp.log(sd)
        return -0.5 * squares - log_sds - x.shape[-1] * _LOG_ROOT_TWO_PI


def _sum_of_squares(xp: Namespace, r: Array) -> Array:
    return np.einsum("...i,...i->...", r, r) if xp is np else (r * r).sum(-1)


class StudentT(Symmetric):
    arguments, positive, signal = ("df", "centre", "scale"), ("df", "scale"), ("centre",)

    def _log_shape(self, r: Array) -> Array:
        xp, df, gammaln = self.xp, self.args[0], special(self.xp).gammaln
        return gammaln((df + 1) / 2) - gammaln(df / 2) - xp.log(df * np.pi) / 2 - (df + 1) / 2 * xp.log1p(r * r / df)

    def _log_tail(self, r: Array) -> Array:
        return self.xp.log(special(self.xp).stdtr(self.args[0], r))

    def _tail_point(self, log_p: Array) -> Array:
        r = special(self.xp).stdtrit(self.args[0], self.xp.exp(log_p))
        return self.xp.where(r == np.inf, -np.inf, r)  # SciPy gives the wrong sign where p underflows.

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return self.centre + self.scale * rng.standard_t(np.where(self.args[0] > 0, self.args[0], np.nan), shape)


class Laplace(Symmetric):
    arguments, positive, signal = ("centre", "scale"), ("scale",), ("centre",)

    def _log_shape(self, r: Array) -> Array:
        return LOG_HALF - self.xp.abs(r)

    def _log_tail(self, r: Array) -> Array:
        return self.xp.where(r < 0, self._log_shape(r), log_complement(self.xp, self._log_shape(r)))

    def _tail_point(self, log_p: Array) -> Array:
        return log_p - LOG_HALF


class Cauchy(Symmetric):
    arguments, positive, signal = ("centre", "scale"), ("scale",), ("centre",)

    def _log_shape(self, r: Array) -> Array:
        return -np.log(np.pi) - self.xp.log1p(r * r)

    def _log_tail(self, r: Array) -> Array:
        return self.xp.log(self.xp.arctan2(1.0, -r) / np.pi)

    def _tail_point(self, log_p: Array) -> Array:
        return -1 / self.xp.tan(np.pi * self.xp.exp(log_p))


class Uniform(Distribution):
    arguments = signal = ("low", "high")

    def __init__(self, xp: Namespace, low: Array, high: Array) -> None:
        super().__init__(xp, low, high)
        self.low, self.high, self.width = low, high, high - low
        self.support, self.centre, self.scale = (low, high), low + self.width / 2, self.width / 12**0.5

    def rules(self) -> list[tuple[Array, str]]:
        return [(self.width > 0, "its low must be below its high")]

    def _log_density(self, x: Array) -> Array:
        return -self.xp.log(self.width)

    def log_cdf(self, x: Array) -> Array:
        return self.xp.log((x - self.low) / self.width)

    def log_sf(self, x: Array) -> Array:
        return self.xp.log((self.high - x) / self.width)

    def quantile(self, log_tail: Array, is_lower: Array) -> Array:
        inset = self.width * self.xp.exp(log_tail)
        return self.xp.where(is_lower, self.low + inset, self.high - inset)

    def from_normal(self, z: Array) -> Array:
        inset = self.width * special(self.xp).ndtr(self.xp.where(z < 0, z, -z))
        return self.xp.where(z < 0, self.low + inset, self.high - inset)


class Logarithmic(Distribution):
    """A quantity whose logarithm follows `inner`."""

    def __init__(self, inner: Distribution, args: tuple[Array, ...], support: tuple[Array, Array]) -> None:
        super().__init__(inner.xp, *args)
        self.inner, self.support, self.centre, self.scale = inner, support, inner.centre, inner.scale

    @property
    def curve(self) -> Array:
        return self.xp.exp(self.centre)

    def to_normal(self, x: Array) -> Array:
        return self.inner.to_normal(self.xp.log(self.xp.maximum(x, 0.0)))

    def contains(self, x: Array) -> Array:
        return (x > 0) & super().contains(x)

    def residual(self, x: Array) -> Array:
        return self.inner.residual(self.xp.log(x))

    def _log_density(self, x: Array) -> Array:
        return self.inner._log_density(self.xp.log(x)) - self.xp.log(x)

    def log_total(self, x: Array) -> Array:
        return self.inner.log_total(self.xp.log(x)) - self.xp.log(x).sum(-1)

    def log_cdf(self, x: Array) -> Array:
        return self.inner.log_cdf(self.xp.log(x))

    def log_sf(self, x: Array) -> Array:
        return self.inner.log_sf(self.xp.log(x))

    def quantile(self, log_tail: Array, is_lower: Array) -> Array:
        return self.xp.exp(self.inner.quantile(log_tail, is_lower))

    def from_normal(self, z: Array) -> Array:
        return self.xp.clip(self.xp.exp(self.inner.from_normal(z)), *self.support)


class LogNormal(Logarithmic):
    arguments, positive, signal = ("mean_of_log", "sd_of_log"), ("sd_of_log",), ("mean_of_log",)

    def __init__(self, xp: Namespace, *args: Array) -> None:
        super().__init__(Normal(xp, *args), args, support=(0.0, np.inf))


class LogLaplace(Logarithmic):
    arguments, positive, signal = ("centre_of_log", "scale_of_log"), ("scale_of_log",), ("centre_of_log",)

    def __init__(self, xp: Namespace, *args: Array) -> None:
        super().__init__(Laplace(xp, *args), args, support=(0.0, np.inf))


class LogUniform(Logarithmic):
    arguments = signal = ("low", "high")
    positive = ("low",)

    def __init__(self, xp: Namespace, low: Array, high: Array) -> None:
        super().__init__(Uniform(xp, xp.log(low), xp.log(high)), (low, high), support=(low, high))

    def rules(self) -> list[tuple[Array, str]]:
        return super().rules() + self.inner.rules()


class Folded(Distribution):
    """The absolute value of a symmetric variable, whose scale is also a typical value."""

    support = (0.0, np.inf)

    def __init__(self, xp: Namespace, scale: Array) -> None:
        super().__init__(xp, scale)
        self.centre = self.scale = scale


class HalfNormal(Folded):
    arguments = positive = signal = ("sd",)

    def _log_density(self, x: Array) -> Array:
        return Normal(self.xp, 0.0, self.scale)._log_density(x) - LOG_HALF

    def log_cdf(self, x: Array) -> Array:
        return self.xp.log(special(self.xp).erf(x / self.scale / 2**0.5))

    def log_sf(self, x: Array) -> Array:
        return special(self.xp).log_ndtr(-x / self.scale) - LOG_HALF

    def quantile(self, log_tail: Array, is_lower: Array) -> Array:
        lower = self.scale * 2**0.5 * special(self.xp).erfinv(self.xp.exp(log_tail))
        return self.xp.where(is_lower, lower, -self.scale * special(self.xp).ndtri_exp(log_tail + LOG_HALF))


class HalfCauchy(Folded):
    arguments = positive = signal = ("scale",)

    def _log_density(self, x: Array) -> Array:
        return -self.xp.log(np.pi / 2 * self.scale) - self.xp.log1p((x / self.scale) ** 2)

    def log_cdf(self, x: Array) -> Array:
        return self.xp.log(2 / np.pi * self.xp.arctan2(x, self.scale))

    def log_sf(self, x: Array) -> Array:
        return self.xp.log(2 / np.pi * self.xp.arctan2(self.scale, x))

    def quantile(self, log_tail: Array, is_lower: Array) -> Array:
        xp, tangent = self.xp, self.xp.tan(np.pi / 2 * self.xp.exp(log_tail))
        return self.scale * xp.where(is_lower, tangent, 1.0) / xp.where(is_lower, 1.0, tangent)


class Exponential(Distribution):
    arguments = positive = signal = ("rate",)
    support = (0.0, np.inf)

    def __init__(self, xp: Namespace, rate: Array) -> None:
        super().__init__(xp, rate)
        self.centre = self.scale = 1 / rate

    def _log_density(self, x: Array) -> Array:
        return self.xp.log(self.args[0]) + self.log_sf(x)

    def log_cdf(self, x: Array) -> Array:
        return log_complement(self.xp, self.log_sf(x))

    def log_sf(self, x: Array) -> Array:
        return -self.args[0] * x

    def quantile(self, log_tail: Array, is_lower: Array) -> Array:
        return -self.xp.where(is_lower, log_complement(self.xp, log_tail), log_tail) * self.scale


class Weibull(Distribution):
    arguments = positive = signal = ("shape", "scale")
    support = (0.0, np.inf)

    def __init__(self, xp: Namespace, shape: Array, scale: Array) -> None:
        super().__init__(xp, shape, scale)
        first, second = (xp.exp(special(xp).gammaln(1 + order / shape)) for order in (1, 2))
        self.centre, self.scale = scale * first, scale * xp.sqrt(second - first * first)

    def _log_density(self, x: Array) -> Array:
        shape, scale = self.args
        return self.xp.log(shape / scale) + special(self.xp).xlogy(shape - 1, x / scale) + self.log_sf(x)

    def log_cdf(self, x: Array) -> Array:
        return log_complement(self.xp, self.log_sf(x))

    def log_sf(self, x: Array) -> Array:
        return -((x / self.args[1]) ** self.args[0])

    def quantile(self, log_tail: Array, is_lower: Array) -> Array:
        hazard = -self.xp.where(is_lower, log_complement(self.xp, log_tail), log_tail)
        return self.args[1] * hazard ** (1 / self.args[0])


class Gamma(Distribution):
    arguments = positive = signal = ("shape", "rate")
    support = (0.0, np.inf)

    def __init__(self, xp: Namespace, shape: Array, rate: Array) -> None:
        super().__init__(xp, shape, rate)
        self.centre, self.scale = shape / rate, xp.sqrt(shape) / rate

    def _log_density(self, x: Array) -> Array:
        functions, (shape, rate) = special(self.xp), self.args
        return functions.xlogy(shape - 1, x) + shape * self.xp.log(rate) - rate * x - functions.gammaln(shape)

    def log_cdf(self, x: Array) -> Array:
        return self.xp.log(special(self.xp).gammainc(self.args[0], self.args[1] * x))

    def log_sf(self, x: Array) -> Array:
        log_q = self.xp.log(special(self.xp).gammaincc(self.args[0], self.args[1] * x) + 1e-300)
        far = log_q < _LOG_UNDERFLOW
        return self.xp.where(far, self._far_log_sf(self.xp.where(far, x, self._far_point())), log_q)

    def quantile(self, log_tail: Array, is_lower: Array) -> Array:
        xp, (shape, rate) = self.xp, self.args
        lower = special(xp).gammaincinv(shape, xp.exp(log_tail)) / rate
        upper = special(xp).gammainccinv(shape, xp.exp(xp.maximum(log_tail, _LOG_UNDERFLOW))) / rate
        far = self._far_point()
        for _ in range(4):  # Newton's method, where the probability itself underflows.
            far = far + (self._far_log_sf(far) - xp.minimum(log_tail, _LOG_UNDERFLOW)) / (rate - (shape - 1) / far)
        return xp.where(is_lower, lower, xp.where(log_tail < _LOG_UNDERFLOW, far, upper))

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return rng.standard_gamma(np.where(self.args[0] > 0, self.args[0], np.nan), shape) / self.args[1]

    def _far_point(self) -> Array:
        return self.centre + 36 * self.scale - _LOG_UNDERFLOW / self.args[1]

    def _far_log_sf(self, x: Array) -> Array:
        """Two terms of the continued fraction for the upper incomplete gamma function."""
        shape, rate = self.args
        gap = rate * x + 1 - shape
        return self._log_density(x) + self.xp.log(x / (gap + (shape - 1) / (gap + 2)))


class Beta(Distribution):
    arguments = positive = signal = ("a", "b")
    support = (0.0, 1.0)

    def __init__(self, xp: Namespace, a: Array, b: Array) -> None:
        super().__init__(xp, a, b)
        self.centre = a / (a + b)
        self.scale = xp.sqrt(self.centre * (1 - self.centre) / (a + b + 1))

    def _log_density(self, x: Array) -> Array:
        f, (a, b) = special(self.xp), self.args
        return f.xlogy(a - 1, x) + f.xlog1py(b - 1, -x) + f.gammaln(a + b) - f.gammaln(a) - f.gammaln(b)

    def log_cdf(self, x: Array) -> Array:
        return self.xp.log(special(self.xp).betainc(*self.args, x))

    def log_sf(self, x: Array) -> Array:
        return self.xp.log(special(self.xp).betaincc(*self.args, x))

    def quantile(self, log_tail: Array, is_lower: Array) -> Array:
        f, tail = special(self.xp), self.xp.exp(log_tail)
        return self.xp.where(is_lower, f.betaincinv(*self.args, tail), f.betainccinv(*self.args, tail))
