"""Carry particles from the prior to the posterior by raising the likelihood's power (Del Moral et al. 2006)."""

import numpy as np
from numpy.random import Generator

from retrodict.engines.importance.learning import power_for, refit
from retrodict.engines.importance.mixture import Mixture
from retrodict.engines.importance.moves import move
from retrodict.engines.importance.shape import draws_needed
from retrodict.inference.target import Target
from retrodict.numerics.weights import normalised, resample
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

MOVES_PER_STAGE = 8
MAX_STAGES = 200
MAX_SHAPES = 10


def temper(target: Target, context: Context, count: int, budget: int) -> tuple[State, Mixture] | None:
    """The particles and a mixture fitted to them. None if `budget` draws do not get them to the posterior."""
    max_shapes = min(count // (2 * draws_needed(target.dimension)), MAX_SHAPES)
    max_stages = min((budget - count) // (MOVES_PER_STAGE * count), MAX_STAGES)
    if max_stages < 1:
        return None

    def start(rng: Generator) -> State:
        z = target.prior.sample(rng, count)
        swarm: State = {"z": z, "log_likelihood": target.log_likelihood(z), "step": 1.0}
        mixture, hopeless = Mixture.of_prior(z.shape[1]), not np.isfinite(swarm["log_likelihood"]).any()
        return {"swarm": swarm, "mixture": mixture.plain(), "power": 0.0, "stages": 0, "done": hopeless}

    def stage(state: State, rng: Generator) -> State:
        z, log_likelihood, rest = state["swarm"]["z"], state["swarm"]["log_likelihood"], 1 - state["power"]
        rise = power_for(log_likelihood, np.isfinite(log_likelihood).sum() / 2, rest)
        power, stages = 1.0 if rise == rest else state["power"] + rise, state["stages"] + 1
        mixture = refit(Mixture.from_plain(state["mixture"]), z, rise * log_likelihood, max_shapes)
        index = resample(normalised(rise * log_likelihood), count, rng)
        swarm = state["swarm"] | {"z": z[index], "log_likelihood": log_likelihood[index]}
        swarm = move(target, mixture, swarm, power, MOVES_PER_STAGE, rng)
        context.progress("Tempering", stages, None)
        done = power == 1 or stages >= max_stages
        return {"swarm": swarm, "mixture": mixture.plain(), "power": power, "stages": stages, "done": done}

    state = context.iterate("tempering", start, stage)
    if state["power"] < 1:
        return None
    return state["swarm"], refit(Mixture.from_plain(state["mixture"]), state["swarm"]["z"], np.zeros(count), max_shapes)
