"""Solving at one point as finely as its log likelihood needs."""

from functools import cache

import numpy as np

from retrodict.inference.model import LOG_LIKELIHOOD_TOLERANCE
from retrodict.language.arrays import Floats
from retrodict.likelihood.likelihood import Likelihood
from retrodict.models.solver.accuracy import estimate_error, finer
from retrodict.models.solver.bound import BoundSolver
from retrodict.priors.prior import Values
from retrodict.runtime.context import Context

_AIM = LOG_LIKELIHOOD_TOLERANCE / 2  # Leaves room for the error of the estimate itself.


def refine_for_log_likelihood(
    solver: BoundSolver, likelihood: Likelihood, values: Values, context: Context
) -> tuple[Floats, float]:
    """The predictions (1, term), and the error left in their log likelihood."""

    @cache
    def predictions(refinement: float) -> Floats:
        context.progress("Solving the equations", 0, None)
        return likelihood.predictions(values, solver.answer(values, refinement), 1)

    def distance(*pair: float) -> float:
        first, second = (likelihood.each("log_density", values, predictions(refinement)) for refinement in pair)
        changes = np.where(first == second, 0, first - second)
        # Changes that cancel in the sum at one refinement need not at the next.
        gap = np.maximum(abs(changes.sum()), np.linalg.norm(changes))
        return np.inf if np.isnan(gap) else float(gap)

    refinement = 1.0
    with np.errstate(all="ignore"):
        while (error := estimate_error(solver.backend, refinement, distance)) > _AIM:
            wanted = finer(solver.backend, refinement, error / _AIM)
            if wanted is None or np.isnan(predictions(wanted)).any():
                break
            refinement = wanted
    return predictions(refinement), error
