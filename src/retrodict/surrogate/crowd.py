"""A quick, rough sample of an emulated posterior, good enough to place runs by."""

import numpy as np
from numpy.random import Generator

from retrodict.inference.target import Target
from retrodict.language.arrays import Floats

SIZE = 400
NUM_SWEEPS = 30


def wander(target: Target, z: Floats, rng: Generator) -> Floats:
    """Move points towards the posterior by differential evolution (ter Braak 2006). Empty if none is possible."""

    def log_density(points: Floats) -> Floats:
        return target.log_likelihood(points) - (points**2).sum(1) / 2

    heights = log_density(z)
    if not np.isfinite(heights).any():
        return z[:0]
    size = z.shape[1]
    for sweep in range(NUM_SWEEPS):
        if sweep in (0, NUM_SWEEPS // 2):  # Stragglers would take too long to arrive.
            near = np.flatnonzero(heights >= heights.max() - size - (30 if sweep == 0 else 12))
            chosen = rng.permutation(np.resize(rng.permutation(near), SIZE))
            z, heights = z[chosen], heights[chosen]
        lengths = 2.38 / np.sqrt(2 * size) * np.exp(rng.uniform(-2, 0.5, (SIZE, 1)))
        trials = z + lengths * (z[rng.permutation(SIZE)] - z[rng.permutation(SIZE)])
        reached = log_density(trials)
        moved = reached - heights > -rng.exponential(size=SIZE)
        z, heights = np.where(moved[:, None], trials, z), np.where(moved, reached, heights)
    return z
