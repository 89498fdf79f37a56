"""Many short Markov chains, one from each particle. They have settled once none shows where it came from."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from retrodict.engines.population.moves import HOPELESS, Mover
from retrodict.inference.engine import Draws
from retrodict.language.arrays import Floats
from retrodict.numerics.modes import log_standard_normal
from retrodict.numerics.weights import LEVELS, log_sum_exp
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

MOVES_PER_ROUND, NUM_KEPT = 12, 4
"""Between refits of the proposals, at first; and the draws kept from the later part of each chain."""
MEMORY_LIMIT = 0.12
"""The most that a chain's first kept draw may be correlated with its start."""
LEAST_DRIFT = 0.06  # In sds of an indicator. A lesser one would move a median by under 3% of the mass.
NUM_ERRORS = 4.5  # By which two means may differ.
_LEAST_ROUNDS, _MOST_STATES, _NUM_FITTED = 12, 32, 8
_AFTER_DRIFT, _AFTER_OTHERS = 1.5, 1.12  # By which the chains lengthen before they are judged again.
_BRIDGE_DRAWS = 12  # For each chain.


@dataclass(frozen=True, eq=False)
class Chains:
    mover: Mover
    context: Context
    origins: np.ndarray
    """A label for each chain: the run of tempering or the mode that it started from."""
    budget: int
    """The most draws to spend."""

    def run(self, population: State) -> tuple[Draws, State] | None:
        """The draws, with any fault as a clause, and the last population. None if the budget is too small."""
        if self.budget < (_LEAST_ROUNDS * MOVES_PER_ROUND + _BRIDGE_DRAWS) * len(self.origins):
            return None
        start = {
            "population": population | {"spent": 0},
            "path": [_tracked(population)],
            "spacing": 1,
            "rounds": 0,
            "next_look": 0,
        }
        state = self.context.iterate("chains", lambda rng: start, self._round)
        return Draws(**state["draws"]), state["population"]

    def _round(self, state: State, rng: Generator) -> State:
        """The path holds the start and then evenly spaced states. Rounds lengthen with it, as less is left to learn."""
        context, count, spacing, rounds = self.context, len(self.origins), state["spacing"], state["rounds"] + 1
        length = MOVES_PER_ROUND * max(spacing // 4, 1)
        context.expect_runs(count * length * max(_LEAST_ROUNDS - rounds, 2), "at least")
        turns = len(self.mover.charts) * (2 if rounds <= _NUM_FITTED else 1)
        population = self.mover.refitted(state["population"], 1.0, _NUM_FITTED, rng, turns)
        population = self.mover.moved(population, 1.0, length, rng)
        state = state | {"population": population, "rounds": rounds}
        is_spent = population["spent"] + count * (length + _BRIDGE_DRAWS) > self.budget
        if population["spent"] < len(state["path"]) * spacing * MOVES_PER_ROUND * count and not is_spent:
            return state
        path = [*state["path"], _tracked(population)]
        spent, is_due = population["spent"], len(path) > _LEAST_ROUNDS and population["spent"] >= state["next_look"]
        if is_due or is_spent:
            verdict = _judge(path, self.origins, context.ess)
            context.progress("Running chains", min(verdict.ess, context.ess), context.ess)
            # Memory fades no faster than exponentially.
            is_hopeless = verdict.memory ** (self.budget / spent) > 2 * MEMORY_LIMIT and spacing > 2
            if not verdict.faults or is_spent or is_hopeless:
                return {"done": True, "population": population, "draws": vars(self._draws(population, verdict, rng))}
            # A drift that is looked for at every step would sooner or later be missed by chance.
            state |= {"next_look": spent * (_AFTER_DRIFT if verdict.drifts else _AFTER_OTHERS)}
        return state | ({"path": path[::2], "spacing": 2 * spacing} if len(path) > _MOST_STATES else {"path": path})

    def _draws(self, population: State, verdict: "_Verdict", rng: Generator) -> Draws:
        z = np.concatenate(rng.permutation(verdict.kept.swapaxes(0, 1)))[:, :-1]
        log_evidence, error = min(
            (_bridge(self.mover, population, i, rng) for i in range(len(self.mover.charts))), key=lambda pair: pair[1]
        )
        details = {"sampler": "chains", "moves": population["spent"] // len(self.origins)}
        return Draws(
            z=z[None],
            ess=verdict.ess,
            faults=verdict.faults,
            log_evidence=log_evidence,
            log_evidence_error=error,
            details=details,
        )


def _tracked(population: State) -> Floats:
    return np.column_stack([population["z"], population["log_likelihood"]])


class _Verdict(NamedTuple):
    kept: Floats
    """(draw, chain, axis), with the log likelihood last."""
    ess: float
    """In bulk and tails."""
    memory: float
    faults: list[str]
    drifts: bool = False


def _judge(path: list[Floats], origins: np.ndarray, wanted: int) -> _Verdict:
    """By whether each chain lies below each axis's quantiles, in units of that indicator's sd."""
    x, count, last = np.array(path), len(origins), len(path) - 1
    chosen = np.linspace(0.625 * last, last, NUM_KEPT).round().astype(int)
    kept, x = x[chosen], x[..., x[-1].std(0) > 1e-9 * np.abs(x[-1]).mean(0)]
    below = np.concatenate([x <= level for level in np.quantile(x[chosen], LEVELS, axis=(0, 1))], axis=2)
    below = below[..., below[chosen].std((0, 1)) > 0]
    centre, sd = below[chosen].mean((0, 1)), below[chosen].std((0, 1))

    def mean_over(states: slice | np.ndarray | list[int]) -> Floats:
        return (below[states].mean(0) - centre) / sd

    means, start = mean_over(chosen), mean_over([0])
    ess, start = float(min(count / means.var(0).max(initial=1e-9), count * NUM_KEPT)), start - start.mean(0)
    memory = float(((start * mean_over(chosen[:1])).mean(0) / np.maximum(start.std(0), 1)).max(initial=0))
    if memory > MEMORY_LIMIT + 4 / count**0.5:
        return _Verdict(kept, ess, memory, ["some particles are stuck where tempering left them"])
    for origin in np.unique(origins):
        own, others = means[origins == origin], means[origins != origin]
        # A few chains see a tail too seldom for their own spread to tell their error.
        errors = np.sqrt(np.maximum(own.var(0), others.var(0)) / len(own) + others.var(0) / len(others))
        if (np.abs(own.mean(0) - others.mean(0)) > NUM_ERRORS * errors + 1e-9).any():
            return _Verdict(kept, ess, memory, ["chains that started in different ways still disagree"])
    # Chains that mix well within what is known may still be spreading along a ridge, all together.
    change = mean_over(slice(3 * last // 4 + 1, None)) - mean_over(slice(last // 4, last // 2 + 1))
    if (np.abs(change.mean(0)) > np.maximum(NUM_ERRORS * change.std(0) / count**0.5, LEAST_DRIFT)).any():
        return _Verdict(kept, ess, memory, ["the particles are still drifting"], drifts=True)
    faults = [] if ess >= wanted else [f"the particles' paths are worth only {ess:,.0f} independent draws"]
    return _Verdict(kept, ess, memory, faults)


def log_weights(mover: Mover, population: State, index: int, z: Floats, log_likelihood: Floats) -> Floats:
    """(half, draw): the log posterior over each half's proposal, in one of the mover's charts."""
    chart = mover.charts[index]
    x = chart.of(z)
    return np.array(
        [log_likelihood + chart.log_prior(x) - each.log_density(x) for each in mover.proposals(population, index)]
    )


def own_log_weights(mover: Mover, population: State, index: int) -> Floats:
    """Of each particle, under the proposal that was not fitted to it."""
    both, half = (
        log_weights(mover, population, index, population["z"], population["log_likelihood"]),
        len(population["z"]) // 2,
    )
    return np.r_[both[0, :half], both[1, half:]]


def _bridge(mover: Mover, population: State, index: int, rng: Generator) -> tuple[float, float]:
    """Bridge sampling (Meng and Wong 1996): the log evidence, and its error (Frühwirth-Schnatter 2004)."""
    chart, proposals = mover.charts[index], mover.proposals(population, index)
    of_posterior, ratio = own_log_weights(mover, population, index), _BRIDGE_DRAWS // len(mover.charts)
    fresh = [each.sample(rng, ratio * len(of_posterior) // 2) for each in proposals]
    x, log_density = (
        np.concatenate(fresh),
        np.concatenate([each.log_density(own) for each, own in zip(proposals, fresh, strict=True)]),
    )
    of_fresh = chart.log_prior(x) - log_density
    z = chart.to_z(x)
    worth = np.isfinite(of_fresh) & (log_standard_normal(z) > 2 * log_standard_normal(population["z"]).min() - HOPELESS)
    of_fresh[~worth] = -np.inf
    of_fresh[worth] += mover.target.log_likelihood(z[worth])

    def log_overlaps(log_evidence: float) -> tuple[Floats, Floats]:
        shift = log_evidence + np.log(ratio)
        return -np.logaddexp(0, shift - of_fresh), -np.logaddexp(0, of_posterior - shift)

    log_evidence = float(np.median(of_posterior))
    for _ in range(100):
        first, second = log_overlaps(log_evidence)
        log_evidence += float(np.clip(log_sum_exp(first) - log_sum_exp(second), -5, 5))
    overlaps = [np.exp(each) + 1e-300 for each in log_overlaps(log_evidence)]
    return log_evidence, float(np.sqrt(sum((each / each.mean()).var() / len(each) for each in overlaps)))
