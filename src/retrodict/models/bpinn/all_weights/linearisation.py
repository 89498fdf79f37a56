"""How many Gauss-Newton steps a nonlinear problem needs, and whether they were enough."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from retrodict.language.arrays import Floats
from retrodict.likelihood.likelihood import Likelihood
from retrodict.models.bpinn.all_weights.density import Density
from retrodict.models.bpinn.all_weights.training import Fit

MAX_STEPS = 6
NUM_TRIED = 40
_SMALL_ERROR = 0.5
"""In residual sds."""


def density_of(fit: Fit, covariance: Floats, likelihood: Likelihood, conditioned: bool) -> Density:
    """Tried on the fitted network, with parameters spread half as wide again as `covariance` has them."""
    conditioned, rng = conditioned and bool(fit.rows.physics), np.random.default_rng(0)
    forms = {"conditioned": conditioned, "linear_physics": conditioned}
    density = Density(rows=fit.rows, likelihood=likelihood, fitted_z=fit.z, fitted_raw=fit.raw, **forms)
    if all(block.is_affine for block in fit.rows.blocks):
        return density
    parameters = fit.z + 1.5 * rng.standard_normal((NUM_TRIED, len(fit.z))) @ np.linalg.cholesky(covariance).T
    normals = rng.standard_normal((NUM_TRIED, fit.output.size))
    z = np.hstack([parameters, normals[:, : density.num_normals], np.tile(fit.hidden, (NUM_TRIED, 1))])
    while density.num_steps < MAX_STEPS:
        # Only the conditioned form's answer depends on the steps; the other's speed does.
        settled = np.abs(_change(density, z, 1)) < (0.15 if conditioned else 0.5)
        if np.mean(settled & (density.in_batches(density.linearisation_error, z, 0 * normals) < _SMALL_ERROR)) > 0.85:
            break
        density = replace(density, num_steps=density.num_steps + 1)
    holds = np.median(density.in_batches(density.linearisation_error, z, normals)) < _SMALL_ERROR
    return replace(density, linear_physics=conditioned and bool(holds))


def is_rough(density: Density, z: Floats, rng: Generator) -> bool:
    """Whether, at draws from the posterior, the conditioning depends on where the equations were linearised."""
    if not density.conditioned or all(block.is_affine for block in density.rows.physics):
        return False
    if not density.linear_physics:
        return not np.std(_change_in_conditioning(density, z)) < 0.1
    errors = density.in_batches(
        density.linearisation_error, z, rng.standard_normal((len(z), density.rows.network.num_output_weights))
    )
    return not (np.std(_change(density, z, 2)) < 0.1 and np.median(errors) < 2 * _SMALL_ERROR)


def _change(density: Density, z: Floats, more_steps: int) -> Floats:
    """In the log density, less what the draws share."""
    longer = replace(density, num_steps=density.num_steps + more_steps)
    change = density.in_batches(longer.log_likelihood, z) - density.in_batches(density.log_likelihood, z)
    return change - np.median(np.nan_to_num(change))


def _change_in_conditioning(density: Density, z: Floats) -> Floats:
    values, units = density.rows.prior.values(z), density.rows.units(density.split(z)[1])
    now, later = (replace(density, num_steps=density.num_steps + more).matrices(values, units) for more in (0, 2))
    return density.log_conditioning(later, units) - density.log_conditioning(now, units)
