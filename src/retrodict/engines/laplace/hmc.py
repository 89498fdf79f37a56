"""The `hmc` engine: chains that are whitened by the Gauss-Newton Hessian, for fields and other large unknowns."""

import math
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from retrodict.engines.laplace.derivatives import Derivatives, has_gradient
from retrodict.engines.laplace.dynamics import Chains
from retrodict.engines.laplace.low_rank import LowRankNormal
from retrodict.engines.laplace.metric import fitted, mean_curvature
from retrodict.engines.laplace.search import are_apart, find_peaks
from retrodict.engines.mcmc.diagnostics import WATCHED_ESS, Assessment, field_terms, mixing
from retrodict.engines.optimise.objective import affordable
from retrodict.errors import ProblemError
from retrodict.inference.engine import Draws, num_kept, only_nuts
from retrodict.inference.target import Target, completed, reported
from retrodict.language.arrays import Floats
from retrodict.numerics.modes import NEGLIGIBLE_DENSITY
from retrodict.numerics.rows import joined, thinned
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State
from retrodict.runtime.threads import interruptible_pool, one_blas_thread

NUM_GROUPS, GROUP_SIZE = 2, 8
"""Each group of chains has a thread, and fills the lanes of its solves."""
NUM_CHAINS, NUM_JOINED = NUM_GROUPS * GROUP_SIZE, 4
"""So many short chains would each have a noisy R-hat. They are judged, and stored, joined into a few long ones."""
ACCEPTANCE, MAX_DIVERGENT, NUM_ATTEMPTS = 0.8, 0.005, 3
_WINDOWS = (6, 10, 16, 30, 50, 12)
"""Transitions of the warm-up. The metric is fitted after each but the last, which only tunes the step."""
_STRIDE, _NUM_WATCHED = 20, 10
_HESSIAN_SECONDS, _MOST_SEARCHED = 2.0, 16


@dataclass(frozen=True, kw_only=True)
class Hmc:
    """Hamiltonian Monte Carlo about a Laplace approximation of low rank. Choose it for fields; it needs an adjoint."""

    max_draws: int | None = None
    """Over all chains. By default 50 times the effective size asked for."""
    full_search: bool = False
    """Whether to search for modes as smc does, however many the unknowns. By default only a few get that search."""

    def __post_init__(self) -> None:
        if self.max_draws is not None and self.max_draws < 10 * NUM_CHAINS:
            raise ProblemError(f"[engine] max_draws is {self.max_draws}. Allow at least {10 * NUM_CHAINS}.")

    def refuses(self, target: Target) -> str | None:
        if target.latent:
            return only_nuts("hmc")
        if has_gradient(target):
            return None
        return (
            "The hmc engine needs a formula or equations with gradients and every condition, no whole-number "
            'parameter, and noise whose correlation, if any, is exponential. Leave the engine to "auto".'
        )

    def run(self, target: Target, context: Context) -> Draws:
        with one_blas_thread(), interruptible_pool(min(NUM_GROUPS, context.workers), context.stop) as pool:
            run = _Run(self, target, context, pool)
            return run.result(context.iterate("chains", run.begin, run.step))


