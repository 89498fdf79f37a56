"""Many short Markov chains, one from each tempered particle, for where no mixture is close enough for weights."""

import numpy as np
from numpy.random import Generator

from retrodict.engines.importance.coverage import unreached_faults
from retrodict.engines.importance.mixture import Mixture
from retrodict.engines.importance.moves import move
from retrodict.engines.importance.sampler import log_posterior
from retrodict.engines.optimise.symmetry import Group
from retrodict.inference.engine import Draws
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.modes import log_standard_normal
from retrodict.numerics.weights import LEVELS, log_sum_exp
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

MOVES_PER_ROUND = 24
NUM_KEPT = 4
"""Draws from each chain, spread over the later half of its length."""
MEMORY_LIMIT = 0.12
"""The most that a chain's first kept draw may be correlated with its start."""


def run_chains(
    target: Target, context: Context, particles: State, mixture: Mixture, coverage: State, budget: int
) -> Draws | None:
    """None if `budget` draws allow no useful length. The spread between so many chains measures their error."""
    count = len(particles["z"])
    max_rounds = (budget - count) // (MOVES_PER_ROUND * count)
    if max_rounds < 2 * NUM_KEPT:
        return None

    def round_(state: State, rng: Generator) -> State:
        context.expect_runs(2 * count * max(2 * NUM_KEPT - len(state["path"]), 1) * state["spacing"], "at least")
        moved = move(target, mixture, state["particles"], 1.0, MOVES_PER_ROUND, rng)
        rounds = state["rounds"] + 1
        state = state | {"particles": moved, "rounds": rounds}
        path = state["path"] if rounds % state["spacing"] else [*state["path"], moved]
        if len(path) < 2 * NUM_KEPT:
            return state | {"path": path}
        ess, faults = _judge(particles, path[NUM_KEPT:], context.ess)
        context.progress("Running chains", min(ess, context.ess), context.ess)
        if faults and 2 * rounds <= max_rounds:
            return state | {"path": path[1::2], "spacing": 2 * state["spacing"]}
        z = np.concatenate(rng.permutation(np.stack([kept["z"] for kept in path[NUM_KEPT:]], axis=1)))
        log_weights = moved["log_likelihood"] + log_standard_normal(moved["z"]) - mixture.log_density(moved["z"])
        log_evidence, error = _bridge(target, mixture, log_weights, rng)
        log_reach = float(np.quantile(log_weights, 0.995)) - log_evidence
        draws = Draws(
            z=z[None],
            ess=ess,
            faults=faults or unreached_faults(coverage, mixture, Group.of(z.shape[1]), log_evidence, log_reach),
            log_evidence=log_evidence,
            log_evidence_error=error,
            details={"sampler": "chains", "proposal_parts": len(mixture.components)},
        )
        return {"done": True, "draws": dict(vars(draws))}

    start = {"particles": particles, "path": [], "rounds": 0, "spacing": 1}
    return Draws(**context.iterate("chains", lambda rng: start, round_)["draws"])


def _judge(start: State, kept: list[State], wanted: int) -> tuple[float, list[str]]:
    """The effective size of the kept draws in bulk and tails, and any sign that they have not settled."""
    x = np.array([np.column_stack([particles["z"], particles["log_likelihood"]]) for particles in (start, *kept)])
    x, count = x[..., x[-1].std(0) > 1e-9 * np.abs(x[-1]).mean(0)], x.shape[1]
    below = np.concatenate([x <= level for level in np.quantile(x[1:], LEVELS, axis=(0, 1))], axis=2)
    below = below[..., below[1:].std((0, 1)) > 0]
    centred = (below - below[1:].mean((0, 1))) / below[1:].std((0, 1))
    ess = float(min(count / centred[1:].mean(0).var(0).max(), count * len(kept)))
    if (centred[0] * centred[1]).mean(0).max() > MEMORY_LIMIT + 4 / count**0.5:
        return ess, ["some particles are stuck where tempering left them"]
    first, second = np.array_split(centred[-1], 2)  # They descend from independent runs of tempering.
    if np.abs(first.mean(0) - second.mean(0)).max() > 4.5 * (4 / count) ** 0.5:
        return ess, ["two independent runs still disagree"]
    if np.abs((centred[-1] - centred[1]).mean(0)).max() > 4.5 * (2 / count) ** 0.5:
        return ess, ["the particles are still drifting"]
    return ess, [] if ess >= wanted else [f"the particles' paths are worth only {ess:,.0f} independent draws"]


def _bridge(target: Target, mixture: Mixture, of_posterior: Floats, rng: Generator) -> tuple[float, float]:
    """Bridge sampling (Meng and Wong 1996): the log evidence, and its error (Frühwirth-Schnatter 2004)."""
    fresh = mixture.sample(rng, len(of_posterior))
    of_mixture = log_posterior(target, fresh, mixture) - mixture.log_density(fresh)

    def log_overlaps(log_evidence: float) -> tuple[Floats, Floats]:
        return -np.logaddexp(0, log_evidence - of_mixture), -np.logaddexp(0, of_posterior - log_evidence)

    log_evidence = float(np.median(of_posterior))
    for _ in range(100):
        first, second = log_overlaps(log_evidence)
        log_evidence += float(np.clip(log_sum_exp(first) - log_sum_exp(second), -5, 5))
    overlaps = np.exp(log_overlaps(log_evidence)) + 1e-300
    return log_evidence, float(np.sqrt((overlaps / overlaps.mean(1, keepdims=True)).var(1).sum() / len(fresh)))
