"""The `nuts` engine: warm up, sample until everything has mixed, and start again with more care if that fails."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from retrodict.engines.mcmc.diagnostics import MAX_KEPT_ENTRIES, WATCHED_ESS, Assessment, assess
from retrodict.engines.nuts.centring import GaussianFactor
from retrodict.engines.nuts.chains import Chains
from retrodict.engines.nuts.kernel import MAX_DEPTH
from retrodict.engines.nuts.metric import Metric
from retrodict.engines.nuts.starts import ChainStarts, find_start
from retrodict.engines.nuts.warm_up import FIRST_STEP, Window, schedule, tuning_of, warm_up
from retrodict.errors import ProblemError
from retrodict.inference.engine import Draws
from retrodict.inference.target import Target
from retrodict.numerics.rows import joined
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State
from retrodict.runtime.threads import interruptible_pool, one_blas_thread

MAX_CHAINS = 64
MAX_DIVERGENT, MAX_DIVERGENT_LATENT = 0.001, 0.004
"""The share of transitions that may diverge in a converged fit. Among weights each takes far more steps."""
NUM_ATTEMPTS = 3  # After divergences, each aims at a quarter of the last one's rejections.
ACCEPTANCE = 0.85  # A little more cautious than Stan's 0.8, for fewer divergences.
_STRIDE = 100
"""Transitions of each chain between checkpoints."""


@dataclass(frozen=True, kw_only=True)
class Nuts:
    """The No-U-Turn sampler (Hoffman and Gelman, 2014). Choose it for many parameters; it needs gradients."""

    num_chains: int = 4
    max_draws: int | None = None
    """Over all chains. By default 50 times the effective size asked for."""

    def __post_init__(self) -> None:
        if not 2 <= self.num_chains <= MAX_CHAINS:
            raise ProblemError(f"[engine] num_chains is {self.num_chains}. Choose from 2 to {MAX_CHAINS}.")
        if self.max_draws is not None and self.max_draws < 10 * self.num_chains:
            raise ProblemError(f"[engine] max_draws is {self.max_draws}. Allow at least 10 for each chain.")

    def refuses(self, target: Target) -> str | None:
        other = 'Leave the engine to "auto", which then takes one that needs none.'
        if target.prior.discrete:
            return f"The nuts engine needs gradients, and a whole-number parameter has none. {other}"
        return None if target.gradient else f"The nuts engine needs gradients, and this model gives none. {other}"

    def run(self, target: Target, context: Context) -> Draws:
        start = find_start(target, self.num_chains, context)
        with one_blas_thread(), interruptible_pool(min(self.num_chains, context.workers), context.stop) as pool:
            sampler = _NutsRun(self, Chains(target, context, pool), start)
            return sampler.result(context.iterate("chains", sampler.begin, sampler.step))


class _NutsRun:
    def __init__(self, options: Nuts, chains: Chains, start: ChainStarts) -> None:
        self.chains, self.start, self.target, self.context = chains, start, chains.target, chains.context
        self.latent = self.target.latent
        needed = min(self.context.ess, WATCHED_ESS) if self.latent else self.context.ess
        most = options.max_draws or 50 * max(needed, WATCHED_ESS)
        self.longest = max(10, min(most, MAX_KEPT_ENTRIES // self.target.dimension) // options.num_chains)
        first = (3 if self.latent and not chains.move else 2) * needed
        self.first_length = min(max(100, math.ceil(first / options.num_chains)), self.longest)
        self._is_centred = bool(chains.centring.members and start.modes)
        self._assessed: dict[tuple[int, int], Assessment] = {}

    def begin(self, rng: Generator) -> State:
        centring, positions, metric = self.chains.centring, self.start.positions, self.start.metric
        factor = centring.blank()
        if self._is_centred:
            mode = self.start.modes[0]
            factor = centring.at_mode(mode.z, np.sum(np.linalg.inv(mode.root) ** 2, axis=0))
            positions, sds = centring.from_z(positions, factor), np.linalg.norm(mode.root, axis=1)
            metric = Metric.diagonal(np.where(factor.precision > 0, 1, sds), len(metric.factor))
        return self._attempt(0, self.latent.acceptance if self.latent else ACCEPTANCE) | {
            "positions": positions,
            "metric": list(metric),
            "centring": list(factor),
            "log_step": np.log(FIRST_STEP),
            "by_differences": False,
        }

    def _attempt(self, number: int, acceptance: float) -> State:
        counts = {"window": 0, "length": 0, "num_leapfrogs": 0, "num_divergences": 0, "depth": MAX_DEPTH}
        return counts | {
            "attempt": number,
            "acceptance": acceptance,
            "draws": [],
            "stats": [],
            "goal": self.first_length,
        }

    def step(self, state: State, rng: Generator) -> State:
        windows = schedule(self.chains, state["attempt"], self._is_centred)
        self._forecast(state, windows[state["window"] :])
        if state["window"] < len(windows) and self.context.runs_left:
            self.context.progress("Warming up", state["window"], len(windows))
            changes = warm_up(state, windows[state["window"]], self.chains, rng)
            if not (changes["has_gradients"] or state["by_differences"] or self.latent):
                return self.begin(rng) | {"by_differences": True}
            return state | changes | {"window": state["window"] + 1}
        self.context.progress("Sampling", state["length"], state["goal"])
        state = self._sampled(state, rng)
        return state | self._next(state)

    def _forecast(self, state: State, windows: list[Window]) -> None:
        """Until the metric is learnt, the cost of a transition says little about that of later ones."""
        if self.context.max_runs or any(window.learns != "step" for window in windows):
            self.context.forecast.forget()
            return
        left = sum(window.length for window in windows) + state["goal"] - state["length"]
        self.context.forecast.expect(self.chains.num_transitions, left, unit="transitions")

    def _sampled(self, state: State, rng: Generator) -> State:
        count = min(_STRIDE, state["goal"] - state["length"]) if self.context.runs_left else 10
        tuning = tuning_of(state, self.chains, state["depth"])
        trace = self.chains.advance(state, tuning, np.zeros(count), rng)
        return state | {
            "positions": trace.positions[:, -1],
            "draws": [*state["draws"], trace.positions],
            "stats": [*state["stats"], {"diverging": trace.diverged, "n_steps": trace.num_leapfrogs.astype(int)}],
            "length": state["length"] + count,
            "num_leapfrogs": state["num_leapfrogs"] + int(trace.num_leapfrogs.sum()),
            "num_divergences": state["num_divergences"] + int(trace.diverged.sum()),
        }

    def _next(self, state: State) -> State:
        """Whether to go on, stop, or start again with smaller steps."""
        if not (self.context.runs_left and state.get("has_gradients", True)):
            return {"done": True}
        may_retry = state["attempt"] + 1 < NUM_ATTEMPTS
        if may_retry and self._diverges(state, state["goal"]):
            return self._attempt(state["attempt"] + 1, 1 - (1 - state["acceptance"]) / 4)
        if state["length"] < state["goal"]:
            return {}
        growth = self._assessment(state).growth
        if not growth or state["length"] >= self.longest or self._diverges(state, 3 * state["length"]):
            return {"done": True}
        if state["length"] * growth > 3 * self.longest and state["length"] >= 2 * self.first_length:
            return self._attempt(1, state["acceptance"]) if state["attempt"] == 0 else {"done": True}
        return {"goal": min(math.ceil(state["length"] * min(1.08 * growth, 3)), self.longest)}

    def _diverges(self, state: State, length: int) -> bool:
        share = MAX_DIVERGENT_LATENT if self.latent else MAX_DIVERGENT
        return bool(state["num_divergences"] > share * length * len(state["positions"]))

    def _assessment(self, state: State) -> Assessment:
        key = (state["attempt"], state["length"])
        if key not in self._assessed:
            self._assessed = {}
            z = self.chains.centring.to_z(np.concatenate(state["draws"], axis=1), GaussianFactor(*state["centring"]))[0]
            rng = self.context.rng(f"assessment {state['attempt']}", state["length"])
            self._assessed[key] = assess(self.target, z, self.context.ess, self.start.memberships, rng)
        return self._assessed[key]

    def result(self, state: State) -> Draws:
        found = self._assessment(state)
        num_transitions = state["length"] * len(state["positions"])
        stats = joined(state["stats"], np.hstack) | {"step_size": np.full((1, 1), math.exp(state["log_step"]))}
        shape, num_gibbs = (len(found.z), state["length"]), found.z.shape[1] // state["length"]
        return found.draws(
            record={"sample_stats": {k: np.broadcast_to(x, shape).repeat(num_gibbs, 1) for k, x in stats.items()}},
            alternatives=["smc"],
            faults=self._faults(state, found),
            gradient=self.target.gradient,
            details={
                "num_chains": len(state["positions"]),
                "num_transitions": num_transitions,
                "divergences": state["num_divergences"],
                "step_size": math.exp(state["log_step"]),
                "steps_per_draw": state["num_leapfrogs"] / num_transitions,
                "attempts": state["attempt"] + 1,
            },
        )

    def _faults(self, state: State, found: Assessment) -> list[str]:
        other = f", or {self.latent.remedy}" if self.latent else ""
        if not state.get("has_gradients", True):
            return [
                "The model's gradient is not a number where the posterior lies, as happens for sqrt(0), or in the "
                f"unused branch of a where(...). Keep such arguments away from their limits{other}."
            ]
        faults = self.start.unvisited(found.z)
        if self._diverges(state, state["length"]):
            faults.append(
                f"{state['num_divergences']:,} of {state['length'] * len(state['positions']):,} transitions diverged "
                "even with small steps, so part of the posterior may be missing. It has a narrow neck or a cliff, or "
                f"the model fails at its edge. Rule such values out with priors or `require`{other}."
            )
        if found.growth:
            needed = math.ceil(max(state["length"] * min(found.growth, 100), self.longest)) * len(state["positions"])
            longer = f"set max_draws above {needed:,}" if self.context.runs_left else "raise max_runs"
            longer = f", or {longer} in [engine]" if needed * self.target.dimension < MAX_KEPT_ENTRIES else ""
            faults.append(
                f"The chains have not mixed: {found.worst()}. Give tighter priors to parameters that the data cannot "
                f"separate{longer}{other}."
            )
        return faults
