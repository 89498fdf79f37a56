"""Metropolis moves of a population of particles, of whichever kind has lately carried them furthest."""

import numpy as np
from numpy.random import Generator

from retrodict.engines.importance.mixture import HOPELESS, Mixture
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.modes import log_standard_normal
from retrodict.numerics.weights import log_sum_exp
from retrodict.runtime.serialisation import State

JUMP_SHARE = 0.25
"""So many proposals are fresh draws of the mixture, or whole differences, which can cross between modes."""
ACCEPTANCE = 0.3  # What the step sizes aim at.
FORGOTTEN = 0.3
"""The correlation with where they started below which particles count as having moved."""
LEAST_USE = 0.15  # Of each kind of move, since another may take over as the temperature falls.


def first_moves() -> State:
    """For each kind, its step size and the mean square of its recent jumps."""
    return {"steps": np.ones(3), "jumps": np.ones(3)}


def move(target: Target, mixture: Mixture, particles: State, power: float, most: int, rng: Generator) -> State:
    """Under prior × likelihood^power, up to `most` times. `particles` has z, log_likelihood, moves and spent."""
    z, log_likelihood = particles["z"].copy(), particles["log_likelihood"].copy()
    steps, jumps, sds = particles["moves"]["steps"].copy(), particles["moves"]["jumps"].copy(), z.std(0) + 1e-300
    for count in range(1, most + 1):
        kind = rng.choice(3, p=LEAST_USE + (1 - 3 * LEAST_USE) * jumps / jumps.sum())
        is_jump, sizes = rng.random(len(z)) < JUMP_SHARE, steps[kind] * rng.lognormal(0, 0.7, len(z))
        if kind:
            new, rise = _by_differences(z, sizes, is_jump, kind == 2, rng), np.zeros(len(z))
        else:
            new, rise = _within(mixture, z, sizes, is_jump, rng)
        prior_rise, new_likelihood = log_standard_normal(new) - log_standard_normal(z), np.full(len(z), -np.inf)
        worth = prior_rise > 2 * log_standard_normal(z) - HOPELESS  # The prior alone rules the rest out.
        new_likelihood[worth] = target.log_likelihood(new[worth])
        taken = -rng.exponential(size=len(z)) < power * (new_likelihood - log_likelihood) + prior_rise + rise
        # The axis that moves least sets the pace.
        jumps[kind] = (jumps[kind] + np.quantile((((new - z)[taken] / sds) ** 2).sum(0), 0.1) / len(z)) / 2 + 1e-12
        steps[kind] = np.clip(steps[kind] * np.exp(2 * (taken[~is_jump].mean() - ACCEPTANCE)), 1e-6, 2)
        z[taken], log_likelihood[taken] = new[taken], new_likelihood[taken]
        if count > 1 and _autocorrelation(particles["z"], z) < FORGOTTEN:
            break
    spent = particles["spent"] + count * len(z)
    return {"z": z, "log_likelihood": log_likelihood, "moves": {"steps": steps, "jumps": jumps}, "spent": spent}


def _within(mixture: Mixture, z: Floats, sizes: Floats, is_jump: np.ndarray, rng: Generator) -> tuple[Floats, Floats]:
    """Proposals that are reversible for the mixture, and their Hastings terms."""
    parts = mixture.log_parts(z)
    new = mixture.crank_nicolson(z, parts, np.minimum(sizes, 1), rng)
    new[is_jump] = mixture.sample(rng, int(is_jump.sum()))
    return new, log_sum_exp(parts, 0) - mixture.log_density(new)


def _by_differences(z: Floats, sizes: Floats, is_jump: np.ndarray, is_sparse: bool, rng: Generator) -> Floats:
    """Differential evolution (ter Braak 2006); if sparse, along a few axes at a time (Vrugt et al. 2009)."""
    differences = z[rng.permutation(len(z))] - z[rng.permutation(len(z))]
    if is_sparse:
        chosen = rng.random(z.shape) < rng.choice([0, 1, 3], (len(z), 1)) / z.shape[1]
        chosen[np.arange(len(z)), rng.integers(z.shape[1], size=len(z))] = True
        differences *= chosen
    scales = np.where(is_jump & (rng.random(len(z)) < 0.4), 1.0, sizes / (1 if is_sparse else z.shape[1] ** 0.5))
    return z + scales[:, None] * differences * (1 + 1e-3 * rng.standard_normal(z.shape))


def _autocorrelation(before: Floats, after: Floats) -> float:
    before, after = before - before.mean(0), after - after.mean(0)
    return float(((before * after).sum(0) / np.sqrt((before**2).sum(0) * (after**2).sum(0) + 1e-300)).max())
