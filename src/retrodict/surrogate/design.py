"""Where to run the model next. Points are (run, axis) in `z`."""

import numpy as np
from numpy.random import Generator
from scipy.special import ndtri

from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.surrogate.emulation import Emulation
from retrodict.surrogate.gaussian_process import most_informative

NUM_CANDIDATES = 300


def initial_design(target: Target, count: int, rng: Generator) -> Floats:
    """The user's start or the median, and a Latin hypercube: over the prior, or about a mode that is known."""
    size, axes = target.dimension, target.model_axes
    slots = rng.permuted(np.broadcast_to(np.arange(count - 1)[:, None], (40, count - 1, size)), axis=1)
    cubes = ndtri((slots + rng.uniform(0.3, 0.7, slots.shape)) / (count - 1))
    cube = cubes[np.linalg.svd(cubes[..., axes], compute_uv=False)[:, -1].argmax()]
    if mode := target.start:
        z = np.vstack([mode.z, mode.z + 1.5 * cube @ mode.root.T])
        return z[target.allowed(z)]
    z = np.vstack([target.prior.start(), cube])
    return np.where(target.allowed(z)[:, None], z, target.prior.sample(rng, count))


def informative(emulation: Emulation, fixed: Floats, candidates: Floats, count: int) -> Floats:
    """`fixed`, then the candidates that leave the least error over all of them, `count` in all."""
    pool = np.concatenate([fixed[:count], candidates[:NUM_CANDIDATES]])
    process, x, num_fixed = emulation.interpolant.process, emulation.transform.of_z(pool), len(fixed[:count])
    chosen = most_informative(process, x, count - num_fixed, num_fixed)
    return pool[[*range(num_fixed), *chosen]]


def query_by_committee(emulation: Emulation, z: Floats, count: int, rng: Generator) -> Floats:
    """Up to `count` of the points, where the guesses of whether the model fails differ most."""
    votes = emulation.failures(z).mean(0)
    weights = votes * (1 - votes)
    count = min(count, int(np.count_nonzero(weights)))
    return z[rng.choice(len(z), count, replace=False, p=weights / weights.sum())] if count else z[:0]
