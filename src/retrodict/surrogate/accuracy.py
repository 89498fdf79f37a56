"""How far an emulation's error moves the posterior, in sds."""

import numpy as np
from numpy.random import Generator

from retrodict.inference.error import Discrepancy, derived
from retrodict.language.arrays import Floats
from retrodict.numerics.weights import LEVELS
from retrodict.surrogate.emulation import Emulation

TOLERANCE = 0.1  # In posterior sds, as for the error of a mesh or a network.
TAIL = 4.0  # In nats below a typical draw. Runs that fit so well must be met, whether or not the draws reach them.
SAFETY = 2.0
"""Leaving runs out can understate the error about this much."""


def derived_sds(emulation: Emulation, z: Floats) -> Floats:
    """The sd of each derived quantity; infinite for one that varies only by rounding."""
    quantities = derived(emulation.target.likelihood, z, emulation.mean(z))
    sds = quantities.std(0)
    return np.where(sds > 1e-9 * np.abs(quantities.mean(0)), sds, np.inf)


def robust_rms(sizes: Floats) -> float:
    """Winsorised root mean square. The largest half per cent can move no quantile that is reported."""
    return float(np.sqrt(np.mean(np.minimum(sizes, np.quantile(sizes, 0.995)) ** 2)))


def errors_between(emulation: Emulation, z: Floats, predictions: Floats, others: Floats, sds: Floats) -> Floats:
    """(draw,). A draw that crosses a bound of the noise counts as one sd, so that hardly any may."""
    errors = Discrepancy.between(emulation.target, z, predictions, others, sds).each()
    if emulation.stated is emulation.target:
        return errors
    first, second = (np.isfinite(emulation.stated.score(z, each)) for each in (predictions, others))
    return np.maximum(errors, first != second)


def expected_error(emulation: Emulation, z: Floats, rng: Generator) -> float:
    """At posterior draws `z`, from leaving each of the near runs out; or as seen at the runs in the posterior."""
    target, whole, predictions = emulation.target, emulation.interpolant, emulation.mean(z)
    sds = derived_sds(emulation, z)
    error = SAFETY * robust_rms(errors_between(emulation, z, predictions, emulation.perturbed(z, rng), sds))
    inside = np.flatnonzero(target.score(emulation.z, whole.outputs) >= np.median(target.score(z, predictions)) - TAIL)
    if not len(inside):
        return error
    actual, interpolated = whole.outputs[inside], whole(whole.process.x[inside])
    missed = Discrepancy.between(target, emulation.z[inside], actual, interpolated, sds).each()
    return max(error, robust_rms(missed))


def border_error(emulation: Emulation, z: Floats) -> float:
    """How far the classifiers of failed runs differ on a quantile. `z` reaches wherever any of them allows."""
    failures = emulation.failures(z)
    safe = z[~failures.any(0)]
    if len(safe) in (0, len(z)):
        return 0.0 if len(safe) else 10.0
    quantiles = np.quantile(safe, LEVELS, axis=0)
    moves = [np.abs(np.quantile(z[~fails], LEVELS, axis=0) - quantiles) / z.std(0) for fails in failures]
    return float(np.quantile(np.max(moves, axis=(1, 2)), 0.8))


def share_for(error: float) -> float:
    """The weight left to the readings once an error is added to their noise.

    A small error in the log likelihood moves the posterior by as many sds. A large one is half the square of that move.
    """
    return 1 / (1 + min(error**2, 2 * error))
