"""Sets of points, (point, axis)."""

import itertools
from collections.abc import Sequence

import numpy as np

from retrodict.language.arrays import Floats

NUMBERS_IN_MEMORY = 2**21  # 16 MB: the size of the arrays in which work on many points is done.


def lattice(levels: Sequence[Floats]) -> Floats:
    """Every combination of the levels, the last axis changing fastest."""
    return np.stack(np.meshgrid(*levels, indexing="ij"), axis=-1).reshape(-1, len(levels))


def monomials(points: Floats, degree: int) -> Floats:
    """(point, term): every product of up to `degree` of the axes, the constant first."""
    with_one = np.column_stack([np.ones(len(points)), points])
    products = itertools.combinations_with_replacement(range(with_one.shape[1]), degree)
    return np.column_stack([with_one[:, list(product)].prod(axis=1) for product in products])


def spread_out(x: Floats, taken: list[int], count: int) -> list[int]:
    """Add to `taken` the point farthest from all taken so far, until there are `count`."""
    taken, gaps = list(taken), np.full(len(x), np.inf)
    for turn in range(min(count, len(x))):
        if turn == len(taken):
            if gaps.max() == 0:
                break
            taken.append(int(gaps.argmax()))
        gaps = np.minimum(gaps, ((x - x[taken[turn]]) ** 2).sum(1))
    return taken
