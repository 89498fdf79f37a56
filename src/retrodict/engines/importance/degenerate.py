"""Recognise posteriors that no sampler can serve: a peak too narrow to find, or one of no width at all."""

import numpy as np
from numpy.random import Generator

from retrodict.engines.optimise.objective import Objective
from retrodict.engines.optimise.search import ModeSearch
from retrodict.engines.optimise.symmetry import Group
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.modes import Mode
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

NUM_TRIED = 32


def fits_exactly(target: Target, z: Floats) -> bool:
    """Whether, at the mode `z`, some unknown noise has shrunk to the rounding error of its readings."""
    objective = Objective(target)
    if not objective.noise.size:
        return False
    noises = target.likelihood.noise(target.prior.values(z[None]), objective.predict(z[None]))
    return any(np.max(noise.scale) < 1e-13 * np.max(np.abs(noise.centre)) for noise in noises.values())


def has_readings_to_spare(target: Target) -> bool:
    """If not, an exact fit is no surprise, and its peak, though infinitely high, holds next to no mass."""
    return target.likelihood.num_readings > len(Objective(target).signal)


def without_peaks(target: Target, context: Context) -> ModeSearch:
    """The prior stands in for a mode. Every axis counts as flat, so that tempering does the searching."""

    def highest_draw(rng: Generator) -> State:
        z = target.prior.sample(rng, NUM_TRIED)
        log_density = Objective(target).log_density(z)
        return {"z": z[log_density.argmax()], "log_density": float(log_density.max())}

    mode = Mode(**context.once("highest draw", highest_draw), root=np.eye(target.dimension))
    return ModeSearch([mode], Group.of(target.dimension), flat_axes=list(range(target.dimension)))


def ignored_parameters(target: Target, axes: list[int], z: Floats, rng: Generator) -> list[str]:
    """Those among `axes` that change nothing anywhere in their prior, if the fit shows that some should.

    It does when the model misses the data badly, or when no parameter at all changes the predictions.
    """
    objective, z, ignored = Objective(target), z[:NUM_TRIED], []
    before = target.log_likelihood(z)
    for axis in axes:
        changed = z.copy()
        changed[:, axis] = rng.standard_normal(len(z))
        change = target.log_likelihood(changed) - before
        if (np.abs(change[np.isfinite(change)]) < 1e-3).all():
            ignored.append(axis)
    residuals = target.residuals(z[:1], objective.predict(z[:1]))
    misses = np.nansum(residuals**2) > residuals.size + 10 * (2 * residuals.size) ** 0.5 + 30
    if not residuals.size or not (misses or len(ignored) == len(objective.signal)):
        return []
    return [target.prior.labels[axis] for axis in ignored]
