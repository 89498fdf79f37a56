"""Running the chains side by side."""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.random import Generator

from retrodict.engines.nuts.centring import Centring, GaussianFactor
from retrodict.engines.nuts.kernel import RUN_LENGTH, Kernel, Trace, Tuning, differentiable
from retrodict.inference.target import Target
from retrodict.language.arrays import Array, Floats
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State


class Transitions(NamedTuple):
    """Some transitions of every chain. Arrays are (chain, transition, ...), in the coordinates of `Centring`."""

    positions: Floats
    gradients: Floats
    log_steps: Floats
    num_leapfrogs: int
    num_divergences: int


class Chains:
    def __init__(self, target: Target, context: Context, pool: Executor) -> None:
        self.target, self.context, self.pool = target, context, pool
        self.centring = Centring(target.prior)
        self.move = target.latent.gibbs_move if target.latent else None
        assert target.gradient
        self.gpu, self._log_likelihood = target.gradient.gpu, differentiable(target.gradient)
        self._kernels: dict[bool, Kernel] = {}

    def advance(self, state: State, tuning: Tuning, gains: Floats, rng: Generator) -> Transitions:
        """One transition of each chain for each gain. A chain has its own random numbers, whichever thread runs it."""
        positions, by_differences = state["positions"], state["by_differences"]
        if by_differences not in self._kernels:
            self.context.progress("Compiling", 0, None)
            self._kernels[by_differences] = Kernel(self._log_density, positions[0], tuning, by_differences, self.gpu)
        rngs = [np.random.default_rng(seed) for seed in rng.integers(2**63, size=len(positions))]
        log_steps, runs = np.full(len(positions), state["log_step"]), []
        length = RUN_LENGTH // 5 if self.move else RUN_LENGTH
        for start in range(0, len(gains), length):
            run = partial(self._run, self._kernels[by_differences], tuning, gains[start : start + length])
            runs.append(list(self.pool.map(run, positions, log_steps, rngs)))
            positions = np.array([trace.positions[-1] for trace in runs[-1]])
            log_steps = np.array([trace.log_steps[-1] for trace in runs[-1]])
        traces = [_joined(parts) for parts in zip(*runs, strict=True)]
        num_leapfrogs = int(sum(trace.num_leapfrogs.sum() for trace in traces))
        self.context.tally["runs"] += num_leapfrogs
        return Transitions(
            np.array([trace.positions for trace in traces]),
            np.array([trace.gradients for trace in traces]),
            np.array([trace.log_steps for trace in traces]),
            num_leapfrogs,
            sum(self._num_divergences(trace.ends, tuning.centring) for trace in traces),
        )

    def _run(
        self, kernel: Kernel, tuning: Tuning, gains: Floats, position: Floats, log_step: float, rng: Generator
    ) -> Trace:
        if self.move is None:
            return kernel(position, log_step, tuning, gains, rng)
        traces = []
        for gain in gains:
            z = self.move(self.centring.to_z(position, tuning.centring)[0], rng)
            moved = self.centring.from_z(z, tuning.centring)
            traces.append(kernel(moved, log_step, tuning, np.array([gain]), rng))
            position, log_step = traces[-1].positions[0], traces[-1].log_steps[0]
        return _joined(traces)

    def _log_density(self, y: Array, factor: GaussianFactor) -> Array:
        z, log_jacobian = self.centring.to_z(y, factor, jnp)
        return self._log_likelihood(z) - jnp.sum(z * z) / 2 + log_jacobian

    def _num_divergences(self, ends: Floats, factor: GaussianFactor) -> int:
        """A trajectory that stops at the edge of `require` has not lost its way: there is nothing beyond to explore."""
        with np.errstate(all="ignore"):
            inside = [self.target.allowed(self.centring.to_z(ends[:, side], factor)[0]) for side in (0, 1)]
        return int(np.sum(inside[0] & inside[1] | ~np.isfinite(ends).all(axis=(1, 2))))


def _joined(traces: Sequence[Trace]) -> Trace:
    return Trace(*(np.concatenate(parts) for parts in zip(*traces, strict=True)))
