"""An autoregressive density in a box: given earlier axes, each is a mixture of truncated logistics (Uria et al. 2013).

The axes are taken widest first and whitened, so that a ridge is a graph over the early ones, which a network learns.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np
from numpy.random import Generator

from retrodict.engines.population.network import Network, sigmoid
from retrodict.language.arrays import Floats
from retrodict.numerics.linalg import covariance_root, inverse, widest_first
from retrodict.numerics.rows import in_batches
from retrodict.runtime.serialisation import State

NUM_LOGISTICS, BATCH_SIZE = 4, 256
_LOG_SCALES = (-9.0, 7.0)  # In whitened units, in which single precision resolves no less.
_CACHED_POINTS = 512
_FAR = 60.0  # In nats. Smaller numbers would be subnormal, and slow.


@dataclass(frozen=True, kw_only=True, eq=False)
class Flow:
    order: np.ndarray
    """Of the axes. The other fields are in this order."""
    limits: Floats
    """Half the box's width along each."""
    centre: Floats
    root: Floats
    layers: list[State]
    num_steps: int = 0

    @classmethod
    def about(cls, x: Floats, limits: Floats, rng: Generator) -> "Flow":
        """Untrained: much like the normal distribution that fits the points."""
        order = widest_first(covariance_root(x / np.minimum(limits, 2)).T)
        outputs = np.r_[np.zeros(NUM_LOGISTICS), np.linspace(-1, 1, NUM_LOGISTICS), np.full(NUM_LOGISTICS, -0.9)]
        layers, x = _network(len(order)).initial(outputs, rng), x[:, order]
        return cls(order=order, limits=limits[order], centre=x.mean(0), root=covariance_root(x), layers=layers)

    def plain(self) -> State:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def log_density(self, x: Floats) -> Floats:
        def of_batch(x: Floats) -> Floats:
            whitened = self._whitened(x)
            return self._log_density(_network(len(self.order)).outputs(self.layers, whitened[0]), whitened)

        return in_batches(of_batch, _CACHED_POINTS, x)

    def sample(self, rng: Generator, count: int) -> Floats:
        return self.sample_with_density(rng, count)[0]

    def sample_with_density(self, rng: Generator, count: int) -> tuple[Floats, Floats]:
        """Draws, and their log densities."""
        size, each = len(self.order), np.arange(count)
        x, whitened = np.empty((count, size)), np.empty((size, count))

        def draw(axis: int, outputs: Floats) -> Floats:
            logits, locations, log_scales = outputs.reshape(3, NUM_LOGISTICS, count)
            sums = np.exp(np.maximum(logits - logits.max(0), -_FAR)).cumsum(0)
            chosen = (sums[:-1] < rng.random(count) * sums[-1]).sum(0)
            location = locations[chosen, each].astype(float)
            scale = np.exp(np.clip(log_scales[chosen, each], *_LOG_SCALES).astype(float))
            base, sd = self.centre[axis] + self.root[axis, :axis] @ whitened[:axis], self.root[axis, axis]
            low, high = (((end - base) / sd - location) / scale for end in (-self.limits[axis], self.limits[axis]))
            whitened[axis] = location + scale * _truncated_logistic(low, high, rng)
            x[:, self.order[axis]] = np.clip(base + sd * whitened[axis], -self.limits[axis], self.limits[axis])
            return whitened[axis]

        outputs = _network(size).generate(self.layers, count, draw)
        parts = [slice(start, start + _CACHED_POINTS) for start in range(0, count, _CACHED_POINTS)]
        return x, np.concatenate([self._log_density(outputs[..., part], self._whitened(x[part])) for part in parts])

    def trained(self, x: Floats) -> "Flow":
        """One pass over the points, by maximum likelihood."""
        batches = [self._whitened(batch) for batch in np.array_split(x, max(len(x) // BATCH_SIZE, 1))]
        steps = [(batch[0], partial(_gradient, batch)) for batch in batches]
        layers = _network(len(self.order)).trained(self.layers, self.num_steps, steps)
        return replace(self, layers=layers, num_steps=self.num_steps + len(steps))

    @cached_property
    def _whiten(self) -> Floats:
        return np.tril(inverse(self.root))

    def _whitened(self, x: Floats) -> Floats:
        """(3, axis, point): the points, and their distances from the lower and upper ends, in conditional sds."""
        x, limits, sds = x.T[self.order], self.limits[:, None], np.diag(self.root)[:, None]
        return np.array([self._whiten @ (x - self.centre[:, None]), (limits + x) / sds, (limits - x) / sds], np.float32)

    def _log_density(self, outputs: Floats, whitened: Floats) -> Floats:
        total = _Logistics(outputs, whitened).log_density.sum(0, dtype=float)
        return np.fmax(total - np.log(np.diag(self.root)).sum(), -1e30)


@cache
def _network(num_axes: int) -> Network:
    return Network(num_axes, 3 * NUM_LOGISTICS)


class _Logistics:
    """(logistic, axis, point). With s the sigmoid, the density at t is s(t) s(-t) / (s(high) - s(low)) / scale."""

    def __init__(self, outputs: Floats, whitened: Floats) -> None:
        (logits, locations, self.log_scales), (x, below, above) = np.split(outputs, 3), whitened
        log_scales, logits = np.clip(self.log_scales, *_LOG_SCALES), np.maximum(logits - logits.max(0), -_FAR)
        self.rates, self.weights = np.exp(-log_scales), np.exp(logits)
        self.t, below, above = (x - locations) * self.rates, below * self.rates, above * self.rates
        self.low, self.high, self.span = self.t - below, self.t + above, np.minimum(below + above, _FAR)
        # s(high) - s(low) = s(high) s(-low) (1 - exp(-span)). Far outside the box the large terms cancel exactly.
        factors = _one_plus_tail(self.low) * _one_plus_tail(self.high) / _one_plus_tail(self.t) ** 2
        exponents = logits - log_scales
        exponents -= np.maximum(np.minimum(self.t, below), np.minimum(-self.t, above))
        top = exponents.max(0)
        self.parts = np.exp(np.maximum(exponents - top, -_FAR)) * factors / -np.expm1(-self.span)
        self.log_density = top + np.log(self.parts.sum(0) / self.weights.sum(0))


def _gradient(whitened: Floats, outputs: Floats) -> Floats:
    """Of the log density."""
    mixture = _Logistics(outputs, whitened)
    shares, t, low, high = mixture.parts / mixture.parts.sum(0), mixture.t, mixture.low, mixture.high
    in_t, in_low, in_high = -np.tanh(t / 2), sigmoid(low), -sigmoid(-high)
    in_location = -mixture.rates * (in_t + in_low + in_high)
    in_log_scale = mixture.span / np.expm1(mixture.span) - 1 - in_t * t - in_low * low - in_high * high
    is_free = (mixture.log_scales > _LOG_SCALES[0]) & (mixture.log_scales < _LOG_SCALES[1])
    in_logit = shares - mixture.weights / mixture.weights.sum(0)
    return np.concatenate([in_logit, shares * in_location, shares * np.clip(in_log_scale, -20, 20) * is_free])


def _one_plus_tail(x: Floats) -> Floats:
    return 1 + np.exp(-np.minimum(np.abs(x), _FAR))


def _softplus(x: Floats) -> Floats:
    return np.maximum(x, 0) + np.log(_one_plus_tail(x))


def _truncated_logistic(low: Floats, high: Floats, rng: Generator) -> Floats:
    """The logit of (1 - u) s(low) + u s(high), in logs throughout."""
    shift = rng.logistic(size=len(low)) + _softplus(low) - _softplus(high)
    return low + _softplus(shift + high - low) - _softplus(shift)
