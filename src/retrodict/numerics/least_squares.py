"""Levenberg-Marquardt: step = (H + damping I)^-1 g, for gradient g and Gauss-Newton Hessian H (Marquardt 1963).

Many searches for a maximum of a log density advance as one batch. The caller proposes trial points, and this module
accepts the best, adapts the damping and decides when to stop.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.numerics.linalg import equilibrated, finite, matvec, solve

MAX_STEP = 1.5
"""In prior sds. A longer step can end where a bounded prior leaves no gradient to return by."""
UNDERESTIMATE = 100
"""A gain of so many tolerances shows that the quadratic model is wrong, however little it predicts."""
GAIN_WEIGHT = 0.3
"""Of the last step in `mean_gain`, which so remembers about three."""
FAR_RESIDUAL = 3.0

Searches: TypeAlias = dict[str, Any]
"""Arrays with a row for each search. They are plain data, so that a checkpoint can hold them."""
Propose: TypeAlias = Callable[[Searches], dict[str, Any]]
"""Gives arrays (search, trial, ...), the least damped trial first: `log_density`, any `damping` that was used, and
whatever else an accepted trial replaces. It may also write to the searches, as to their `predicted_gain`."""
Point = TypeVar("Point")


class NormalEquations(NamedTuple):
    """Sums over the residuals r and their Jacobian J (axis, reading), with a row for each search."""

    log_density: Floats
    gradient: Floats
    gauss_newton: Floats
    """J Jᵀ"""
    pull: Floats
    """J r"""
    squares: Floats
    num_far: np.ndarray
    """How many lie beyond `FAR_RESIDUAL`."""


def new_searches(log_density: Floats, damping: float = 0.0, **columns: np.ndarray) -> Searches:
    count = len(log_density)
    return {name: column.copy() for name, column in columns.items()} | {
        "log_density": log_density.copy(),
        "damping": np.full(count, float(damping)),
        "predicted_gain": np.full(count, np.inf),
        "mean_gain": np.zeros(count),
        "num_steps": np.zeros(count, int),
        "num_stalls": np.zeros(count, int),
        "active": np.ones(count, bool),
    }


@dataclass(frozen=True, kw_only=True)
class LevenbergMarquardt:
    max_steps: int
    """Rejected ones included."""
    min_gain: float
    patience: int = 1
    """A search stops after so many stalls in a row: steps that gain no more than `min_gain`."""
    retry_below: float = 0.0
    """A rejected step is no stall if it leaves the damping below this."""
    tolerance: float = 0.0
    """A search also stops once its `predicted_gain` is no more than this."""
    decrease: float = 4.0
    """An accepted trial passes on its damping, divided by this if it was the least."""
    increase: float = 10.0
    increment: float = 0.0
    """After a rejection, the damping is `increment` plus `increase` times the most that was tried."""

    def step(
        self, before: Searches, propose: Propose, polish: Callable[[Searches], None] | None = None, batch_size: int = 0
    ) -> Searches:
        """One step of each active search, `batch_size` at a time. `polish` may then improve them in place."""
        after, active = {name: column.copy() for name, column in before.items()}, np.flatnonzero(before["active"])
        batch_size = batch_size or max(len(active), 1)
        for start in range(0, len(active), batch_size):
            index = active[start : start + batch_size]
            batch = {name: column[index] for name, column in before.items()}
            with np.errstate(all="ignore"):
                accepted = self._accept(batch, propose(batch))
                if polish:
                    polish(batch)
                self._judge(batch, batch["log_density"] - before["log_density"][index], accepted)
            for name, column in after.items():
                column[index] = batch[name]
        return after

    def run(self, searches: Searches, propose: Propose, polish: Callable[[Searches], None] | None = None) -> Searches:
        while searches["active"].any():
            searches = self.step(searches, propose, polish)
        return searches

    def run_one(
        self,
        point: Point,
        log_density: float,
        propose: Callable[[Point, float], tuple[Point, float] | None],
        damping: float = 0.0,
    ) -> tuple[Point, list[float]]:
        """One search whose points are objects: where it ends, and the log density at each accepted point.

        `propose(point, damping)` gives a trial and its log density, or None if the point is good enough.
        """
        points, path = [point], [log_density]

        def propose_one(search: Searches) -> dict[str, Any]:
            trial = propose(points[0], float(search["damping"][0]))
            if trial is None:
                search["active"][0] = False
            elif trial[1] > path[-1]:  # Only the best point is held, since each may be large.
                points[0] = trial[0]
                path.append(trial[1])
            return {"log_density": np.array([path[-1:]]), "damping": search["damping"][:, None].copy()}

        self.run(new_searches(np.array(path, float), damping), propose_one)
        return points[0], path

    def _accept(self, batch: Searches, trials: dict[str, Any]) -> np.ndarray:
        best = np.fmax(trials["log_density"], -np.inf).argmax(1)
        accepted = trials["log_density"][np.arange(len(best)), best] > batch["log_density"]
        for name, column in trials.items():
            batch[name][accepted] = column[accepted, best[accepted]]
        if "damping" in trials:
            batch["damping"][accepted & (best == 0)] /= self.decrease
            batch["damping"][~accepted] = self.increment + self.increase * trials["damping"][~accepted, -1]
        return accepted

    def _judge(self, batch: Searches, gain: Floats, accepted: np.ndarray) -> None:
        counts = accepted | ~(batch["damping"] < self.retry_below)
        batch["num_stalls"] = np.where(gain > self.min_gain, 0, batch["num_stalls"] + counts)
        batch["num_steps"] += 1
        batch["mean_gain"] = (1 - GAIN_WEIGHT) * batch["mean_gain"] + GAIN_WEIGHT * finite(gain)
        batch["active"] &= (batch["predicted_gain"] > self.tolerance) | (gain > UNDERESTIMATE * self.tolerance)
        batch["active"] &= (batch["num_stalls"] < self.patience) & (batch["num_steps"] < self.max_steps)


def damped_steps(hessian: Floats, gradients: Floats, dampings: Floats, blocks: np.ndarray | None = None) -> Floats:
    """(search, trial, axis), from `hessian` (search, axis, axis) and `gradients` (search, trial or 1, axis).

    `blocks` (block, axis) have no entries between them, and are eliminated one by one (the Schur complement).
    """

    def damped(axes: np.ndarray) -> Floats:
        shifts = dampings.reshape(dampings.shape + (1,) * (axes.ndim + 1)) * np.eye(axes.shape[-1])
        return hessian[:, None, axes[..., None], axes[..., None, :]] + shifts

    if blocks is None:
        return solve(hessian[:, None] + dampings[..., None, None] * np.eye(hessian.shape[-1]), gradients)
    shared = np.setdiff1d(np.arange(hessian.shape[-1]), blocks)
    scaled, scales = equilibrated(damped(blocks))
    inverses = np.linalg.inv(scaled) / scales[..., None] / scales[..., None, :]
    coupling = hessian[:, None, blocks[..., None], shared]
    alone, responses = matvec(inverses, gradients[..., blocks]), inverses @ coupling
    complement = damped(shared) - (coupling.mT @ responses).sum(2)
    steps = np.empty((*dampings.shape, hessian.shape[-1]))
    steps[..., shared] = solve(complement, gradients[..., shared] - matvec(coupling.mT, alone).sum(2))
    steps[..., blocks] = alone - matvec(responses, steps[..., None, shared])
    return finite(steps)


def limited(steps: Floats, z: Floats | float = 0.0) -> Floats:
    """Shortened until no axis moves by more than `MAX_STEP`, or than its own `z`, so that far tails are reached."""
    return steps / np.maximum(np.abs(steps) / np.maximum(np.abs(z), MAX_STEP), 1).max(-1, keepdims=True)
