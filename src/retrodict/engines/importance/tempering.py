"""Sequential Monte Carlo through prior × likelihood^power, as the power rises from 0 to 1 (Del Moral et al. 2006)."""

import numpy as np
from numpy.random import Generator

from retrodict.engines.importance.adaptation import power_for, refit
from retrodict.engines.importance.mixture import HOPELESS, Mixture
from retrodict.engines.importance.transport import draws_needed
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.modes import log_standard_normal
from retrodict.numerics.weights import log_sum_exp, normalised, resample
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

MOVES_PER_STAGE, MAX_STAGES, MAX_COMPONENTS = 8, 200, 10  # Limits on the cost.
JUMP_SHARE = 0.25
"""So many proposals are fresh draws of the mixture, which can cross between modes."""
ACCEPTANCE = 0.3  # What the step size aims at.
FORGOTTEN = 0.3
"""The correlation with where they started below which particles count as having moved."""


def temper(target: Target, context: Context, count: int, budget: int) -> tuple[State, Mixture] | None:
    """The particles and a mixture fitted to them. None if `budget` draws do not get them to the posterior."""
    max_components = min(count // (2 * draws_needed(target.dimension)), MAX_COMPONENTS)
    max_stages = min((budget - count) // (MOVES_PER_STAGE * count), MAX_STAGES)
    if max_stages < 1:
        return None

    def start(rng: Generator) -> State:
        z = target.prior.sample(rng, count)
        particles: State = {"z": z, "log_likelihood": target.log_likelihood(z), "step": 1.0}
        mixture, hopeless = Mixture.of_prior(z.shape[1]), not np.isfinite(particles["log_likelihood"]).any()
        return {"particles": particles, "mixture": mixture.plain(), "power": 0.0, "stages": 0, "done": hopeless}

    def stage(state: State, rng: Generator) -> State:
        z, log_likelihood, rest = state["particles"]["z"], state["particles"]["log_likelihood"], 1 - state["power"]
        rise = power_for(log_likelihood, np.isfinite(log_likelihood).sum() / 2, rest)
        power, stages = 1.0 if rise == rest else state["power"] + rise, state["stages"] + 1
        mixture = refit(Mixture.from_plain(state["mixture"]), z, rise * log_likelihood, max_components)
        index = resample(normalised(rise * log_likelihood), count, rng)
        particles = state["particles"] | {"z": z[index], "log_likelihood": log_likelihood[index]}
        particles = move(target, mixture, particles, power, MOVES_PER_STAGE, rng)
        context.progress("Tempering", stages, None)
        context.best.offer(particles["z"], particles["log_likelihood"] + log_standard_normal(particles["z"]))
        context.expect_runs(2 * count, "at least")
        done = power == 1 or stages >= max_stages
        return {"particles": particles, "mixture": mixture.plain(), "power": power, "stages": stages, "done": done}

    state = context.iterate("tempering", start, stage)
    if state["power"] < 1:
        return None
    particles, mixture = state["particles"], Mixture.from_plain(state["mixture"])
    return particles, refit(mixture, particles["z"], np.zeros(count), max_components)


def move(target: Target, mixture: Mixture, particles: State, power: float, most: int, rng: Generator) -> State:
    """Metropolis moves of `particles` (z, log_likelihood, step) under prior × likelihood^power, up to `most` times."""
    z, log_likelihood, step = particles["z"].copy(), particles["log_likelihood"].copy(), particles["step"]
    parts = mixture.log_parts(z)
    for count in range(most):
        jumps = rng.random(len(z)) < JUMP_SHARE
        new = mixture.crank_nicolson(z, parts, np.minimum(step * rng.lognormal(0, 0.7, len(z)), 1), rng)
        new[jumps] = mixture.sample(rng, int(jumps.sum()))
        new_parts, new_likelihood = mixture.log_parts(new), np.full(len(z), -np.inf)
        prior_rise = log_standard_normal(new) - log_standard_normal(z)
        worth = prior_rise > 2 * log_standard_normal(z) - HOPELESS  # The prior alone rules the rest out.
        new_likelihood[worth] = target.log_likelihood(new[worth])
        rise = power * (new_likelihood - log_likelihood) + prior_rise
        taken = -rng.exponential(size=len(z)) < rise - log_sum_exp(new_parts, 0) + log_sum_exp(parts, 0)
        z[taken], log_likelihood[taken], parts[:, taken] = new[taken], new_likelihood[taken], new_parts[:, taken]
        step = float(np.clip(step * np.exp(2 * (taken[~jumps].mean() - ACCEPTANCE)), 1e-6, 2))
        if count and _autocorrelation(particles["z"], z) < FORGOTTEN:
            break
    return {"z": z, "log_likelihood": log_likelihood, "step": step}


def _autocorrelation(before: Floats, after: Floats) -> float:
    before, after = before - before.mean(0), after - after.mean(0)
    return float(((before * after).sum(0) / np.sqrt((before**2).sum(0) * (after**2).sum(0) + 1e-300)).max())
