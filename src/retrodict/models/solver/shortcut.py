"""Answers for thousands of draws from a costly solver: solve at some, and pass a checked polynomial through them."""

import math

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.solver.request import Request
from retrodict.numerics.points import monomials
from retrodict.priors.prior import Values, take

_NUM_CHECKS, _SHARE_OF_SD = 12, 0.02


def answer_many(request: Request, values: Values, refinement: float) -> list[Floats]:
    """As `request.answer`, to which it falls back unless the polynomial is right at draws that it has not seen."""
    table = request.table(values)
    count, size = table.shape
    if not size and count > 1:
        return [np.repeat(answer, count, axis=0) for answer in request.answer(take(values, [0]), refinement)]
    if count * request.num_solves * request.plan.seconds(refinement) < 2:
        return request.answer(values, refinement)
    table = np.where((table > 0).all(0), np.log(np.maximum(table, 1e-300)), table)
    table = (table - table.mean(0)) / np.maximum(table.std(0), 1e-300)
    checks, solved = np.linspace(0, count - 1, _NUM_CHECKS).astype(int), dict[int, Floats]()

    def exact(index: np.ndarray) -> Floats:
        if new := [i for i in index.tolist() if i not in solved]:
            solved.update(zip(new, np.hstack(request.answer(take(values, new), refinement)), strict=True))
        return np.array([solved[i] for i in index.tolist()])

    for degree in (2, 3, 5):
        if 8 * math.comb(size + degree, degree) + 4 * _NUM_CHECKS > count:
            break
        basis = monomials(table, degree)
        nodes = _spanning(basis, excluded=checks)
        if not np.isfinite(known := exact(nodes)).all():
            break
        fitted = basis @ np.linalg.lstsq(basis[nodes], known)[0]
        # Ahead of a front, a value spans decades, and its log is the smoother.
        positive = (known > 0).all(0)
        in_logs = np.exp(basis @ np.linalg.lstsq(basis[nodes], np.log(np.where(positive, known, 1)))[0])
        misses = [np.abs(each[nodes] - known).max(0) for each in (in_logs, fitted)]
        fitted = np.where(positive, np.maximum(fitted, known.min(0) / 2), fitted)
        fitted = np.where(positive & (misses[0] < misses[1] / 2), in_logs, fitted)
        allowed = _SHARE_OF_SD * fitted.std(0) + _negligible(request, known)
        if (np.abs(fitted[checks] - exact(checks)) <= allowed).all():
            return np.split(fitted, np.cumsum([len(ask.points) for ask in request.asks])[:-1], axis=1)
    return request.answer(values, refinement)


def num_solved(request: Request, values: Values) -> int:
    """How many draws `answer_many` is likely to solve."""
    count, size = request.table(values).shape
    return min(count, 2 * math.comb(size + 3, 3) + _NUM_CHECKS)


def _spanning(basis: Floats, excluded: np.ndarray) -> np.ndarray:
    """Twice as many rows as columns, by pivoted QR, which takes the outermost draws and so avoids extrapolating."""
    from scipy.linalg import qr

    free, chosen = np.setdiff1d(np.arange(len(basis)), excluded), []
    for _ in range(2):
        order = free[qr(basis[free].T, mode="r", pivoting=True)[1]]
        chosen.append(order[: basis.shape[1]])
        free = order[basis.shape[1] :]
    return np.concatenate(chosen)


def _negligible(request: Request, known: Floats) -> Floats:
    """For each point, an error that the solver itself would not notice."""
    sizes = [len(ask.points) for ask in request.asks]
    largest = [np.abs(part).max(initial=0) for part in np.split(known, np.cumsum(sizes)[:-1], axis=1)]
    return 1e-5 * np.abs(known).max(0) + 1e-4 * request.plan.floor * np.repeat(largest, sizes)
