"""Where climbers start."""

import numpy as np
from numpy.random import Generator

from retrodict.engines.optimise.effort import affordable
from retrodict.engines.optimise.peaks import Peaks
from retrodict.engines.optimise.surface import Surface
from retrodict.language.arrays import Floats

NUM_PARENTS = 8


def starts(surface: Surface, rng: Generator, count: int, spare_runs: int, known: Peaks) -> Floats:
    """Up to `count` points. Once peaks are known, half are changed copies of the best."""
    if not known.hits.size or not surface.signal.size or count < 2:
        return _from_prior(surface, rng, count, spare_runs)
    copies = _changed_copies(surface, rng, count // 2, known)
    return np.concatenate([copies, _from_prior(surface, rng, count - len(copies), spare_runs)])


def _from_prior(surface: Surface, rng: Generator, count: int, spare_runs: int) -> Floats:
    """The user's hint, the best of many draws, and as many at random, for modes that look poor from afar."""
    target, is_hinted = surface.target, bool(surface.target.prior.starts)
    size = max(min(count * affordable(target, 1e-5 * count, 8, 256), spare_runs // 8), 1)
    for attempt, spread in enumerate((1, 1, 3, 10)):  # Further out only if the model has failed everywhere so far.
        z = target.prior.sample(rng, size)
        plain = spread * z * np.where(np.arange(size) % 4 == 3, 2, 1)[:, None]
        if not attempt:  # The same noise for most, so that their fits can be compared.
            plain[count:, surface.scatter] = 0
        z = np.where(target.allowed(plain)[:, None], plain, z)
        if is_hinted:
            z[0] = target.prior.start()
        heights = surface.height_at(z)
        usable = np.flatnonzero(np.isfinite(heights))
        if usable.size >= (1 if attempt else min(count, size)):
            ranked = usable[np.argsort(-heights[usable], kind="stable")]
            chosen = [*usable[: int(is_hinted)], *ranked[: (count + 1) // 2], *usable[:count]]
            return z[list(dict.fromkeys(chosen))[:count]]
    return z[:0]


def _changed_copies(surface: Surface, rng: Generator, count: int, known: Peaks) -> Floats:
    """A false peak is often right in most axes, and a twin of the true one often differs by a swap or a sign."""
    axes, parents = surface.signal, np.arange(count) % min(len(known.z), NUM_PARENTS)
    copies, rows = known.z[parents], np.arange(count)
    z, kind = copies[:, axes], rng.random(count)
    first, second = rng.permuted(np.tile(np.arange(len(axes)), (count, 1)), axis=1)[:, [0, -1]].T
    swapped, flipped = rows[kind < 0.2], rows[kind > 0.9]
    z[swapped, first[swapped]], z[swapped, second[swapped]] = z[swapped, second[swapped]], z[swapped, first[swapped]]
    z[flipped, first[flipped]] *= -1
    ignored = np.diagonal(known.precision[parents], axis1=1, axis2=2)[:, axes] < 4
    redrawn = rng.random(z.shape) < np.where(ignored, 0.7, min(1 / len(axes), 0.25))
    redrawn[rows, first] = True
    redrawn[swapped] = redrawn[flipped] = False
    copies[:, axes] = np.where(redrawn, rng.standard_normal(z.shape) * rng.choice([1, 2], (count, 1)), z)
    return copies[np.isfinite(surface.height_at(copies))]
