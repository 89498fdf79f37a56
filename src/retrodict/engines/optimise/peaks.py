"""What the places where climbers ended say about the landscape."""

import numpy as np

from retrodict.engines.optimise.surface import Surface
from retrodict.numerics.linalg import inverse_root
from retrodict.numerics.modes import valley_between
from retrodict.numerics.weights import normalised
from retrodict.runtime.serialisation import State

AT_TOP = 0.05
"""A climber with less than this to gain stands on a peak, not against a wall."""


class Peaks:
    """The distinct places, highest first."""

    def __init__(self, surface: Surface, ends: State) -> None:
        self.surface = surface
        z, precision = ends["z"], ends["precision"]
        roots = inverse_root(precision)
        directions, widths, _ = np.linalg.svd(roots)
        free, leaders, hits = np.argsort(-ends["height"], kind="stable"), [], []
        while free.size:
            gaps = z[free] - z[free[0]]
            squares = (gaps @ directions[free[0]]) ** 2
            # Within one sd, where a ridge may bend aside by a tenth of the way along it.
            near = (squares / (widths[free[0]] ** 2 + 0.01 * squares.sum(1, keepdims=True) + 1e-300)).sum(1) < 1
            leaders.append(free[0])
            hits.append(near.sum())
            free = free[~near]
        self.z, self.height, self.precision = z[leaders], ends["height"][leaders], precision[leaders]
        self.hits, self.at_top = np.array(hits, int), ends["gain"][leaders] < AT_TOP
        self._directions, self._widths = directions[leaders], widths[leaders]
        self.log_mass = self.height + np.linalg.slogdet(roots[leaders])[1]
        self.shares = normalised(self.log_mass) if leaders else np.empty(0)

    def unanimous(self) -> bool:
        """Whether nearly all climbers reached the few peaks that matter, and not by ignoring some parameter."""
        if not self.hits.size or self.hits[(self.shares > 1e-3) & (self.hits >= 4)].sum() < 0.9 * self.hits.sum():
            return False
        return self._share_reached(at_most=3) < 0.002 and bool(
            (np.diagonal(self.precision[0])[self.surface.signal] > 1.01).all()
        )

    def settled(self, before: "Peaks") -> bool:
        """Whether the last climbers found nothing of weight, and the peaks that matter were each reached often."""
        if not self.hits.size or not before.hits.size:
            return False
        # On a ridge every climber finds a place of its own, so heights are compared rather than masses.
        no_better = self.height[0] < before.height[0] + 0.5
        return bool(no_better and self._share_reached(at_most=3) < 0.005)

    def unseen(self) -> float:
        """Good and Turing's estimate: what was seen only once stands for what was not seen."""
        return self._share_reached(at_most=1)

    def _share_reached(self, at_most: int) -> float:
        rare = np.flatnonzero(self.at_top & (self.hits <= at_most) & (self.shares > 1e-5))
        rare = rare[[not self._on_ridge(index) for index in rare.tolist()]]
        return float(self.shares[rare[~self._joined(rare)]].sum()) if rare.size else 0.0

    def _joined(self, index: np.ndarray) -> np.ndarray:
        """Whether no valley parts each of these peaks from its nearest neighbour, as on a plateau."""
        distances = np.array([((self.z - self.z[own]) ** 2).sum(1) for own in index])
        distances[(distances == 0) | (self.height < self.height[index, None] - 1)] = np.inf
        ends = self.z[index], self.z[distances.argmin(1)]
        parted = valley_between(self.surface.height_at, *ends, self.height[index], (0.23, 0.5, 0.71))
        return np.isfinite(distances.min(1)) & ~parted

    def _on_ridge(self, index: int) -> bool:
        """Whether a peak as high lies along a direction that the data leave free, so that both are one ridge."""
        gaps = self.z[np.abs(self.height - self.height[index]) < 1] - self.z[index]
        along = gaps @ self._directions[index][:, self._widths[index] > 0.5]
        return bool((np.vecdot(along, along) > 0.9 * np.vecdot(gaps, gaps)).any())
