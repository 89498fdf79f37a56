"""The maximum of the density in each cell, were the model linear there, by damped Gauss-Newton steps in a box."""

from typing import NamedTuple

import numpy as np

from retrodict.engines.grid.density import CLOSE_ENOUGH, GridDensity
from retrodict.language.arrays import Floats
from retrodict.numerics.differences import central_jacobian, gradient_and_hessian, stencil
from retrodict.numerics.least_squares import LevenbergMarquardt, Searches, new_searches
from retrodict.numerics.linalg import matvec
from retrodict.numerics.rows import take

DIFFERENCE = 1e-3  # In half-widths of a cell, and in prior sds of the noise.
STEP_LENGTHS = np.array([1.0, 0.3, 0.03])
HUGE = 1e60  # Its fourth power is still a float.
METHOD = LevenbergMarquardt(max_steps=15, min_gain=CLOSE_ENOUGH, tolerance=2 * CLOSE_ENOUGH)


class LinearModels(NamedTuple):
    """The linear part of the model in each cell."""

    centre: Floats
    half: Floats
    level: Floats
    """(cell, term)."""
    jacobian: Floats
    """(cell, axis, term)."""

    def at(self, points: Floats) -> tuple[Floats, Floats, Floats]:
        """`x`, the noise parameters and the predictions at points (cell, point, axis)."""
        offsets, noise = np.split(points, [self.half.shape[1]], axis=-1)
        return self.centre[:, None] + offsets * self.half[:, None], noise, self.level[:, None] + offsets @ self.jacobian


def find_peaks(density: GridDensity, linear: LinearModels, noise: Floats) -> Searches:
    """From each centre, in turn over everything and over the noise. Gives each `point`, and `_quadratic` about it."""
    size, points = linear.half.shape[1], np.concatenate([np.zeros_like(linear.half), noise], axis=1)
    limit = np.where(np.arange(points.shape[1]) < size, 1.0, np.inf)

    def propose(batch: Searches) -> dict[str, Floats]:
        hessian = steadied(batch["information"] + (batch["floor"] + 1e-6)[..., None] * np.eye(len(limit)))
        step = best_step(batch["gradient"], hessian, -limit - batch["point"], limit - batch["point"])
        is_noise_unfitted = (batch["num_steps"] == 0) & (noise.size > 0)
        batch["predicted_gain"] = np.where(is_noise_unfitted, np.inf, np.vecdot(step, batch["gradient"]) / 2)
        trials = batch["point"][:, None] + STEP_LENGTHS[:, None] * step[:, None]
        return {"point": trials, "log_density": density.log_total(*take(linear, batch["cell"]).at(trials))}

    def relinearise(batch: Searches) -> None:
        if (going := batch["predicted_gain"] > METHOD.tolerance).any():
            some, points = take(linear, batch["cell"][going]), batch["point"][going]
            points[:, size:] = density.best_noise(*(part[:, 0] for part in some.at(points[:, None])))
            for name, column in (_quadratic(density, some, points) | {"point": points}).items():
                batch[name][going] = column

    start = _quadratic(density, linear, points)
    start["gradient"][:, size:] = 0  # The noise that suits a cell's centre says little of the noise at its peak.
    return METHOD.run(new_searches(point=points, cell=np.arange(len(points)), **start), propose, relinearise)


def _quadratic(density: GridDensity, linear: LinearModels, points: Floats) -> Searches:
    """The log density, its gradient, and minus its Hessian in two parts.

    `information` (cell, axis, axis) is the readings' Gauss-Newton part. `floor` (cell, axis) is the rest of the
    diagonal, from the prior and the noise parameters.
    """
    size, full = linear.half.shape[1], points.shape[1]
    x, noise, predictions = linear.at(points[:, None] + DIFFERENCE * stencil(full, False))
    each, residuals = density.each(x, noise, predictions, "log_density", "residual")
    r, jacobian = _tame(residuals[:, 0]), _tame(central_jacobian(residuals, DIFFERENCE))
    gradients = _tame(central_jacobian(each, DIFFERENCE), HUGE**2)

    # Iterative reweighting, for heavy tails: the gradient that a reading gives, over what normal noise would give.
    weights = -(gradients * jacobian)[:, :size].sum(1) / (r * np.square(jacobian[:, :size]).sum(1))
    weights = np.where(weights > 0, np.minimum(weights, 2), 1.0)
    # Stretching all residuals alike is what a noise level does, and that tells nothing of the model's parameters.
    stretch = _tame(np.vecdot(jacobian[:, size:], r[:, None]) / np.vecdot(r, r)[:, None])
    jacobian[:, size:] -= stretch[..., None] * r[:, None]
    information = (jacobian * weights[:, None]) @ jacobian.mT

    totals, rest = each.sum(-1), density.log_rest(x, noise, predictions)
    left_out = _tame(-gradient_and_hessian(totals, full, DIFFERENCE)[1]) - information
    of_noise = 1 + np.maximum(np.diagonal(left_out, axis1=1, axis2=2), 0)[:, size:]
    return {
        "log_density": np.nan_to_num(totals[:, 0] + rest[:, 0], nan=-np.inf, posinf=-np.inf, neginf=-np.inf),
        "gradient": gradients.sum(-1) + _tame(gradient_and_hessian(rest, full, DIFFERENCE)[0]),
        "information": information,
        "floor": np.hstack([(linear.half * ~density.axes.closed) ** 2, of_noise]),
    }


def _tame(array: Floats, limit: float = HUGE) -> Floats:
    """Safe to square: zero for what is not a number, and no larger than `limit`."""
    return np.where(np.abs(array) < np.inf, np.clip(array, -limit, limit), 0.0)


def steadied(hessian: Floats) -> Floats:
    """With just enough on its diagonal that rounding cannot make it singular."""
    return hessian * (1 + 1e-11 * np.eye(hessian.shape[-1]))


def best_step(gradient: Floats, hessian: Floats, low: Floats, high: Floats) -> Floats:
    """Active-set method: the step s between `low` and `high` that maximises g's - s'Hs/2."""
    count, size = gradient.shape
    step, cell = np.zeros_like(gradient), np.arange(count)
    held = ((low >= 0) & (gradient < 0)) | ((high <= 0) & (gradient > 0))
    for _ in range(3 * size):
        remaining = gradient - matvec(hessian, step)
        system = np.where(held[:, :, None] | held[:, None, :], np.eye(size), hessian)
        move = np.linalg.solve(system, np.where(held, 0.0, remaining)[..., None])[..., 0]
        room = np.where(move == 0, np.inf, np.maximum((np.where(move > 0, high, low) - step) / move, 0))
        first = room.argmin(1)
        blocked = room[cell, first] < 1
        step = step + np.minimum(room[cell, first], 1)[:, None] * move
        remaining = gradient - matvec(hessian, step)
        multipliers = np.where(held, np.where(high - step < step - low, -remaining, remaining), 0.0)
        freed = ~blocked & (multipliers.max(1) > 0)
        if not (blocked | freed).any():
            break
        held[cell[blocked], first[blocked]] = True
        held[cell[freed], multipliers.argmax(1)[freed]] = False
    return np.clip(step, low, high)
