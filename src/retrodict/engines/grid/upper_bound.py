"""An upper bound on the density in a cell where the model is far from linear."""

import numpy as np

from retrodict.engines.grid.density import GridDensity
from retrodict.engines.grid.peaks import LinearModels
from retrodict.language.arrays import Floats

SAFETY = 1.25
"""The model may bend this many times as much as the cell's runs show."""
UNRESOLVED = 0.6
"""Where bends make up this much of the change across a cell, its runs do not show the model's shape."""
SMALL = 1e-4
"""A cell this small a part of an axis that is still unresolved holds a pole or a jump, which stays on its readings."""


def upper_bound(
    density: GridDensity, linear: LinearModels, bends: Floats, runs: Floats, peak: Floats, shift: Floats
) -> Floats:
    """The log density if the model's uncertainty all fell in the readings' favour: the lower of two such bounds.

    One lets each prediction take any value that the cell's `runs` leave open. The other starts from the `peak`
    of the linear model, and lets the residuals as a whole shrink by the `shift` that the `bends` can cause.
    """
    x, noise, best = (part[:, 0] for part in linear.at(peak[:, None]))
    least, most = np.nanmin(runs, axis=1), np.nanmax(runs, axis=1)
    error = SAFETY * np.abs(bends).sum(1)
    reach = error + np.abs(linear.jacobian).sum(1)

    # From predictions that dwarf the readings, a secant would lose the readings in rounding. So it starts low.
    smallest = np.clip(0, least, most)
    ideal = np.where(most - least > 10 * np.abs(smallest), smallest, best)
    for _ in range(2):
        ideal = density.ideal(x, noise, ideal, 1e-6 * reach)

    # A feature narrower than the spacing of the runs could lie on any reading, not only those where it was seen.
    unresolved = np.linalg.norm(error, axis=1) > np.linalg.norm(reach, axis=1) * UNRESOLVED
    unresolved &= (linear.half > SMALL * (density.axes.high - density.axes.low)).all(1)
    anywhere = np.where(unresolved[:, None], ideal, np.clip(ideal, linear.level - reach, linear.level + reach))
    # A model that changes by many powers of ten is no polynomial, and the ratio of its runs bounds it instead. That
    # leaves room for a factor that vanishes at the cell's edge, and holds only while it dwarfs any other term.
    ratio = np.abs(smallest) / (most - least)
    floor = 1e-9 * smallest * ratio
    anywhere = np.where((ratio < 1e-3) & (np.abs(floor) > 10 * np.abs(ideal).max(1, keepdims=True)), floor, anywhere)

    misfit = np.linalg.norm(density.each(x, noise, best, "residual")[0], axis=-1)
    kept = np.where(np.isfinite(density.log_total(x, noise, best)), np.fmax(1 - SAFETY * shift / misfit, 0), 0.0)
    # Under heavy-tailed noise an outlier would take all of the shrinkage, so no reading gets less than its own error.
    left = np.minimum(kept[:, None] * np.abs(best - ideal), np.maximum(np.abs(best - ideal) - error, 0))
    optimistic = np.concatenate([anywhere, ideal + np.sign(best - ideal) * left])

    appended = slice(density.likelihood.num_terms, None)
    optimistic[:, appended] = np.tile(linear.level + reach, (2, 1))[:, appended]

    likeliest = np.clip(0, linear.centre - linear.half, linear.centre + linear.half)
    prior_rise = density.axes.log_prior(likeliest, noise) - density.axes.log_prior(x, noise)
    x, noise = np.tile(x, (2, 1)), np.tile(noise, (2, 1))
    return density.log_total(x, density.best_noise(x, noise, optimistic), optimistic).reshape(2, -1).min(0) + prior_rise
