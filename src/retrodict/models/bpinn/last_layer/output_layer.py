"""The posterior of the output weights a at given parameters, and the likelihood with the weights integrated out.

With r the residuals and y the readings, the conditioned likelihood is

    integral of p(a) N(r) p(y | a)  /  integral of p(a) N(r),

both taken as Gaussian integrals about the mode of the first. That is exact where r is affine in a and the noise normal.
Where the equations pin the state down, it tends to p(y | the a that solves them), which is much cheaper.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer.band import BandCholesky
from retrodict.models.bpinn.last_layer.collocation import Collocation
from retrodict.models.bpinn.last_layer.network import Network
from retrodict.models.bpinn.last_layer.readings import Misfit, Readings
from retrodict.models.bpinn.last_layer.state_prior import StatePrior
from retrodict.models.bpinn.shared.task import Task
from retrodict.numerics.rows import in_batches, take
from retrodict.priors.prior import Values

MAX_STEPS = 40  # Of Gauss-Newton. A draw that needs more counts as failed.
BATCH_ENTRIES = 2_000_000  # Trades memory against NumPy's cost per call.
THREADED_ENTRIES, SPARE_ENTRIES = 300_000, 90_000_000
"""Below the first, most of the time is Python's, which threads cannot share. The second bounds their memory."""
SMALL_STEP = 3e-4  # Of the state's scale. The error left after a Gauss-Newton step is near the square of that step.
SMALL_DECREMENT = 2e-3  # Newton decrement: the squared length of a step, in posterior sds of the weights.
CHORD_STEP, CHORD_STEPS = 3e-4, 3
"""After a step shorter than the first, the Hessian is as good as new, and serves for so many more."""
CONTRACTION, LEAST_DAMPING = 0.9, 0.2  # While steps shrink less than the first, as little as the second is taken.


class Solution(NamedTuple):
    """A row for each draw, NaN where the solve failed."""

    weights: Floats
    log_occam: Floats
    """What the integral over the weights adds to the log likelihood at their mode."""


