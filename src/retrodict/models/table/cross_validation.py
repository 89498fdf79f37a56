"""Cross-validation of a table's interpolation: leave-one-out, and leaving out whole levels of a grid."""

from collections.abc import Mapping

import numpy as np
from numpy.random import Generator

from retrodict.inference.error import Discrepancy
from retrodict.language.arrays import Floats
from retrodict.numerics.weights import LEVELS
from retrodict.surrogate.accuracy import derived_sds, expected_error, robust_rms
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
            rest = Interpolant(whole.process.of_runs(~omitted), whole.outputs[~omitted], whole.in_logs)
            changes = Discrepancy.between(emulation.target, z, predictions, rest(x), spreads).each()
            errors.append((factor * robust_rms(changes), words))
    return max(errors)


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
