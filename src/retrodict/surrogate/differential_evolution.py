"""DE-MC (ter Braak 2006): each member of a population proposes z + gamma (a - b), for two other members."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from retrodict.language.arrays import Floats


def sweep(log_density: Callable[[Floats], Floats], z: Floats, current: Floats, rng: Generator) -> tuple[Floats, Floats]:
    """One Metropolis step of every member, whose log densities are `current`."""
    gamma = 2.38 / np.sqrt(2 * z.shape[1]) * np.exp(rng.uniform(-2, 0.5, (len(z), 1)))
    trials = z + gamma * (rng.permutation(z) - rng.permutation(z))
    proposed = log_density(trials)
    moved = proposed - current > -rng.exponential(size=len(z))
    return np.where(moved[:, None], trials, z), np.where(moved, proposed, current)
