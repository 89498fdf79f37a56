"""Metropolis moves of a whole population at once, shaped by a mixture."""

import numpy as np
from numpy.random import Generator

from retrodict.engines.importance.mixture import Mixture
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.modes import log_standard_normal
from retrodict.numerics.weights import log_sum_exp
from retrodict.runtime.serialisation import State

JUMP_SHARE = 0.25
"""So many proposals are fresh draws of the mixture, which can cross between modes."""
ACCEPTANCE = 0.3
FORGOTTEN = 0.3
"""The correlation with where they started below which particles count as having moved."""


def move(target: Target, mixture: Mixture, swarm: State, power: float, most: int, rng: Generator) -> State:
    """Move `swarm` (z, log_likelihood, step) under prior × likelihood^power, up to `most` times."""
    z, log_likelihood, step = swarm["z"].copy(), swarm["log_likelihood"].copy(), swarm["step"]
    parts = mixture.log_parts(z)
    for count in range(most):
        jumps = rng.random(len(z)) < JUMP_SHARE
        new = mixture.nudge(z, parts, np.minimum(step * rng.lognormal(0, 0.7, len(z)), 1), rng)
        new[jumps] = mixture.sample(rng, int(jumps.sum()))
        new_parts, new_likelihood = mixture.log_parts(new), np.full(len(z), -np.inf)
        prior_rise = log_standard_normal(new) - log_standard_normal(z)
        worth = prior_rise > 2 * log_standard_normal(z) - 40  # The prior alone rules the rest out.
        new_likelihood[worth] = target.log_likelihood(new[worth])
        rise = power * (new_likelihood - log_likelihood) + prior_rise
        taken = -rng.exponential(size=len(z)) < rise - log_sum_exp(new_parts, 0) + log_sum_exp(parts, 0)
        z[taken], log_likelihood[taken], parts[:, taken] = new[taken], new_likelihood[taken], new_parts[:, taken]
        step = float(np.clip(step * np.exp(2 * (taken[~jumps].mean() - ACCEPTANCE)), 1e-6, 2))
        if count and _memory(swarm["z"], z) < FORGOTTEN:
            break
    return {"z": z, "log_likelihood": log_likelihood, "step": step}


def _memory(before: Floats, after: Floats) -> float:
    before, after = before - before.mean(0), after - after.mean(0)
    return float(((before * after).sum(0) / np.sqrt((before**2).sum(0) * (after**2).sum(0) + 1e-300)).max())
