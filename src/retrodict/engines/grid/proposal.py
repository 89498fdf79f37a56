"""Draws from within cells that follow a ridge, however thin, and their density."""

import numpy as np
from numpy.random import Generator
from scipy.special import expit, logit

from retrodict.language.arrays import Floats

SCALES = np.array([0.6, 1.3, 8.0])
"""Of logistic distributions, in sds. The first is close to a normal; the others cover heavy tails and mistakes."""
CHANCES = np.array([0.77, 0.2, 0.03])


def propose(peak: Floats, root: Floats, size: int, rng: Generator) -> tuple[Floats, Floats]:
    """One point for each row of `peak` and `root`, and the log of its density. The first `size` axes lie in [-1, 1].

    Each coordinate is drawn given those before it, cut to the cell (Geweke, Hajivassiliou and Keane).
    """
    count, full = peak.shape
    chosen = rng.choice(len(SCALES), count, p=CHANCES), np.arange(count)
    points, densities = peak.copy(), np.repeat(CHANCES[:, None], count, axis=1)
    for axis in range(full):
        diagonal = root[:, axis, axis]
        middle = peak[:, axis] - np.vecdot(root[:, axis, :axis], (points - peak)[:, :axis]) / diagonal
        scales = SCALES[:, None] / diagonal
        below, within = np.zeros_like(scales), np.ones_like(scales)
        if axis < size:
            # Beyond ten scales only the exponential tail is inside, and it is the same wherever it starts.
            middle = np.clip(middle, -1 - 10 * scales[0], 1 + 10 * scales[0])
            below = expit((-1 - middle) / scales)
            within = expit((1 - middle) / scales) - below
        drawn = middle + scales[chosen] * logit(below[chosen] + within[chosen] * rng.random(count))
        points[:, axis] = np.clip(drawn, -1, 1) if axis < size else drawn
        tail = np.exp(-np.abs(points[:, axis] - middle) / scales)
        densities *= tail / (np.square(1 + tail) * SCALES[:, None] * within)
    return points, np.log(densities.sum(0)) + np.log(np.diagonal(root, axis1=1, axis2=2)).sum(1)
