"""Choosing the residual scale, the prior of the state, and whether the equations alone settle the state."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer.band import BandCholesky
from retrodict.models.bpinn.last_layer.output_layer import OutputLayer
from retrodict.models.bpinn.last_layer.search import LinearisationPoint, linearise
from retrodict.models.bpinn.last_layer.splines import SplineLayer

AFFORDABLE_MISFIT = 8.0
"""The chi-squared of all the residuals that the network cannot remove. Much more would bias the parameters."""
SD_STEP = 3  # The factor by which the residual sd is lowered.
PINNED_SD, PINNED_SD_WITH_SHAPES = 1e-10, 1e-6
"""Units that an outline leaves with next to no points need the prior to count for something."""
FINEST_SD, MAX_FREEDOM = 1e-7, 0.1
"""A state is settled if residuals of the first size move it by less than the second, as shares of its scale."""
BOUNDARY_VALUE_SD = 500 * FINEST_SD
"""In place of the first. An initial-value problem has its solution however sensitive, so its test is more lenient."""
USUAL_LENGTH, SHORTEST_LENGTH = 0.25, 0.003  # Of the state's prior, as shares of the domain.
LARGEST_AMPLITUDE = 300  # Of that prior, in scales of the state.
PRIOR_STEP = 1.5  # The factor by which the search changes a length. The amplitude changes by its square.
LEAST_GAIN = 0.25
"""In log evidence, for a change in the prior of the state to be kept."""


class Defect(NamedTuple):
    """The part of the residuals that is the network's own fault, rather than the pull of the readings."""

    weights: Floats
    """Those that leave only this part."""
    squares: float
    error: float
    """Per cell, as a share of the state's scale."""

    @property
    def residual_sd(self) -> float:
        """As tight as the network can afford. While it is coarse, tighter, so that the physics still guides the fit."""
        return min(math.sqrt(self.squares / AFFORDABLE_MISFIT), max(self.error, 0.01))


def defect_of(point: LinearisationPoint) -> Defect:
    output, weights = point.output, point.weights[None]
    terms = [term for term in output.collocation.terms if not term.is_stated]
    linearised = [(term.design, *term.linearise(point.values, weights, 1.0)) for term in terms]
    squares = sum(float(np.sum(residuals**2)) for _, residuals, _ in linearised)
    if not output.is_pinned and squares > 1e-14:
        # One damped step that ignores the readings: too short to reach some other solution, such as a flat one.
        damped = replace(output, residual_sd=np.sqrt(squares / 3))
        gradient = np.sum([design.gradient(r[:, None] * partials) for design, r, partials in linearised], axis=0)
        step = -BandCholesky(damped.physics(point.values, weights)[1]).solve(gradient / damped.residual_sd**2)
        left = sum(np.sum((r + design.residual_change(step, partials)) ** 2) for design, r, partials in linearised)
        if left < squares:
            weights, squares = weights + step, float(left)
    num_cells = max((np.count_nonzero(np.bincount(term.design.cells)) for term in terms), default=1)
    return Defect(weights[0], squares, math.sqrt(squares / num_cells))


def inverse_temperature_for(point: LinearisationPoint, error: float) -> float:
    """Tempering: readings finer than the network's own error would bend it into wiggles, so they are blurred."""
    misfits = point.output.readings.linearise(point.values, point.weights[None], 1.0)
    parts = [d.sensitivity(own[0]) for each in misfits for d, own in zip(each.designs, each.partials, strict=True)]
    excess = 4 * error**2 * np.median(np.concatenate(parts)) if parts else 0
    return float(1 / excess) if excess > 2 else 1.0


def pinned(output: OutputLayer, residual_sd: float | None = None) -> OutputLayer:
    """By the equations alone. The prior then only holds what they do not reach, such as the units in a hole."""
    residual_sd = residual_sd or (PINNED_SD_WITH_SHAPES if output.task.formulation.geometry.region else PINNED_SD)
    cells = np.array(output.network.splines.num_cells, float)
    tight = replace(output, rule="pinned", residual_sd=residual_sd, inverse_temperature=1.0)
    return replace(tight, lengths=1 / cells, tuned_cells=cells, amplitude=1.0, hidden_widening=1.0)


def freedom(output: OutputLayer, z: Floats, weights: Floats, residual_sd: float) -> Floats:
    """How far each state strays, as a share of its scale, in draws from the prior that are held to the equations."""
    held = pinned(output, residual_sd)
    normals = np.random.default_rng(0).standard_normal((4, len(weights)))
    draws = held.cholesky(output.task.prior.values(z[None]), weights[None]).sample(normals)
    return output.collocation.lengths_by_state(draws).max(axis=0)


def settles_state(output: OutputLayer, z: Floats, weights: Floats) -> bool:
    sd = FINEST_SD if output.task.formulation.evolving_states else BOUNDARY_VALUE_SD
    return bool(freedom(output, z, weights, sd).max() < MAX_FREEDOM)


def with_tight_physics(point: LinearisationPoint, tightest: float) -> LinearisationPoint:
    """Lower the residual sd for as long as the evidence holds up. It falls by half the network's own misfit.

    While the physics is loose, `defect_of` takes some of its slack for defect, and so stops short.
    """
    output, weights, z, best = point.output, point.weights, point.z[None], point.log_density
    while output.inverse_temperature == 1 and output.collocation.terms and output.residual_sd > 1.5 * tightest:
        trial = replace(output, residual_sd=max(output.residual_sd / SD_STEP, tightest))
        solution = trial.solve(z, weights[None])
        if not (score := trial.log_posterior(z, solution)[0]) > best - AFFORDABLE_MISFIT / 2:
            break
        output, weights, best = trial, solution.weights[0], max(score, best)
    return point if output is point.output else linearise(output, point.z, weights) or point


def with_best_prior(point: LinearisationPoint) -> LinearisationPoint:
    """Empirical Bayes: the lengths and amplitude with the highest evidence, by coordinate search."""
    output, weights, z = point.output, point.weights, point.z[None]
    layer = output.network.layer
    num_lengths = len(output.lengths) if isinstance(layer, SplineLayer) else 0
    best = point.log_density + point.z @ point.z / 2 + _log_hyperprior(output)
    for index in range(num_lengths + 1):
        for step in (PRIOR_STEP, 1 / PRIOR_STEP):
            start = output
            while trial := _stepped(output, index if index < num_lengths else None, step):
                solution = trial.solve(z, weights[None])
                if not (score := trial.log_likelihood(z, solution)[0] + _log_hyperprior(trial)) > best + LEAST_GAIN:
                    break
                output, weights, best = trial, solution.weights[0], score
            if output is not start:
                break
    return point if output is point.output else linearise(output, point.z, weights) or point


def _stepped(output: OutputLayer, axis: int | None, factor: float) -> OutputLayer | None:
    """None past the range that makes sense. A few readings must not argue the state's size down to nothing."""
    if axis is None:
        amplitude = output.amplitude * factor**2
        least = 0.999 if isinstance(output.network.layer, SplineLayer) else 0.05
        return replace(output, amplitude=amplitude) if least < amplitude < LARGEST_AMPLITUDE else None
    lengths = output.lengths * np.where(np.arange(len(output.lengths)) == axis, factor, 1)
    return replace(output, lengths=lengths) if SHORTEST_LENGTH < lengths[axis] < 1 else None


def _log_hyperprior(output: OutputLayer) -> float:
    return -float(np.sum(np.log(output.lengths / USUAL_LENGTH) ** 2) + np.log(output.amplitude) ** 2) / 2
