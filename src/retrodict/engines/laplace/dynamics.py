"""Hamiltonian trajectories in which a normal approximation is followed exactly, as a rotation.

Only the posterior's departure from that approximation limits the step, so the step does not shrink as a field gets
more terms (Beskos et al. 2011; Shahbaba et al. 2014).
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from retrodict.engines.laplace.derivatives import Derivatives
from retrodict.engines.laplace.low_rank import LowRankNormal
from retrodict.language.arrays import Floats

MOST_STEPS = 400
_SHORTEST, _LONGEST = 0.6, 1.3  # Shares of the step. The short ones get into stiff corners, and out again.
_DIVERGENCE = 1000.0  # An error of the energy, as in Stan.


@dataclass(frozen=True)
class Transition:
    """Each is (chain,)."""

    chances: Floats
    diverged: np.ndarray
    num_steps: int


class Chains:
    """Several in step with one another, so that each solve fills the lanes."""

    def __init__(self, derivatives: Derivatives, normal: LowRankNormal, z: Floats, stop: np.ndarray) -> None:
        self._stop = stop
        self._derivatives, self._normal, self._white = derivatives, normal, normal.whitened(z)
        self.z, self.log_likelihood, self._rest, self._force = self._at(self._white)

    def advance(self, step: float, duration: float, rng: Generator) -> Transition:
        """The duration is jittered, so that no direction comes back to where it was. So is each chain's step."""
        count = min(int(np.ceil(duration * rng.uniform(0.6, 1.4) / step)), MOST_STEPS)
        steps = min(step, duration) * rng.uniform(_SHORTEST, _LONGEST, (len(self.z), 1))
        cos, sin = np.cos(steps), np.sin(steps)
        white, momentum, force = self._white, rng.standard_normal(self._white.shape), self._force
        before = _normal_energy(white, momentum) - self._rest
        diverged = np.zeros(len(white), bool)
        for _ in range(count):
            momentum = momentum + steps / 2 * force
            white, momentum = cos * white + sin * momentum, cos * momentum - sin * white
            z, log_likelihood, rest, force = self._at(white)
            momentum += steps / 2 * force
            error = _normal_energy(white, momentum) - rest - before
            diverged |= np.isfinite(rest) & (error > _DIVERGENCE)
            if diverged.all():
                break
            if diverged.any():  # They wait at their start, where the model is sure to work.
                white[diverged], momentum[diverged], force[diverged] = self._white[diverged], 0.0, 0.0
        chances = np.where(diverged, 0.0, np.exp(-np.maximum(np.nan_to_num(error, nan=np.inf), 0)))
        moves = rng.random(len(chances)) < chances
        self._white = np.where(moves[:, None], white, self._white)
        self._force = np.where(moves[:, None], force, self._force)
        self.z = np.where(moves[:, None], z, self.z)
        self.log_likelihood = np.where(moves, log_likelihood, self.log_likelihood)
        self._rest = np.where(moves, rest, self._rest)
        return Transition(chances, diverged, count)

    def _at(self, white: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """`z`, its log likelihood, the log density less a standard normal's in `white`, and the gradient of that."""
        if self._stop[0]:
            raise KeyboardInterrupt
        z = self._normal.coloured(white)
        log_likelihood, gradient = self._derivatives.gradient(z)
        rest = log_likelihood + np.einsum("ij,ij->i", white - z, white + z) / 2
        return z, log_likelihood, rest, self._normal.scaled(gradient - z) + white


def _normal_energy(white: Floats, momentum: Floats) -> Floats:
    return (np.einsum("ij,ij->i", white, white) + np.einsum("ij,ij->i", momentum, momentum)) / 2
