"""Maximum a posteriori estimation on one network, with the Laplace approximation to the parameters' posterior."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer.band import BandCholesky
from retrodict.models.bpinn.last_layer.network import Network
from retrodict.models.bpinn.last_layer.output_layer import OutputLayer, Solution, factor_with
from retrodict.models.bpinn.shared.task import Task
from retrodict.numerics.differences import FORWARD_STEP, forward_points, gradient_and_hessian, stencil
from retrodict.numerics.least_squares import LevenbergMarquardt, limited
from retrodict.numerics.modes import Mode
from retrodict.priors.prior import Values

CENTRAL_STEP = 0.2  # In posterior sds: long enough to step over the solves' own error.
LEAST_PRECISION = 0.25  # Over the Gauss-Newton one, so that differences widen no axis more than twofold.
LEAST_RISE = 0.05  # Of the log density to both sides of a point, for it to count as the bottom of a valley.
OPTIMISER = LevenbergMarquardt(max_steps=0, min_gain=0, retry_below=50, decrease=np.inf, increase=5, increment=1.5)
"""Backtracking: each step is tried whole, then cut to about 0.4, 0.1 and 0.02 of its length."""


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearisationPoint(Mode):
    """Parameters with their solved weights, from which the solves nearby start. `log_density` lacks its constant."""

    output: OutputLayer
    weights: Floats
    jacobian: Floats
    """Of the weights in z, as (axis, weight)."""

    @property
    def task(self) -> Task:
        return self.output.task

    @property
    def network(self) -> Network:
        return self.output.network

    @cached_property
    def values(self) -> Values:
        return self.task.prior.values(self.z[None])

    @cached_property
    def cholesky(self) -> BandCholesky:
        return self.output.cholesky(self.values, self.weights[None])

    def changed(self, **changes: Any) -> "LinearisationPoint | None":
        """At the same parameters, with other settings of the output layer."""
        return linearise(replace(self.output, **changes), self.z, self.weights)

    def extrapolate(self, z: Floats) -> Floats:
        return self.weights + (z - self.z) @ self.jacobian

    def solve(self, z: Floats) -> Solution:
        guess = self.extrapolate(z)
        if not self.task.formulation.is_affine:
            # Far away, a straight line leads further from the solution than staying put.
            lengths = self.output.collocation.length(guess - self.weights)
            guess = self.weights + (guess - self.weights) / np.maximum(1, lengths)[:, None]
        return self.output.solve(z, guess)

    def log_densities(self, z: Floats) -> Floats:
        return self.output.log_posterior(z, self.solve(z))


_WithStep: TypeAlias = tuple[LinearisationPoint, Floats]


def linearise(output: OutputLayer, z: Floats, start: Floats) -> LinearisationPoint | None:
    """None if there is no solution at `z`."""
    return _linearised(output, z, output.solve(z[None], start[None]))


def maximise(start: LinearisationPoint, tolerance: float, max_steps: int) -> tuple[LinearisationPoint, list[float]]:
    """Newton's method, until a step is shorter than `tolerance` posterior sds. Also gives each step's log density."""
    if not len(start.z):
        return start, [start.log_density]

    def propose(current: _WithStep, damping: float) -> tuple[_WithStep, float] | None:
        point, step = current
        if np.linalg.norm(step) < tolerance:
            return None
        z = point.z + limited(point.root @ step) / (1 + damping)
        trial = _linearised(point.output, z, point.solve(z[None]), above=point.log_density)
        return (_with_newton_step(trial), trial.log_density) if trial else (current, -np.inf)

    optimiser = replace(OPTIMISER, max_steps=max_steps, min_gain=tolerance**2 / 10)
    (end, _), path = optimiser.run_one(_with_newton_step(start), start.log_density, propose)
    return end, path


def _with_newton_step(point: LinearisationPoint) -> _WithStep:
    """Each principal axis rescaled by central differences, and the step to the mode in posterior sds along them."""
    z = point.z + CENTRAL_STEP * stencil(len(point.z), crossed=False)[1:] @ point.root.T
    solution = Solution(point.extrapolate(z), np.zeros(len(z))) if point.output.is_pinned else point.solve(z)
    rises = point.output.log_posterior(z, solution) - point.log_density
    gradient, hessian = gradient_and_hessian(np.append(0, rises), len(point.z), CENTRAL_STEP)
    ahead, behind = np.split(rises, 2)
    # Beside a wall, the side that has a value gives the gradient, unless that leads into the wall.
    walled = ~np.isfinite(ahead + behind)
    gradient = np.where(walled, (np.maximum(ahead, 0) - np.maximum(behind, 0)) / CENTRAL_STEP, gradient)
    # At the bottom of a valley, as between a mode and its mirror image, either way leads up.
    gradient = np.where(np.minimum(ahead, behind) > LEAST_RISE, np.where(ahead >= behind, 0.5, -0.5), gradient)
    sharpness = np.sqrt(np.where(walled, 1, np.maximum(-np.diag(hessian), LEAST_PRECISION)))
    return replace(point, root=point.root / sharpness), gradient / sharpness


def _linearised(
    output: OutputLayer, z: Floats, solution: Solution, above: float = -np.inf
) -> LinearisationPoint | None:
    """None unless the log density is `above`."""
    log_density, weights = output.log_posterior(z[None], solution)[0], solution.weights[0]
    if not log_density > above:
        return None
    jacobian, hessian = _sensitivities(output, z, weights) if len(z) else (np.empty((0, len(weights))), np.eye(0))
    if not np.isfinite(hessian).all():
        return None
    precisions, directions = np.linalg.eigh(hessian)
    root = directions / np.sqrt(np.maximum(precisions, 1))
    return LinearisationPoint(
        z=z, log_density=log_density, root=root, output=output, weights=weights, jacobian=jacobian
    )


def _sensitivities(output: OutputLayer, z: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """The weights' Jacobian and z's Gauss-Newton Hessian. Weights follow the physics, then yield to the readings."""
    here, stepped = ((output.task.prior.values(points), weights[None]) for points in (z[None], forward_points(z)[1:]))
    mixed = np.zeros((len(z), len(weights)))
    for term in output.collocation.terms:
        residuals, partials = term.linearise(*here, output.residual_sd)
        changes = (term.residuals(*stepped, output.residual_sd) - residuals) / FORWARD_STEP
        mixed += term.design.gradient(changes[:, None] * partials)
    physics = output.physics(*here)[1]
    following = -BandCholesky(physics).solve(mixed)
    hessian, mixed = np.eye(len(z)), np.zeros_like(mixed)
    misfits = output.readings.linearise(*here, output.inverse_temperature)
    for misfit, residuals in zip(misfits, output.readings.residuals(*stepped), strict=True):
        changes = (misfit.factors * residuals - misfit.residuals) / FORWARD_STEP + misfit.change(following)
        hessian += changes @ changes.T
        mixed += 0 if output.is_pinned else misfit.pull_back(changes)
    yielding = mixed if output.is_pinned else -factor_with(physics, misfits).solve(mixed)
    return following + yielding, hessian + mixed @ yielding.T
