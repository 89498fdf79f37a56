"""Where the model fails, as far as its runs tell.

Many guesses agree with the same runs. Each cuts failed runs off with planes, or failing that with balls. Mass is kept
only where no guess expects failure, and where they differ, more runs are needed.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from retrodict.core.surrogate.process import squared_distances
from retrodict.language.arrays import Floats

NUM_GUESSES = 24
MAX_FAILED = 300
"""Only so many failed runs are heeded: those next to good ones, and of these the nearest."""


@dataclass(frozen=True, eq=False)
class Fence:
    centre: Floats
    metric: Floats
    planes: Floats
    """(guess, plane, 1 + coordinate): positive on the side that fails."""
    failed: Floats
    radii: Floats
    """(guess, failed run)"""

    def guesses(self, x: Floats) -> np.ndarray:
        """(guess, point): whether a run would fail."""
        scaled = (x - self.centre) @ self.metric
        beyond = (self.planes @ _affine(scaled).T > 0).any(1)
        squares = squared_distances(scaled, self.failed)
        nearest = squares.argmin(1)
        return beyond | (squares.min(1) <= self.radii[:, nearest] ** 2)


def build_fence(good: Floats, failed: Floats, num_near: int) -> Fence:
    """The good runs come best first, and the first `num_near` of them set the scale."""
    spread = np.atleast_2d(np.cov(good[:num_near].T, bias=True)) + 1e-12 * np.eye(good.shape[1])
    centre, metric = good[0], np.linalg.inv(np.linalg.cholesky(spread)).T
    good, failed = (good - centre) @ metric, (failed - centre) @ metric
    failed = failed[np.argsort((failed**2).sum(1), kind="stable")[:MAX_FAILED]]
    to_good = np.sqrt(squared_distances(failed, good).min(1))
    to_failed = np.sqrt((squared_distances(failed, failed) + np.diag(np.full(len(failed), np.inf))).min(1))
    groups, rng = _groups(good, failed), np.random.default_rng(0)
    planes = np.zeros((NUM_GUESSES, len(groups), 1 + good.shape[1]))
    for guess in range(NUM_GUESSES):
        for index, group in enumerate(groups):
            # Runs also fail by accident, so some guesses do not trust the nearest one or two to mark a border.
            trusted = failed[group[max(guess % 4 - 1, 0) :]]
            margins = np.exp(2.5 * rng.standard_normal(len(good) + len(trusted)))
            if len(trusted) and (plane := _plane(good, trusted, margins)) is not None:
                planes[guess, index] = plane
    reach = to_good * np.where(to_failed < to_good, 0.9, 0.15)
    return Fence(centre, metric, planes, failed, np.linspace(0.1, 1, NUM_GUESSES)[:, None] * reach)


def _affine(x: Floats) -> Floats:
    return np.column_stack([np.ones(len(x)), x])


def _groups(good: Floats, failed: Floats) -> list[list[int]]:
    """Sets of failed runs that one plane parts from all good runs."""
    groups: list[list[int]] = []
    for run in range(len(failed)):
        for group in [*groups, []]:
            if _plane(good, failed[[*group, run]], np.ones(len(good) + len(group) + 1)) is not None:
                groups += [] if group else [group]
                group.append(run)
                break
    return groups


def _plane(good: Floats, failed: Floats, margins: Floats) -> Floats | None:
    """The gentlest slope that clears each run by its margin, by least distance (Lawson and Hanson 1974)."""
    sides = np.concatenate([-_affine(good), _affine(failed)])
    sides /= np.linalg.norm(sides, axis=1, keepdims=True)
    system = np.vstack([sides.T, margins / margins.max() * 1e-3])
    goal = np.eye(len(system))[-1]
    plane = (system @ nnls(system, goal, maxiter=100 * len(sides))[0])[:-1]
    return plane / np.linalg.norm(plane) if (sides @ plane > 1e-14).all() else None
