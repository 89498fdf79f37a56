"""The maxima that are reported: of the posterior density on the priors' own scales, and of the likelihood."""

import numpy as np

from retrodict.engines.optimise.objective import Objective, affordable
from retrodict.engines.optimise.optimiser import Optimiser, searches_from
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.differences import gradient_and_hessian, stencil
from retrodict.numerics.least_squares import Searches
from retrodict.numerics.linalg import finite

TOLERANCE = 1e-7  # In nats: within a thousandth of an sd of the maximum.
MAX_STEPS = 300
STUCK = 1e-4  # A search that ends with more to gain has met a wall or a kink.
STILL_RISING = 0.1  # In nats, far out in the prior: the sign of a density with no bound.


def map_estimate(target: Target, z: Floats) -> Floats | None:
    """The maximum a posteriori point, from posterior draws `z` (draw, axis). None where the density has no bound."""
    return _maximise(Objective(target, lambda z: target.prior.log_stated_density(target.prior.values(z))), z)


def best_fit(target: Target, z: Floats) -> tuple[Floats, float] | None:
    """The maximum-likelihood point within the priors' support, and the log likelihood there, from posterior draws."""
    objective = Objective(target, lambda z: np.zeros(z.shape[:-1]))
    if (point := _maximise(objective, z)) is None:
        return None
    with np.errstate(all="ignore"):
        # A perfect fit lets the noise shrink, and the likelihood rise, without end.
        further = point + np.diag(np.sign(point))[objective.noise] * (np.abs(point[objective.noise, None]) > 3)
        highest, *beyond = objective.log_density(np.vstack([point, further]))
    is_saturated = target.likelihood.num_readings <= len(objective.signal)
    is_rising = max(beyond, default=highest) > highest + STILL_RISING
    if is_rising or (is_saturated and np.abs(point[objective.noise]).max(initial=0) > 5):
        return None
    return None if _runs_away(objective, point, z, highest) else (point, float(highest + target.prior.log_allowed_mass))


def _runs_away(objective: Objective, point: Floats, draws: Floats, highest: float) -> bool:
    """Whether the likelihood only levels off as values grow without bound, as along a ridge that the priors end."""
    prior, offset = objective.target.prior, point - draws.mean(0)
    if not (np.abs(offset) > 5 * draws.std(0))[objective.signal].any():
        return False
    with np.errstate(all="ignore"):
        points = np.vstack([draws.mean(0) + 0.8 * offset, point, draws[:: len(draws) // 100 + 1]])
        values = np.array(list(prior.reported(prior.values(points)).values()))
        is_moving = (np.abs(values[:, 1] - values[:, 0]) > 100 * np.ptp(values[:, 2:], axis=1)).any()
        return bool(is_moving and np.abs(point).max() > 8 and objective.log_density(draws[:32]).max() > highest - 3)


def _maximise(objective: Objective, z: Floats) -> Floats | None:
    target = objective.target
    z = z[:: max(len(z) // affordable(target, 2e-3, 32, 256), 1)]
    with np.errstate(all="ignore"):
        scores = objective.log_density(z)
        starts = z[np.argsort(-scores, kind="stable")[: affordable(target, 2e-3, 2, 6)]]
        if not np.isfinite(scores).any() or _unbounded(objective, starts[0]):
            return None
        around = objective.log_prior(starts[0] + 0.01 * stencil(z.shape[1], False))
        hessian = gradient_and_hessian(around, z.shape[1], 0.01)[1]
    objective.prior_precision = np.maximum(finite(-np.diagonal(hessian)), 1e-8)
    ends = Optimiser(objective, TOLERANCE, MAX_STEPS, _is_promising).run(searches_from(starts, damping=0.1))
    best = ends["log_density"].argmax()
    return ends["z"][best] if ends["predicted_gain"][best] < STUCK else cross_entropy(objective, ends["z"][best], z)


def _is_promising(searches: Searches) -> np.ndarray:
    """Whether it may yet overtake the best, and is not just creeping."""
    hoped = searches["log_density"] + 10 * searches["predicted_gain"] + 30 * searches["mean_gain"]
    return (hoped >= searches["log_density"].max()) & ((searches["num_steps"] <= 10) | (searches["mean_gain"] > 1e-5))


def cross_entropy(objective: Objective, point: Floats, draws: Floats) -> Floats:
    """Cross-entropy method (Rubinstein 1999), for where gradients mislead: a cloud shrinks around its best quarter."""
    rng, count = np.random.default_rng(0), max(64, 8 * len(point))
    movable = np.isin(np.arange(len(point)), [*objective.signal, *objective.noise])
    offsets, centre, highest = (draws - draws.mean(0)) * movable, point, objective.log_density(point[None])[0]
    num_rounds = affordable(objective.target, 0.5 / count, 0, 60)
    for _ in range(num_rounds if 4 * num_rounds >= len(point) else 0):  # In fewer, the cloud would barely shrink.
        cloud = centre + rng.standard_normal((count, len(offsets))) @ offsets / len(offsets) ** 0.5
        scores = objective.log_density(cloud)
        best = np.argsort(-scores, kind="stable")[: count // 4]
        if scores[best[0]] > highest:
            point, highest = cloud[best[0]], scores[best[0]]
        if scores[best[-1]] > highest - 1e-5:
            break
        # Measured from the old centre, the cloud stretches along the way that it is moving.
        offsets, centre = cloud[best] - centre, cloud[best].mean(0)
    return point


def _unbounded(objective: Objective, z: Floats) -> bool:
    """Whether the density goes on rising towards an edge of the prior, as when a spread of groups shrinks to zero."""
    size = len(z)
    far = np.tile(z, (2, size, 2, 1))
    far[0, range(size), :, range(size)], far[1, range(size), :, range(size)] = (-5.0, -6.5), (5.0, 6.5)
    far = far.reshape(2 * size, 2, size)
    rising = far[np.diff(objective.log_prior(far))[:, 0] > STILL_RISING]
    if not len(rising):
        return False
    return bool((np.diff(objective.log_density(rising.reshape(-1, size)).reshape(-1, 2)) > STILL_RISING).any())
