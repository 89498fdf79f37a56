"""Sequential Monte Carlo through prior × likelihood^power, as the power rises to 1 (Del Moral et al. 2006)."""

import numpy as np
from numpy.random import Generator

from retrodict.engines.population.moves import Mover
from retrodict.language.arrays import Floats
from retrodict.numerics.modes import log_standard_normal
from retrodict.numerics.weights import normalised, power_for, resample
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

MOVES_PER_ROUND, USUAL_STAGES, MAX_STAGES = 6, 40, 300
FORGOTTEN = 0.5
"""The correlation with where they started below which particles count as having moved."""
_NUM_KEPT = 4  # States that the clusters are fitted to.


def temper(mover: Mover, context: Context, z: Floats, power: float, budget: int) -> State | None:
    """From `z`, at that power. None if `budget` draws do not get the population to the posterior."""
    count = len(z)
    if budget < (1 + MOVES_PER_ROUND) * count:
        return None

    def mixed(population: State, power: float, most: int, rng: Generator) -> State:
        before = population["z"]
        for _ in range(max(most // MOVES_PER_ROUND, 1)):
            population = mover.moved(mover.refitted(population, power, _NUM_KEPT, rng), power, MOVES_PER_ROUND, rng)
            if _autocorrelation(before, population["z"]) < FORGOTTEN:
                break
        return population

    def start(rng: Generator) -> State:
        population = mover.population(z, mover.target.log_likelihood(z))
        is_hopeless = not np.isfinite(population["log_likelihood"]).any()
        if power and not is_hopeless:
            population = mixed(_resampled(population, 1e-300, rng), power, budget // (4 * count), rng)
        return {"population": population, "power": power, "stages": 0, "done": is_hopeless}

    def stage(state: State, rng: Generator) -> State:
        population, rest, stages = state["population"], 1 - state["power"], state["stages"] + 1
        log_likelihood = population["log_likelihood"]
        rise = power_for(log_likelihood, np.isfinite(log_likelihood).sum() / 2, rest)
        power = 1.0 if rise == rest else state["power"] + rise
        affordable = (budget - population["spent"]) // (count * max(USUAL_STAGES - stages, USUAL_STAGES // 2))
        population = mixed(_resampled(population, rise, rng), power, affordable, rng)
        context.progress("Tempering", stages, None)
        context.best.offer(population["z"], population["log_likelihood"] + log_standard_normal(population["z"]))
        context.expect_runs(2 * count, "at least")
        done = power == 1 or stages >= MAX_STAGES or population["spent"] + MOVES_PER_ROUND * count > budget
        return {"population": population, "power": power, "stages": stages, "done": done}

    state = context.iterate("tempering", start, stage)
    return state["population"] if state["power"] == 1 else None


def _resampled(population: State, rise: float, rng: Generator) -> State:
    """Copies of one particle mostly stay in one half."""
    index = np.sort(resample(normalised(rise * population["log_likelihood"]), len(population["z"]), rng))
    return population | {name: population[name][index] for name in ("z", "log_likelihood")}


def _autocorrelation(before: Floats, after: Floats) -> float:
    before, after = before - before.mean(0), after - after.mean(0)
    return float(((before * after).sum(0) / np.sqrt((before**2).sum(0) * (after**2).sum(0) + 1e-300)).max())
