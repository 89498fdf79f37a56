"""The continuous families."""

from abc import abstractmethod

import numpy as np

from retrodict.language.arrays import Array, Namespace
from retrodict.language.special import special
from retrodict.priors.distributions.base import LOG_HALF, Distribution, log_complement

_LOG_ROOT_TWO_PI = 0.5 * float(np.log(2 * np.pi))


class Symmetric(Distribution):
    """A standard shape, shifted and stretched by the last two arguments."""

    @abstractmethod
    def _log_shape(self, r: Array) -> Array: ...

    @abstractmethod
    def _log_tail(self, r: Array) -> Array: ...

    @abstractmethod
    def _tail_point(self, log_p: Array) -> Array: ...

    @property
    def centre(self) -> Array:
        return self.args[-2]

    @property
    def scale(self) -> Array:
        return self.args[-1]

    def _log_density(self, x: Array) -> Array:
        return self._log_shape(self.residual(x)) - self.xp.log(self.scale)

    def log_cdf(self, x: Array) -> Array:
        return self._log_tail(self.residual(x))

    def log_sf(self, x: Array) -> Array:
        return self._log_tail(-self.residual(x))

    def below(self, log_p: Array) -> Array:
        return self.centre + self.scale * self._tail_point(log_p)

    def above(self, log_q: Array) -> Array:
        return self.centre - self.scale * self._tail_point(log_q)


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


class Laplace(Symmetric):
    arguments, positive, signal = ("centre", "scale"), ("scale",), ("centre",)

    def _log_shape(self, r: Array) -> Array:
        return LOG_HALF - self.xp.abs(r)

    def _log_tail(self, r: Array) -> Array:
        return self.xp.where(r < 0, self._log_shape(r), log_complement(self.xp, self._log_shape(r)))

    def _tail_point(self, log_p: Array) -> Array:
        return log_p - LOG_HALF


class Uniform(Distribution):
    arguments = signal = ("low", "high")

    @property
    def support(self) -> tuple[Array, Array]:
        return self.args[0], self.args[1]

    @property
    def width(self) -> Array:
        return self.args[1] - self.args[0]

    @property
    def centre(self) -> Array:
        return self.args[0] + self.width / 2

    @property
    def scale(self) -> Array:
        return self.width / 12**0.5

    def rules(self) -> list[tuple[Array, str]]:
        return [(self.width > 0, "its low must be below its high")]

    def _log_density(self, x: Array) -> Array:
        return -self.xp.log(self.width)

    def log_cdf(self, x: Array) -> Array:
        return self.xp.log((x - self.args[0]) / self.width)

    def log_sf(self, x: Array) -> Array:
        return self.xp.log((self.args[1] - x) / self.width)

    def below(self, log_p: Array) -> Array:
        return self.args[0] + self.width * self.xp.exp(log_p)

    def above(self, log_q: Array) -> Array:
        return self.args[1] - self.width * self.xp.exp(log_q)

    def from_normal(self, z: Array) -> Array:
        inset = self.width * special(self.xp).ndtr(self.xp.where(z < 0, z, -z))
        return self.xp.where(z < 0, self.args[0] + inset, self.args[1] - inset)


class Logarithmic(Distribution):
    """A quantity whose logarithm follows `inner`."""

    inner: Distribution

    @property
    def support(self) -> tuple[Array, Array]:
        return 0.0, np.inf

    @property
    def centre(self) -> Array:
        return self.inner.centre

    @property
    def scale(self) -> Array:
        return self.inner.scale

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

    def below(self, log_p: Array) -> Array:
        return self.xp.exp(self.inner.below(log_p))

    def above(self, log_q: Array) -> Array:
        return self.xp.exp(self.inner.above(log_q))

    def from_normal(self, z: Array) -> Array:
        return self.xp.clip(self.xp.exp(self.inner.from_normal(z)), *self.support)


class LogNormal(Logarithmic):
    arguments, positive, signal = ("mean_of_log", "sd_of_log"), ("sd_of_log",), ("mean_of_log",)

    def __init__(self, xp: Namespace, *args: Array) -> None:
        super().__init__(xp, *args)
        self.inner = Normal(xp, *args)


class LogUniform(Logarithmic):
    arguments = signal = ("low", "high")
    positive = ("low",)

    def __init__(self, xp: Namespace, *args: Array) -> None:
        super().__init__(xp, *args)
        self.inner = Uniform(xp, *map(xp.log, args))

    @property
    def support(self) -> tuple[Array, Array]:
        return self.args[0], self.args[1]

    def rules(self) -> list[tuple[Array, str]]:
        return super().rules() + self.inner.rules()


class Positive(Distribution):
    """On the positive numbers, with a spread about as large as a typical value."""

    @property
    def support(self) -> tuple[Array, Array]:
        return 0.0, np.inf

    @property
    def centre(self) -> Array:
        return self.scale

    @property
    def scale(self) -> Array:
        return self.args[0]


