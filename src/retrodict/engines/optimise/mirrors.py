"""Which symmetries a target has, by running it at mirror images; and its searches' ends folded by them."""

import numpy as np
from numpy.random import Generator

from retrodict.engines.optimise.maxima import LocalMaxima, squared_distance
from retrodict.engines.optimise.symmetry import Group, Symmetry, candidates
from retrodict.language.arrays import Floats
from retrodict.numerics.least_squares import Searches

_NUM_CHECKS, _NUM_COMPARED, _NUM_MIRRORED = 6, 16, 128  # Points; and modes, for the last two.
_APART = 3.0  # In sds. A symmetry that moves no mode further makes no second one.


def find_symmetries(maxima: LocalMaxima, rng: Generator, most: int) -> list[Symmetry]:
    """Those that hold for the prior and the likelihood alike, from about `most` runs."""
    target, best = maxima.objective.target, maxima.z[0]
    tried = list(dict.fromkeys([*_between_equals(maxima), *candidates(target.prior)]))
    heavy = np.argsort(-maxima.log_mass, kind="stable")[:4]
    gaps = [np.reshape([s.apply(z) - z for s in tried], (-1, len(z))) for z in maxima.z[heavy]]
    moves = np.transpose(list(map(squared_distance, gaps, maxima.roots[heavy])))
    tried = [each for each, moved in zip(tried, moves, strict=True) if np.max(moved) > _APART**2][:most]
    near = best + rng.standard_normal((_NUM_CHECKS // 2, len(best))) @ maxima.roots[0].T
    for z in (best[None], np.vstack([near, rng.standard_normal(near.shape)])):
        if tried:
            own, *images = target.log_likelihood(np.vstack([z, *(s.apply(z) for s in tried)])).reshape(-1, len(z))
            tried = [each for each, image in zip(tried, images, strict=True) if np.allclose(image, own, 1e-6, 2e-3)]
    return tried


def mirror_starts(maxima: LocalMaxima, group: Group, most: int) -> Floats:
    """New places that fit about as well as a known mode, with its values swapped or negated, whatever the priors.

    The highest come first.
    """
    objective, prior, best = maxima.objective, maxima.objective.target.prior, maxima.z[:1]
    tried = candidates(prior, any_priors=True)[:most]
    with np.errstate(all="ignore"):
        # Where the best mode's image is outside the priors, another mode's may be inside.
        images = np.concatenate([best[:0], *(each.in_values(prior, best) for each in tried)])
        is_inside = np.isfinite(images).all(1)
        heights = np.full(len(tried), np.inf)
        heights[is_inside] = objective.target.log_likelihood(images[is_inside])
        lowest = objective.target.log_likelihood(best)[0] - 30
        held = [each for each, height in zip(tried, heights, strict=True) if height > lowest]
        heavy = maxima.z[np.flatnonzero(maxima.shares > 1e-4)[:_NUM_MIRRORED]]
        z = np.concatenate([best[:0], *(each.in_values(prior, heavy) for each in held)])
    z = z[np.isfinite(z).all(1)][:most]
    z = group.folded(z, best[0])
    for known, root in zip(maxima.z[:_NUM_MIRRORED], maxima.roots, strict=False):
        z = z[squared_distance(z - known, root) > _APART**2]
    z = np.unique(z, axis=0)
    order = np.argsort(-(heights := objective.log_density(z)), kind="stable")
    return z[order[heights[order] > maxima.log_density[0] - 40]]


def folded(ends: Searches, group: Group) -> Searches:
    """Each at its mirror image that is nearest to the highest."""
    if len(group) == 1:
        return ends
    elements = group.nearest(ends["z"], ends["z"][ends["log_density"].argmax()])
    orders, signs = group.orders[elements], group.signs[elements]
    hessian = ends["hessian"][np.arange(len(orders))[:, None, None], orders[:, :, None], orders[:, None]]
    return ends | {"z": group.apply(ends["z"], elements), "hessian": hessian * signs[:, :, None] * signs[:, None]}


def _between_equals(maxima: LocalMaxima) -> list[Symmetry]:
    """For maxima as high as the best, the signed permutation that matches their coordinates."""
    best, found = maxima.z[0], []
    for z in maxima.z[1:_NUM_COMPARED][maxima.log_density[1:_NUM_COMPARED] > maxima.log_density[0] - 0.02]:
        order = np.abs(np.abs(z)[:, None] - np.abs(best)).argmin(1)
        if len(set(order.tolist())) == len(order):
            found.append(Symmetry(tuple(order.tolist()), tuple(np.where(z * best[order] < 0, -1, 1).tolist())))
    return found