@dataclass(frozen=True, eq=False)
class OutputLayer:
    collocation: Collocation
    rule: Literal["pinned", "conditioned", "penalty"]
    residual_sd: float
    """In units of the state's scale: each residual is divided by its sensitivity to the units."""
    lengths: Floats
    """Of the state's prior along each coordinate, as shares of all the cells."""
    tuned_cells: Floats
    """Of the layer that the prior was chosen for. A finer layer keeps them, so that the two have the same prior."""
    amplitude: float
    """The size of the state's prior, in units of its scale."""
    hidden_widening: float = 1.0
    """How much wider that prior is for states that nothing observes, which should follow from the equations alone."""
    inverse_temperature: float = 1.0
    """The power of the likelihood. Below one only while the network is too coarse to follow the readings."""

    @property
    def network(self) -> Network:
        return self.collocation.network

    @property
    def task(self) -> Task:
        return self.collocation.task

    @property
    def readings(self) -> Readings:
        return self.collocation.readings

    @property
    def is_pinned(self) -> bool:
        return self.rule == "pinned"

    @property
    def prior_sds(self) -> Floats:
        """Of each state, in its own units."""
        return self.amplitude * np.where(self.task.is_hidden, self.hidden_widening, 1) * self.network.scales

    @cached_property
    def num_entries(self) -> int:
        return self.collocation.num_entries + (0 if self.is_pinned else self.readings.num_entries)

    @property
    def batch_size(self) -> int:
        return max(1, BATCH_ENTRIES // self.num_entries)

    def solve(self, z: Floats, start: Floats) -> Solution:
        """Threads share the batches, which stay the same, so that their number changes no result."""
        held = self.num_entries + 2 * self.network.size * self.network.band_width
        num_threads = min(self.task.num_threads, -(-len(z) // self.batch_size), 1 + SPARE_ENTRIES // held)
        if num_threads < 2 or self.num_entries < THREADED_ENTRIES:
            return in_batches(self._solve, self.batch_size, z, start)
        with ThreadPoolExecutor(num_threads) as pool:
            return in_batches(np.errstate(all="ignore")(self._solve), self.batch_size, z, start, each=pool.map)

    def log_likelihood(self, z: Floats, solution: Solution) -> Floats:
        of_readings = self.readings.log_likelihood(self.task.prior.values(z), solution.weights)
        return np.fmax(self.inverse_temperature * of_readings + solution.log_occam, -np.inf)

    def log_posterior(self, z: Floats, solution: Solution) -> Floats:
        return self.log_likelihood(z, solution) - np.sum(z**2, axis=1) / 2

    def physics(self, values: Values, weights: Floats) -> tuple[Floats, Floats]:
        """The gradient and Gauss-Newton Hessian of -log p(a) N(r)."""
        hessian = self._prior.bands(len(weights))
        return self._physics_gradient(values, weights, hessian), hessian

    def cholesky(self, values: Values, weights: Floats) -> BandCholesky:
        """The factor of the weights' posterior precision."""
        return factor_with(self.physics(values, weights)[1], self._misfits(values, weights))

    def _physics_gradient(self, values: Values, weights: Floats, hessian: Floats | None = None) -> Floats:
        """The residuals' part of the Hessian is added to `hessian` on the way."""
        gradient = self._prior.gradient(weights)
        for term in self.collocation.terms:
            residuals, partials = term.linearise(values, weights, self.residual_sd)
            gradient += term.design.gradient(residuals[:, None] * partials)
            if hessian is not None:
                term.design.add_hessian(partials, hessian)
        return gradient

    def _misfits(self, values: Values, weights: Floats) -> list[Misfit]:
        return [] if self.is_pinned else self.readings.linearise(values, weights, self.inverse_temperature)

    def _solve(self, z: Floats, start: Floats) -> Solution:
        """Gauss-Newton, damped by the length of its steps. A line search would crawl along the physics' thin valley."""
        found = Solution(np.full(start.shape, np.nan), np.full(len(start), np.nan))
        values, active, weights = self.task.prior.values(z), np.arange(len(start)), start.copy()
        taken, damping, previous = np.zeros_like(start), np.ones(len(start)), np.full(len(start), np.inf)
        for _ in range(MAX_STEPS):
            steps, log_occam, lengths = self._step(take(values, active), weights[active])
            done, lost = np.isfinite(log_occam), np.isnan(lengths)
            found.weights[active[done]] = (weights[active] + steps)[done]
            found.log_occam[active[done]] = log_occam[done]
            shrinking = lengths < CONTRACTION * previous[active]
            damping[active] = np.clip(damping[active] * np.where(shrinking, 2, 0.6), LEAST_DAMPING, 1)
            previous[active] = np.where(lost, np.inf, lengths)
            longest = 1 + self.collocation.length(weights[active]) / 2
            moves = steps * np.minimum(damping[active], longest / lengths)[:, None]
            # Where the expressions have no value, go half of the last move back.
            taken[active] = np.where(lost[:, None], taken[active] / 2, moves)
            weights[active] += np.where(lost[:, None], -taken[active], moves)
            active = active[~done & taken[active].any(axis=1)]
            if not len(active):
                break
        return found

    def _step(self, values: Values, weights: Floats) -> tuple[Floats, Floats, Floats]:
        """The Gauss-Newton step, the log Occam factor for draws where it is the last one (else NaN), and its length."""
        gradient, hessian = self.physics(values, weights)
        misfits = self._misfits(values, weights)
        gradient = sum((misfit.gradient() for misfit in misfits), gradient)
        factor = BandCholesky(hessian, may_overwrite=True) if self.is_pinned else factor_with(hessian, misfits)
        steps = -factor.solve(gradient)
        lengths = self.collocation.length(steps)
        done = self._is_last(gradient, steps) | (self._is_linear & np.isfinite(lengths))
        is_close = ~done & (lengths < (np.inf if self._is_quadratic else CHORD_STEP))
        if is_close.any():
            moves, has_ended = self._chord(values, weights + steps, factor, is_close)
            steps, done = steps + np.where(has_ended[:, None], moves, 0), done | has_ended
        if self.is_pinned:
            return steps, np.where(done, 0.0, np.nan), lengths
        if not done.any():
            return steps, np.full(len(weights), np.nan), lengths
        if self.rule == "penalty":
            log_occam = -(self._loss(values, weights + steps) + factor.log_determinant) / 2
        else:
            # The readings pull the weights from the mode of the physics alone, and this is what that costs.
            alone = BandCholesky(hessian, may_overwrite=True)
            pull = sum((each.gradient() + each.pull_back(each.change(steps)) for each in misfits), np.zeros_like(steps))
            log_occam = -(np.sum(pull * alone.solve(pull), axis=1) + factor.log_determinant - alone.log_determinant) / 2
        return steps, np.where(done, log_occam, np.nan), lengths

    def _chord(
        self, values: Values, weights: Floats, factor: BandCholesky, wanted: np.ndarray
    ) -> tuple[Floats, np.ndarray]:
        """Chord method: more steps with the same factor. Their sum, and for which of the `wanted` draws they end."""
        moves, active = np.zeros_like(weights), wanted.copy()
        for _ in range(CHORD_STEPS):
            parts = (misfit.gradient() for misfit in self._misfits(values, weights + moves))
            gradient = sum(parts, self._physics_gradient(values, weights + moves))
            steps = -factor.solve(gradient)
            moves[active] += steps[active]
            active &= ~self._is_last(gradient, steps)
            if not active.any():
                break
        return moves, wanted & ~active

    def _is_last(self, gradient: Floats, steps: Floats) -> np.ndarray:
        lengths = self.collocation.length(steps)
        if self.is_pinned:
            return lengths < SMALL_STEP
        return (-np.sum(gradient * steps, axis=1) < SMALL_DECREMENT) | (lengths < SMALL_STEP**2)

    @property
    def _is_linear(self) -> bool:
        return self.is_pinned and self.task.formulation.is_affine

    @cached_property
    def _is_quadratic(self) -> bool:
        """Whether the Hessian is the same at all weights, so that further steps only mend the first one's rounding."""
        return self.task.formulation.is_affine and self.readings.is_quadratic

    def _loss(self, values: Values, weights: Floats) -> Floats:
        residuals = [term.residuals(values, weights, self.residual_sd) for term in self.collocation.terms]
        squares = [np.sum(each**2, axis=1) for each in residuals]
        return sum(squares, np.sum(weights * self._prior.gradient(weights), axis=1))

    @cached_property
    def _prior(self) -> StatePrior:
        return StatePrior(self.network, self.lengths, self.tuned_cells, self.prior_sds)


def factor_with(physics: Floats, misfits: list[Misfit]) -> BandCholesky:
    total = physics.copy() if misfits else physics
    for misfit in misfits:
        misfit.add_to(total)
    return BandCholesky(total, may_overwrite=bool(misfits))
