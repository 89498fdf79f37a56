"""Sequential Monte Carlo through prior × likelihood^power, as the power rises from 0 to 1 (Del Moral et al. 2006)."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from retrodict.engines.importance.adaptation import power_for, refit
from retrodict.engines.importance.mixture import Mixture
from retrodict.engines.importance.moves import first_moves, move
from retrodict.engines.importance.transport import draws_needed
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.modes import log_standard_normal
from retrodict.numerics.weights import normalised, resample
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

LEAST_MOVES, MOST_MOVES, USUAL_STAGES, MAX_STAGES, MAX_COMPONENTS = 8, 200, 40, 300, 10  # Limits on the cost.


def temper(
    target: Target, context: Context, count: int, budget: int, fold: Callable[[Floats], Floats] = np.asarray
) -> tuple[State, Mixture] | None:
    """The particles and a mixture fitted to them. None if `budget` draws do not get them to the posterior.

    `fold` takes draws of the prior to where the target is not cut away.
    """
    max_components = min(count // (2 * draws_needed(target.dimension)), MAX_COMPONENTS)
    if budget < (1 + LEAST_MOVES) * count:
        return None

    def start(rng: Generator) -> State:
        z = fold(target.prior.sample(rng, count))
        particles: State = {"z": z, "log_likelihood": target.log_likelihood(z), "moves": first_moves(), "spent": count}
        mixture, hopeless = Mixture.of_prior(z.shape[1]), not np.isfinite(particles["log_likelihood"]).any()
        return {"particles": particles, "mixture": mixture.plain(), "power": 0.0, "stages": 0, "done": hopeless}

    def stage(state: State, rng: Generator) -> State:
        z, log_likelihood, rest = state["particles"]["z"], state["particles"]["log_likelihood"], 1 - state["power"]
        rise = power_for(log_likelihood, np.isfinite(log_likelihood).sum() / 2, rest)
        power, stages = 1.0 if rise == rest else state["power"] + rise, state["stages"] + 1
        mixture = refit(Mixture.from_plain(state["mixture"]), z, rise * log_likelihood, max_components)
        index = resample(normalised(rise * log_likelihood), count, rng)
        particles = state["particles"] | {"z": z[index], "log_likelihood": log_likelihood[index]}
        affordable = (budget - particles["spent"]) // (count * max(USUAL_STAGES - stages, USUAL_STAGES // 2))
        particles = move(target, mixture, particles, power, int(np.clip(affordable, LEAST_MOVES, MOST_MOVES)), rng)
        context.progress("Tempering", stages, None)
        context.best.offer(particles["z"], particles["log_likelihood"] + log_standard_normal(particles["z"]))
        context.expect_runs(2 * count, "at least")
        done = power == 1 or stages >= MAX_STAGES or particles["spent"] + LEAST_MOVES * count > budget
        return {"particles": particles, "mixture": mixture.plain(), "power": power, "stages": stages, "done": done}

    state = context.iterate("tempering", start, stage)
    if state["power"] < 1:
        return None
    particles, mixture = state["particles"], Mixture.from_plain(state["mixture"])
    return particles, refit(mixture, particles["z"], np.zeros(count), max_components)
