"""Metropolis moves of one block of axes between its peaks. Other moves change every block, and so seldom cross."""

import numpy as np
from numpy.random import Generator

from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.linalg import inverse, inverse_root, matvec
from retrodict.numerics.modes import log_standard_normal
from retrodict.runtime.serialisation import State


def leapt(target: Target, population: State, peaks: State, rng: Generator) -> State:
    """Each particle is offered the like place about another peak: the same in the standard units of each."""
    z, axes, centres = population["z"], peaks["axes"], peaks["centres"]
    roots = inverse_root(peaks["precisions"])
    whiten, log_volumes = inverse(roots), np.linalg.slogdet(roots)[1]

    def nearest(z: Floats) -> np.ndarray:
        return (matvec(whiten, z[:, None, axes] - centres) ** 2).sum(-1).argmin(1)

    old, moved = nearest(z), z.copy()
    new = (old + rng.integers(1, len(centres), len(z))) % len(centres)
    moved[:, axes] = centres[new] + matvec(roots[new], matvec(whiten[old], z[:, axes] - centres[old]))
    found, can_return = np.full(len(z), -np.inf), nearest(moved) == new
    found[can_return] = target.log_likelihood(moved[can_return])
    rise = log_standard_normal(moved) - log_standard_normal(z) + log_volumes[new] - log_volumes[old]
    is_taken = -rng.exponential(size=len(z)) < found - population["log_likelihood"] + rise
    return population | {
        "z": np.where(is_taken[:, None], moved, z),
        "log_likelihood": np.where(is_taken, found, population["log_likelihood"]),
        "spent": population["spent"] + len(z),
    }