class HalfNormal(Positive):
    arguments = positive = signal = ("sd",)

    def _log_density(self, x: Array) -> Array:
        return Normal(self.xp, 0.0, self.scale)._log_density(x) - LOG_HALF

    def log_cdf(self, x: Array) -> Array:
        return self.xp.log(special(self.xp).erf(x / self.scale / 2**0.5))

    def log_sf(self, x: Array) -> Array:
        return special(self.xp).log_ndtr(-x / self.scale) - LOG_HALF

    def below(self, log_p: Array) -> Array:
        return self.scale * 2**0.5 * special(self.xp).erfinv(self.xp.exp(log_p))

    def above(self, log_q: Array) -> Array:
        return -self.scale * special(self.xp).ndtri_exp(log_q + LOG_HALF)


class HalfCauchy(Positive):
    arguments = positive = signal = ("scale",)

    def _log_density(self, x: Array) -> Array:
        return -self.xp.log(np.pi / 2 * self.scale) - self.xp.log1p((x / self.scale) ** 2)

    def log_cdf(self, x: Array) -> Array:
        return self.xp.log(2 / np.pi * self.xp.arctan2(x, self.scale))

    def log_sf(self, x: Array) -> Array:
        return self.xp.log(2 / np.pi * self.xp.arctan2(self.scale, x))

    def below(self, log_p: Array) -> Array:
        return self.scale * self.xp.tan(np.pi / 2 * self.xp.exp(log_p))

    def above(self, log_q: Array) -> Array:
        return self.scale / self.xp.tan(np.pi / 2 * self.xp.exp(log_q))


class Exponential(Positive):
    arguments = positive = signal = ("rate",)

    @property
    def scale(self) -> Array:
        return self.xp.divide(1.0, self.args[0])

    def _log_density(self, x: Array) -> Array:
        return self.xp.log(self.args[0]) + self.log_sf(x)

    def log_cdf(self, x: Array) -> Array:
        return log_complement(self.xp, self.log_sf(x))

    def log_sf(self, x: Array) -> Array:
        return -self.args[0] * x

    def below(self, log_p: Array) -> Array:
        return self.above(log_complement(self.xp, log_p))

    def above(self, log_q: Array) -> Array:
        return -log_q * self.scale


class Gamma(Positive):
    arguments = positive = signal = ("shape", "rate")
    _UNDERFLOW = -650.0

    @property
    def centre(self) -> Array:
        return self.xp.divide(*self.args)

    @property
    def scale(self) -> Array:
        return self.xp.sqrt(self.args[0]) / self.args[1]

    def _log_density(self, x: Array) -> Array:
        functions, (shape, rate) = special(self.xp), self.args
        return functions.xlogy(shape - 1, x) + shape * self.xp.log(rate) - rate * x - functions.gammaln(shape)

    def log_cdf(self, x: Array) -> Array:
        return self.xp.log(special(self.xp).gammainc(self.args[0], self.args[1] * x))

    def log_sf(self, x: Array) -> Array:
        log_q = self.xp.log(special(self.xp).gammaincc(self.args[0], self.args[1] * x) + 1e-300)
        far = log_q < self._UNDERFLOW
        return self.xp.where(far, self._far_log_sf(self.xp.where(far, x, self._far_point())), log_q)

    def below(self, log_p: Array) -> Array:
        return special(self.xp).gammaincinv(self.args[0], self.xp.exp(log_p)) / self.args[1]

    def above(self, log_q: Array) -> Array:
        xp, (shape, rate) = self.xp, self.args
        near = special(xp).gammainccinv(shape, xp.exp(xp.maximum(log_q, self._UNDERFLOW))) / rate
        far = self._far_point()
        for _ in range(4):  # Newton's method, where the probability itself underflows.
            far = far + (self._far_log_sf(far) - xp.minimum(log_q, self._UNDERFLOW)) / (rate - (shape - 1) / far)
        return xp.where(log_q < self._UNDERFLOW, far, near)

    def _far_point(self) -> Array:
        return self.centre + 36 * self.scale - self._UNDERFLOW / self.args[1]

    def _far_log_sf(self, x: Array) -> Array:
        shape, rate = self.args
        gap = rate * x + 1 - shape
        return self._log_density(x) + self.xp.log(x / (gap + (shape - 1) / (gap + 2)))


class Beta(Distribution):
    arguments = positive = signal = ("a", "b")

    @property
    def support(self) -> tuple[Array, Array]:
        return 0.0, 1.0

    @property
    def centre(self) -> Array:
        return self.xp.divide(self.args[0], sum(self.args))

    @property
    def scale(self) -> Array:
        return self.xp.sqrt(self.centre * (1 - self.centre) / (sum(self.args) + 1))

    def _log_density(self, x: Array) -> Array:
        f, (a, b) = special(self.xp), self.args
        return f.xlogy(a - 1, x) + f.xlog1py(b - 1, -x) + f.gammaln(a + b) - f.gammaln(a) - f.gammaln(b)

    def log_cdf(self, x: Array) -> Array:
        return self.xp.log(special(self.xp).betainc(*self.args, x))

    def log_sf(self, x: Array) -> Array:
        return self.xp.log(special(self.xp).betaincc(*self.args, x))

    def below(self, log_p: Array) -> Array:
        return special(self.xp).betaincinv(*self.args, self.xp.exp(log_p))

    def above(self, log_q: Array) -> Array:
        return special(self.xp).betainccinv(*self.args, self.xp.exp(log_q))
