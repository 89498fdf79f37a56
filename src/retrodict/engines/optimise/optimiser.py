"""Levenberg-Marquardt steps on the signal axes, each followed by a Newton step on the noise."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from retrodict.engines.optimise.linearisation import ByDifferences, FromSums, Linearisation, linearising
from retrodict.engines.optimise.objective import Objective
from retrodict.language.arrays import Floats
from retrodict.numerics.differences import FORWARD_STEP, gradient_and_hessian, stencil
from retrodict.numerics.least_squares import (
    LevenbergMarquardt,
    NormalEquations,
    Searches,
    damped_steps,
    limited,
    new_searches,
)
from retrodict.numerics.linalg import finite, inverse_root, matvec, solve

DAMPINGS = np.array([1 / 16, 1, 16])
"""Each step tries these multiples of a search's damping, since one call with more points costs little more."""
NOISE_STEP_LENGTHS = np.array([0, 1 / 256, 1 / 32, 1 / 4, 0.6, 1, 1.6, 3, 8])
MAX_DIFFERENCE, NOISE_DIFFERENCE, HESSIAN_DIFFERENCE = 1e-4, 1e-3, 0.2
"""Steps of finite differences: the first two in prior sds, and the last in posterior sds."""
NUM_CORRECTIONS = 2  # Each takes a run.
PATIENCE = 4  # Four rejections take the damping through 14 powers of ten.
MAX_SECANT = 40  # With more axes, few steps teach too little of the Hessian to be worth storing.
SECANT_GAIN = 1.0  # In nats. A step that gains less shows the curvature near a maximum.
MAX_CROSSED = 4  # With more noise axes, mixed second differences are too many.


def searches_from(z: Floats, damping: float = np.nan) -> Searches:
    """By default the first Hessian sets the damping. `difference` is each axis's step for the Jacobian."""
    count, size = z.shape
    hessian, difference = np.tile(np.eye(size), (count, 1, 1)), np.full((count, size), FORWARD_STEP)
    kept = size if size <= MAX_SECANT else 0
    secant = {"curvature": np.zeros((count, kept, kept)), "last": np.full((count, 3, kept), np.nan)}
    return new_searches(np.full(count, -np.inf), damping, z=z, hessian=hessian, difference=difference, **secant)


def runs_per_step(objective: Objective) -> int:
    """The most model runs that a step of one search takes."""
    return 1 + int(objective.costly.sum()) + len(DAMPINGS) + NUM_CORRECTIONS


