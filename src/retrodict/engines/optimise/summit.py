"""The maxima that are reported: of the posterior density on the priors' own scales, and of the likelihood."""

from functools import partial

import numpy as np

from retrodict.engines.optimise.climb import advance, climbers
from retrodict.engines.optimise.effort import affordable
from retrodict.engines.optimise.surface import Surface
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.differences import gradient_and_hessian, stencil
from retrodict.numerics.linalg import finite

TOLERANCE = 1e-7
MAX_STEPS = 300


def peak(target: Target, z: Floats) -> Floats | None:
    """Climb from the highest of the posterior draws `z`, (draw, axis). None where the density has no bound."""
    return _climb(Surface(target, partial(_log_prior, target)), z)


def best_fit(target: Target, z: Floats) -> tuple[Floats, float] | None:
    """The maximum-likelihood point within the priors' support, and the log likelihood there, from posterior draws."""
    surface = Surface(target, lambda z: np.zeros(z.shape[:-1]))
    if (top := _climb(surface, z)) is None:
        return None
    with np.errstate(all="ignore"):
        # A perfect fit lets the noise shrink, and the likelihood rise, without end.
        further = top + np.diag(np.sign(top))[surface.scatter] * (np.abs(top[surface.scatter, None]) > 3)
        height, *beyond = surface.height_at(np.vstack([top, further]))
    is_saturated = target.likelihood.num_readings <= len(surface.signal)
    if max(beyond, default=height) > height + 0.1 or (is_saturated and np.abs(top[surface.scatter]).max(initial=0) > 5):
        return None
    if _runs_away(surface, top, z, height):
        return None
    return top, float(height + target.prior.log_allowed_mass)


def _runs_away(surface: Surface, top: Floats, draws: Floats, height: float) -> bool:
    """Whether the likelihood only levels off as values grow without bound, as along a ridge that the priors end."""
    prior, offset = surface.target.prior, top - draws.mean(0)
    if not (np.abs(offset) > 5 * draws.std(0))[surface.signal].any():
        return False
    with np.errstate(all="ignore"):
        points = np.vstack([draws.mean(0) + 0.8 * offset, top, draws[:: len(draws) // 100 + 1]])
        values = np.array(list(prior.reported(prior.values(points)).values()))
        is_moving = (np.abs(values[:, 1] - values[:, 0]) > 100 * np.ptp(values[:, 2:], axis=1)).any()
        return bool(is_moving and np.abs(top).max() > 8 and surface.height_at(draws[:32]).max() > height - 3)


def _climb(surface: Surface, z: Floats) -> Floats | None:
    target = surface.target
    z = z[:: max(len(z) // affordable(target, 2e-3, 32, 256), 1)]
    with np.errstate(all="ignore"):
        heights = surface.height_at(z)
        starts = z[np.argsort(-heights, kind="stable")[: affordable(target, 2e-3, 2, 6)]]
        if not np.isfinite(heights).any() or _unbounded(surface, starts[0]):
            return None
        around = surface.log_prior(starts[0] + 0.01 * stencil(z.shape[1], False))
        hessian = gradient_and_hessian(around, z.shape[1], 0.01)[1]
    surface.stiffness = np.maximum(finite(-np.diagonal(hessian)), 1e-8)
    state = climbers(starts)
    state["damping"][:] = 0.1
    for step in range(MAX_STEPS):
        state = advance(surface, state, TOLERANCE)
        best = state["height"].argmax()
        state["active"] &= state["height"] + 10 * state["gain"] + 30 * state["pace"] >= state["height"][best]
        if step >= 10:
            state["active"] &= state["pace"] > 1e-5
        if not state["active"].any():
            break
    top = state["z"][best]
    return top if state["gain"][best] < 1e-4 else _feel_for_top(surface, top, z)


def _feel_for_top(surface: Surface, top: Floats, draws: Floats) -> Floats:
    """Slopes mislead at a wall or a kink. There a cloud of points shrinks around its best (Rubinstein 1999)."""
    rng, count = np.random.default_rng(0), max(64, 8 * len(top))
    movable = np.isin(np.arange(len(top)), [*surface.signal, *surface.scatter])
    offsets, centre, height = (draws - draws.mean(0)) * movable, top, surface.height_at(top[None])[0]
    for _ in range(affordable(surface.target, 0.5 / count, 0, 60)):
        cloud = centre + rng.standard_normal((count, len(offsets))) @ offsets / len(offsets) ** 0.5
        heights = surface.height_at(cloud)
        best = np.argsort(-heights, kind="stable")[: count // 4]
        if heights[best[0]] > height:
            top, height = cloud[best[0]], heights[best[0]]
        if heights[best[-1]] > height - 1e-5:
            break
        # Measured from the old centre, the cloud stretches along the way that it is moving.
        offsets, centre = cloud[best] - centre, cloud[best].mean(0)
    return top


def _log_prior(target: Target, z: Floats) -> Floats:
    prior = target.prior
    return prior.log_stated_density(prior.values(z))


def _unbounded(surface: Surface, z: Floats) -> bool:
    """Whether the density goes on rising towards an edge of the prior, as when a spread of groups shrinks to zero."""
    size = len(z)
    far = np.tile(z, (2, size, 2, 1))
    far[0, range(size), :, range(size)], far[1, range(size), :, range(size)] = (-5.0, -6.5), (5.0, 6.5)
    far = far.reshape(2 * size, 2, size)
    rising = far[np.diff(surface.log_prior(far))[:, 0] > 0.1]
    return bool(len(rising) and (np.diff(surface.height_at(rising.reshape(-1, size)).reshape(-1, 2)) > 0.1).any())
