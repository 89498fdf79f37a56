"""Where the model fails, as far as its runs tell: a committee of classifiers that all agree with those runs.

Each cuts failed runs off with planes, or failing that with balls. Mass is kept only where none predicts failure, and
where they differ, more runs are needed.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from retrodict.language.arrays import Floats
from retrodict.surrogate.gaussian_process import squared_distances

COMMITTEE_SIZE = 24
MAX_FAILED = 300
"""Only so many failed runs are heeded: those nearest to the best run."""


@dataclass(frozen=True, eq=False)
class FeasibilityClassifier:
    centre: Floats
    planes: Floats
    """(classifier, plane, 1 + coordinate), in offsets from the centre: positive on the side that fails."""
    failed: Floats
    metric: Floats
    """In which the balls are round."""
    radii: Floats
    """(classifier, failed run)"""

    def votes(self, x: Floats) -> np.ndarray:
        """(classifier, point): whether a run would fail."""
        offsets = x - self.centre
        beyond = (self.planes @ _affine(offsets).T > 0).any(1)
        squares = squared_distances(offsets @ self.metric, self.failed @ self.metric)
        return beyond | (squares.min(1) <= self.radii[:, squares.argmin(1)] ** 2)


def fit_classifier(good: Floats, failed: Floats, num_near: int) -> FeasibilityClassifier:
    """The good runs come best first, and the first `num_near` of them set the scale."""
    centre, good, failed = good[0], good - good[0], failed - good[0]
    spread = np.atleast_2d(np.cov(good[:num_near].T, bias=True)) + 1e-12 * np.eye(good.shape[1])
    metric = np.linalg.inv(np.linalg.cholesky(spread)).T
    failed = failed[np.argsort(((failed @ metric) ** 2).sum(1), kind="stable")[:MAX_FAILED]]
    to_good = squared_distances(failed @ metric, good @ metric).min(1)
    to_failed = (squared_distances(failed @ metric, failed @ metric) + np.diag(np.full(len(failed), np.inf))).min(1)
    reach = np.sqrt(to_good) * np.where(to_failed < to_good, 0.9, 0.15)
    unit, rng = np.linalg.norm(failed[:3], axis=1).mean() + 1e-12, np.random.default_rng(0)
    groups = _groups(good / unit, failed / unit)
    planes = np.zeros((COMMITTEE_SIZE, len(groups), 1 + good.shape[1]))
    for index, group in enumerate(groups):
        # Runs also fail by accident, so some classifiers do not trust the nearest one or two to mark a border.
        for skip, members in enumerate((slice(0, None, 2), slice(1, None, 4), slice(3, None, 4))):
            if len(group) > skip:
                planes[members, index] = _planes(good / unit, failed[group[skip:]] / unit, len(planes[members]), rng)
    planes[..., 1:] /= unit
    return FeasibilityClassifier(centre, planes, failed, metric, np.linspace(0.1, 1, COMMITTEE_SIZE)[:, None] * reach)


def _planes(good: Floats, failed: Floats, count: int, rng: np.random.Generator) -> Floats:
    """Planes that part the runs: half face the widest gap and are spread across it, and half are tilted."""
    sides = _sides(good, failed)
    if (widest := _plane(sides)) is None:
        return np.zeros((count, sides.shape[1]))
    facing = [widest[1:], *np.eye(good.shape[1]), *-np.eye(good.shape[1])]
    gaps = [(failed @ normal).min() - (good @ normal).max() for normal in facing]
    # Models often fail past a threshold in one parameter.
    normal = facing[1 + np.argmax(gaps[1:])] if max(gaps[1:]) > 0 else facing[0]
    offsets = np.linspace((good @ normal).max(), (failed @ normal).min(), count // 2 + 2)[1:-1]
    spread = np.column_stack([-offsets, np.tile(normal, (len(offsets), 1))])
    return np.concatenate([spread, _hit_and_run(widest, sides, count - len(spread), rng)])


def _affine(x: Floats) -> Floats:
    return np.column_stack([np.ones(len(x)), x])


def _groups(good: Floats, failed: Floats) -> list[list[int]]:
    """Sets of failed runs that one plane parts from all good runs."""
    groups: list[list[int]] = []
    for run in range(len(failed)):
        for group in groups:
            if _plane(_sides(good, failed[[*group, run]])) is not None:
                group.append(run)
                break
        else:
            if _plane(_sides(good, failed[[run]])) is not None:
                groups.append([run])
    return groups


def _sides(good: Floats, failed: Floats) -> Floats:
    """Rows whose products with a plane are all positive if it parts the two."""
    sides = np.concatenate([-_affine(good), _affine(failed)])
    return sides / np.linalg.norm(sides, axis=1, keepdims=True)


def _plane(sides: Floats) -> Floats | None:
    """The maximum-margin plane, by least-distance programming (Lawson and Hanson 1974)."""
    system = np.vstack([sides.T, np.ones(len(sides))])
    plane = (system @ nnls(system, np.eye(len(system))[-1], maxiter=100 * len(sides))[0])[:-1]
    return plane / np.linalg.norm(plane) if (sides @ plane > 1e-13).all() else None


def _hit_and_run(plane: Floats, sides: Floats, count: int, rng: np.random.Generator) -> Floats:
    """Hit-and-run draws from all the planes that part the same runs, within a tilt of 45 degrees each way."""
    tangents = np.linalg.svd(plane[None])[2][1:]
    sides = np.concatenate([sides, plane + tangents, plane - tangents])
    _, widths, directions = np.linalg.svd(sides @ tangents.T / (sides @ plane)[:, None], full_matrices=False)
    planes = np.tile(plane, (count, 1))
    for _ in range(20 * len(plane)):
        steps = (rng.standard_normal((count, len(widths))) / widths) @ directions @ tangents
        rates = steps @ sides.T / (planes @ sides.T)
        planes += rng.uniform(-1 / rates.max(1), -1 / rates.min(1))[:, None] * steps
    return planes
