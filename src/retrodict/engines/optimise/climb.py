"""Many climbers at once: Levenberg-Marquardt steps on the signal axes, then Newton steps on the noise."""

from dataclasses import dataclass

import numpy as np

from retrodict.engines.optimise.surface import Surface
from retrodict.language.arrays import Floats
from retrodict.numerics.differences import gradient_and_hessian, stencil
from retrodict.numerics.linalg import finite, solve
from retrodict.runtime.serialisation import State

DAMPINGS = np.array([1 / 16, 1, 16])
"""Each step tries these multiples of a climber's damping, since one call with more points costs little more."""
SCATTER_LENGTHS = np.array([0, 1 / 256, 1 / 32, 1 / 4, 0.6, 1, 1.6, 3, 8])
WIDEST_DIFFERENCE = 1e-4
NUM_CORRECTIONS = 2
PATIENCE = 4


def climbers(z: Floats) -> State:
    """A row for each climber. `gain` is what a full Newton step promises, and `pace` the recent rise per step."""
    count, size = z.shape
    return {
        "z": z.copy(),
        "height": np.full(count, -np.inf),
        "precision": np.tile(np.eye(size), (count, 1, 1)),
        "difference": np.full((count, size), 1e-6),
        "damping": np.full(count, np.nan),
        "gain": np.full(count, np.inf),
        "pace": np.zeros(count),
        "stalls": np.zeros(count, int),
        "active": np.ones(count, bool),
    }


def runs_per_step(surface: Surface) -> int:
    """The most model runs that a step of one climber takes."""
    return 1 + int(surface.costly.sum()) + len(DAMPINGS) + NUM_CORRECTIONS


def advance(surface: Surface, before: State, tolerance: float) -> State:
    """One step of every active climber. A climber rests once it has less than `tolerance` to gain, or is stuck."""
    after = {name: column.copy() for name, column in before.items()}
    points_each = max(len(surface.signal) + len(DAMPINGS), len(_scatter_stencil(surface)))
    for index in surface.groups(np.flatnonzero(before["active"]), points_each):
        some = {name: column[index] for name, column in before.items()}
        with np.errstate(all="ignore"):
            _step_scatter(surface, some, _step_signal(surface, some))
            rise = some["height"] - before["height"][index]
        some["pace"] = 0.7 * some["pace"] + 0.3 * finite(rise)
        some["stalls"] = np.where(rise > tolerance / 10, 0, some["stalls"] + 1)
        some["active"] = ((some["gain"] > tolerance) | (rise > 100 * tolerance)) & (some["stalls"] < PATIENCE)
        for name, column in some.items():
            after[name][index] = column
    return after


@dataclass(frozen=True)
class _Linear:
    """The surface around each climber, along the signal axes."""

    predictions: Floats
    height: Floats
    residuals: Floats
    jacobian: Floats
    """(climber, axis, reading)"""
    slope: Floats
    blocked: np.ndarray
    """Where the difference ran into a wall or a failed run."""


def _linearise(surface: Surface, z: Floats, difference: Floats) -> _Linear:
    size = len(surface.signal)
    points = np.repeat(z[:, None], size + 1, 1)
    points[:, np.arange(size) + 1, surface.signal] += difference
    difference = (points[:, 1:] - points[:, :1]).sum(-1)
    runs = np.concatenate([[True], surface.costly])
    predictions = surface.predict(points[:, runs])
    if not runs.all():
        predictions = predictions[:, np.where(runs, np.cumsum(runs) - 1, 0)]
    residuals = surface.target.residuals(points, predictions)
    # Mirrored predictions make the difference central in the likelihood, where the curvature is, at no further run.
    ahead = surface.height(points, predictions)
    behind = surface.height(2 * points[:, :1] - points[:, 1:], 2 * predictions[:, :1] - predictions[:, 1:])
    rise = np.where(np.isfinite(behind), (ahead[:, 1:] - behind) / 2, ahead[:, 1:] - ahead[:, :1])
    jacobian = finite((residuals[:, 1:] - residuals[:, :1]) / difference[..., None])
    slope, blocked = finite(rise / difference), ~np.isfinite(ahead[:, 1:])
    return _Linear(predictions[:, 0].copy(), ahead[:, 0], finite(residuals[:, 0]), jacobian, slope, blocked)


