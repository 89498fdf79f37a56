"""Importance sampling from a proposal that is refitted until it serves, and then held fixed."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from retrodict.core.context import Context
from retrodict.core.plain import State
from retrodict.core.target import Target
from retrodict.engines.modes.effort import affordable, runs_left
from retrodict.engines.modes.surface import log_standard_normal
from retrodict.engines.smc.learning import power_for, refit
from retrodict.engines.smc.mixture import Mixture
from retrodict.engines.smc.outcome import Outcome
from retrodict.engines.smc.shape import draws_needed
from retrodict.engines.weights import (
    PARETO_K_LIMIT,
    effective_size,
    least_effective_size,
    log_sum_exp,
    normalised,
    pareto_k,
    resample,
)
from retrodict.language.arrays import Floats

MAX_REFITS = 30
MAX_SHAPES = 32
LEAST_EFFICIENCY = 0.02
"""Below this share of effective draws, the weights are too wild to judge their own error."""


def log_posterior(target: Target, z: Floats, ceiling: float = np.inf) -> Floats:
    """Draws that the prior alone puts far below `ceiling`, a log likelihood that none exceeds, are not run."""
    total = log_standard_normal(z)
    worth = total > -ceiling
    total[~worth] = -np.inf
    total[worth] += target.log_likelihood(z[worth])
    return total


@dataclass(frozen=True, kw_only=True)
class ImportanceSampler:
    target: Target
    context: Context
    goal: int
    """The effective size to aim for."""
    budget: int
    """The most draws to weigh."""

    def run(self, mixture: Mixture) -> tuple[Outcome, Mixture]:
        """Only the draws of the last proposal count, since a proposal flatters the draws that it was fitted to."""

        def start(rng: Generator) -> State:
            return self._afresh(mixture) | {"spent": 0, "history": [], "depth": np.inf, "best": None}

        state = self.context.iterate("importance", start, self._step)
        return Outcome(**state["outcome"]), Mixture.from_plain(state["mixture"])

    def _afresh(self, mixture: Mixture) -> State:
        needed = draws_needed(self.target.dimension) * min(len(mixture.shapes) + 1, MAX_SHAPES)
        return {
            "mixture": mixture.plain(),
            "z": np.empty((0, self.target.dimension)),
            "log_weights": np.empty(0),
            "next": int(min(max(affordable(self.target, 0.1, 500, 1500), 6 * needed), 40_000)),
        }

    def _step(self, state: State, rng: Generator) -> State:
        mixture = Mixture.from_plain(state["mixture"])
        room = min(self.budget - state["spent"], runs_left(self.context))
        state = state | self._draw(state, mixture, rng, max(min(state["next"], room), 1))
        z, log_weights, room = state["z"], state["log_weights"], room - state["next"]
        if not np.isfinite(log_weights).any():
            return self._finish(state, rng)
        size, k = least_effective_size(z, normalised(log_weights)), pareto_k(log_weights)
        self.context.progress("Sampling", min(size, self.goal), self.goal)
        efficiency, history = size / len(z), state["history"]
        sound = k < PARETO_K_LIMIT and efficiency > LEAST_EFFICIENCY
        stalled = len(history) >= MAX_REFITS or (len(history) >= 8 and max(history[-5:]) < 1.2 * max(history[:-5]))
        if room <= 0 or (sound and size >= self.goal):
            return self._finish(state, rng)
        lacking = (self.goal - size) / efficiency
        good = efficiency > 0.55 or (efficiency > 0.3 and k < 0.5) or lacking < 2.5 * self.goal
        if (sound and (good or stalled)) or room < 2 * self.goal:
            return state | {"next": int(np.clip(1.1 * lacking, 200, max(3 * len(z), 3 * self.goal)))}
        if stalled and (len(history) >= MAX_REFITS or max(history[-5:]) < 5 * LEAST_EFFICIENCY):
            return self._finish(state, rng)
        usable = np.isfinite(log_weights).sum()
        power = power_for(log_weights, min(0.15 * len(z), 0.5 * usable))
        mixture = refit(mixture, z, normalised(power * log_weights), MAX_SHAPES if history else 0)
        return state | self._afresh(mixture) | {"history": [*history, effective_size(log_weights) / len(z)]}

    def _draw(self, state: State, mixture: Mixture, rng: Generator, count: int) -> State:
        z = mixture.sample(rng, count)
        # Far out in the halo a model is slow or fails, and the prior alone shows that such draws weigh nothing.
        depth = max(-log_standard_normal(shape.centre) for shape in mixture.shapes) + 60 + 2 * z.shape[1]
        log_weights = log_posterior(self.target, z, 1.5 * depth) - mixture.log_density(z)
        return {
            "z": np.concatenate([state["z"], z]),
            "log_weights": np.concatenate([state["log_weights"], log_weights]),
            "spent": state["spent"] + count,
        }

    def _finish(self, state: State, rng: Generator) -> State:
        outcome = _weigh(state["z"], state["log_weights"], self.context.ess, rng)
        outcome.details.update(refits=len(state["history"]), proposal_parts=len(state["mixture"]["shapes"]))
        return {"done": True, "mixture": state["mixture"], "outcome": dict(vars(outcome))}


def _weigh(z: Floats, log_weights: Floats, wanted: int, rng: Generator) -> Outcome:
    if not np.isfinite(log_weights).any():
        return Outcome(z=z[:0], ess=0.0, fault="no draw had any weight", details={})
    weights, k = normalised(log_weights), pareto_k(log_weights)
    kish = effective_size(log_weights)
    # With this many, rounding the weights to whole counts loses little.
    index = resample(weights, int(max(min(2.5 * kish, 8 * wanted), min(wanted, 1000))), rng)
    ess = least_effective_size(z, np.bincount(index, minlength=len(z)) / len(index))
    fault = None
    if k >= PARETO_K_LIMIT:
        fault = f"a few draws carry most of the weight (Pareto k is {k:.2f}, not under {PARETO_K_LIMIT})"
    elif ess < max(wanted, LEAST_EFFICIENCY * len(z) / 2):
        fault = f"{len(z):,} weighted draws are worth only {ess:,.0f} independent ones"
    return Outcome(
        z=z[index],
        ess=ess,
        fault=fault,
        log_evidence=float(log_sum_exp(log_weights) - np.log(len(z))),
        log_evidence_error=float(np.sqrt(max(1 / kish - 1 / len(z), 0.0))),
        details={"sampler": "importance", "pareto_k": k if np.isfinite(k) else None},
    )
