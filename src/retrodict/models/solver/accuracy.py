"""Estimating the solver's error, and choosing how fine to solve next."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.arrays import Floats
from retrodict.likelihood.signature import Probe
from retrodict.models.equations.prediction_error import AIM, LIMIT, Allowance
from retrodict.models.solver.plan import Plan
from retrodict.models.solver.request import Request
from retrodict.priors.prior import Values
from retrodict.problem.dataset import label_of

RELATIVE_ERROR = 2e-4
"""The aim where there is no noise to compare with, as a share of each quantity's largest value."""
_PATIENCE_SECONDS = 20
"""For longer than this, a prediction is refined only as far as it must be."""


def estimate_error(plan: Plan, refinement: float, distance: Callable[[float, float], float]) -> float:
    """From the `distance` between the results at two finenesses.

    A mesh is compared with two coarser ones, which cost little and show how fast the error falls. It is trusted to
    fall no faster than the scheme's order allows.
    """
    if not plan.meshed:
        return 1.1 * distance(refinement, 6 * refinement)
    last, before = distance(refinement, refinement / 2), distance(refinement / 2, refinement / 4)
    return last / (float(np.clip(np.nan_to_num(before / max(last, 1e-300), nan=2.0, posinf=2.0), 2, 4)) - 1)


def finer(plan: Plan, refinement: float, excess: float) -> float | None:
    """What should bring an error that is `excess` times too large within bounds; None at the solver's limits."""
    factor = np.clip(1.3 * excess ** (1 / 3 if plan.extrapolated else 1 / 2), 1.5, 8 if plan.meshed else 30)
    # Halves keep the cells of the coarser meshes in exact proportion.
    wanted = float(np.ceil(2 * refinement * factor) / 2)
    while wanted >= 1.25 * refinement and not plan.fits(wanted):
        wanted = float(np.floor(2 * wanted / 1.1) / 2)
    return wanted if wanted >= 1.25 * refinement else None


def refine_for_prediction(
    request: Request, probes: Sequence[Probe], values: Values, refinement: float, num_solved: int
) -> tuple[float, list[Floats], list[Floats]]:
    """The fineness, from the fit's upward, at which the probes are right; their answers; and the error each can bear.

    `request` is for the probes and then their surveys. Raises ProblemError for a point that cannot be resolved.
    """
    plan, count = request.plan, len(probes)
    answers = cache(lambda refinement: request.answer(values, refinement))

    def allowed(allowance: Allowance) -> list[Floats]:
        found = answers(refinement)
        return list(map(allowance.of, found[:count], found[count:]))

    def excesses(allowance: Allowance, one: float, other: float) -> list[Floats]:
        gaps = [np.fmax.reduce(np.abs(a - b), initial=0) for a, b in zip(answers(one), answers(other), strict=True)]
        return list(map(np.divide, gaps, allowed(allowance)))

    def error(allowance: Allowance) -> float:
        return estimate_error(plan, refinement, lambda *pair: max(x.max() for x in excesses(allowance, *pair)))

    aim = AIM if plan.meshed else replace(AIM, range=AIM.range**3)  # A tighter tolerance costs little.
    while (excess := error(aim)) > 1 and (wanted := finer(plan, refinement, excess)):
        if plan.seconds(wanted) * request.num_solves * num_solved > _PATIENCE_SECONDS and error(LIMIT) <= 1:
            break
        refinement = wanted
    if error(LIMIT) > 1:
        shares = excesses(LIMIT, refinement, refinement / 2 if plan.meshed else 6 * refinement)
        probe, share = max(zip(probes, shares, strict=True), key=lambda pair: pair[1].max())
        place = ", ".join(f"{name} = {label_of(column[share.argmax()])}" for name, column in probe.points.items())
        raise ProblemError(
            f"{probe.place}: even at its finest, the solver cannot resolve {probe.output} at {place}. Leave out "
            "points on a front or in a very thin layer, or shrink the domain."
        )
    return refinement, answers(refinement)[:count], allowed(aim)


def refine_for_values(request: Request, values: Values) -> tuple[float, float]:
    """The fineness at which the answers for these draws meet `RELATIVE_ERROR`, or the limit; and the error left."""

    @cache
    def answers(refinement: float) -> list[Floats]:
        return request.answer(values, refinement)

    def distance(refinement: float, other: float) -> float:
        sizes: dict[object, float] = {}
        for ask, answer in zip(request.asks, answers(refinement), strict=True):
            sizes[ask.use] = np.fmax.reduce(np.abs(answer), axis=None, initial=sizes.get(ask.use, 1e-300))
        triples = zip(request.asks, answers(refinement), answers(other), strict=True)
        gaps = [np.sqrt(np.mean(((a - b) / sizes[ask.use]) ** 2, axis=1)) for ask, a, b in triples if a.size]
        return float(np.fmax.reduce(gaps, axis=None, initial=0.0))

    refinement = 1.0
    while (error := estimate_error(request.plan, refinement, distance)) > RELATIVE_ERROR:
        if (wanted := finer(request.plan, refinement, error / RELATIVE_ERROR)) is None:
            break
        refinement = wanted
    return refinement, error
