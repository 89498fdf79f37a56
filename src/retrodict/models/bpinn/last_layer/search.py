"""The deterministic fit: the most probable parameters for one network, and the posterior's shape around them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer.band import BandCholesky
from retrodict.models.bpinn.last_layer.output_layer import OutputLayer, Solution

NUDGE = 1e-6
PROBE = 0.2
"""The step of finite differences, in posterior sds: long enough to step over the solves' own error."""
LONGEST_STEP = 1.5
"""In prior sds."""


@dataclass(frozen=True, eq=False)
class Anchor:
    """A solved point, from which the solves nearby start."""

    output: OutputLayer
    z: Floats
    weights: Floats
    log_posterior: float
    slopes: Floats
    """Of the weights in z, as (parameter, weight)."""
    axes: Floats
    """Rows of one posterior sd each, along independent directions."""

    @property
    def log_mass(self) -> float:
        return self.log_posterior + float(np.linalg.slogdet(self.axes)[1])

    @cached_property
    def spread(self) -> BandCholesky:
        """The factor of the weights' precision, at these parameters."""
        return self.output.spread(self.output.task.prior.values(self.z[None]), self.weights[None])

    def is_near(self, z: Floats) -> np.ndarray:
        """Whether points could be draws from around this mode."""
        return np.linalg.norm((z - self.z) @ np.linalg.inv(self.axes), axis=-1) < np.sqrt(len(self.z)) + 2

    def guess(self, z: Floats) -> Floats:
        return self.weights + (z - self.z) @ self.slopes

    def solve(self, z: Floats) -> Solution:
        guess = self.guess(z)
        if not self.output.task.formulation.is_affine:
            # Far away, a straight line leads further from the solution than staying put.
            lengths = self.output.collocation.length(guess - self.weights)
            guess = self.weights + (guess - self.weights) / np.maximum(1, lengths)[:, None]
        return self.output.solve(z, guess)

    def log_posteriors(self, z: Floats) -> Floats:
        return _log_posterior(self.output, z, self.solve(z))


def anchored(output: OutputLayer, z: Floats, start: Floats) -> Anchor | None:
    """None if there is no solution at `z`."""
    solution = output.solve(z[None], start[None])
    log_posterior = _log_posterior(output, z[None], solution)[0]
    return _linearised(output, z, solution.weights[0], log_posterior) if np.isfinite(log_posterior) else None


def climb(anchor: Anchor, losses: list[float], tolerance: float, max_steps: int = 30) -> Anchor:
    """Newton steps, until one is shorter than `tolerance` posterior sds. Each step's loss is added to `losses`."""
    losses.append(-anchor.log_posterior)
    for _ in range(max_steps if len(anchor.z) else 0):
        gradient, curvature = _profile(anchor)
        anchor = replace(anchor, axes=anchor.axes / np.sqrt(curvature)[:, None])
        whitened = gradient / np.sqrt(curvature)
        if np.linalg.norm(whitened) < tolerance or (higher := _higher(anchor, whitened @ anchor.axes)) is None:
            break
        gain, anchor = higher.log_posterior - anchor.log_posterior, higher
        losses.append(-anchor.log_posterior)
        if gain < tolerance**2 / 10:
            break
    return anchor


def _higher(anchor: Anchor, step: Floats) -> Anchor | None:
    step = step * min(1, LONGEST_STEP / np.abs(step).max())
    for fraction in (1, 0.4, 0.1, 0.02):
        z = anchor.z[None] + fraction * step
        solution = anchor.solve(z)
        log_posterior = _log_posterior(anchor.output, z, solution)[0]
        if log_posterior > anchor.log_posterior:
            return _linearised(anchor.output, z[0], solution.weights[0], log_posterior)
    return None


def _profile(anchor: Anchor) -> tuple[Floats, Floats]:
    """The slope and curvature of the log posterior along each axis."""
    z = anchor.z + PROBE * np.concatenate([anchor.axes, -anchor.axes])
    if anchor.output.rule == "pinned":
        heights = _log_posterior(anchor.output, z, Solution(anchor.guess(z), np.zeros(len(z))))
    else:
        heights = anchor.log_posteriors(z)
    ahead, behind = np.split(heights - anchor.log_posterior, 2)
    # Beside a wall, the side that has a value gives the slope, unless that leads into the wall.
    walled = ~np.isfinite(ahead + behind)
    one_sided = np.where(ahead > 0, ahead, 0) - np.where(behind > 0, behind, 0)
    gradient = np.where(walled, one_sided, (ahead - behind) / 2) / PROBE
    # At the bottom of a valley, as between a mode and its mirror image, either way leads up.
    gradient = np.where(np.minimum(ahead, behind) > 0.05, np.where(ahead >= behind, 0.5, -0.5), gradient)
    return gradient, np.where(walled, 1, np.maximum(-(ahead + behind) / PROBE**2, 0.25))


def _linearised(output: OutputLayer, z: Floats, weights: Floats, log_posterior: float) -> Anchor | None:
    """Gauss-Newton: the weights follow the parameters so as to keep the residuals, then yield to the readings."""
    if not len(z):
        return Anchor(output, z, weights, log_posterior, np.empty((0, len(weights))), np.empty((0, 0)))
    prior, is_pinned = output.task.prior, output.rule == "pinned"
    here, nudged = (prior.values(z[None]), weights[None]), (prior.values(z + NUDGE * np.eye(len(z))), weights[None])
    pushes = np.zeros((len(z), len(weights)))
    for term in output.collocation.terms:
        residuals, slopes = term.linearise(*here, output.residual_sd)
        moves = (term.residuals(*nudged, output.residual_sd) - residuals) / NUDGE
        pushes += term.design.gradient(moves[:, None] * slopes)
    following = -BandCholesky(output.physics(*here)[1]).solve(pushes)
    metric, pulls = np.eye(len(z)), np.zeros_like(pushes)
    misfits, others = output.readings.linearise(*here, output.trust), output.readings.residuals(*nudged)
    for misfit, other in zip(misfits, others, strict=True):
        moves = (misfit.factors * other - misfit.residuals) / NUDGE + misfit.change(following)
        metric += moves @ moves.T
        pulls += 0 if is_pinned else misfit.pull_back(moves)
    yielding = pulls if is_pinned else -output.spread(*here).solve(pulls)
    metric += pulls @ yielding.T
    if not np.isfinite(metric).all():
        return None
    precisions, directions = np.linalg.eigh(metric)
    axes = directions.T / np.sqrt(np.maximum(precisions, 1))[:, None]
    return Anchor(output, z, weights, log_posterior, following + yielding, axes)


def _log_posterior(output: OutputLayer, z: Floats, solution: Solution) -> Floats:
    return output.log_likelihood(z, solution) - np.sum(z**2, axis=1) / 2
