"""Sets of points, (point, axis)."""

import itertools
from collections.abc import Sequence

import numpy as np

from retrodict.language.arrays import Floats


def lattice(levels: Sequence[Floats]) -> Floats:
    """Every combination of the levels, the last axis changing fastest."""
    return np.stack(np.meshgrid(*levels, indexing="ij"), axis=-1).reshape(-1, len(levels))


def monomials(points: Floats, degree: int) -> Floats:
    """(point, term): every product of up to `degree` of the axes, the constant first."""
    with_one = np.column_stack([np.ones(len(points)), points])
    products = itertools.combinations_with_replacement(range(with_one.shape[1]), degree)
    return np.column_stack([with_one[:, list(product)].prod(axis=1) for product in products])