class _Run:
    def __init__(self, options: Hmc, target: Target, context: Context, pool: Executor) -> None:
        self.target, self.context, self.pool, self.derivatives = target, context, pool, Derivatives(target)
        self.longest = (options.max_draws or 50 * max(context.ess, WATCHED_ESS)) // NUM_CHAINS
        self.most_searched = target.dimension if options.full_search else _MOST_SEARCHED
        self.most_kept = math.ceil(num_kept(target.dimension) / NUM_CHAINS)

    def begin(self, rng: Generator) -> State:
        """With an unknown noise or prior the joint mode may fit the readings exactly, so those wait for the chains."""
        prior = self.target.prior
        needed = [name for unknown in prior.unknowns.values() for name in unknown.needs]
        held = np.union1d(self.derivatives.noise_axes, prior.axes(needed)).astype(int)
        peaks, doubt = find_peaks(self.derivatives, self.context, self.most_searched, held.tolist())
        peaks = [peak for peak in peaks if peak.log_mass > peaks[0].log_mass - NEGLIGIBLE_DENSITY]
        normals = [peaks[chain * len(peaks) // NUM_CHAINS].normal for chain in range(NUM_CHAINS)]
        modes = np.array([normal.mean for normal in normals])
        offsets = np.array([normal.scaled(rng.standard_normal(prior.dimension)) for normal in normals])
        if any(are_apart(self.derivatives, peaks[0], peak) for peak in peaks[1:]):
            doubt = doubt or f"The posterior has {len(peaks)} separate modes, which chains cannot cross. Rule some out."
        if doubt:
            return {"done": True, "early": modes + offsets, "doubt": doubt}
        # Where the model bends, the approximation's draws miss the readings by far. They are drawn in until they fit.
        floor = self.target.log_likelihood(modes) - 4 * len(peaks[0].normal.sds) - 20
        for _ in range(30):
            is_poor = ~(self.target.log_likelihood(modes + offsets) > floor)
            if not is_poor.any():
                break
            offsets[is_poor] *= 0.7
        tuning = {"normal": dict(vars(peaks[0].normal)), "step": 0.2, "duration": math.pi / 2}
        return self._attempt(0) | tuning | {"z": modes + offsets, "window": 0}

    def _attempt(self, number: int) -> State:
        counts = {"attempt": number, "length": 0, "num_steps": 0, "num_divergences": 0, "spacing": 1}
        return counts | {"kept": [], "traces": [], "goal": min(self.longest, max(40, self.context.ess // NUM_CHAINS))}

    def step(self, state: State, rng: Generator) -> State:
        if state["window"] < len(_WINDOWS) and self.context.runs_left:
            self.context.progress("Warming up", state["window"], len(_WINDOWS))
            return state | self._warmed(state, rng) | {"window": state["window"] + 1}
        self.context.progress("Sampling", state["length"], state["goal"])
        self.context.forecast.expect(state["length"], state["goal"] - state["length"], "at least", unit="transitions")
        state = self._sampled(state, rng)
        return state | self._next(state)

    def _each_group(self, state: State, rng: Generator, work: Callable[[Chains, Generator], State]) -> list[State]:
        def run(z: Floats, own: Generator) -> State:
            with np.errstate(all="ignore"):
                chains = Chains(self.derivatives, LowRankNormal(**state["normal"]), z, self.context.stop)
                return work(chains, own) | {"z": chains.z}

        return list(self.pool.map(run, np.split(state["z"], NUM_GROUPS), rng.spawn(NUM_GROUPS)))

    def _warmed(self, state: State, rng: Generator) -> State:
        window, count = state["window"], _WINDOWS[state["window"]]
        spacing = math.ceil(count / self.most_kept)

        def tuned(chains: Chains, rng: Generator) -> State:
            logs, seen = [math.log(state["step"])], []
            for turn in range(count):
                chances = chains.advance(math.exp(logs[-1]), state["duration"], rng).chances
                change = (chances.mean() - ACCEPTANCE) * (1.5 if chances.mean() < 0.3 else 2 / math.sqrt(turn + 4))
                logs.append(min(logs[-1] + change, 0.5))
                if turn >= count // 4 and (count - 1 - turn) % spacing == 0:
                    seen.append(chains.z)
            return {"log_step": np.mean(logs[count // 2 :]), "seen": np.concatenate(seen)}

        groups = self._each_group(state, rng, tuned)
        z, seen = (np.concatenate([group[key] for group in groups]) for key in ("z", "seen"))
        found = {"z": z, "step": math.exp(np.mean([group["log_step"] for group in groups]))}
        if window == len(_WINDOWS) - 1:
            return found
        if window == 2 and (refinable := self.target.refinable) and refinable.is_too_coarse(seen):
            return found | {"done": True, "early": seen}
        runs = min(self.target.likelihood.num_readings, self.target.dimension)
        seconds, most = _HESSIAN_SECONDS * (1 + window), NUM_CHAINS * (1 + window // 2)
        points = thinned(seen[::-1], affordable(self.target, seconds / runs, 2, most))
        curvature = mean_curvature(self.derivatives, points, rng, self.pool.map)
        normal, widest = fitted(curvature, seen, self.target.prior.axes_without_fields)
        return found | {"normal": dict(vars(normal)), "duration": math.pi / 2 * widest}

    def _sampled(self, state: State, rng: Generator) -> State:
        first, spacing = state["length"], state["spacing"]
        count = min(_STRIDE, state["goal"] - first) if self.context.runs_left else 4
        informed = np.asarray(state["normal"]["directions"])[:_NUM_WATCHED]

        def sampled(chains: Chains, rng: Generator) -> State:
            kept, traces, num_steps, num_divergences = [], [], 0, 0
            for turn in range(first, first + count):
                made = chains.advance(state["step"], state["duration"], rng)
                num_steps, num_divergences = num_steps + made.num_steps, num_divergences + int(made.diverged.sum())
                if turn % spacing == 0:
                    kept.append(chains.z)
                traces.append(self._trace(chains, informed, rng))
            counts = {"num_steps": num_steps * GROUP_SIZE, "num_divergences": num_divergences}
            return counts | {"kept": kept, "traces": joined(traces, lambda parts: np.stack(parts, 1))}

        groups = self._each_group(state, rng, sampled)
        kept = [*state["kept"], *map(np.concatenate, zip(*(group["kept"] for group in groups), strict=True))]
        while len(kept) > 2 * self.most_kept:
            kept, spacing = kept[::2], 2 * spacing
        counts = {key: state[key] + sum(group[key] for group in groups) for key in ("num_steps", "num_divergences")}
        traces = [*state["traces"], joined(group["traces"] for group in groups)]
        z = np.concatenate([group["z"] for group in groups])
        self.context.best.offer_unscored(z[0])
        return state | counts | {"z": z, "length": first + count, "kept": kept, "spacing": spacing, "traces": traces}

    def _trace(self, chains: Chains, informed: Floats, rng: Generator) -> dict[str, Floats]:
        """What is reported, and then what is only watched, under names with a space in them."""
        z = chains.z
        watched = {f"the informed direction {i + 1}": x for i, x in enumerate(informed @ z.T)}
        watched |= field_terms(self.target, z) | {"the log likelihood": chains.log_likelihood}
        found = {
            **reported(self.target, z, completed(self.target, z, rng)),
            **{f" {name}": x for name, x in watched.items()},
        }
        return {name: np.array(x) for name, x in found.items()}

    def _traces(self, state: State) -> tuple[dict[str, Floats], dict[str, Floats]]:
        every = joined(state["traces"], lambda parts: np.concatenate(parts, 1).reshape(NUM_JOINED, -1))
        watched = {name[1:]: every.pop(name) for name in list(every) if name.startswith(" ")}
        return every, watched

    def _assessment(self, state: State) -> Assessment:
        own, watched = ({name: mixing(x) for name, x in traces.items()} for traces in self._traces(state))
        return Assessment(state["z"], None, own, watched, self.context.ess)

    def _diverges(self, state: State, length: int) -> bool:
        return bool(state["num_divergences"] > MAX_DIVERGENT * length * NUM_CHAINS)

    def _next(self, state: State) -> State:
        """Whether to go on, stop, or start again with smaller steps."""
        if not self.context.runs_left:
            return {"done": True}
        if state["attempt"] + 1 < NUM_ATTEMPTS and self._diverges(state, 2 * state["goal"]):
            return self._attempt(state["attempt"] + 1) | {"step": state["step"] * 0.7}
        if state["length"] < state["goal"]:
            return {}
        growth = self._assessment(state).growth
        is_hopeless = state["length"] * growth > 4 * self.longest and 8 * state["length"] > self.longest
        if not growth or state["length"] >= self.longest or is_hopeless:
            return {"done": True}
        return {"goal": min(math.ceil(state["length"] * min(1.04 * growth, 2)), self.longest)}

    def result(self, state: State) -> Draws:
        if "early" in state:
            faults, z = [state.get("doubt", "The mesh is too coarse.")], state["early"][None]
            return Draws(z=z, ess=1, faults=faults, alternatives=["smc"], is_provisional="doubt" not in state)
        found, length = self._assessment(state), state["length"] * NUM_CHAINS
        kept = [state["kept"][i] for i in thinned(np.arange(len(state["kept"])), self.most_kept)]
        z = np.stack(kept, 1).reshape(NUM_JOINED, -1, self.target.dimension)
        faults = []
        if self._diverges(state, 2 * state["length"]):
            faults.append(
                f"{state['num_divergences']:,} of {length:,} transitions diverged even with small steps, so part of "
                "the posterior may be missing. It has a narrow neck or a cliff. Narrow the priors that allow one."
            )
        if found.growth:
            longer = "max_draws" if self.context.runs_left else "max_runs"
            faults.append(
                f"The chains have not mixed: {found.worst()}. Narrow the priors, or raise {longer} in [engine]."
            )
        return replace(found, z=z).draws(
            reported=self._traces(state)[0],
            faults=faults,
            alternatives=["smc"],
            details={
                "num_transitions": length,
                "divergences": state["num_divergences"],
                "step_size": state["step"],
                "steps_per_draw": state["num_steps"] / length,
                "rank": len(state["normal"]["sds"]),
                "attempts": state["attempt"] + 1,
            },
        )
