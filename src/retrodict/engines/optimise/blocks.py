"""Sets of axes that act on separate readings, such as the rates of different experiments.

A random start must fall into the best basin of every set at once, which it hardly ever does. So each set is searched
on its own, with the others at their best. Every combination of the sets' peaks is then a mode of the whole.
"""

import numpy as np
from numpy.random import Generator

from retrodict.engines.optimise.maxima import PROBED_SHARES, LocalMaxima
from retrodict.engines.optimise.survey import redrawn
from retrodict.language.arrays import Floats
from retrodict.numerics.modes import NEGLIGIBLE, valley_between
from retrodict.numerics.weights import normalised
from retrodict.runtime.serialisation import State

STARTS_PER_AXIS, MOST_PER_BLOCK, _NUM_SCREENED = 24, 96, 32
_NUM_READ = 8  # The best maxima, whose Hessians show which axes meet.
_MOVED = 3.0  # In sds along some axis.
_MOST_PEAKS = 16  # Of one block.


def separate_blocks(maxima: LocalMaxima) -> list[np.ndarray]:
    """Axes that all meet the same others, and not all."""
    axes = maxima.objective.signal
    meets = (maxima.hessian[:_NUM_READ, axes[:, None], axes] != 0).any(0)
    kinds, kind_of = np.unique(meets, axis=0, return_inverse=True)
    return [axes[kind_of == index] for index, kind in enumerate(kinds) if not kind.all()]


def block_starts(maxima: LocalMaxima, blocks: list[np.ndarray], most: int, rng: Generator) -> Floats:
    """The best maximum with one block redrawn: as the best of many draws, and at random for modes that look poor."""
    objective, parts = maxima.objective, list[Floats]()
    for block in blocks:
        copies = np.tile(maxima.z[0], (min(STARTS_PER_AXIS * len(block), MOST_PER_BLOCK, most // len(blocks)) // 2, 1))
        parts += [redrawn(objective, copies, block, rng, count) for count in (_NUM_SCREENED, 1)]
    z = np.vstack(parts)
    return z[np.isfinite(objective.log_density(z))] if len(z) else z


def combinations(before: LocalMaxima, after: LocalMaxima, blocks: list[np.ndarray], most: int) -> State:
    """The `peaks` of each block that has several, their heaviest combinations `z`, and the share left `unlisted`."""
    sds = np.linalg.norm(before.roots[0], axis=1)
    moves = np.array([(np.abs(after.z - before.z[0]) / sds)[:, block].max(1) for block in blocks])
    # Shared unknowns may draw the other blocks along, but by much less.
    has_moved = moves > np.maximum(moves.max(0) / 4, _MOVED)
    z, shares, peaks = before.z[:1], np.ones(1), list[State]()
    for block, is_own in zip(blocks, has_moved & (has_moved.sum(0) == 1), strict=True):
        if not (others := _other_peaks(before, after, np.flatnonzero(is_own))):
            continue
        centres = np.r_[before.z[:1], after.z[others]][:, block]
        precisions = np.r_[before.hessian[:1], after.hessian[others]][:, block[:, None], block]
        peaks.append({"axes": block, "centres": centres, "precisions": precisions})
        products = np.outer(shares, normalised(np.r_[before.log_mass[0], after.log_mass[others]]))
        old, new = np.unravel_index(np.argsort(-products, axis=None, kind="stable")[:most], products.shape)
        z, shares = z[old], products[old, new]
        z[:, block] = centres[new]
    is_kept = (shares > shares[0] * np.exp(-NEGLIGIBLE)) & (len(peaks) > 1)
    return {"peaks": peaks, "z": z[is_kept], "unlisted": float(1 - shares.sum())}


def _other_peaks(before: LocalMaxima, after: LocalMaxima, found: np.ndarray) -> list[int]:
    """Of those `found`, the maxima that a valley parts from the first best one and from each other."""
    others = list[int]()
    for index in found[after.log_mass[found] > before.log_mass[0] - NEGLIGIBLE][:_MOST_PEAKS].tolist():
        z = np.r_[before.z[:1], after.z[others]]
        levels = np.minimum(np.r_[before.log_density[0], after.log_density[others]], after.log_density[index])
        if valley_between(after.objective.log_density, z, after.z[index], levels, PROBED_SHARES).all():
            others.append(index)
    return others
