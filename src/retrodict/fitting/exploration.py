"""Run engines until one converges, and again for as long as the model refines itself."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from retrodict.engines.gibbs.engine import sample_groups
from retrodict.engines.gibbs.latent import sample_latent
from retrodict.errors import Finding, ProblemError
from retrodict.extras import NUTS_LIBRARIES, is_installed, why_missing
from retrodict.fitting.choice import Choice, automatic, latent_sweeps, separate_groups
from retrodict.inference.engine import Draws, Engine
from retrodict.inference.model import Prepared, Review
from retrodict.inference.target import Target
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State


@dataclass(frozen=True)
class Exploration:
    prepared: Prepared
    choice: Choice | None
    draws: Draws
    review: Review

    @property
    def state(self) -> State:
        return self.prepared.state | self.review.state

    @property
    def reason(self) -> str:
        """Why this engine ran, or none."""
        if self.choice:
            return self.choice.reason
        return "there are no unknowns" if self.prepared.can_predict else "the model cannot predict yet"

    def evidence(self) -> tuple[float | None, float | None]:
        """In logs, with the errors of the sampling, of the model itself, and of the mass that `require` leaves."""
        draws, prior = self.draws, self.prepared.target.prior
        if not self.prepared.has_evidence or draws.log_evidence is None:
            return None, None
        if draws.log_evidence_error is None:
            return draws.log_evidence, None
        errors = draws.log_evidence_error, self.review.log_evidence_error, prior.log_allowed_mass_error
        return draws.log_evidence, math.hypot(*errors)


def explore(prepared: Prepared, asked: Choice | None, context: Context) -> Exploration:
    number = 0
    while True:
        stage, target = context.within(f"round {number}"), prepared.target
        if target.dimension and prepared.can_predict:
            choice, draws = _first_to_converge(target, asked, stage)
        else:
            choice, draws = None, _from_prior(target, stage)
        outcome = prepared.review(draws, stage.within("review"))
        if isinstance(outcome, Prepared) and not context.runs_left:
            message = "The model must be solved more finely, but max_runs is spent. Raise it, or remove it."
            outcome = Review(findings=[Finding("not_converged", message)])
        if isinstance(outcome, Review):
            return Exploration(prepared, choice, draws, outcome)
        prepared, number = outcome, number + 1


def _from_prior(target: Target, context: Context) -> Draws:
    z = target.prior.sample(context.rng("prior"), context.ess) if target.dimension else np.zeros((context.ess, 0))
    return Draws(z=z[None], ess=context.ess)


def _first_to_converge(target: Target, asked: Choice | None, context: Context) -> tuple[Choice, Draws]:
    """If none converges, the first is reported, as it suits the problem best."""
    separate = None if asked or context.max_runs else separate_groups(target)
    if separate and (draws := sample_groups(separate[1], context.within("gibbs"))):
        return separate[0], draws
    sweeps = None if asked or context.max_runs else latent_sweeps(target)
    if sweeps and (draws := sample_latent(target, context.within("gibbs"))):
        return sweeps, draws
    others = iter([asked]) if asked else automatic(target)
    first = next(others)
    if reason := (engine := first.build()).refuses(target):
        raise ProblemError(reason if asked else reason + _missing_nuts(target))
    draws = _run(engine, target, context.within(first.name))
    failed = [first.name]
    for choice in (
        [] if draws.converged or context.max_runs or draws.has_unresolved_modes or draws.is_provisional else others
    ):
        with suppress(ProblemError):  # It cannot serve this problem, which is no fault of the user's.
            engine = choice.build()
            failed.append(choice.name)
            if not engine.refuses(target) and (second := _run(engine, target, context.within(choice.name))).converged:
                return choice, second
    return first, _with_alternative(draws, target, failed)


def _with_alternative(draws: Draws, target: Target, failed: list[str]) -> Draws:
    if draws.converged or not draws.alternatives:
        return draws
    names = (
        name for name in draws.alternatives if name not in failed and (name != "nuts" or is_installed(*NUTS_LIBRARIES))
    )
    name = next((name for name in names if not Choice(name, "", {}).build().refuses(target)), None)
    *others, last = draws.faults
    advice = f' Or set name = "{name}" in [engine].' if name else _missing_nuts(target)
    return replace(draws, faults=[*others, last + advice])


def _missing_nuts(target: Target) -> str:
    """Sentences with a leading space, if that engine could be tried but is not installed."""
    message = why_missing("The nuts engine might serve, but", *NUTS_LIBRARIES) if target.gradient else None
    return f" {message}" if message else ""


def _run(engine: Engine, target: Target, context: Context) -> Draws:
    draws = engine.run(target, context)
    context.forecast.forget()
    return draws
