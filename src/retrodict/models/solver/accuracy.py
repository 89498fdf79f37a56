"""A posteriori error estimates for the solver, and the choice of the next refinement."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.arrays import Floats
from retrodict.likelihood.signature import Probe
from retrodict.models.equations.prediction_error import AIM, LIMIT, NUM_CHECKED, Allowance
from retrodict.models.solver.bound import BoundSolver
from retrodict.models.solver.shared import costs
from retrodict.models.solver.shared.backend import Backend
from retrodict.models.solver.surrogate import num_solved
from retrodict.numerics.rows import thinned
from retrodict.priors.prior import Values
from retrodict.problem.dataset import label_of

LARGEST_SHIFT = 0.06  # In posterior sds. It leaves room below 0.1 for the error of the estimate itself.
RELATIVE_ERROR = 2e-4  # The aim where there is no noise to compare with, as a share of each quantity's largest value.
_TIGHTER = 6  # Without a mesh, the reference is so much more refined. Its own error is then a few percent.
_LEAST_GAIN = 1.25  # Refining by less is not worth another fit.


def reference(backend: Backend, refinement: float) -> float:
    """The refinement to compare with: a coarser mesh, which costs little, or else a tighter tolerance."""
    return refinement / 2 if backend.meshed else _TIGHTER * refinement


def estimate_error(backend: Backend, refinement: float, distance: Callable[[float, float], float]) -> float:
    """Richardson's error estimate, from the `distance` between the results at two refinements.

    A third mesh shows how fast the error falls. It is trusted to fall no faster than the scheme's order allows.
    """
    last = distance(refinement, other := reference(backend, refinement))
    if not backend.meshed:
        return 1.1 * last
    fastest = 2 if backend.carries_fronts else backend.fastest_fall
    ratio = distance(other, reference(backend, other)) / max(last, 1e-300)
    return last / (float(np.clip(np.nan_to_num(ratio, nan=2.0, posinf=2.0), 2, fastest)) - 1)


def finer(backend: Backend, refinement: float, excess: float) -> float | None:
    """What should bring an error that is `excess` times too large within bounds; None at the solver's limits."""
    factor = np.clip(1.3 * excess ** (1 / backend.order), 1.5, backend.largest_jump if backend.meshed else 30)
    # Halves keep the cells of the coarser meshes in exact proportion.
    wanted = backend.rounded(float(np.ceil(2 * refinement * factor) / 2))
    while wanted >= _LEAST_GAIN * refinement and not backend.can_refine_to(wanted):
        lower = float(np.floor(2 * wanted / 1.1) / 2)
        wanted = lower if backend.rounded(lower) < wanted else wanted / 2
    return wanted if wanted >= _LEAST_GAIN * refinement else None


def refine_for_prediction(
    solver: BoundSolver, probes: Sequence[Probe], values: Values, refinement: float
) -> tuple[float, list[Floats], list[Floats]]:
    """The refinement, from the fit's up, at which the probes are right; their answers; and the error each can bear.

    `solver` is for the probes and then their `range_probes`. Raises ProblemError for a point that it cannot resolve.
    """
    backend, count = solver.backend, len(probes)
    answers = cache(lambda refinement: solver.answer(thinned(values, NUM_CHECKED), refinement))

    def allowed(allowance: Allowance) -> list[Floats]:
        found = answers(refinement)
        return list(map(allowance.of, found[:count], found[count:]))

    def excesses(allowance: Allowance, one: float, other: float) -> list[Floats]:
        gaps = [np.fmax.reduce(np.abs(a - b), initial=0) for a, b in zip(answers(one), answers(other), strict=True)]
        return list(map(np.divide, gaps, allowed(allowance)))

    def error(allowance: Allowance) -> float:
        return estimate_error(backend, refinement, lambda *pair: max(x.max() for x in excesses(allowance, *pair)))

    aim = AIM if backend.meshed else replace(AIM, range=AIM.range**3)  # A tighter tolerance costs little.
    while (excess := error(aim)) > 1 and (wanted := finer(backend, refinement, excess)):
        if solver.seconds(wanted) * num_solved(solver, values) > costs.PREDICTION and error(LIMIT) <= 1:
            break
        refinement = wanted
    if error(LIMIT) > 1:
        shares = excesses(LIMIT, refinement, reference(backend, refinement))
        probe, share = max(zip(probes, shares, strict=True), key=lambda pair: pair[1].max())
        place = ", ".join(f"{name} = {label_of(column[share.argmax()])}" for name, column in probe.points.items())
        raise ProblemError(
            f"{probe.place}: even at its finest, the solver cannot resolve {probe.output} at {place}. Leave out "
            "points on a front or in a very thin layer, or shrink the domain."
        )
    return refinement, answers(refinement)[:count], allowed(aim)


def refine_for_values(solver: BoundSolver, values: Values) -> tuple[float, float]:
    """The refinement at which the answers for these draws meet `RELATIVE_ERROR`, or the limit; and the error left."""
    answers = cache(lambda refinement: solver.answer(values, refinement))

    def distance(refinement: float, other: float) -> float:
        sizes: dict[object, float] = {}
        for use, answer in zip(solver.uses, answers(refinement), strict=True):
            sizes[use] = np.fmax.reduce(np.abs(answer), axis=None, initial=sizes.get(use, 1e-300))
        triples = zip(solver.uses, answers(refinement), answers(other), strict=True)
        gaps = [np.sqrt(np.mean(((a - b) / sizes[use]) ** 2, axis=1)) for use, a, b in triples if a.size]
        return float(np.fmax.reduce(gaps, axis=None, initial=0.0))

    refinement = 1.0
    while (error := estimate_error(solver.backend, refinement, distance)) > RELATIVE_ERROR:
        if (wanted := finer(solver.backend, refinement, error / RELATIVE_ERROR)) is None:
            break
        refinement = wanted
    return refinement, error
