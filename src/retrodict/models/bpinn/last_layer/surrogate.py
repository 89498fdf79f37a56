"""The output weights as a polynomial in the parameters, so that many draws cost few solves."""

import numpy as np

from retrodict.inference.engine import Draws
from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer import checks
from retrodict.models.bpinn.last_layer.output_layer import Solution
from retrodict.models.bpinn.last_layer.search import LinearisationPoint
from retrodict.numerics.polynomial import Polynomial, num_terms
from retrodict.runtime.serialisation import State

MAX_TERMS, MAX_DEGREE = 30, 5
TOLERANCE = 0.05  # Of the leave-one-out error, over each state's posterior spread.


def surrogate_for_weights(
    point: LinearisationPoint, axes: np.ndarray, draws: Draws, z: Floats, own: Solution
) -> State | None:
    """Of the lowest degree that is accurate, if any is. Each term takes two solves, of which `own` are made."""
    weights, lengths = own.weights, point.output.collocation.lengths_by_state
    free = np.mean(lengths(checks.free_part(point)) ** 2, axis=0)
    for degree in range(1, MAX_DEGREE + 1):
        count = num_terms(len(axes), degree)
        if count > MAX_TERMS:
            break
        if len(z) < 2 * count:
            more = draws.flat[np.random.default_rng(degree).integers(len(draws.flat), size=2 * count + 2 - len(z))]
            z, weights = np.concatenate([z, more]), np.concatenate([weights, point.solve(more).weights])
        if not np.isfinite(weights).all():
            break
        polynomial = Polynomial.fit(z[:, axes], weights, degree)
        errors = np.sqrt(np.mean(lengths(polynomial.leave_one_out(z[:, axes], weights)) ** 2, axis=0))
        spreads = np.sqrt(np.mean(lengths(weights - weights.mean(axis=0)) ** 2, axis=0) + free)
        if np.all(errors < TOLERANCE * spreads + 1e-6):
            return vars(polynomial)
    return None