@dataclass(frozen=True)
class Optimiser:
    objective: Objective
    tolerance: float
    max_steps: int
    is_promising: Callable[[Searches], np.ndarray]
    """Which searches are worth another step."""

    def step(self, searches: Searches) -> Searches:
        method = LevenbergMarquardt(
            max_steps=self.max_steps,
            min_gain=self.tolerance / 10,
            patience=PATIENCE,
            tolerance=self.tolerance,
            increase=DAMPINGS[-1] / DAMPINGS[0],
        )
        points_each = max(len(self.objective.signal) + len(DAMPINGS), len(self._noise_stencil))
        searches = method.step(searches, self._propose, self._fit_noise, self._model.batch_size(points_each))
        return searches | {"active": searches["active"] & self.is_promising(searches)}

    def run(self, searches: Searches) -> Searches:
        while searches["active"].any():
            searches = self.step(searches)
        return searches

    @cached_property
    def _model(self) -> ByDifferences | FromSums:
        return linearising(self.objective)

    def _propose(self, batch: Searches) -> dict[str, Floats]:
        objective, axes, z = self.objective, self.objective.signal, batch["z"]
        last, prior_precision = batch["difference"][:, axes], objective.prior_precision[axes]
        here, num_readings = self._model.linearise(z, last), objective.target.likelihood.num_readings
        sums = here.sums
        batch.update(log_density=sums.log_density, predictions=here.predictions, predicted_gain=np.zeros(len(z)))
        if not axes.size:
            return {"log_density": sums.log_density[:, None]}
        batch["hessian"][:, axes[:, None], axes] = hessian = sums.gauss_newton + np.diag(prior_precision)
        diagonal = np.diagonal(hessian, axis1=1, axis2=2)
        batch["difference"][:, axes] = difference = _next_difference(here, num_readings, diagonal, last)
        hessian = hessian + _residual_curvature(batch, axes, sums, hessian)
        unsure = (here.blocked | (np.abs(last) > 100 * np.abs(difference))).any(1)
        newton = damped_steps(hessian, sums.gradient[:, None], np.zeros((len(z), 1)), here.blocks)[:, 0]
        batch["predicted_gain"] = np.where(unsure, np.inf, np.vecdot(sums.gradient, newton) / 2)

        damping = np.clip(batch["damping"], prior_precision.min() / 4, 1e6 * diagonal.max(1))
        dampings = np.where(np.isnan(damping), 1e-3 * diagonal.max(1), damping)[:, None] * DAMPINGS
        gradients = np.repeat(sums.gradient[:, None], len(DAMPINGS), 1)
        # Far from the data a heavy-tailed likelihood is nearly flat, but least squares still knows the way.
        far = sums.num_far > num_readings / 2
        gradients[far, 0] = (-sums.pull - prior_precision * z[:, axes])[far]
        steps = limited(damped_steps(hessian, gradients, dampings, here.blocks), z[:, None, axes])
        trials = np.repeat(z[:, None], len(DAMPINGS), 1)
        trials[..., axes] += steps
        predictions, scores = self._model.run(trials)

        def undo(index: np.ndarray, bend: Floats) -> Floats:
            return damped_steps(hessian[index], bend[:, None], dampings[index, :1], here.blocks)[:, 0]

        _accelerate(self._model, here, undo, steps[:, 0], (trials[:, 0], predictions[:, 0], scores[:, 0]))
        return {"z": trials, "predictions": predictions, "log_density": scores, "damping": dampings}

    @property
    def _noise_stencil(self) -> Floats:
        return stencil(len(self.objective.noise), len(self.objective.noise) <= MAX_CROSSED)

    def _fit_noise(self, batch: Searches) -> None:
        """A Newton step with a line search, at the present predictions. This costs no model run."""
        axes, z, rows = self.objective.noise, batch["z"], np.arange(len(batch["z"]))
        if not axes.size:
            return

        def moved(steps: Floats) -> tuple[Floats, Floats]:
            points = np.repeat(z[:, None], steps.shape[-2], 1)
            points[..., axes] += steps
            return points, self._model.rescore(points, batch["predictions"][:, None])

        around = moved(NOISE_DIFFERENCE * self._noise_stencil)[1]
        gradient, hessian = map(finite, gradient_and_hessian(around, len(axes), NOISE_DIFFERENCE))
        values, vectors = np.linalg.eigh(-hessian)
        hessian = vectors * np.maximum(np.abs(values), self.objective.prior_precision[axes].min())[:, None] @ vectors.mT
        step = solve(hessian, gradient)
        steps = NOISE_STEP_LENGTHS[:, None] * limited(step, z[:, axes])[:, None]
        points, scores = moved(limited(steps, z[:, None, axes]))
        batch["z"], batch["log_density"] = points[rows, scores.argmax(1)], scores.max(1)
        batch["hessian"][:, axes[:, None], axes] = hessian
        batch["predicted_gain"] += np.vecdot(gradient, step) / 2


