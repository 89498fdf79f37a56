"""Rank-normalised effective size and R-hat (Vehtari et al. 2021), and what they say has not yet mixed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import ndtri

from retrodict.engines.mcmc.metropolis import with_extra_draws
from retrodict.inference.engine import Draws
from retrodict.inference.target import Target, completed, reported
from retrodict.language.arrays import Floats
from retrodict.numerics.weights import LEVELS
from retrodict.priors.prior import Values
from retrodict.runtime.serialisation import State

MAX_R_HAT = 1.01
WATCHED_ESS = 400
"""What is not reported needs only enough draws for its R-hat to mean something."""
MAX_GIBBS_STEPS, MAX_GIBBS_ENTRIES = 16, 40_000_000  # Limits on time and memory.
MAX_KEPT_ENTRIES = 50_000_000  # Draws times axes.
_FIELD_TERMS_WATCHED = 10


class Mixing(NamedTuple):
    ess: float
    """The least of the effective sizes for the bulk and for the 5% and 95% quantiles."""
    r_hat: float


def mixing(chains: Floats) -> Mixing:
    """Of one quantity, as (chain, draw). What never varies has nothing left to estimate."""
    half = chains.shape[1] // 2
    halves = np.concatenate([chains[:, :half], chains[:, -half:]], dtype=float)
    # Where a reported quantity has no value, that is one more value for the chains to agree on.
    halves = np.nan_to_num(halves, nan=-2e300, posinf=1e300, neginf=-1e300)
    low, middle, high = np.quantile(halves, LEVELS)
    bulk = _normal_scores(halves)
    if not np.ptp(bulk):
        return Mixing(float(chains.size), 1.0)
    with np.errstate(all="ignore"):
        sizes = [_effective_size(x) for x in (bulk, 1.0 * (halves <= low), 1.0 * (halves <= high)) if np.ptp(x)]
        r_hats = [_r_hat(x) for x in (bulk, _normal_scores(np.abs(halves - middle))) if np.ptp(x)]
    # Strongly antithetic chains can give a negative estimate of the autocorrelation time.
    most = halves.size * np.log10(halves.size)
    return Mixing(float(min(most, *(size if size > 0 else most for size in sizes))), float(max(r_hats)))


def _variances(x: Floats) -> tuple[float, float]:
    """Within chains, and over all of them."""
    return x.var(1, ddof=1).mean(), x.var(1).mean() + x.mean(1).var(ddof=1)


def _r_hat(x: Floats) -> float:
    within, whole = _variances(x)
    return np.sqrt(whole / within)


def _effective_size(x: Floats) -> float:
    """From autocorrelations, summed by Geyer's (1992) initial monotone sequence."""
    (within, whole), count = _variances(x), x.shape[1]
    power = np.abs(np.fft.rfft(x - x.mean(1, keepdims=True), 2 ** (2 * count - 1).bit_length())) ** 2
    correlations = 1 - (within - np.fft.irfft(power.mean(0))[:count] / count) / whole
    correlations[0] = 1
    pairs = correlations[:-1:2] + correlations[1::2]
    return x.size / (2 * (pairs[0] + np.minimum.accumulate(np.maximum(pairs[1:], 0)).sum()) - 1)


def _normal_scores(x: Floats) -> Floats:
    _, inverse, counts = np.unique(x, return_inverse=True, return_counts=True)
    ranks = np.cumsum(counts) - (counts - 1) / 2
    return ndtri((ranks - 3 / 8) / (x.size + 1 / 4))[inverse].reshape(x.shape)


@dataclass(frozen=True)
class Assessment:
    z: Floats
    values: Values | None
    reported: dict[str, Mixing]
    watched: dict[str, Mixing]
    ess: int
    """The goal for what is reported."""

    def shortfalls(self) -> dict[str, float]:
        """For each quantity that has not mixed, how many times longer the chains would have to be."""
        found = {}
        for group, goal in ((self.reported, self.ess), (self.watched, min(self.ess, WATCHED_ESS))):
            for name, (ess, r_hat) in group.items():
                if ess < goal or not r_hat < MAX_R_HAT:
                    found[name] = max(goal / ess, 1.0 if r_hat < MAX_R_HAT else 1.25)
        return found

    @property
    def growth(self) -> float:
        """Zero once everything has mixed."""
        return max(self.shortfalls().values(), default=0.0)

    def draws(self, details: State, **others: Any) -> Draws:
        return Draws(
            z=self.z,
            values=self.values,
            ess={name: each.ess for name, each in self.reported.items()},
            r_hat={name: each.r_hat for name, each in self.reported.items()},
            details=details | {"watched": {name: each._asdict() for name, each in self.watched.items()}},
            **others,
        )

    def worst(self) -> str:
        shortfalls = self.shortfalls()
        name = max(shortfalls, key=shortfalls.__getitem__)
        ess, r_hat = (self.reported | self.watched)[name]
        goal = self.ess if name in self.reported else min(self.ess, WATCHED_ESS)
        return f"{name} has R-hat {r_hat:.3f} (needs under {MAX_R_HAT}) and effective size {ess:,.0f} (needs {goal:,})"


def assess(
    target: Target, z: Floats, ess: int, also_watched: Callable[[Floats], dict[str, Floats]], rng: Generator
) -> Assessment:
    """Of draws (chain, draw, axis). Once chains with latent axes have mixed, Gibbs steps make up the effective size."""
    flat = z.reshape(-1, target.dimension)
    values = completed(target, flat, rng)
    watched = target.latent.watched(flat, values) if target.latent else field_terms(target, flat)
    mixings = _mixings(reported(target, flat, values), z)
    chains = Assessment(z, values, mixings, _mixings(watched | also_watched(flat), z), ess)
    if not target.latent or not chains.growth:
        return chains
    early = replace(chains, ess=min(ess, WATCHED_ESS))
    if early.growth:
        return early
    # About two Gibbs draws in three are new, and the tails need a little more than the bulk.
    least = min(ess for ess, _ in mixings.values())
    count = min(2 + int(1.6 * (ess - least) / len(flat)), MAX_GIBBS_STEPS, MAX_GIBBS_ENTRIES // z.size)
    if count < 2:
        return chains
    z = with_extra_draws(target, z, count, rng)
    flat = z.reshape(-1, target.dimension)
    values = completed(target, flat, rng)
    return replace(chains, z=z, values=values, reported=_mixings(reported(target, flat, values), z))


def _mixings(quantities: dict[str, Floats], z: Floats) -> dict[str, Mixing]:
    return {name: mixing(np.reshape(draws, z.shape[:2])) for name, draws in quantities.items()}


def field_terms(target: Target, z: Floats) -> dict[str, Floats]:
    """The summary leaves fields out, so their smoothest terms stand for them."""
    return {
        f"term {term + 1} of {name}": draws
        for name, unknown in target.prior.unknowns.items()
        if unknown.basis
        for term, draws in enumerate(z[:, unknown.axes].T[:_FIELD_TERMS_WATCHED])
    }
