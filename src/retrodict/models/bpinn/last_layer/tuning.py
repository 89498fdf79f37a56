"""Choosing the residual scale, the prior of the state, and whether the equations alone settle the state."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer.architecture import splines_of
from retrodict.models.bpinn.last_layer.band import BandCholesky
from retrodict.models.bpinn.last_layer.output_layer import OutputLayer
from retrodict.models.bpinn.last_layer.search import Anchor, anchored
from retrodict.models.bpinn.last_layer.splines import SplineLayer

AFFORDABLE_MISFIT = 8.0
"""The chi-squared of all the residuals that the network cannot remove. Much more would bias the parameters."""
FINEST_SD, MOST_FREEDOM = 1e-7, 0.1
"""A state is settled if residuals of the first size move it by less than the second, as shares of its scale."""
USUAL_LENGTH = 0.25
LEAST_GAIN = 0.25
"""In log evidence, for a change in the prior of the state to be kept."""


class Shortfall(NamedTuple):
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


def shortfall(anchor: Anchor) -> Shortfall:
    output, weights = anchor.output, anchor.weights[None]
    values = output.task.prior.values(anchor.z[None])
    terms = [term for term in output.collocation.terms if not term.is_stated]
    linearised = [(term.design, *term.linearise(values, weights, 1.0)) for term in terms]
    squares = sum(float(np.sum(residuals**2)) for _, residuals, _ in linearised)
    if output.rule != "pinned" and squares > 1e-14:
        # One damped step that ignores the readings: too short to reach some other solution, such as a flat one.
        damped = replace(output, residual_sd=np.sqrt(squares / 3))
        gradient = np.sum([design.gradient(r[:, None] * slopes) for design, r, slopes in linearised], axis=0)
        step = -BandCholesky(damped.physics(values, weights)[1]).solve(gradient / damped.residual_sd**2)
        left = sum(np.sum((r + np.sum(design.change(step) * slopes, axis=1)) ** 2) for design, r, slopes in linearised)
        if left < squares:
            weights, squares = weights + step, float(left)
    num_cells = max((term.design.cells.max() + 1 for term in terms), default=1)
    return Shortfall(weights[0], squares, math.sqrt(squares / num_cells))


def trust_for(anchor: Anchor, error: float) -> float:
    """Readings finer than the network's own error would bend it into wiggles, so they are blurred to that error."""
    output = anchor.output
    misfits = output.readings.linearise(output.task.prior.values(anchor.z[None]), anchor.weights[None], 1.0)
    parts = [d.sensitivity(slopes[0]) for each in misfits for d, slopes in zip(each.designs, each.slopes, strict=True)]
    excess = 4 * error**2 * np.median(np.concatenate(parts)) if parts else 0
    return float(1 / excess) if excess > 2 else 1.0


def held_to(output: OutputLayer, residual_sd: float) -> OutputLayer:
    """By the equations alone. The prior then only holds what they do not reach, such as the units in a hole."""
    cells = np.array(splines_of(output.network).num_cells, float)
    return replace(
        output, rule="pinned", residual_sd=residual_sd, lengths=1 / cells, tuned_cells=cells, amplitude=1.0, trust=1.0
    )


def freedom(output: OutputLayer, z: Floats, weights: Floats, residual_sd: float) -> Floats:
    """How far each state strays, as a share of its scale, in draws from the prior that are held to the equations."""
    held = held_to(output, residual_sd)
    normals = np.random.default_rng(0).standard_normal((4, len(weights)))
    draws = held.spread(output.task.prior.values(z[None]), weights[None]).colour(normals)
    return output.collocation.lengths_by_state(draws).max(axis=0)


def is_pinned(output: OutputLayer, z: Floats, weights: Floats) -> bool:
    """An initial-value problem has its solution however sensitive, so it gets the more lenient test."""
    if output.task.formulation.evolving_states:
        return bool(freedom(output, z, weights, FINEST_SD).max() < MOST_FREEDOM)
    return bool(freedom(output, z, weights, 500 * FINEST_SD).max() < MOST_FREEDOM)


def with_best_prior(anchor: Anchor, factor: float) -> Anchor:
    """The lengths and amplitude with the highest evidence, searched one at a time in steps of `factor`."""
    output, weights, z = anchor.output, anchor.weights, anchor.z[None]
    layer = output.network.layer
    num_lengths = len(output.lengths) if isinstance(layer, SplineLayer) else 0
    best = anchor.log_posterior + anchor.z @ anchor.z / 2 + _log_hyperprior(output)
    for index in range(num_lengths + 1):
        for step in (factor, 1 / factor):
            start = output
            while trial := _stepped(output, index if index < num_lengths else None, step):
                solution = trial.solve(z, weights[None])
                if not (score := trial.log_likelihood(z, solution)[0] + _log_hyperprior(trial)) > best + LEAST_GAIN:
                    break
                output, weights, best = trial, solution.weights[0], score
            if output is not start:
                break
    return anchor if output is anchor.output else anchored(output, anchor.z, weights) or anchor


def _stepped(output: OutputLayer, axis: int | None, factor: float) -> OutputLayer | None:
    """None past the range that makes sense. A few readings must not argue the state's size down to nothing."""
    if axis is None:
        amplitude = output.amplitude * factor**2
        least = 0.999 if isinstance(output.network.layer, SplineLayer) else 0.05
        return replace(output, amplitude=amplitude) if least < amplitude < 300 else None
    lengths = output.lengths * np.where(np.arange(len(output.lengths)) == axis, factor, 1)
    return replace(output, lengths=lengths) if 0.003 < lengths[axis] < 1 else None


def _log_hyperprior(output: OutputLayer) -> float:
    return -float(np.sum(np.log(output.lengths / USUAL_LENGTH) ** 2) + np.log(output.amplitude) ** 2) / 2
