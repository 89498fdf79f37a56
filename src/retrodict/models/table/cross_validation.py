"""Cross-validation of a table's interpolation: leave-one-out, and leaving out whole levels of a grid."""

from collections.abc import Mapping

import numpy as np
from numpy.random import Generator
from scipy.optimize import nnls

from retrodict.language.arrays import Floats
from retrodict.numerics.weights import LEVELS
from retrodict.surrogate.accuracy import derived_sds, errors_between, expected_error, robust_rms
from retrodict.surrogate.emulation import Emulation
from retrodict.surrogate.gaussian_process import squared_distances
from retrodict.surrogate.interpolant import Interpolant

NUM_NEAREST = 6
"""Runs that are left out one by one, each at the cost of a new interpolant."""
AT_FULL_SPACING = 0.5
"""Leaving a level out doubles the gap, and so at least doubles the error, even of a model with a kink."""


def cross_validation_error(
    emulation: Emulation, runs: Mapping[str, Floats], z: Floats, rng: Generator
) -> tuple[float, str]:
    """The error in the log likelihood over the draws `z`, and what was left out to show it."""
    whole, x = emulation.interpolant, emulation.transform.of_z(z)
    predictions, spreads = whole(x), derived_sds(emulation, z)
    errors = [(expected_error(emulation, z, rng), "runs one at a time")]
    for words, omitted, factor in _omissions(emulation, runs, z):
        if not omitted.all():
            changes = errors_between(emulation, z, predictions, _of_runs(whole, ~omitted)(x), spreads)
            errors.append((factor * robust_rms(changes), words))
    for name, column in runs.items():
        kinked = _kink_errors(emulation, column[emulation.runs], emulation.target.prior.values(z)[name], z, spreads)
        errors.append((robust_rms(kinked), f"the runs to either side in {name}, as for a kink between them,"))
    missed = _bracket_weights(whole.process.x, x) @ (whole.outputs - whole(whole.process.x))
    changes = errors_between(emulation, z, predictions, predictions + missed, spreads)
    return max([*errors, (robust_rms(changes), "the runs next to the posterior, which no smooth curve follows,")])


def _bracket_weights(runs: Floats, x: Floats) -> Floats:
    """(point, run): barycentric weights in the Delaunay simplex about each point, by non-negative least squares.

    The interpolant may miss runs that fit badly. If one of those is next to a draw, so is whatever it has missed.
    """
    weights, count = np.zeros((len(x), len(runs))), 12 * x.shape[1]
    for own, point, squares in zip(weights, x, squared_distances(x, runs), strict=True):
        near = np.argsort(squares, kind="stable")[:count]
        reach = squares[near[-1]] + 1e-300
        # The simplex has the least mean squared distance, of all weights that sum to one and reproduce the point.
        system = np.vstack([(runs[near] - point).T / reach**0.5, 1e-2 * squares[near] / reach, np.ones(len(near))])
        own[near] = nnls(system, np.eye(len(system))[-1], maxiter=100 * count)[0]
    return weights


def _kink_errors(emulation: Emulation, column: Floats, drawn: Floats, z: Floats, spreads: Floats) -> Floats:
    """At draws in some cells of one parameter: the lesser change, if the runs below or those above are extrapolated.

    With a kink in the cell, one of the two is the truth. A smooth interpolant rounds the kink off and still predicts
    each run from its neighbours, so leaving runs out on both sides at once does not show it.
    """
    whole, levels = emulation.interpolant, np.unique(column)
    cells, errors = np.searchsorted(levels, drawn), [np.zeros(1)]
    for cell in np.unique(np.quantile(cells, LEVELS, method="nearest")):
        if 0 < cell < len(levels):
            own, below = z[cells == cell], column < levels[cell]
            x = emulation.transform.of_z(own)
            sides = [_of_runs(whole, side)(x) for side in (below, ~below)]
            errors.append(np.minimum(*(errors_between(emulation, own, whole(x), side, spreads) for side in sides)))
    return np.concatenate(errors)


def _of_runs(whole: Interpolant, kept: np.ndarray) -> Interpolant:
    return Interpolant(whole.process.of_runs(kept), whole.outputs[kept], whole.in_logs)


def _omissions(emulation: Emulation, runs: Mapping[str, Floats], z: Floats) -> list[tuple[str, np.ndarray, float]]:
    """Near runs, and whole levels next to the posterior: on a grid, its neighbours at a level give a run away."""
    process, values = emulation.interpolant.process, emulation.target.prior.values(z)
    nearest = squared_distances(process.scaled(emulation.transform.of_z(z)), process.scaled(process.x)).argmin(1)
    omissions = [
        ("the nearest run", np.arange(len(process.x)) == run, 1.0)
        for run in np.argsort(-np.bincount(nearest), kind="stable")[: min(NUM_NEAREST, len(set(nearest)))]
    ]
    for name, column in runs.items():
        levels, counts = np.unique(column[emulation.runs], return_counts=True)
        levels = levels[counts > 1]
        above = np.searchsorted(levels, np.quantile(values[name], LEVELS))
        for level in levels[np.intersect1d([above - 1, above], np.arange(len(levels)))]:
            omissions.append((f"the runs at {name} = {level:.6g}", column[emulation.runs] == level, AT_FULL_SPACING))
    return omissions
