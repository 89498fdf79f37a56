"""The proposal: a mixture of Student's t distributions, each through its own transport map."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.random import Generator

from retrodict.engines.importance.sweep import Product, Sweep
from retrodict.engines.importance.transport import TransportMap
from retrodict.engines.optimise.symmetry import Group
from retrodict.language.arrays import Array, Floats
from retrodict.numerics.linalg import inverse
from retrodict.numerics.modes import Mode
from retrodict.numerics.weights import log_sum_exp, normalised, resample
from retrodict.runtime.serialisation import State

Component: TypeAlias = TransportMap | Sweep | Product
LAYER_SHARES = np.array([0.9, 0.1])
"""In standard coordinates a component is a core and a wide defensive tail, which finds what the core misses."""
LAYER_SCALES = np.array([1.0, 1.6])
HOPELESS = 40.0  # In nats: the margin by which the prior alone must rule a draw out, for it not to be run.
_CACHED_DRAWS = 4096  # So many fit in the processor's cache.


def _degrees(size: int) -> Floats:
    return np.array([12.0 + 2 * size, 4.0])


def _log_layers(v: Floats) -> Floats:
    """(layer, draw): each layer's share times its density."""
    size, degrees = v.shape[1], _degrees(v.shape[1])
    gammas = [math.lgamma((df + size) / 2) - math.lgamma(df / 2) for df in degrees]
    widths = degrees * LAYER_SCALES**2
    log_norms = np.log(LAYER_SHARES) + gammas - size / 2 * np.log(np.pi * widths)
    return log_norms[:, None] - (degrees[:, None] + size) / 2 * np.log1p(np.einsum("ij,ij->i", v, v) / widths[:, None])


@dataclass(frozen=True, eq=False)
class Mixture:
    components: Sequence[Component]
    shares: Floats

    @classmethod
    def of_prior(cls, size: int) -> "Mixture":
        return cls([TransportMap(centre=np.zeros(size), whiten=np.eye(size))], np.ones(1))

    @classmethod
    def of_mode(cls, mode: Mode) -> "Mixture":
        return cls([TransportMap(centre=mode.z, whiten=inverse(mode.root).T)], np.ones(1))

    @classmethod
    def of_parts(cls, parts: Sequence[tuple[Array, "Mixture"]]) -> "Mixture":
        """From mixtures and their log masses. The light get more than their due, as the estimates may be far off."""
        log_mass = np.array([log_mass for log_mass, _ in parts])
        totals = 0.8 * normalised(log_mass) + 0.2 * normalised(log_mass / 8)
        shares = [total * part.shares for total, (_, part) in zip(totals, parts, strict=True)]
        return cls([component for _, part in parts for component in part.components], np.concatenate(shares))

    @classmethod
    def from_plain(cls, state: State) -> "Mixture":
        return cls(
            [
                (Sweep if "axis" in each else Product if "blocks" in each else TransportMap)(**each)
                for each in state["components"]
            ],
            state["shares"],
        )

    def plain(self) -> State:
        return {"components": [dict(vars(component)) for component in self.components], "shares": self.shares}

    def log_parts(self, z: Floats) -> Floats:
        """(component, draw): each component's share times its density."""
        parts = np.empty((len(self.components), len(z)))
        for start in range(0, len(z), _CACHED_DRAWS):
            some = slice(start, start + _CACHED_DRAWS)
            points = np.asfortranarray(z[some])
            for part, component, share in zip(parts, self.components, self.shares, strict=True):
                v, log_volume = component.to_standard(points)
                core, tail = _log_layers(v)
                part[some] = tail + np.log1p(np.exp(core - tail)) + log_volume + np.log(share)
        return parts

    def log_density(self, z: Floats) -> Floats:
        return log_sum_exp(self.log_parts(z), 0)

    def log_mirrored(self, z: Floats, group: Group) -> Floats:
        """The density of a draw that is then sent to one of its mirror images at random."""
        images = [self.log_density(group.apply(z, element) if element else z) for element in range(len(group))]
        return np.logaddexp.reduce(images) - np.log(len(group))

    def sample(self, rng: Generator, count: int) -> Floats:
        """Each component and layer gets its share of the draws exactly, which steadies the weights of modes."""
        size = len(self.components[0].centre)
        owners, layers = np.divmod(resample(np.outer(self.shares, LAYER_SHARES).ravel(), count, rng), 2)
        degrees = _degrees(size)[layers]
        scales = LAYER_SCALES[layers] * np.sqrt(degrees / rng.chisquare(degrees))
        z = rng.standard_normal((count, size)) * scales[:, None]
        for index, component in enumerate(self.components):
            z[owners == index] = component.from_standard(z[owners == index])
        return z
