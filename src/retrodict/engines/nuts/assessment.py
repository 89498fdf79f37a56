"""Judging chains: what has mixed, what has not, and what the user can do about it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from retrodict.engines.nuts.branches import branched
from retrodict.engines.nuts.diagnostics import Mixing, mixing
from retrodict.inference.target import Target, completed, reported
from retrodict.language.arrays import Floats
from retrodict.priors.prior import Values

MAX_R_HAT = 1.01
WATCHED_ESS = 400
"""What is not reported needs only enough draws for its R-hat to mean something."""
MAX_BRANCH = 16
MAX_BRANCHED_ENTRIES = 40_000_000
_FIELD_TERMS_WATCHED = 10


@dataclass(frozen=True)
class Assessment:
    z: Floats
    values: Values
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

    def worst(self) -> str:
        shortfalls = self.shortfalls()
        name = max(shortfalls, key=shortfalls.__getitem__)
        ess, r_hat = (self.reported | self.watched)[name]
        goal = self.ess if name in self.reported else min(self.ess, WATCHED_ESS)
        return f"{name} has R-hat {r_hat:.3f} (needs under {MAX_R_HAT}) and effective size {ess:,.0f} (needs {goal:,})"


def assess(
    target: Target, z: Floats, ess: int, also_watched: Callable[[Floats], dict[str, Floats]], rng: Generator
) -> Assessment:
    """Of draws (chain, draw, axis). Once a guided target's chains have mixed, branches make up the effective size."""
    flat = z.reshape(-1, target.dimension)
    values = completed(target, flat, rng)
    watched = target.latent.watched(flat, values) if target.latent else _field_terms(target, flat)
    mixings = _mixings(reported(target, flat, values), z)
    trunk = Assessment(z, values, mixings, _mixings(watched | also_watched(flat), z), ess)
    if not target.latent or not trunk.growth:
        return trunk
    if (early := replace(trunk, ess=min(ess, WATCHED_ESS))).growth:
        return early
    # About two branch draws in three are new, and the tails need a little more than the bulk.
    least = min(ess for ess, _ in mixings.values())
    count = min(2 + int(1.6 * (ess - least) / len(flat)), MAX_BRANCH, MAX_BRANCHED_ENTRIES // z.size)
    if count < 2:
        return trunk
    z = branched(target, z, target.latent.num_whitened, count, rng)
    flat = z.reshape(-1, target.dimension)
    values = completed(target, flat, rng)
    return replace(trunk, z=z, values=values, reported=_mixings(reported(target, flat, values), z))


def _mixings(quantities: dict[str, Floats], z: Floats) -> dict[str, Mixing]:
    return {name: mixing(np.reshape(draws, z.shape[:2])) for name, draws in quantities.items()}


def _field_terms(target: Target, z: Floats) -> dict[str, Floats]:
    """The summary leaves fields out, so their smoothest terms stand for them."""
    return {
        f"term {term + 1} of {name}": draws
        for name, unknown in target.prior.unknowns.items()
        if unknown.basis
        for term, draws in enumerate(z[:, unknown.axes].T[:_FIELD_TERMS_WATCHED])
    }
