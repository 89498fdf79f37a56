"""Many short Markov chains, one from each particle. They have settled once none shows where it came from."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from retrodict.engines.population.evidence import bridged
from retrodict.engines.population.leaps import leapt
from retrodict.engines.population.learning import GUIDING_CHAINS, MOVES_PER_STEP, Learner
from retrodict.engines.population.moves import Mover
from retrodict.inference.costs import draw_seconds
from retrodict.inference.engine import Draws
from retrodict.language.arrays import Floats
from retrodict.numerics.weights import LEVELS
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

MOVES_PER_ROUND, NUM_KEPT = 12, 4
"""Between refits of the proposals, at first; and the draws kept from the later part of each chain."""
MEMORY_LIMIT = 0.12
"""The most that a chain's first kept draw may be correlated with its start."""
LEAST_DRIFT = 0.06  # In sds of an indicator. A lesser one would move a median by under 3% of the mass.
NUM_ERRORS = 4.5  # By which two means may differ.
_LEAST_ROUNDS, _MOST_STATES, _NUM_FITTED = 12, 48, 8
_AFTER_DRIFT, _AFTER_OTHERS = 1.3, 1.12  # By which the chains lengthen before they are judged again.
_BRIDGE_DRAWS = 12  # For each chain.
SECONDS_BEFORE_FLOW = 1.0  # As `draw_seconds` reckons them.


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
        least = _LEAST_ROUNDS * (MOVES_PER_ROUND + len(self.mover.peaks)) + _BRIDGE_DRAWS
        if self.budget < least * len(self.origins):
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
        length = MOVES_PER_ROUND * max(spacing // 2, 1)
        context.expect_runs(count * length * max(_LEAST_ROUNDS - rounds, 2), "at least")
        population = self._moved(state["population"], length, rounds, rng)
        state = state | {"population": population, "rounds": rounds}
        is_spent = population["spent"] + count * (length + len(self.mover.peaks) + _BRIDGE_DRAWS) > self.budget
        if "flow" not in population and population["spent"] >= self._before_flow and not is_spent:
            starts = {"z": state["path"][0][:, :-1], "log_likelihood": state["path"][0][:, -1]}
            state |= {"population": self._learner.started(population, starts, rng)}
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

    def _moved(self, population: State, length: int, rounds: int, rng: Generator) -> State:
        """Once there is a flow it makes most of the moves. The others can still go where it does not."""
        turns = len(self.mover.charts) * (2 if rounds <= _NUM_FITTED else 1)
        for peaks in self.mover.peaks:
            population = leapt(self.mover.target, population, peaks, rng)
        if "flow" in population:
            num_steps = 3 * length // 4 // MOVES_PER_STEP
            for _ in range(num_steps):
                population = self._learner.stepped(population, rng)
            length, turns = length - num_steps * MOVES_PER_STEP, 1
        return self.mover.moved(self.mover.refitted(population, 1.0, _NUM_FITTED, rng, turns), 1.0, length, rng)

    @property
    def _before_flow(self) -> float:
        """The draws after which a flow is worth its training."""
        return SECONDS_BEFORE_FLOW / draw_seconds(self.mover.target)

    @property
    def _learner(self) -> Learner:
        return Learner(self.mover.target, self.mover.charts[self.mover.flat], self.context.workers)

    def _draws(self, population: State, verdict: "_Verdict", rng: Generator) -> Draws:
        z = np.concatenate(rng.permutation(verdict.kept.swapaxes(0, 1)))[:, :-1]
        log_evidence, error = bridged(self.mover, population, _BRIDGE_DRAWS, rng)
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
    for is_own in [*(origins == origin for origin in np.unique(origins)), np.arange(count) < GUIDING_CHAINS * count]:
        own, others = means[is_own], means[~is_own]
        # A few chains see a tail too seldom for their own spread to tell their error.
        errors = np.sqrt(np.maximum(own.var(0), others.var(0)) / len(own) + others.var(0) / len(others))
        if (np.abs(own.mean(0) - others.mean(0)) > NUM_ERRORS * errors + 1e-9).any():
            return _Verdict(kept, ess, memory, ["chains that started in different ways still disagree"])
    # Chains that mix well within what is known may still be spreading along a ridge, all together.
    change = mean_over(slice(3 * last // 4 + 1, None)) - mean_over(slice(last // 3, 7 * last // 12 + 1))
    if (np.abs(change.mean(0)) > np.maximum(NUM_ERRORS * change.std(0) / count**0.5, LEAST_DRIFT)).any():
        return _Verdict(kept, ess, memory, ["the particles are still drifting"], drifts=True)
    faults = [] if ess >= wanted else [f"the particles' paths are worth only {ess:,.0f} independent draws"]
    return _Verdict(kept, ess, memory, faults)
