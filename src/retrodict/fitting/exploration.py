"""Run engines until one converges, and again for as long as the model refines itself."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from retrodict.core.context import Context
from retrodict.core.engine import Draws
from retrodict.core.finding import Finding
from retrodict.core.target import Review, Target
from retrodict.errors import ProblemError
from retrodict.fitting.choice import Choice, automatic


@dataclass(frozen=True)
class Exploration:
    target: Target
    choice: Choice | None
    draws: Draws
    review: Review


def explore(target: Target, asked: Choice | None, context: Context) -> Exploration:
    for number in itertools.count():
        stage = context.within(f"round {number}")
        choice, draws = _first_to_converge(target, asked, stage)
        review = target.review(draws, stage.within("review"))
        if (refined := review.refined) is None:
            break
        if not context.runs_left:
            message = "The model must be solved more finely, but max_runs is spent. Raise it, or remove it."
            review = replace(review, converged=False, findings=[*review.findings, Finding("not_converged", message)])
            break
        target = refined
    return Exploration(target, choice, draws, review)


def _first_to_converge(target: Target, asked: Choice | None, context: Context) -> tuple[Choice | None, Draws]:
    """If none converges, the first is reported, as it suits the problem best."""
    if not target.dimension:  # A forward problem: nothing to explore.
        return None, Draws(z=np.zeros((1, context.ess, 0)), ess=context.ess, converged=True)
    if target.num_latent and asked and asked.name != "nuts":
        raise ProblemError(
            f'Only nuts can sample all weights of a network, not {asked.name}. Leave the engine to "auto".'
        )
    choices = iter([asked]) if asked else automatic(target)
    first = next(choices)
    draws = first.build().run(target, context.within(first.name))
    # Chains cannot see modes that they have missed, so they are no remedy for a posterior that has too many.
    settled = draws.converged or context.max_runs or draws.details.get("unresolved_modes")
    for choice in [] if settled else choices:
        try:
            second = choice.build().run(target, context.within(choice.name))
        except ProblemError:  # It cannot serve this problem, which is no fault of the user's.
            continue
        if second.converged:
            return choice, second
    return first, draws
