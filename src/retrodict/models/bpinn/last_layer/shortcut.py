"""The weights as a polynomial in the parameters, so that thousands of draws of a large network cost few solves."""

import math

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer.search import Anchor
from retrodict.numerics.points import monomials
from retrodict.runtime.serialisation import State

MAX_TERMS = 30
TOLERANCE = 0.05
"""Of the state's posterior spread, at draws that the polynomial was not fitted to."""


def num_draws_needed(num_axes: int) -> int:
    return 2 * math.comb(num_axes + _degree(num_axes), num_axes) + 4


def fit_interpolant(anchor: Anchor, x: Floats, weights: Floats) -> State | None:
    """From the weights solved at posterior draws `x` of the model's axes. None if it would not be accurate."""
    if not _degree(x.shape[1]) or len(x) < num_draws_needed(x.shape[1]):
        return None
    centre, sd = x.mean(axis=0), x.std(axis=0)
    terms = monomials((x - centre) / sd, _degree(x.shape[1]))
    inverse = np.linalg.pinv(terms)
    coefficients = inverse @ weights
    left_out = (weights - terms @ coefficients) / (1 - np.sum(terms * inverse.T, axis=1))[:, None]
    errors, spreads = (anchor.output.collocation.length(part) for part in (left_out, weights - weights.mean(axis=0)))
    is_accurate = np.sqrt(np.mean(errors**2)) < TOLERANCE * np.sqrt(np.mean(spreads**2)) + 1e-6
    return {"centre": centre, "sd": sd, "coefficients": coefficients} if is_accurate else None


def interpolate(interpolant: State, x: Floats) -> Floats:
    return monomials((x - interpolant["centre"]) / interpolant["sd"], _degree(x.shape[1])) @ interpolant["coefficients"]


def _degree(num_axes: int) -> int:
    return max(degree for degree in range(3) if math.comb(num_axes + degree, degree) <= MAX_TERMS)
