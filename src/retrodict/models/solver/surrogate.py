"""Polynomial surrogate of a costly solver, for thousands of draws: fitted at some, and checked at others."""

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.solver.bound import BoundSolver
from retrodict.models.solver.shared import costs
from retrodict.numerics.polynomial import Polynomial, fekete_points, num_terms
from retrodict.numerics.rows import take
from retrodict.priors.prior import Values

_DEGREES = (2, 3, 5)  # Tried in turn, until one passes the check.
_NUM_HELD_OUT = 12
_TOLERANCE = 0.02  # At each held-out draw, in posterior sds of the answer.
_LEAST_SAVING = 4  # A degree is tried only if it solves so many times fewer draws than there are.


def answer_many(solver: BoundSolver, values: Values, refinement: float) -> list[Floats]:
    """As `solver.answer`, to which it falls back unless the polynomial is right at draws that it has not seen."""
    x: Floats = solver.table(values)
    count, num_axes = x.shape
    if not num_axes and count > 1:
        return [np.repeat(answer, count, axis=0) for answer in solver.answer(take(values, [0]), refinement)]
    if count * solver.seconds(refinement) < costs.WORTH_A_SURROGATE:
        return solver.answer(values, refinement)
    x = np.where((x > 0).all(0), np.log(np.maximum(x, 1e-300)), x)
    held_out, solved = np.linspace(0, count - 1, _NUM_HELD_OUT).astype(int), dict[int, Floats]()

    def exact(index: np.ndarray) -> Floats:
        if new := [i for i in index.tolist() if i not in solved]:
            solved.update(zip(new, np.hstack(solver.answer(take(values, new), refinement)), strict=True))
        return np.array([solved[i] for i in index.tolist()])

    for degree in _DEGREES:
        if _LEAST_SAVING * _num_needed(num_axes, degree) > count:
            break
        nodes = fekete_points(x, degree, held_out)
        if not np.isfinite(known := exact(nodes)).all():
            break
        fitted = _interpolated(x, nodes, known, degree)
        allowed = _TOLERANCE * fitted.std(0) + _negligible(solver, known)
        if (np.abs(fitted[held_out] - exact(held_out)) <= allowed).all():
            return solver.by_probe(fitted)
    return solver.answer(values, refinement)


def num_solved(solver: BoundSolver, values: Values) -> int:
    """How many of the draws `answer_many` is likely to solve for."""
    count, num_axes = solver.table(values).shape
    return min(count, _num_needed(num_axes, _DEGREES[1]))


def _num_needed(num_axes: int, degree: int) -> int:
    return 2 * num_terms(num_axes, degree) + _NUM_HELD_OUT


def _interpolated(x: Floats, nodes: np.ndarray, known: Floats, degree: int) -> Floats:
    """At all of `x`. Ahead of a front a value spans decades, so its log is fitted where that halves the residual."""
    positive = (known > 0).all(0)
    plain = Polynomial.fit(x[nodes], known, degree)(x)
    in_logs = np.exp(Polynomial.fit(x[nodes], np.log(np.where(positive, known, 1)), degree)(x))
    log_residual, residual = (np.abs(each[nodes] - known).max(0) for each in (in_logs, plain))
    plain = np.where(positive, np.maximum(plain, known.min(0) / 2), plain)
    return np.where(positive & (log_residual < residual / 2), in_logs, plain)


def _negligible(solver: BoundSolver, known: Floats) -> Floats:
    """For each point, an error that the solver itself would not notice."""
    largest = [np.full(part.shape[1], np.abs(part).max(initial=0)) for part in solver.by_probe(known)]
    return 1e-5 * np.abs(known).max(0) + 1e-4 * solver.backend.floor * np.concatenate(largest)
