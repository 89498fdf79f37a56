"""Sets of axes that act on separate readings, such as the rates of different experiments.

A random start must fall into the best basin of every set at once, which it hardly ever does. So each set is searched
on its own, with the others at their best.
"""

import numpy as np
from numpy.random import Generator

from retrodict.engines.optimise.maxima import LocalMaxima
from retrodict.engines.optimise.survey import redrawn
from retrodict.language.arrays import Floats

STARTS_PER_BLOCK, _NUM_SCREENED = 96, 32
_NUM_READ = 8  # The best maxima, whose Hessians show which axes meet.


def separate_blocks(maxima: LocalMaxima) -> list[np.ndarray]:
    """Axes that all meet the same others, and not all. A lone axis is left to the surveys and mutations."""
    axes = maxima.objective.signal
    meets = (maxima.hessian[:_NUM_READ, axes[:, None], axes] != 0).any(0)
    kinds, kind_of = np.unique(meets, axis=0, return_inverse=True)
    blocks = [axes[kind_of == index] for index, kind in enumerate(kinds) if not kind.all()]
    return [block for block in blocks if len(block) > 1]


def block_starts(maxima: LocalMaxima, blocks: list[np.ndarray], most: int, rng: Generator) -> Floats:
    """The best maximum with one block redrawn: as the best of many draws, and at random for modes that look poor."""
    objective, copies = maxima.objective, np.tile(maxima.z[0], (min(STARTS_PER_BLOCK, most // len(blocks)) // 2, 1))
    z = np.vstack([redrawn(objective, copies, block, rng, count) for block in blocks for count in (_NUM_SCREENED, 1)])
    return z[np.isfinite(objective.log_density(z))] if len(z) else z


def best_of_each(before: LocalMaxima, after: LocalMaxima, blocks: list[np.ndarray]) -> Floats:
    """One start that joins what the searches gained in different blocks, or none if fewer than two gained."""
    z, gained = before.z[0].copy(), set[int]()
    for better in after.z[after.log_density > before.log_density[0] + 0.1][::-1]:
        gained.add(index := int(np.argmax([np.linalg.norm((better - before.z[0])[block]) for block in blocks])))
        z[blocks[index]] = better[blocks[index]]
    return z[None][: len(gained) > 1]
