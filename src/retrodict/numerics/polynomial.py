"""Polynomial surrogates (response surfaces): least squares on the monomials of standardised inputs."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.numerics.points import monomials


def num_terms(num_axes: int, degree: int) -> int:
    return math.comb(num_axes + degree, degree)


@dataclass(frozen=True, eq=False)
class Polynomial:
    """From inputs (point, axis) to outputs (point, output). Check it by `leave_one_out`, or at points held back.

    Its fields are stored with fits under these names: `Polynomial(**vars(polynomial))` restores it.
    """

    centre: Floats
    sd: Floats
    coefficients: Floats
    """(term, output), in the order of `monomials`."""

    @classmethod
    def fit(cls, x: Floats, y: Floats, degree: int) -> "Polynomial":
        centre, sd = _standardisation(x)
        coefficients = np.linalg.lstsq(monomials((x - centre) / sd, degree), y)[0]
        return cls(centre, sd, np.asarray(coefficients, float))

    def __call__(self, x: Floats) -> Floats:
        return self._basis(x) @ self.coefficients

    def leave_one_out(self, x: Floats, y: Floats) -> Floats:
        """PRESS residuals r / (1 - leverage): the error at each fitted point of a fit to all the others."""
        basis = self._basis(x)
        leverage = np.sum(basis * np.linalg.pinv(basis).T, axis=1)
        return (y - basis @ self.coefficients) / (1 - leverage)[:, None]

    def _basis(self, x: Floats) -> Floats:
        degree = next(n for n in itertools.count() if num_terms(len(self.centre), n) >= len(self.coefficients))
        return monomials((x - self.centre) / self.sd, degree)


def fekete_points(x: Floats, degree: int, held_out: np.ndarray) -> np.ndarray:
    """Approximate Fekete points, by pivoted QR: the rows of `x` to fit at, twice as many as there are terms.

    They include the outermost, so that the polynomial need not extrapolate to the rest.
    """
    from scipy.linalg import qr

    centre, sd = _standardisation(x)
    basis = monomials((x - centre) / sd, degree)
    free, chosen = np.setdiff1d(np.arange(len(x)), held_out), []
    for _ in range(2):
        order = free[qr(basis[free].T, mode="r", pivoting=True)[1]]
        chosen.append(order[: basis.shape[1]])
        free = order[basis.shape[1] :]
    return np.concatenate(chosen)


def _standardisation(x: Floats) -> tuple[Floats, Floats]:
    sd = x.std(axis=0)
    return x.mean(axis=0), np.where(sd > 0, sd, 1.0)
