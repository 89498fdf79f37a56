"""Metropolis within Gibbs for a model that can redraw all of its latent axes itself, such as a shallow network.

The model's sweep and Metropolis steps on the parameters take turns, in many chains at once. That needs no gradient and
nothing compiled. The draws are given up, for those of nuts, if either kind of move is seldom taken.
"""

import math
from functools import partial

import numpy as np
from numpy.random import Generator

from retrodict.engines.mcmc.diagnostics import WATCHED_ESS, assess
from retrodict.engines.mcmc.metropolis import parameter_step
from retrodict.engines.mcmc.proposals import Warped
from retrodict.inference.engine import Draws
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.linalg import cholesky
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

NUM_CHAINS, NUM_STARTS = 24, 4
"""Chains with the same start are joined end to end, so R-hat compares the starts (Margossian et al. 2024)."""
LEAST_ACCEPTANCE, LEAST_RENEWAL = 0.25, 0.25
_WINDOWS, _STRIDE = (4, 8), 10  # In turns.
_REACHES = (1.0, 0.5, 1.0)  # Of a turn's Metropolis steps. The short one crosses where the proposal is too thin.
_FIRST_DRAWS, _MOST_DRAWS = 2 * WATCHED_ESS, 15 * WATCHED_ESS


def sample_latent(target: Target, context: Context) -> Draws | None:
    """Converged draws, or None."""
    with np.errstate(all="ignore"):
        state = context.once("starts", partial(_first_state, target))
        context.best.offer_unscored(state["last"].mean(axis=0))
        for window, length in enumerate(_WINDOWS):
            context.progress("Warming up", window, len(_WINDOWS))
            state = context.once(f"window {window}", partial(_advance, target, context, state, length))
            seen = np.concatenate(state["z"][:, length // 4 :, : target.prior.dimension])
            state = state | {"proposal": list(Warped.fitted(seen))}
            if state["renewal"] < LEAST_RENEWAL or not all(np.isfinite(part).all() for part in state["proposal"]):
                return None
        return _sampled(target, context, state)


def _first_state(target: Target, rng: Generator) -> State:
    assert target.latent
    starts, covariance = target.latent.starts(NUM_STARTS, rng)
    proposal = Warped.about(starts[:, : target.prior.dimension].mean(axis=0), cholesky(covariance))
    return {"last": starts.repeat(NUM_CHAINS // NUM_STARTS, axis=0), "proposal": list(proposal)}


def _sampled(target: Target, context: Context, state: State) -> Draws | None:
    """Longer and longer chains, until they have mixed."""
    runs, done, goal = list[Floats](), 0, math.ceil(_FIRST_DRAWS / NUM_CHAINS)
    most = max(_MOST_DRAWS, 2 * context.ess) // NUM_CHAINS
    while done < most:
        while done < goal:
            context.progress("Sampling", done, goal)
            context.forecast.expect(done, goal - done, "at least", unit="transitions")
            count = int(np.clip(goal - done, _STRIDE // 2, _STRIDE))
            state = context.once(f"draws {done}", partial(_advance, target, context, state, count))
            if state["acceptance"] < LEAST_ACCEPTANCE:
                return None
            runs.append(state["z"])
            done += count
        z = np.concatenate(runs, axis=1).reshape(NUM_STARTS, -1, target.dimension)
        found = assess(target, z, context.ess, lambda z: {}, context.rng("assess", done))
        if not found.growth:
            details = {"num_chains": NUM_CHAINS, "num_transitions": done * NUM_CHAINS}
            return found.draws(details | {key: state[key] for key in ("acceptance", "renewal")})
        if done * found.growth > 2 * most:
            break
        goal = min(math.ceil(done * min(1.15 * found.growth, 2.5)), most)
    return None


def _advance(target: Target, context: Context, state: State, count: int, rng: Generator) -> State:
    """`z` is (chain, turn, axis). `renewal` is the share of the swept axes that a sweep changes."""
    assert target.latent and target.latent.sweep
    proposal, z = Warped(*state["proposal"]), state["last"]
    swept = slice(target.prior.dimension + target.latent.num_whitened, None)
    draws, renewed, taken = [], [], []
    for _ in range(count):
        before, z = z, target.latent.sweep(z, rng)
        renewed.append((z != before)[:, swept])
        log_likelihood = target.log_likelihood(z)
        for reach in _REACHES:
            z, log_likelihood, is_taken = parameter_step(target, z, log_likelihood, proposal, reach, rng)
            if reach == 1:
                taken.append(is_taken)
        draws.append(z)
    context.tally["runs"] += count * len(z) * (1 + len(_REACHES))
    rates = {"acceptance": float(np.mean(taken)), "renewal": float(np.mean(renewed))}
    return state | rates | {"z": np.stack(draws, axis=1), "last": z}
