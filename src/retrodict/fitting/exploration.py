"""Run engines until one converges, and again for as long as the model refines itself."""

import itertools
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from retrodict.errors import ProblemError
from retrodict.fitting.choice import Choice, automatic
from retrodict.inference.engine import Draws
from retrodict.inference.model import Prepared, Review
from retrodict.inference.target import Target
from retrodict.problem.finding import Finding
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


def explore(prepared: Prepared, asked: Choice | None, context: Context) -> Exploration:
    for number in itertools.count():
        stage, target = context.within(f"round {number}"), prepared.target
        if target.dimension and prepared.can_predict:
            choice, draws = _first_to_converge(target, asked, stage)
        else:
            choice, draws = None, _from_prior(target, stage)
        outcome = prepared.review(draws, stage.within("review"))
        if isinstance(outcome, Review):
            break
        if not context.runs_left:
            message = "The model must be solved more finely, but max_runs is spent. Raise it, or remove it."
            outcome = Review(findings=[Finding("not_converged", message)])
            break
        prepared = outcome
    assert isinstance(outcome, Review)
    return Exploration(prepared, choice, draws, outcome)


def _from_prior(target: Target, context: Context) -> Draws:
    z = target.prior.sample(context.rng("prior"), context.ess) if target.dimension else np.zeros((context.ess, 0))
    return Draws(z=z[None], ess=context.ess, converged=True)


def _first_to_converge(target: Target, asked: Choice | None, context: Context) -> tuple[Choice, Draws]:
    """If none converges, the first is reported, as it suits the problem best."""
    first, *others = [asked] if asked else automatic(target)
    if reason := (engine := first.build()).refuses(target):
        raise ProblemError(reason)
    draws = engine.run(target, context.within(first.name))
    if draws.converged or context.max_runs or draws.has_unresolved_modes:
        return first, draws
    for choice in others:
        with suppress(ProblemError):  # It cannot serve this problem, which is no fault of the user's.
            engine = choice.build()
            if not engine.refuses(target) and (second := engine.run(target, context.within(choice.name))).converged:
                return choice, second
    return first, draws
