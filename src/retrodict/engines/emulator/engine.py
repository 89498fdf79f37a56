"""The engine for models that are costly to run."""

from dataclasses import dataclass, replace

import numpy as np

from retrodict.engines.emulator.active_learning import ActiveLearning
from retrodict.engines.emulator.training_set import TrainingSet
from retrodict.engines.importance.engine import Smc
from retrodict.errors import Finding, ProblemError
from retrodict.inference.engine import Draws, only_nuts
from retrodict.inference.target import Target
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State
from retrodict.runtime.threads import one_blas_thread
from retrodict.surrogate.emulation import MAX_PARAMETERS
from retrodict.surrogate.interpolant import succeeded
from retrodict.surrogate.sentinels import sentinel_findings

RUNS_PER_PARAMETER, LEAST_BUDGET, MOST_BUDGET = 128, 400, 640  # Without max_runs, so that a rough model ends.

_FAULTS = {
    "search": "it was still looking for the best fit. Narrower priors, or a `start` for each, shorten the search.",
    "modes": "a second region that may fit as well had not been ruled in or out. Narrower priors can exclude it.",
    "open": "its runs had not ruled out another mode elsewhere in the priors. Narrow the priors, above all of periods "
    'and positions, or use the engine "smc" if the model is cheap enough.',
    "border": "failed runs border the posterior, and where exactly was not settled. Mend the model there, or state "
    "the limit with `require`.",
    "emulator": "fresh runs had not confirmed it. If more runs do not help, the outputs are rough or noisy: "
    'tighten the model\'s tolerances, or use the engine "smc".',
}


@dataclass(frozen=True, kw_only=True)
class Emulator:
    """Learn the model's outputs from few runs, placed where they matter, and confirm the result with fresh runs.

    For smooth models of up to 15 parameters that take more than a moment to run. Parameters of the noise cost no runs.
    """

    def refuses(self, target: Target) -> str | None:
        if len(target.model_axes) > MAX_PARAMETERS:
            return (
                f"The emulator serves up to {MAX_PARAMETERS} unknowns of the model, but this one has "
                f'{len(target.model_axes)}. Fix some in [define], or use the engine "smc" or "nuts".'
            )
        return only_nuts("emulator") if target.latent else None

    def run(self, target: Target, context: Context) -> Draws:
        size = len(target.model_axes)
        if target.runs and target.runs.is_closed:  # It is an emulator already, and judges itself.
            return Smc().run(target, context)
        if not size:
            return _with_one_run(target, context)
        usual = int(np.clip(RUNS_PER_PARAMETER * (size + 1), LEAST_BUDGET, MOST_BUDGET))
        left = context.once("budget", lambda _: {"runs": context.runs_left})["runs"]
        loop = ActiveLearning(target, context, left if context.max_runs else usual)
        with one_blas_thread():
            state = context.iterate("campaign", loop.start, loop.step)
        runs = TrainingSet(**state["runs"])
        draws = _posterior(target, state, runs) if "draws" in state else _prior(loop, runs)
        return replace(draws, record=runs.record(target))


def _posterior(target: Target, state: State, runs: TrainingSet) -> Draws:
    emulation, draws, fault = runs.emulation(target), Draws(**state["draws"]), state["fault"]
    assert emulation
    error = float(np.hypot(*state["errors"].values()))
    faults = list(draws.faults)
    if fault:
        faults.append(
            f"The emulator stopped at its budget of {runs.num_made} runs, when {_FAULTS[fault]} The numbers are the "
            "best so far, widened by its error. Raise max_runs in [engine] and fit again: stored runs are reused."
        )
    has_evidence = not fault and draws.log_evidence_error is not None
    return replace(
        draws,
        faults=faults,
        margin=np.inf if target.start else 0.0,
        log_evidence=draws.log_evidence if has_evidence else None,
        log_evidence_error=float(np.hypot(draws.log_evidence_error or 0, error)) if has_evidence else None,
        target=emulation.as_target(state["share"]),
        findings=[Finding(**finding) for finding in state["findings"]]
        + sentinel_findings(target, runs.z, emulation.sentinels),
        details={
            "emulator_error": error,
            "error_at_fresh_runs": state["confirmed"] if np.isfinite(state["confirmed"]) else None,
            "num_batches": int(runs.batch.max()) + 1,
            "num_reused_runs": len(runs.z) - runs.num_made,
        }
        | ({"stopped_early": True} if fault and state.get("is_hopeless") else {}),
    )


def _prior(loop: ActiveLearning, runs: TrainingSet) -> Draws:
    """For a budget too small to learn anything from."""
    target, context = loop.target, loop.context
    usable = runs.predictions[succeeded(runs.predictions)]
    if len(runs.z) and (not len(usable) or runs.num_made < loop.budget):
        raise ProblemError(
            f"Of {len(runs.z)} runs spread over the priors, {len(usable)} gave numbers, too few to learn from. Check "
            "the model with `retrodict check`, then narrow the priors or give each parameter a `start`."
        )
    only = usable[0] if len(usable) else np.full(target.likelihood.num_terms, np.nan)
    message = "max_runs leaves too few runs to learn from, so these draws are the prior's. Raise it to 50 or more."
    z = target.prior.sample(context.rng("prior"), context.ess)
    return Draws(z=z[None], ess=context.ess, faults=[message], target=_constant(target, only))


def _with_one_run(target: Target, context: Context) -> Draws:
    """Only the noise is unknown."""
    run = context.once("run", lambda rng: {"predictions": target.predict(target.prior.sample(rng, 1))})
    twin = _constant(target, run["predictions"][0])
    return replace(Smc().run(twin, replace(context, max_runs=None)), target=twin)


def _constant(target: Target, predictions: np.ndarray) -> Target:
    return target.emulated(lambda z: np.tile(predictions, (len(z), 1)))
