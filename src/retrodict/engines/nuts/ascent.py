"""Starting points by gradients alone. The search for modes would cost the cube of the number of groups."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.random import Generator

from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.points import spread_out
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

CLIMBS_PER_CHAIN = 3
MAX_STEPS = 300
NUM_PROBES = 8
NEGLIGIBLE = 15.0
"""In log density."""

Slope: TypeAlias = Callable[[Floats], tuple[float, Floats]]
"""Minus the log density, and its gradient."""


def ascend(target: Target, count: int, context: Context, rng: Generator) -> State:
    """The ends of `count` climbs and rough sds there, or nothing if too few had gradients to follow.

    Of the highest ends, those farthest apart are taken, so that chains disagree where there are several modes.
    """
    from scipy.optimize import minimize

    slope, starts, ends = _compiled_slope(target, context), target.prior.sample(rng, CLIMBS_PER_CHAIN * count), []
    if target.prior.starts:
        starts[0] = target.prior.start()
    for done, z in enumerate(starts):
        context.progress("Searching for modes", done, len(starts))
        if np.isfinite(slope(z)[0]):
            found = minimize(_tamed(slope), z, jac=True, method="L-BFGS-B", options={"maxfun": MAX_STEPS, "ftol": 1e-7})
            ends.append((found.fun, found.x))
    if len(ends) < count:
        return {}
    depths, places = map(np.array, zip(*sorted(ends, key=lambda end: end[0]), strict=True))
    highest = places[: max(count, np.count_nonzero(depths < depths[0] + NEGLIGIBLE))]
    positions = highest[np.resize(spread_out(highest, [0], count), count)]
    return {"positions": positions, "sds": _sds(slope, positions[0], rng)}


def _compiled_slope(target: Target, context: Context) -> Slope:
    from retrodict.runtime.compilation import Compiled

    supplied = target.gradient
    assert supplied
    function = supplied.function
    program = Compiled(function, np.zeros(target.dimension), gpu=supplied.gpu) if supplied.is_traceable else function

    def slope(z: Floats) -> tuple[float, Floats]:
        context.tally["runs"] += 1
        log_likelihood, gradient = map(np.asarray, program(z))
        return (float(z @ z / 2 - log_likelihood), z - gradient) if np.isfinite(gradient).all() else (np.inf, z)

    return slope


def _tamed(slope: Slope) -> Slope:
    """A line search stops at an infinite value, but steps back from a high one."""
    highest = -np.inf

    def finite(z: Floats) -> tuple[float, Floats]:
        nonlocal highest
        value, gradient = slope(z)
        if not np.isfinite(value):
            return highest + 1, gradient
        highest = max(highest, value)
        return value, gradient

    return finite


def _sds(slope: Slope, z: Floats, rng: Generator) -> Floats:
    """Scales that even out the rows of the curvature (Ruiz 2001), which is probed along random directions."""
    sds, here = np.ones(len(z)), slope(z)[1]
    for _ in range(6):
        nudges = 1e-6 * sds * rng.standard_normal((NUM_PROBES, len(z)))
        rows = np.array([(slope(z + nudge)[1] - here) / 1e-6 for nudge in nudges]) * sds
        sds = np.minimum(sds * (np.median(rows**2, axis=0) + 1e-300) ** -0.25, 1)
    return sds
