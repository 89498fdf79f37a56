"""Prior sensitivity: how far the automatic prior of the state, which the user did not choose, moves the parameters."""

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer.output_layer import Solution
from retrodict.models.bpinn.last_layer.search import LinearisationPoint
from retrodict.numerics.modes import NEGLIGIBLE

WIDENING = 10.0
VAGUE_SD = 0.25
"""Of the prior's. The Occam factor changes too slowly to make a narrower posterior by itself."""
MAX_SHIFT, MAX_VAGUE_SHIFT = 0.5, 0.2
"""In posterior sds. A 90% interval that is off by the first still covers 87%. Where the readings say little, the
shifts that can be measured are only a part of what another prior would do, so the second applies."""


def prior_shifts(point: LinearisationPoint, z: Floats, own: Solution) -> Floats:
    """For each axis, in posterior sds, from draws `z` and their solution. NaN if that cannot be found.

    It is the effect of a tenfold wider prior. For a parameter that the readings leave vague, it is at least that of
    the Occam factor: the prior favours values at which few states meet the equations, however wide it is.
    """
    if point.output.is_pinned or not len(point.z):
        return np.zeros(len(point.z))
    of_occam = np.where(is_vague(point), mean_shifts(point, z, own.log_occam), 0)
    return of_occam if np.any(of_occam > allowed_shifts(point)) else np.maximum(_of_widening(point, z, own), of_occam)


def allowed_shifts(point: LinearisationPoint) -> Floats:
    return np.where(is_vague(point), MAX_VAGUE_SHIFT, MAX_SHIFT)


def is_vague(point: LinearisationPoint) -> np.ndarray:
    """For each axis. Those of the noise never are, since the Occam factor only counts their degrees of freedom."""
    is_in_model = np.isin(np.arange(len(point.z)), point.task.likelihood.model_axes)
    return is_in_model & (np.diag(point.covariance) > VAGUE_SD**2)


def mean_shifts(point: LinearisationPoint, z: Floats, changes: Floats) -> Floats:
    """What reweighting by exp(changes) does to each mean, to first order: their covariance, found by regression."""
    if not np.isfinite(changes).all():
        return np.full(len(point.z), np.nan)
    if len(z) <= len(point.z):  # A regression would see only part of the slope. No mean moves by more than this.
        return np.full(len(point.z), changes.std(ddof=1))
    whitened = np.linalg.solve(point.root, (z - z.mean(axis=0)).T).T
    slopes = np.linalg.lstsq(whitened, changes - changes.mean())[0]
    return np.abs(point.root @ slopes) / np.linalg.norm(point.root, axis=1)


def _of_widening(point: LinearisationPoint, z: Floats, own: Solution) -> Floats:
    # Where so wide a prior is lost in the rounding of the physics, the physics is loosened with it.
    shifts = np.full(len(point.z), np.nan)
    for slack in (1, WIDENING):
        changes = {"amplitude": WIDENING * point.output.amplitude, "residual_sd": slack * point.output.residual_sd}
        if wider := point.changed(**changes):
            gains = wider.log_densities(z) - point.output.log_posterior(z, own)
            # If the evidence rules out so wide a prior, one half way to it is as far as need be allowed for.
            shifts = mean_shifts(point, z, gains) * np.where(is_vague(point) | (gains.mean() > -NEGLIGIBLE), 1, 0.5)
        if np.isfinite(shifts).all():
            break
    return shifts
