"""Running the chains side by side."""

from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.random import Generator

from retrodict.engines.nuts.centring import Centring, Pull
from retrodict.engines.nuts.kernel import RUN_LENGTH, Kernel, Path, Tuning, differentiable
from retrodict.inference.target import Target
from retrodict.language.arrays import Array, Floats
from retrodict.runtime.context import Context


class Stretch(NamedTuple):
    """Some transitions of every chain. Arrays are (chain, transition, ...), in the coordinates of `Centring`."""

    positions: Floats
    gradients: Floats
    log_steps: Floats
    num_leaps: int
    num_divergences: int


class Chains:
    def __init__(self, target: Target, context: Context, pool: Executor) -> None:
        self.target, self.context, self.pool = target, context, pool
        self.centring = Centring(target.prior)
        self.move = target.latent.gibbs_move if target.latent else None
        assert target.gradient
        self.by_differences, self.gpu, self._log_likelihood = (
            False,
            target.gradient.gpu,
            differentiable(target.gradient),
        )
        self._kernels: dict[bool, Kernel] = {}

    def advance(self, positions: Floats, log_step: float, tuning: Tuning, gains: Floats, rng: Generator) -> Stretch:
        """One transition of each chain for each gain. A chain has its own random numbers, whichever thread runs it."""
        if self.by_differences not in self._kernels:
            self.context.progress("Compiling", 0, None)
            self._kernels[self.by_differences] = Kernel(
                self._log_density, positions[0], tuning, self.by_differences, self.gpu
            )
        rngs = [np.random.default_rng(seed) for seed in rng.integers(2**63, size=len(positions))]
        log_steps, runs = np.full(len(positions), log_step), []
        length = RUN_LENGTH // 5 if self.move else RUN_LENGTH
        for start in range(0, len(gains), length):
            run = partial(self._run, self._kernels[self.by_differences], tuning, gains[start : start + length])
            runs.append(list(self.pool.map(run, positions, log_steps, rngs)))
            positions = np.array([path.positions[-1] for path in runs[-1]])
            log_steps = np.array([path.log_steps[-1] for path in runs[-1]])
        paths = [_joined(list(parts)) for parts in zip(*runs, strict=True)]
        num_leaps = int(sum(path.num_leaps.sum() for path in paths))
        self.context.tally["runs"] += num_leaps
        return Stretch(
            np.array([path.positions for path in paths]),
            np.array([path.gradients for path in paths]),
            np.array([path.log_steps for path in paths]),
            num_leaps,
            sum(self._num_divergences(path.ends, tuning.shape) for path in paths),
        )

    def _run(
        self, kernel: Kernel, tuning: Tuning, gains: Floats, position: Floats, log_step: float, rng: Generator
    ) -> Path:
        if self.move is None:
            return kernel(position, log_step, tuning, gains, rng)
        paths = []
        for gain in gains:
            moved = self.centring.from_z(self.move(self.centring.to_z(position, tuning.shape)[0], rng), tuning.shape)
            paths.append(kernel(moved, log_step, tuning, np.array([gain]), rng))
            position, log_step = paths[-1].positions[0], paths[-1].log_steps[0]
        return _joined(paths)

    def _log_density(self, y: Array, pull: Pull) -> Array:
        z, log_jacobian = self.centring.to_z(y, pull, jnp)
        return self._log_likelihood(z) - jnp.sum(z * z) / 2 + log_jacobian

    def _num_divergences(self, ends: Floats, pull: Pull) -> int:
        """A trajectory that stops at the edge of `require` has not lost its way: there is nothing beyond to explore."""
        with np.errstate(all="ignore"):
            inside = [self.target.allowed(self.centring.to_z(ends[:, side], pull)[0]) for side in (0, 1)]
        return int(np.sum(inside[0] & inside[1] | ~np.isfinite(ends).all(axis=(1, 2))))


def _joined(paths: list[Path]) -> Path:
    return Path(*(np.concatenate(parts) for parts in zip(*paths, strict=True)))
