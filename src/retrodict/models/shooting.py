"""Incremental shooting: from a rough estimate to the mode of an initial-value problem that may be chaotic.

Readings are taken up in order of time, only as far as the estimate so far can predict them (Pires, Vautard and
Talagrand 1996). Each stretch sharpens the estimate, which then reaches further.
"""

from collections.abc import Callable

import numpy as np
from scipy.optimize import least_squares

from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.differences import central_jacobian, stencil
from retrodict.numerics.linalg import inverse_root
from retrodict.numerics.modes import Mode

PREDICTABLE = 5.0  # In noise sds: the uncertainty of a prediction, up to which it is taken as linear in the parameters.
DISTRUST = 3.0  # The estimate's own sds are widened by this.
STEP = 0.05  # Of differences, in current sds. Far shorter ones would show the solver's changing steps.
MAX_STAGES, MAX_EVALUATIONS = 40, 20
FAILED_RESIDUAL = 1e6


def shoot(target: Target, estimate: Mode, times: Floats) -> Mode:
    """`times` has one entry for each reading. The noise keeps its estimate."""
    axes, z, horizon = target.model_axes, estimate.z, -np.inf
    guide = np.linalg.inv(DISTRUST * np.linalg.cholesky(estimate.covariance[np.ix_(axes, axes)]))
    root = np.zeros((len(z), len(axes)))
    root[axes] = np.linalg.inv(guide)

    def residuals(points: Floats) -> Floats:
        """Of the readings up to the horizon; then of the estimate, or of the prior once all readings count."""
        own = _residuals(target, points)[:, times <= horizon]
        return np.hstack([own, (points - estimate.z)[:, axes] @ guide.T if horizon < times.max() else points[:, axes]])

    for stage in range(MAX_STAGES):
        around = z + STEP * stencil(len(axes), crossed=False) @ root.T
        sds = np.linalg.norm(central_jacobian(_residuals(target, around), STEP), axis=0)
        is_unpredictable = (times > horizon) & (sds > PREDICTABLE) & (stage < MAX_STAGES - 1)
        horizon = times[is_unpredictable].min(initial=times.max())
        z, root = _minimised(residuals, z, root)
        if horizon == times.max():
            break
    z, root = _minimised(residuals, z, root)
    whole = np.diag(np.sqrt(np.diag(estimate.covariance)))
    whole[:, axes] = root
    return Mode(z=z, log_density=float(target.log_posterior(z[None])[0]), root=whole)


def _residuals(target: Target, z: Floats) -> Floats:
    residuals = np.nan_to_num(target.residuals(z, target.predict(z)), nan=FAILED_RESIDUAL)
    return np.clip(residuals, -FAILED_RESIDUAL, FAILED_RESIDUAL)


def _minimised(residuals: Callable[[Floats], Floats], z: Floats, root: Floats) -> tuple[Floats, Floats]:
    """Least squares along the columns of `root`: the best point, and the root of its covariance."""
    offsets = STEP * stencil(root.shape[1], crossed=False)
    found = least_squares(
        lambda x: residuals((z + root @ x)[None])[0],
        np.zeros(root.shape[1]),
        lambda x: central_jacobian(residuals(z + (x + offsets) @ root.T), STEP).T,
        ftol=1e-5,
        max_nfev=MAX_EVALUATIONS,
    )
    return z + root @ found.x, root @ inverse_root(found.jac.T @ found.jac)
