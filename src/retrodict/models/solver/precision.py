"""Solving at one point as finely as its log likelihood needs."""

from collections.abc import Callable
from functools import cache

import numpy as np

from retrodict.inference.model import LOG_LIKELIHOOD_TOLERANCE
from retrodict.language.arrays import Floats
from retrodict.likelihood.likelihood import Likelihood
from retrodict.models.solver.accuracy import LARGEST_SHIFT, estimate_error, finer, reference
from retrodict.models.solver.bound import BoundSolver
from retrodict.models.solver.shared import costs
from retrodict.priors.prior import Values
from retrodict.runtime.context import Context

_AIM = LOG_LIKELIHOOD_TOLERANCE / 2  # Leaves room for the error of the estimate itself.
_CHANCE_FALL = 64  # An error is not trusted to fall by more than this in two halvings of the cells.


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

    with np.errstate(all="ignore"):
        refinement, error = _refined(
            solver, 1.0, predictions, lambda r: estimate_error(solver.backend, r, distance), _AIM
        )
    return predictions(refinement), error


def refine_for_readings(
    solver: BoundSolver, likelihood: Likelihood, values: Values, least: float
) -> tuple[float, float]:
    """The refinement at which the error could not move a posterior about this point; and its excess over that bound."""
    predictions = cache(lambda refinement: likelihood.predictions(values, solver.answer(values, refinement), 1))

    def residuals(refinement: float) -> Floats:
        return likelihood.each("residual", values, predictions(refinement))

    def distance(one: float, other: float) -> float:
        if np.isnan(predictions(one)).any() != np.isnan(predictions(other)).any():
            return np.inf
        # The norm bounds the shift in sds. Far from the readings, less accuracy will do.
        misfit = np.sqrt(np.mean(np.nan_to_num(residuals(one), posinf=0, neginf=0) ** 2))
        gaps = np.nan_to_num(residuals(one) - residuals(other), posinf=0, neginf=0)
        return float(np.linalg.norm(gaps) / max(misfit, 1.0) ** 0.5 / LARGEST_SHIFT)

    def excess(refinement: float) -> float:
        backend = solver.backend
        error, other = estimate_error(backend, refinement, distance), reference(backend, refinement)
        if not backend.meshed:
            return error
        # At one point, two meshes may agree by chance. They then agree far better than the two before them.
        return float(np.fmax(error, np.nan_to_num(distance(other, reference(backend, other)), posinf=0) / _CHANCE_FALL))

    with np.errstate(all="ignore"):
        return _refined(solver, least, predictions, excess, 1.0)


def _refined(
    solver: BoundSolver,
    refinement: float,
    answers: Callable[[float], Floats],
    error_at: Callable[[float], float],
    aim: float,
) -> tuple[float, float]:
    """The refinement whose error meets the aim, or the last that is worth its time; and that error."""
    backend = solver.backend

    def is_costly(refinement: float) -> bool:
        return backend.meshed and backend.seconds(refinement) * max(solver.num_solves, backend.lanes) > costs.ONE_POINT

    error, order = error_at(refinement), float(backend.order)
    while error > aim and (wanted := finer(backend, refinement, error / aim)):
        if error * (refinement / wanted) ** order > 2 * aim:
            while is_costly(wanted) and wanted > refinement:
                wanted = float(np.floor(wanted / 1.2))
        if wanted < 1.5 * refinement and is_costly(1.5 * refinement) and error > 4 * aim:
            break
        if wanted <= refinement or np.isnan(answers(wanted)).any():
            break
        before, error = error, error_at(wanted)
        order = np.fmin(np.log(before / np.float64(error)) / np.log(wanted / refinement), backend.order)
        refinement = wanted
    return refinement, error
