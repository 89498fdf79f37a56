"""The distinct local maxima among the ends of many searches, and how much they may have missed."""

import numpy as np

from retrodict.engines.optimise.objective import Objective
from retrodict.language.arrays import Floats
from retrodict.numerics.least_squares import Searches
from retrodict.numerics.linalg import finite, inverse_root, matvec
from retrodict.numerics.modes import LEAST_SHARE, NEGLIGIBLE_DENSITY, valley_between
from retrodict.numerics.weights import normalised

STATIONARY = 0.05  # A search with less than this to gain ended at a maximum, not against a wall.
RARE = 3  # A maximum that no more searches reached suggests others that none did.
SAME_LEVEL = 1.0  # In nats, for maxima that may be one ridge or plateau.
PROBED_SHARES = (0.23, 0.5, 0.71)  # Of the way between two maxima, where a valley is looked for.


def squared_distance(gaps: Floats, root: Floats) -> Floats:
    """Mahalanobis distance from a mode, where a ridge may bend aside by a tenth of the way along it."""
    directions, widths, _ = np.linalg.svd(root)
    squares = (gaps @ directions) ** 2
    return (squares / (widths**2 + 0.01 * squares.sum(1, keepdims=True) + 1e-300)).sum(1)


class LocalMaxima:
    """Highest first. Searches that end within one sd of a maximum are its `hits`, by their `weight`."""

    def __init__(self, objective: Objective, ends: Searches) -> None:
        self.objective = objective
        z, roots = ends["z"], list[Floats]()
        free, leaders, hits, independent = np.argsort(-ends["log_density"], kind="stable"), [], [], []
        while free.size:
            roots.append(inverse_root(ends["hessian"][free[0]]))
            near = squared_distance(z[free] - z[free[0]], roots[-1]) < 1
            leaders.append(free[0])
            hits.append(ends["weight"][free[near]].sum())
            independent.append(ends["is_independent"][free[near]].sum())
            free = free[~near]
        self.z, self.log_density, self.hessian = z[leaders], ends["log_density"][leaders], ends["hessian"][leaders]
        self.roots, self.hits = np.reshape(roots, self.hessian.shape), np.array(hits, int)
        self.independent_hits = np.array(independent, int)
        self.is_stationary = ends["predicted_gain"][leaders] < STATIONARY
        self.log_mass = self.log_density + np.linalg.slogdet(self.roots)[1]
        self.shares = normalised(self.log_mass) if leaders else np.empty(0)

    def heavy(self) -> np.ndarray:
        return np.flatnonzero(self.shares > LEAST_SHARE / 10)

    def along(self, axis: int) -> Floats:
        """(maximum, 2, axis): each that may matter, and the step from it that moves one axis by its sd."""
        kept = self.log_density > self.log_density[0] - NEGLIGIBLE_DENSITY
        steps = matvec(self.roots[kept], self.roots[kept, axis])
        return np.stack([self.z[kept], steps / np.sqrt(steps[:, axis, None])], axis=1)

    def hits_near_top(self, nats: float) -> int:
        """How many independent searches got about as high as the best."""
        return int(self.independent_hits[self.log_density > self.log_density.max(initial=-np.inf) - nats].sum())

    def fits_poorly(self) -> bool:
        """Whether the best misses the readings by far more than their noise, or neighbouring ones alike."""
        with np.errstate(all="ignore"):
            r = finite(self.objective.target.residuals(self.z[:1], self.objective.predict(self.z[:1]))[0])
        return bool(r @ r > 2 * len(r) + 30 or r[1:] @ r[:-1] > (0.3 + 2 / max(len(r), 1) ** 0.5) * (r @ r))

    def unanimous(self) -> bool:
        """Whether nearly all searches reached the few maxima that matter, and not by ignoring some parameter."""
        if not self.hits.size or self.hits[(self.shares > 1e-3) & (self.hits > RARE)].sum() < 0.9 * self.hits.sum():
            return False
        is_informed = (np.diagonal(self.hessian[0])[self.objective.signal] > 1.01).all()
        return bool(self._share_reached(at_most=RARE) < 0.4 * LEAST_SHARE and is_informed)

    def settled(self, before: "LocalMaxima") -> bool:
        """Whether the last searches found nothing of weight, and the maxima that matter were each reached often."""
        if not self.hits.size or not before.hits.size:
            return False
        # On a ridge every search finds a place of its own, so densities are compared rather than masses.
        no_better = self.log_density[0] < before.log_density[0] + SAME_LEVEL / 2
        return bool(no_better and self._share_reached(at_most=RARE) < LEAST_SHARE)

    def unseen(self) -> float:
        """Good-Turing estimate of the missing mass: what was seen only once stands for what was not seen."""
        return self._share_reached(at_most=1)

    def _share_reached(self, at_most: int) -> float:
        rare = np.flatnonzero(self.is_stationary & (self.hits <= at_most) & (self.shares > 1e-5))
        rare = rare[[not self._on_ridge(index) for index in rare.tolist()]]
        return float(self.shares[rare[self._isolated(rare)]].sum()) if rare.size else 0.0

    def _isolated(self, index: np.ndarray) -> np.ndarray:
        """Whether a valley parts each of these maxima from its nearest neighbour that is as high."""
        distances, levels = np.array([((self.z - self.z[own]) ** 2).sum(1) for own in index]), self.log_density[index]
        distances[(distances == 0) | (self.log_density < levels[:, None] - SAME_LEVEL)] = np.inf
        neighbours = self.z[distances.argmin(1)]
        parted = valley_between(self.objective.log_density, self.z[index], neighbours, levels, PROBED_SHARES)
        return parted | np.isinf(distances.min(1))

    def _on_ridge(self, index: int) -> bool:
        """Whether a maximum as high lies along a direction that the data leave free, so that both are one ridge."""
        directions, widths, _ = np.linalg.svd(self.roots[index])
        gaps = self.z[np.abs(self.log_density - self.log_density[index]) < SAME_LEVEL] - self.z[index]
        along = gaps @ directions[:, widths > 0.5]
        return bool((np.vecdot(along, along) > 0.9 * np.vecdot(gaps, gaps)).any())
