"""Finite mixtures, whose quantiles have no formula."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from retrodict.language.arrays import Array, Floats, Namespace, special
from retrodict.numerics.weights import log_sum_exp
from retrodict.priors.distributions.base import Distribution
from retrodict.priors.distributions.continuous import Normal
from retrodict.priors.distributions.counts import count_at
from retrodict.priors.distributions.limits import Wrapper

_MAX_STEPS, _TOLERANCE = 200, 1e-11


class ByScore(Distribution):
    """One that defines `from_normal` itself."""

    def quantile(self, log_tail: Array, is_lower: Array) -> Array:
        return self.from_normal(self.xp.where(is_lower, 1.0, -1.0) * special(self.xp).ndtri_exp(log_tail))


class Inverted(ByScore):
    """Its quantile is found by Newton's method on the normal score, kept within the quantiles of its components."""

    @abstractmethod
    def bracket(self, z: Array) -> tuple[Array, Array]:
        """The least and the greatest of the components' values at this normal score."""

    def from_normal(self, z: Array) -> Array:
        xp = self.xp
        if self.discrete:
            low, high = self.bracket(z)
            return count_at(self, special(xp).log_ndtr(-np.abs(z)), z < 0, low - 1, high)

        def newton(x: Array) -> tuple[Array, Array]:
            """How far the score is off, and the reciprocal of its slope."""
            score = self.to_normal(x)
            return score - z, xp.exp(Normal(xp, 0.0, 1.0)._log_density(score) - self.log_density(x))

        def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
            x, low, high, _, turn = state
            miss, rate = _stop_gradient(xp, newton(x))
            low, high = xp.where(miss < 0, x, low), xp.where(miss > 0, x, high)
            new, is_open = x - miss * rate, (xp.abs(miss) > _TOLERANCE) & (high - low > 4e-16 * xp.abs(x))
            # Every fourth step halves the bracket, so that Newton's method cannot cycle.
            new = xp.where((new > low) & (new < high) & ((turn < 6) | (turn % 4 > 0)), new, (low + high) / 2)
            return xp.where(is_open, new, x), low, high, is_open.any(), turn + 1

        low, high = _stop_gradient(xp, self.bracket(z))
        zero = 0 * _stop_gradient(xp, self.log_density(low) < 0)  # The weights may have more axes.
        state = ((low + high) / 2 + zero, low + zero, high + zero, xp.asarray(True), xp.asarray(0))
        if xp is np:
            while state[3] and state[4] < _MAX_STEPS:
                state = step(state)
            return state[0]
        from jax import lax

        x = lax.while_loop(lambda state: state[3] & (state[4] < _MAX_STEPS), step, state)[0]
        miss, rate = newton(x)
        return x - (miss - _stop_gradient(xp, miss)) * _stop_gradient(
            xp, rate
        )  # The derivative of an implicit function.


def _stop_gradient(xp: Namespace, arrays: Any) -> Any:
    if xp is np:
        return arrays
    from jax import lax

    return lax.stop_gradient(arrays)


class Mixture(Inverted):
    """`first` with probability `weight`, else `second`. Its curve is that of the `main` one."""

    def __init__(self, weight: Array, first: Distribution, second: Distribution, main: Distribution) -> None:
        xp = first.xp
        super().__init__(xp, weight, *first.args, *second.args)
        self.parts, self.main = (Wrapper(first), Wrapper(second)), main
        self.centre, self.scale = main.centre, main.scale
        (low, high), (other_low, other_high) = first.support, second.support
        self.support = xp.minimum(low, other_low), xp.maximum(high, other_high)

    @property
    def curve(self) -> Array:
        return self.main.curve

    def rules(self) -> list[tuple[Array, str]]:
        own = ((self.args[0] >= 0) & (self.args[0] <= 1), "its weight must be from 0 to 1")
        return [own, *self.parts[0].rules(), *self.parts[1].rules()]

    def _shares(self, first: Array, second: Array) -> tuple[Array, Array, Array]:
        """From two logs to their weighted exponentials, and the log of the scale that was taken out of both."""
        xp, weight = self.xp, self.args[0]
        top = xp.maximum(xp.where(weight > 0, first, -1e300), xp.where(weight < 1, second, -1e300))
        top = xp.maximum(top, -1e300)
        first, second = (xp.exp(xp.minimum(each - top, 1.0)) for each in (first, second))
        return weight * first, (1 - weight) * second, top

    def _mixed(self, first: Array, second: Array) -> Array:
        first, second, top = self._shares(first, second)
        return top + self.xp.log(first + second)

    def _log_densities(self, x: Array) -> list[Array]:
        """Outside its support a part is taken at a safe point, so that no NaN reaches a gradient."""
        xp = self.xp
        safe = [xp.where(part.contains(x), x, 0.0 if self.discrete else part.curve) for part in self.parts]
        return [xp.where(p.contains(x), p._log_density(at), -np.inf) for p, at in zip(self.parts, safe, strict=True)]

    def _log_density(self, x: Array) -> Array:
        return self._mixed(*self._log_densities(x))

    def contains(self, x: Array) -> Array:
        return self.parts[0].contains(x) | self.parts[1].contains(x)

    def residual(self, x: Array) -> Array:
        """The parts' own, weighted by the probability that the reading came from each."""
        xp, (first, second, _) = self.xp, self._shares(*self._log_densities(x))
        own = [xp.where(part.contains(x), part.residual(x), 0.0) for part in self.parts]
        return (first * own[0] + second * own[1]) / (first + second)

    def log_cdf(self, x: Array) -> Array:
        return self._mixed(*(part.log_tails(x)[0] for part in self.parts))

    def log_sf(self, x: Array) -> Array:
        return self._mixed(*(part.log_tails(x)[1] for part in self.parts))

    def bracket(self, z: Array) -> tuple[Array, Array]:
        ends = [part.inner.from_normal(z) for part in self.parts]
        return self.xp.minimum(*ends), self.xp.maximum(*ends)

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        drawn = np.where(rng.random(shape) < self.args[0], *(part.inner.sample(rng, shape) for part in self.parts))
        return np.where(self.rules()[0][0], drawn, np.nan)


