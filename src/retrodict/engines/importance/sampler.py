"""Adaptive importance sampling: the proposal is refitted until it serves, and then held fixed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from retrodict.engines.importance.adaptation import FITTED_SHARE, refit
from retrodict.engines.importance.coverage import coverage_points, unreached_faults, with_lost_restored
from retrodict.engines.importance.mixture import HOPELESS, Mixture
from retrodict.engines.importance.ridges import follow_ridges, most_runs, segments
from retrodict.engines.importance.transport import draws_needed
from retrodict.engines.optimise.objective import affordable
from retrodict.engines.optimise.symmetry import Group
from retrodict.inference.engine import Draws
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.modes import Mode, log_standard_normal
from retrodict.numerics.weights import (
    PARETO_K_LIMIT,
    effective_size,
    least_effective_size,
    log_mean,
    log_mean_error,
    log_sum_exp,
    normalised,
    pareto_k,
    resample,
    resampled_size,
)
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

MAX_REFITS, MAX_COMPONENTS, MAX_BATCH = 30, 24, 24_000
PATIENCE, LEAST_PROGRESS = 6, 1.2
"""Refitting has stalled once so many refits have not raised the cover by this factor."""
MAX_RIDGE_DIMENSION = 16
"""Beyond this, a batch is too small to refit the many components along a ridge."""
POOR_COVER, GOOD_COVER, FULL_COVER = 0.02, 0.36, 0.6
"""Cover is the share of draws that is effective for the flattened posterior. Poor cover suggests a thin ridge. With
good cover a proposal is kept if the goal is then cheap to reach, and with full cover even if that takes more draws."""
HOPELESS_COVER = 5e-4  # Doubled at each refit. With less, a batch holds too few effective draws to fit anything to.
HIGH_EFFICIENCY = 0.45  # With this share of effective draws, a refit could save little more than half of the rest.
LEAST_EFFICIENCY = 0.02
"""Below this share of effective draws, the weights are too wild to judge their own error."""


def log_posterior(target: Target, z: Floats, mixture: Mixture) -> Floats:
    """Far out in the tails a model is slow or fails. Draws that the prior alone rules out are not run."""
    total = log_standard_normal(z)
    lowest = min(log_standard_normal(component.centre) for component in mixture.components)
    worth = total > 2 * lowest - HOPELESS - z.shape[1]
    total[~worth] = -np.inf
    total[worth] += target.log_likelihood(z[worth])
    return total


def flattened(log_weights: Floats, log_density: Floats, size: int) -> Floats:
    """The log weights that a proposal is fitted to: half the posterior, and half a flatter one with longer tails.

    Raising the density to a power lengthens the tails along any ridge. The gain is capped, because a funnel's
    mouth has so much room that it would otherwise take all the weight.
    """
    flattening = min((1 - 0.6 ** (2 / size)) ** 0.5, 0.5)
    typical = normalised(log_weights) @ np.where(np.isfinite(log_weights), log_density, 0)
    longer = log_weights + np.minimum(flattening * (typical - log_density), 4.0)
    return np.logaddexp(log_weights - log_sum_exp(log_weights), longer - log_sum_exp(longer))


@dataclass(frozen=True, kw_only=True)
class ImportanceSampler:
    target: Target
    context: Context
    modes: Sequence[Mode]
    group: Group
    """The proposal need cover only one of each mode's mirror images."""
    goal: int
    """The effective size to aim for."""
    budget: int
    """The most draws to weigh."""

    def run(self, mixture: Mixture, coverage: State) -> tuple[Draws, State]:
        """The draws, with any fault as a clause; and the coverage points, with any ridge's added."""
        start: State = self._afresh(mixture, 1.0) | {"spent": 0, "history": [], "coverage": coverage}
        start["original"] = start["mixture"]
        start["next"] = min(start["next"], 2 * self.goal, affordable(self.target, 2.0, self.goal, MAX_BATCH))
        state = self.context.iterate("importance", lambda rng: start, self._step)
        return Draws(**state["draws"]), state["coverage"]

    def _afresh(self, mixture: Mixture, cover: float) -> State:
        """Only the last proposal's draws count, since a proposal flatters the draws that it was fitted to."""
        needed = 2 * draws_needed(self.target.dimension) * len(mixture.components) / np.clip(cover, FITTED_SHARE, 0.8)
        return {
            "mixture": mixture.plain(),
            "z": np.empty((0, self.target.dimension)),
            "log_posterior": np.empty(0),
            "log_proposal": np.empty(0),
            "next": int(np.clip(needed, affordable(self.target, 0.1, 800, 2000), MAX_BATCH)),
        }

    def _step(self, state: State, rng: Generator) -> State:
        mixture = Mixture.from_plain(state["mixture"])
        room = min(self.budget - state["spent"], self.context.runs_left)
        self._forecast(state)
        state, room = state | self._draw(state, mixture, rng, max(min(state["next"], room), 1)), room - state["next"]
        z, log_weights, history = state["z"], _log_weights(state), state["history"]
        if room <= 0 or not np.isfinite(log_weights).any():
            return self._finish(state, mixture, rng)
        size = least_effective_size(z, normalised(log_weights))
        self.context.progress("Sampling", min(size, self.goal), self.goal)
        flat = flattened(log_weights, state["log_posterior"], z.shape[1])
        efficiency, cover, lacking = size / len(z), effective_size(flat) / len(z), (self.goal / size - 1) * len(z)
        is_sound = efficiency > LEAST_EFFICIENCY and not _faults(state, mixture, self.group)
        is_near = lacking < 2 * max(self.goal, len(z))
        is_cheap = is_near or efficiency > HIGH_EFFICIENCY or min(3 * efficiency, cover) > FULL_COVER
        is_good = is_cheap and cover > (GOOD_COVER if len(history) < PATIENCE else GOOD_COVER / 3)
        recent, earlier = history[-PATIENCE:], history[:-PATIENCE]
        is_spent = len(history) >= MAX_REFITS
        is_stalled = is_spent or (len(earlier) >= PATIENCE and max(recent) < LEAST_PROGRESS * max(earlier))
        is_kept = is_sound and (is_good or is_stalled)
        if is_kept and size >= max(0.9 * self.goal, 1.1 * self.context.ess):
            return self._finish(state, mixture, rng)
        if is_kept or (room < 2 * self.goal and efficiency > room / (4 * self.goal)):
            return state | {"next": int(np.clip(lacking, len(z) / 8, max(3 * len(z), 3 * self.goal)))}
        is_hopeless = len(history) >= 3 and max(*history, cover) < min(HOPELESS_COVER * 2 ** len(history), POOR_COVER)
        if is_spent or is_hopeless or (is_stalled and max(recent) < FITTED_SHARE):
            return self._finish(state, mixture, rng)
        state = state | {"history": [*history, cover]}
        if not history and self.modes and (changes := self._along_ridges(cover, rng)):
            return state | changes
        return state | self._refitted(state, mixture, flat)

    def _forecast(self, state: State) -> None:
        """A proposal that already has draws is being kept. A new one may yet be refitted."""
        if len(state["z"]):
            self.context.expect_runs(state["next"])
        else:
            self.context.expect_runs(max(state["next"], self.goal), "at least")

    def _refitted(self, state: State, mixture: Mixture, flat: Floats) -> State:
        *earlier, cover = state["history"]
        max_components = min(MAX_COMPONENTS, MAX_BATCH // (7 * draws_needed(self.target.dimension))) if earlier else 0
        mixture, original = refit(mixture, state["z"], flat, max_components), Mixture.from_plain(state["original"])
        if earlier:  # The first batch may say little about the evidence.
            log_evidence = log_mean(_log_weights(state)) - np.log(len(self.group))
            mixture = with_lost_restored(state["coverage"], mixture, original, log_evidence)
        # While the cover is rising fast, the next batch need not be as large as this one suggests.
        return self._afresh(mixture, 1.0 if not earlier else 3 * cover if cover > 1.5 * earlier[-1] else cover)

    def _draw(self, state: State, mixture: Mixture, rng: Generator, count: int) -> State:
        z = mixture.sample(rng, count)
        new = {
            "z": z,
            "log_posterior": log_posterior(self.target, z, mixture),
            "log_proposal": mixture.log_mirrored(z, self.group),
        }
        self.context.best.offer(z, new["log_posterior"])
        return {name: np.concatenate([state[name], x]) for name, x in new.items()} | {"spent": state["spent"] + count}

    def _along_ridges(self, cover: float, rng: Generator) -> State | None:
        if self.target.dimension > MAX_RIDGE_DIMENSION or self.target.start:
            return None
        if self.context.runs_left < 2 * most_runs(self.target):
            return None
        if not (ridges := follow_ridges(self.target, self.modes, cover < POOR_COVER)):
            return None
        apart = [mode for mode in self.modes if not any(ridge.passes(mode.z) for ridge in ridges)]
        most = MAX_BATCH // (3 * draws_needed(self.target.dimension))
        parts = [(log_sum_exp(ridge.log_mass), segments(ridge, most, rng)) for ridge in ridges]
        mixture = Mixture.of_parts(parts + [(mode.log_mass, Mixture.of_mode(mode)) for mode in apart])
        coverage = coverage_points(self.modes, ridges)
        return self._afresh(mixture, 1.0) | {"coverage": coverage, "original": mixture.plain()}

    def _finish(self, state: State, mixture: Mixture, rng: Generator) -> State:
        draws = _weigh(state["z"], _log_weights(state), self.context.ess, rng)
        draws.details.update(refits=len(state["history"]), proposal_parts=len(mixture.components))
        plain = vars(draws) | {"faults": _faults(state, mixture, self.group) or draws.faults}
        return {"done": True, "coverage": state["coverage"], "draws": plain}


def _faults(state: State, mixture: Mixture, group: Group) -> list[str]:
    if (k := pareto_k(_log_weights(state))) >= PARETO_K_LIMIT:
        return [f"a few draws carry most of the weight (Pareto k is {k:.2f}, not under {PARETO_K_LIMIT})"]

    def weigh(z: Floats, log_density: Floats) -> Floats:
        return log_density - mixture.log_mirrored(z, group)

    return unreached_faults(state["coverage"], weigh, log_mean(_log_weights(state)), num_images=len(group))


def _log_weights(state: State) -> Floats:
    return state["log_posterior"] - state["log_proposal"]


def _weigh(z: Floats, log_weights: Floats, wanted: int, rng: Generator) -> Draws:
    if not np.isfinite(log_weights).any():
        return Draws(z=z[None, :0], ess=0.0, faults=["no draw had any weight"])
    weights, k, kish = normalised(log_weights), pareto_k(log_weights), effective_size(log_weights)
    # With this many, rounding the weights to whole counts loses little.
    index = resample(weights, int(max(min(2.5 * kish, 8 * wanted), min(wanted, 1000))), rng)
    ess = resampled_size(z, index)
    short = ess < max(wanted, LEAST_EFFICIENCY * len(z) / 2)
    return Draws(
        z=z[None, index],
        ess=ess,
        faults=[f"{len(z):,} weighted draws are worth only {ess:,.0f} independent ones"] if short else [],
        log_evidence=log_mean(log_weights),
        log_evidence_error=log_mean_error(log_weights),
        details={"sampler": "importance", "pareto_k": k if np.isfinite(k) else None},
    )