def _step_signal(surface: Surface, some: State) -> Floats:
    """Move the climbers in place, and return the predictions where they now stand."""
    axes, z, rows = surface.signal, some["z"], np.arange(len(some["z"]))
    here = _linearise(surface, z, some["difference"][:, axes])
    some["height"], some["gain"] = here.height, np.zeros(len(z))
    if not axes.size:
        return here.predictions
    precision = here.jacobian @ here.jacobian.mT + np.diag(surface.stiffness[axes])
    sharpness = np.diagonal(precision, axis1=1, axis2=2)
    some["precision"][:, axes[:, None], axes] = precision
    last = some["difference"][:, axes]
    some["difference"][:, axes] = difference = _next_difference(here, sharpness, last)
    unsure = (here.blocked | (np.abs(last) > 100 * np.abs(difference))).any(1)
    some["gain"] = np.where(unsure, np.inf, np.vecdot(here.slope, solve(precision, here.slope)) / 2)

    damping = np.where(np.isnan(some["damping"]), 1e-3 * sharpness.max(1), some["damping"])[:, None] * DAMPINGS
    damped = precision[:, None] + damping[..., None, None] * np.eye(len(axes))
    slopes = np.repeat(here.slope[:, None], len(DAMPINGS), 1)
    # Far from the data a heavy-tailed likelihood is nearly flat, but least squares still knows the way.
    far = (np.abs(here.residuals) > 3).sum(1) > here.residuals.shape[1] / 2
    slopes[far, 0] = (-(here.jacobian @ here.residuals[..., None])[..., 0] - surface.stiffness[axes] * z[:, axes])[far]
    steps = _limited(solve(damped, slopes), z[:, None, axes])
    trials = np.repeat(z[:, None], len(DAMPINGS), 1)
    trials[..., axes] += steps
    predictions = surface.predict(trials)
    heights = surface.height(trials, predictions)
    _correct(surface, here, damped[:, 0], steps[:, 0], (trials[:, 0], predictions[:, 0], heights[:, 0]))

    best = heights.argmax(1)
    better = heights[rows, best] > here.height
    z[better], some["height"] = trials[rows, best][better], np.maximum(heights[rows, best], here.height)
    chosen = np.where(better, damping[rows, best] / np.where(best == 0, 4, 1), 256 * damping[:, -1])
    some["damping"] = np.clip(chosen, surface.stiffness[axes].min() / 4, 1e6 * sharpness.max(1))
    return np.where(better[:, None], predictions[rows, best], here.predictions)


def _next_difference(here: _Linear, sharpness: Floats, last: Floats) -> Floats:
    """A thousandth of the way that changes the misfit markedly, turned about where it was blocked."""
    misfit = np.sqrt(np.vecdot(here.residuals, here.residuals) / max(here.residuals.shape[1], 1))
    size = np.clip(1e-3 * np.maximum(misfit, 1)[:, None] / np.sqrt(sharpness), 1e-12, WIDEST_DIFFERENCE)
    return np.where(here.blocked, -last, np.copysign(size, last))


def _limited(steps: Floats, z: Floats) -> Floats:
    """Long steps end where a bounded prior has no slope left. The limit grows, so that far tails are reached."""
    return steps / np.maximum(np.abs(steps) / np.maximum(np.abs(z), 1.5), 1).max(-1, keepdims=True)


def _correct(surface: Surface, here: _Linear, damped: Floats, step: Floats, trial: tuple[Floats, ...]) -> None:
    """Bend the boldest step back into a curved valley, in place: geodesic acceleration (Transtrum and Sethna 2012)."""
    z, predictions, height = trial
    change = (step[:, None] @ here.jacobian)[:, 0]
    promised = np.vecdot(here.slope, step) - np.vecdot(change, change) / 2
    short = np.isfinite(height)
    for _ in range(NUM_CORRECTIONS):
        short &= (height - here.height < promised / 2) & (promised > 1e-6)
        if not (index := np.flatnonzero(short)).size:
            return
        bend = finite(surface.target.residuals(z[index], predictions[index]) - (here.residuals + change)[index])
        back = solve(damped[index], (here.jacobian[index] @ bend[..., None])[..., 0])
        moved = z[index]
        moved[:, surface.signal] -= _limited(back, moved[:, surface.signal])
        new_predictions = surface.predict(moved)
        new_height = surface.height(moved, new_predictions)
        short[index] = better = new_height > height[index]
        z[short], predictions[short], height[short] = moved[better], new_predictions[better], new_height[better]


def _scatter_stencil(surface: Surface) -> Floats:
    return stencil(len(surface.scatter), len(surface.scatter) <= 4)


def _step_scatter(surface: Surface, some: State, predictions: Floats) -> None:
    """Fit the noise to the present predictions, in place. This costs no model run."""
    axes, z, rows = surface.scatter, some["z"], np.arange(len(some["z"]))
    if not axes.size:
        return

    def moved(steps: Floats) -> tuple[Floats, Floats]:
        points = np.repeat(z[:, None], steps.shape[-2], 1)
        points[..., axes] += steps
        return points, surface.height(points, predictions[:, None])

    difference = 10 * WIDEST_DIFFERENCE
    slope, curvature = gradient_and_hessian(moved(difference * _scatter_stencil(surface))[1], len(axes), difference)
    slope = finite(slope)
    values, vectors = np.linalg.eigh(finite(-curvature))
    precision = vectors * np.maximum(np.abs(values), surface.stiffness[axes].min())[:, None] @ vectors.mT
    step = solve(precision, slope)
    points, heights = moved(_limited(SCATTER_LENGTHS[:, None] * _limited(step, z[:, axes])[:, None], z[:, None, axes]))
    best = heights.argmax(1)
    z[:], some["height"] = points[rows, best], heights[rows, best]
    some["precision"][:, axes[:, None], axes] = precision
    some["gain"] += np.vecdot(slope, step) / 2
