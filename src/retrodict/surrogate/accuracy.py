"""How far an emulation's error moves the posterior, in sds."""

import numpy as np
from numpy.random import Generator

from retrodict.inference.error import Discrepancy, derived
from retrodict.language.arrays import Floats
from retrodict.surrogate.emulation import Emulation

LEVELS = (0.05, 0.5, 0.95)
TOLERANCE = 0.1
SAFETY = 2.0
"""Leaving runs out can understate the error about this much."""


def derived_sds(emulation: Emulation, z: Floats) -> Floats:
    """The sd of each derived quantity; infinite for one that varies only by rounding."""
    quantities = derived(emulation.target, z, emulation.mean(z))
    spreads = quantities.std(0)
    return np.where(spreads > 1e-9 * np.abs(quantities.mean(0)), spreads, np.inf)


def robust_rms(sizes: Floats) -> float:
    """The root mean square, but for the largest half per cent, which can move no quantile that is reported."""
    return float(np.sqrt(np.mean(np.minimum(sizes, np.quantile(sizes, 0.995)) ** 2)))


def expected_error(emulation: Emulation, z: Floats, rng: Generator) -> float:
    """At posterior draws `z`, from leaving each of the near runs out; or as seen at the runs in the posterior."""
    target, whole, predictions = emulation.target, emulation.interpolant, emulation.mean(z)
    spreads = derived_sds(emulation, z)
    error = SAFETY * robust_rms(
        Discrepancy.between(target, z, predictions, emulation.perturbed(z, rng), spreads).each()
    )
    inside = np.flatnonzero(target.score(emulation.z, whole.outputs) >= np.median(target.score(z, predictions)) - 2)
    if not len(inside):
        return error
    missed = Discrepancy.between(
        target, emulation.z[inside], whole.outputs[inside], whole(whole.process.x[inside]), spreads
    ).each()
    return max(error, robust_rms(missed))


def border_error(emulation: Emulation, z: Floats) -> float:
    """How far the guesses of where the model fails move a quantile. `z` reaches wherever any guess allows."""
    failures = emulation.failures(z)
    safe = z[~failures.any(0)]
    if len(safe) in (0, len(z)):
        return 0.0 if len(safe) else 10.0
    quantiles = np.quantile(safe, LEVELS, axis=0)
    moves = [np.abs(np.quantile(z[~guess], LEVELS, axis=0) - quantiles) / z.std(0) for guess in failures]
    return float(np.quantile(np.max(moves, axis=(1, 2)), 0.8))


def share_for(error: float) -> float:
    """The weight left to the readings once an error is added to their noise.

    A small error in the log likelihood moves the posterior by as many sds. A large one is half the square of that move.
    """
    return 1 / (1 + min(error**2, 2 * error))
