"""The constant states that would meet readings or conditions, whatever their units."""

from collections.abc import Callable

import numpy as np

from retrodict.language.arrays import Floats

LARGEST_LOG = 80.0


def roots(miss: Callable[[Floats], Floats], count: int) -> Floats:
    """Where each of `count` monotone functions is zero, by bisection in logs on either side of zero."""
    signs = np.array([[1.0], [-1.0]])
    low, high = np.full((2, count), -LARGEST_LOG), np.full((2, count), LARGEST_LOG)
    first = np.sign(miss(signs * np.exp(low)))
    crosses = first * np.sign(miss(signs * np.exp(high))) < 0
    for _ in range(36 * crosses.any()):
        middle = (low + high) / 2
        before = np.sign(miss(signs * np.exp(middle))) == first
        low, high = np.where(before, middle, low), np.where(before, high, middle)
    found = np.where(crosses[0], np.exp(low[0]), np.where(crosses[1], -np.exp(low[1]), np.nan))
    found = np.where(miss(np.zeros((2, count)))[0] == 0, 0, found)
    return found[np.isfinite(found)]