def _residual_curvature(batch: Searches, axes: np.ndarray, sums: NormalEquations, hessian: Floats) -> Floats | float:
    """The positive part of what Gauss-Newton leaves out, by secant updates (Dennis, Gay and Welsch 1981).

    Without it, one poorly determined axis needs a damping that holds all the others to a crawl.
    """
    if not batch["last"].size:
        return 0.0
    block, z = (slice(None), axes[:, None], axes), batch["z"][:, axes]
    last_z, last_gradient, last_height = batch["last"][:, :, axes].swapaxes(0, 1)
    step, change, known = z - last_z, last_gradient - sums.gradient, batch["curvature"][block]
    missing, along = change - matvec(hessian, step), np.vecdot(change, step)
    shrink = np.fmin(np.abs(np.vecdot(step, missing) / np.vecdot(step, matvec(known, step))), 1)
    rest, scaled = missing - shrink[:, None] * matvec(known, step), change / along[:, None]
    half = (rest - np.vecdot(rest, step)[:, None] * scaled / 2)[:, :, None] * scaled[:, None]
    updated = shrink[:, None, None] * known + half + half.mT
    # Far from a maximum, the gradient changes for other reasons.
    is_near = sums.log_density - last_height[:, 0] < SECANT_GAIN
    is_usable = (along > 0) & np.isfinite(updated).all((1, 2))
    known = np.where(is_usable[:, None, None], updated, known) * is_near[:, None, None]
    batch["curvature"][block] = known
    batch["last"][:, :, axes] = np.stack(np.broadcast_arrays(z, sums.gradient, sums.log_density[:, None]), axis=1)
    values, vectors = np.linalg.eigh(known)
    return vectors * np.maximum(values, 0)[:, None] @ vectors.mT


def _next_difference(here: Linearisation, num_readings: int, hessian_diagonal: Floats, last: Floats) -> Floats:
    """A thousandth of the way that changes the misfit markedly, reversed where it was blocked."""
    misfit = np.sqrt(here.sums.squares / max(num_readings, 1))
    size = np.clip(1e-3 * np.maximum(misfit, 1)[:, None] / np.sqrt(hessian_diagonal), 1e-12, MAX_DIFFERENCE)
    return np.where(here.blocked, -last, np.copysign(size, last))


def _accelerate(
    model: ByDifferences | FromSums,
    here: Linearisation,
    undo: Callable[[np.ndarray, Floats], Floats],
    step: Floats,
    trial: tuple[Floats, ...],
) -> None:
    """Geodesic acceleration (Transtrum and Sethna 2012): bend a poor trial back into its valley, in place."""
    (z, predictions, score), sums, axes = trial, here.sums, model.objective.signal
    change = matvec(sums.gauss_newton, step)
    predicted = np.vecdot(sums.gradient - change / 2, step)
    short = np.isfinite(score)
    for _ in range(NUM_CORRECTIONS):
        short &= (score - sums.log_density < predicted / 2) & (predicted > 1e-6)
        if not (index := np.flatnonzero(short)).size:
            return
        bend = here.pull(index, z[index], predictions[index]) - (sums.pull + change)[index]
        moved = z[index]
        moved[:, axes] -= limited(undo(index, bend), moved[:, axes])
        new_predictions, new_score = model.run(moved)
        short[index] = better = new_score > score[index]
        z[short], predictions[short], score[short] = moved[better], new_predictions[better], new_score[better]


def full_root(objective: Objective, z: Floats, gauss_newton: Floats) -> Floats:
    """The inverse root of the full Hessian: the `gauss_newton` one, plus second differences of what that leaves out."""
    axes, size = objective.signal, len(objective.signal)
    root = np.eye(len(z))
    for block in (axes, objective.noise):
        root[block[:, None], block] = inverse_root(gauss_newton[block[:, None], block])
    if not size:
        return root
    centre = objective.target.residuals(z[None], objective.predict(z[None]))

    def unexplained(steps: Floats) -> Floats:
        # Taking the whole change of the residuals out, not its linear part, keeps a valley's bend from counting.
        predictions = objective.predict(z + steps)
        change = objective.target.residuals(z + steps, predictions) - centre
        return objective.score(z + steps, predictions) + ((change**2).sum(1) + (steps**2).sum(1)) / 2

    with np.errstate(all="ignore"):
        around = objective.target.in_batches(unexplained, HESSIAN_DIFFERENCE * stencil(size) @ root[:, axes].T)
        hessian = np.eye(size) - gradient_and_hessian(around, size, HESSIAN_DIFFERENCE)[1]
    if np.isfinite(hessian).all():
        values, vectors = np.linalg.eigh(hessian)
        root[:, axes] = root[:, axes] @ (vectors / np.sqrt(np.where(values > 0, np.maximum(values, 0.25), 1.0)))
    return root
