"""Running the chains side by side."""

from concurrent.futures import CancelledError, Executor
from functools import partial

import jax.numpy as jnp
import numpy as np
from numpy.random import Generator

from retrodict.engines.nuts.centring import Centring, GaussianFactor
from retrodict.engines.nuts.kernel import RUN_LENGTH, Kernel, Trace, Tuning, by_fixed_path, by_tree, differentiable
from retrodict.inference.target import Target
from retrodict.language.arrays import Array, Floats
from retrodict.numerics.rows import joined
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State


class Chains:
    def __init__(self, target: Target, context: Context, pool: Executor) -> None:
        self.target, self.context, self.pool = target, context, pool
        self.centring = Centring(target.prior)
        self.move = target.latent.gibbs_move if target.latent else None
        assert target.gradient
        self.gpu, self._log_likelihood = target.gradient.gpu, differentiable(target.gradient)
        self._kernels: dict[bool, Kernel] = {}
        self.num_transitions = 0
        """Of each chain, in this process."""

    def advance(self, state: State, tuning: Tuning, gains: Floats, rng: Generator) -> Trace:
        """One transition for each gain, as arrays (chain, transition, ...) in the coordinates of `Centring`.

        A chain has its own random numbers, whichever thread runs it.
        """
        positions, by_differences = state["positions"], state["by_differences"]
        if by_differences not in self._kernels:
            self.context.progress("Compiling", 0, None)
            proposal = by_fixed_path if self.target.latent and self.target.latent.never_turns else by_tree
            kernel = Kernel(self._log_density, positions[0], tuning, by_differences, self.gpu, proposal)
            self._kernels[by_differences] = kernel
            self.context.progress("Running chains", 0, None)
        rngs = [np.random.default_rng(seed) for seed in rng.integers(2**63, size=len(positions))]
        log_steps, runs = np.full(len(positions), state["log_step"]), []
        length = RUN_LENGTH // 5 if self.move else RUN_LENGTH
        for start in range(0, len(gains), length):
            run = partial(self._run, self._kernels[by_differences], tuning, gains[start : start + length])
            runs.append(joined(self.pool.map(run, positions, log_steps, rngs), np.stack))
            positions, log_steps = runs[-1].positions[:, -1], runs[-1].log_steps[:, -1]
            self.num_transitions += runs[-1].positions.shape[1]
            self.context.forecast.reach(self.num_transitions, "transitions")
        self.context.best.offer_unscored(self.centring.to_z(positions[0], tuning.centring)[0])
        trace = joined(runs, np.hstack)
        self.context.tally["runs"] += int(trace.num_leapfrogs.sum())
        stopped = np.nonzero(trace.diverged)
        trace.diverged[stopped] = ~self._met_edge(trace.ends[stopped], tuning.centring)
        return trace

    def _run(
        self, kernel: Kernel, tuning: Tuning, gains: Floats, position: Floats, log_step: float, rng: Generator
    ) -> Trace:
        if self.move is None:
            return kernel(position, log_step, tuning, gains, rng)
        traces = []
        for gain in gains:
            if self.context.stop[0]:
                raise CancelledError
            z = self.move(self.centring.to_z(position, tuning.centring)[0], rng)
            moved = self.centring.from_z(z, tuning.centring)
            traces.append(kernel(moved, log_step, tuning, np.array([gain]), rng))
            position, log_step = traces[-1].positions[0], traces[-1].log_steps[0]
        return joined(traces)

    def _log_density(self, y: Array, factor: GaussianFactor) -> Array:
        z, log_jacobian = self.centring.to_z(y, factor, jnp)
        return self._log_likelihood(z) - jnp.sum(z * z) / 2 + log_jacobian

    def _met_edge(self, ends: Floats, factor: GaussianFactor) -> np.ndarray:
        """A trajectory that stops at the edge of `require` has not lost its way: there is nothing beyond to explore."""
        with np.errstate(all="ignore"):
            inside = [self.target.allowed(self.centring.to_z(ends[:, side], factor)[0]) for side in (0, 1)]
        return ~(inside[0] & inside[1]) & np.isfinite(ends).all(axis=(1, 2))
