"""Each group's mode, from many starts of its own. A joint search would need every group to be lucky at once."""

import numpy as np
from numpy.random import Generator

from retrodict.engines.gibbs.groups import Groups
from retrodict.language.arrays import Floats
from retrodict.numerics.differences import forward_jacobian, gradient_and_hessian, stencil
from retrodict.numerics.least_squares import damped_steps, limited
from retrodict.numerics.linalg import finite, inverse_root, solve
from retrodict.numerics.modes import NEGLIGIBLE
from retrodict.runtime.serialisation import State

_FIRST_STARTS, _STARTS, _LEAST_HITS = 6, 24, 4
_CLIMB_STEPS, _NEWTON_STEPS = 20, 8
_LENGTHS = np.array([0, 1 / 64, 1 / 8, 0.5, 1, 2, 5])
_DIFFERENCE = 1e-5  # In prior sds.
_FAR = 5.0  # In sds of the normal approximation.


def find_mode(groups: Groups, rng: Generator) -> State:
    """The mode `z`, and the `roots` of the covariance of each group and of what is shared. Nothing if in doubt."""
    target, own = groups.target, groups.own
    is_signal = np.isin(own[0], target.model_axes)
    z = target.prior.start()
    # The first round finds the noise, by which the second can weigh rivals.
    for count in (_FIRST_STARTS, _STARTS):
        ends = np.tile(z, (count + 1, 1))
        ends[1:, own[:, is_signal]] = rng.standard_normal((count, len(own), is_signal.sum()))
        for end in np.array_split(ends, min(len(ends), 1 + ends.shape[0] * target.likelihood.size // 2**15)):
            _climb(groups, end, own[:, is_signal])
            for _ in range(0 if is_signal.all() else _NEWTON_STEPS):
                _newton(groups, end, own[:, ~is_signal])
        z[own] = ends[groups.log_densities(ends, own).argmax(0)[:, None], own]
        for _ in range(_NEWTON_STEPS):
            hessians = [_newton(groups, z[None], axes)[0] for axes in (own, groups.shared) if axes.size]
    roots = list(map(inverse_root, hessians))
    # A region holds no more mass than its highest likelihood.
    top, log_likelihoods = groups.log_densities(z, own), groups.log_likelihoods(ends)
    is_heavy = log_likelihoods > top + np.linalg.slogdet(roots[0])[1] - NEGLIGIBLE
    offsets = ends[:, own] - z[own]
    squares = np.einsum("sgi,gij,sgj->sg", offsets, hessians[0], offsets)
    is_rival = is_heavy & (squares > _FAR**2) & (top - groups.log_densities(ends, own, log_likelihoods) < squares / 4)
    is_settled = np.isfinite(top).all() and not is_rival.any() and ((squares[1:] < _FAR**2).sum(0) >= _LEAST_HITS).all()
    return {"z": z, "roots": roots} if is_settled and groups.are_apart(z, rng) else {}


def _climb(groups: Groups, z: Floats, axes: np.ndarray) -> None:
    """Levenberg-Marquardt, in place, for each start and each group."""

    def placed(x: Floats) -> Floats:
        points = np.repeat(z[:, None], x.shape[-2], 1)
        points[..., axes] += x[..., None, :]
        return groups.residuals(points.reshape(-1, z.shape[1])).reshape(*points.shape[:2], -1)

    size, heights, damping = axes.shape[1], groups.log_densities(z, axes), np.full((len(z), len(axes)), np.nan)
    for _ in range(_CLIMB_STEPS):
        residuals, jacobian = map(finite, forward_jacobian(placed, np.zeros((len(z), size))))
        gradient = -groups.sums(jacobian * residuals[:, None]).mT - z[:, axes]
        hessian = np.moveaxis(groups.sums(jacobian[:, None] * jacobian[:, :, None]), -1, 1) + np.eye(size)
        damping = np.where(np.isnan(damping), 1e-2 * np.trace(hessian, axis1=2, axis2=3), damping)
        steps = damped_steps(hessian.reshape(-1, size, size), gradient.reshape(-1, 1, size), damping.reshape(-1, 1))
        trials = z.copy()
        trials[:, axes] += limited(steps.reshape(gradient.shape), z[:, axes])
        is_better = (found := groups.log_densities(trials, axes)) > heights
        z[:, axes] = np.where(is_better[..., None], trials[:, axes], z[:, axes])
        heights, damping = np.fmax(found, heights), damping * np.where(is_better, 0.2, 6)


def _newton(groups: Groups, z: Floats, axes: np.ndarray) -> Floats:
    """One step with a line search, in place. Returns the Hessians (start, block, axis, axis), made positive."""

    def heights(steps: Floats) -> Floats:
        points = np.repeat(z[None], len(steps), 0)
        points[..., axes] += steps
        return groups.log_densities(points, axes)

    around = heights(_DIFFERENCE * stencil(axes.shape[1])[:, None, None])
    gradient, hessian = map(finite, gradient_and_hessian(np.moveaxis(around, 0, -1), axes.shape[1], _DIFFERENCE))
    values, vectors = np.linalg.eigh(-hessian)
    hessian = vectors * np.maximum(np.abs(values), 1)[..., None, :] @ vectors.mT
    step = limited(solve(hessian, gradient))
    z[:, axes] += _LENGTHS[heights(_LENGTHS[:, None, None, None] * step).argmax(0)][..., None] * step
    return hessian