class CountMixture(Mixture):
    discrete = True


class NormalMixture(Inverted):
    """Any number of normal components, along the last axis of each argument."""

    arguments = ("log_weights", "means", "sds")

    def __init__(self, xp: Namespace, log_weights: Array, means: Array, sds: Array) -> None:
        super().__init__(xp, log_weights, means, sds)
        self.parts = Normal(xp, means, sds)
        self.centre, self.scale = (xp.exp(log_weights) * means).sum(-1), sds.max(-1)

    def _mixed(self, logs: Array) -> Array:
        return log_sum_exp(self.args[0] + logs, xp=self.xp)

    def _log_density(self, x: Array) -> Array:
        return self._mixed(self.parts._log_density(self.xp.asarray(x)[..., None]))

    def log_cdf(self, x: Array) -> Array:
        return self._mixed(self.parts.log_cdf(self.xp.asarray(x)[..., None]))

    def log_sf(self, x: Array) -> Array:
        return self._mixed(self.parts.log_sf(self.xp.asarray(x)[..., None]))

    def bracket(self, z: Array) -> tuple[Array, Array]:
        ends = self.parts.from_normal(self.xp.asarray(z)[..., None])
        return ends.min(-1), ends.max(-1)


class MixtureChain(ByScore):
    """The last axes of a Gaussian mixture, given those that are `known`, along the last axis of what it is asked.

    Each entry is taken given all before it (the Rosenblatt transform). `factors` are those of the covariances.
    """

    def __init__(self, xp: Namespace, weights: Floats, means: Floats, factors: Floats, known: Sequence[Array]) -> None:
        super().__init__(xp)
        self._factors, self._first, self.centre, self.scale = factors, len(known), 0.0, 1.0
        self._state = np.log(weights), means
        for axis, x in enumerate(known):
            self._state = self._given(self._state, axis, x)

    def _given(self, state: tuple[Array, Array], axis: int, x: Array) -> tuple[Array, Array]:
        """The log weights (..., 1, component) and the means of the axes that remain, once one more is known."""
        (log_weights, means), sds = state, self._factors[:, axis, axis]
        innovation = (x[..., None] - means[..., 0]) / sds
        log_weights = log_weights - innovation**2 / 2 - np.log(sds)
        means = means[..., 1:] + innovation[..., None] * self._factors[:, axis + 1 :, axis]
        return log_weights - log_sum_exp(log_weights, xp=self.xp)[..., None], means

    def _each(self, method: str, x: Array) -> Array:
        xp, state, found = self.xp, self._state, []
        x = x + np.zeros(self._factors.shape[-1] - self._first)
        for index, axis in enumerate(range(self._first, self._factors.shape[-1])):
            means, sds, own = state[1][..., 0], self._factors[:, axis, axis], x[..., index : index + 1]
            one = NormalMixture(xp, state[0], means, sds) if len(sds) > 1 else Normal(xp, means[..., 0], sds[0])
            found.append(getattr(one, method)(own))
            state = self._given(state, axis, found[-1] if method == "from_normal" else own)
        return xp.concatenate(xp.broadcast_arrays(*found), axis=-1)

    def _log_density(self, x: Array) -> Array:
        return self._each("_log_density", x)

    def log_cdf(self, x: Array) -> Array:
        return self._each("log_cdf", x)

    def log_sf(self, x: Array) -> Array:
        return self._each("log_sf", x)

    def from_normal(self, z: Array) -> Array:
        return self._each("from_normal", z)
