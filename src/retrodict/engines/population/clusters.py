"""A mixture of Student's t distributions that follows a population: its proposals, and its fit by hard EM."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.random import Generator

from retrodict.language.arrays import Floats
from retrodict.numerics.linalg import covariance_root
from retrodict.numerics.rows import members
from retrodict.numerics.weights import log_sum_exp
from retrodict.runtime.serialisation import State

POINTS_PER_AXIS = 16  # For each cluster. They are far from independent.
_LEAST_PER_AXIS = 3  # With fewer, a cluster is given up.
_MOST_CLUSTERS, _MOST_BIRTHS = 40, 3


@dataclass(frozen=True, eq=False)
class Clusters:
    shares: Floats
    centres: Floats
    roots: Floats
    """(cluster, axis, axis): of each scale matrix."""

    @classmethod
    def of_points(cls, x: Floats) -> "Clusters":
        return cls(np.ones(1), x.mean(0)[None], covariance_root(x)[None])

    def plain(self) -> State:
        return {"shares": self.shares, "centres": self.centres, "roots": self.roots}

    def joined(self, other: "Clusters", share: float) -> "Clusters":
        shares = np.r_[(1 - share) * self.shares, share * other.shares]
        return Clusters(shares, np.r_[self.centres, other.centres], np.r_[self.roots, other.roots])

    @property
    def _degrees(self) -> int:
        return 6 + 2 * self.centres.shape[1]

    @cached_property
    def _whiten(self) -> Floats:
        return np.asarray(np.linalg.inv(self.roots), float)

    @cached_property
    def _side_by_side(self) -> Floats:
        """(axis + 1, cluster * axis): one product whitens points, with a 1 added, for every cluster."""
        shifts = -np.einsum("kij,kj->ki", self._whiten, self.centres)
        return np.vstack([self._whiten.reshape(-1, self.centres.shape[1]).T, shifts.ravel()])

    @cached_property
    def _log_heights(self) -> Floats:
        df, size = self._degrees, self.centres.shape[1]
        log_norm = math.lgamma((df + size) / 2) - math.lgamma(df / 2) - size / 2 * math.log(math.pi * df)
        return np.log(self.shares) - np.linalg.slogdet(self.roots)[1] + log_norm

    def squared_distances(self, x: Floats) -> Floats:
        """(point, cluster), in each cluster's own metric."""
        found, step = np.empty((len(x), len(self.shares))), max(60_000 // self.centres.size, 1)  # To stay in the cache.
        x = np.column_stack([x, np.ones(len(x))])
        for start in range(0, len(x), step):
            v = (x[start : start + step] @ self._side_by_side).reshape(-1, *self.centres.shape)
            np.einsum("nki,nki->nk", v, v, out=found[start : start + step])
        return found

    def log_parts(self, distances: Floats) -> Floats:
        return self._log_heights - (self._degrees + self.centres.shape[1]) / 2 * np.log(1 + distances / self._degrees)

    def log_density(self, x: Floats) -> Floats:
        return log_sum_exp(self.log_parts(self.squared_distances(x)))

    def sample(self, rng: Generator, count: int) -> Floats:
        noise = rng.standard_normal((count, self.centres.shape[1]))
        x = noise * np.sqrt(self._degrees / rng.chisquare(self._degrees, (count, 1)))
        for index, own in members(rng.choice(len(self.shares), count, p=self.shares)).items():
            x[own] = self.centres[index] + x[own] @ self.roots[index].T
        return x

    def crank_nicolson(
        self, x: Floats, steps: Floats, axes: np.ndarray | None, rng: Generator
    ) -> tuple[Floats, Floats]:
        """Proposals that are reversible for the mixture (Cotter et al. 2013), and its log density at `x`.

        A cluster and a normal scale are drawn given each point. A step of 1 then draws the `axes`, or all, afresh.
        """
        distances, size = self.squared_distances(x), x.shape[1]
        log_parts = self.log_parts(distances)
        sums = np.exp(log_parts - (top := log_parts.max(1))[:, None]).cumsum(1)
        owners = (sums < rng.random((len(x), 1)) * sums[:, -1:]).sum(1)
        variances = (self._degrees + distances[np.arange(len(x)), owners]) / rng.chisquare(self._degrees + size, len(x))
        noise = (
            rng.standard_normal((len(x), size if axes is None else len(axes))) * (steps * np.sqrt(variances))[:, None]
        )
        offsets, roots = x - self.centres[owners], self.roots
        if axes is not None:  # The normal distribution of those axes, given the others.
            q, r = np.linalg.qr(self._whiten[:, :, axes])
            roots = np.linalg.inv(r)
            offsets = np.einsum("nij,nj->ni", (roots @ q.mT @ self._whiten)[owners], offsets)
        for index, own in members(owners).items():
            noise[own] = noise[own] @ roots[index].T
        new = x.copy()
        new[:, slice(None) if axes is None else axes] += (np.sqrt(1 - steps**2) - 1)[:, None] * offsets + noise
        return new, top + np.log(sums[:, -1])

    def correlations(self, rng: Generator) -> Floats:
        """Those of one cluster, at random."""
        root = self.roots[rng.choice(len(self.shares), p=self.shares)]
        unit = root / np.linalg.norm(root, axis=1, keepdims=True)
        return unit @ unit.T

    def refitted(self, x: Floats, log_target: Floats, rng: Generator) -> "Clusters":
        """One step of stochastic EM (Celeux and Diebolt 1985). Clusters are born where the target is least covered."""
        size, log_parts = x.shape[1], self.log_parts(self.squared_distances(x))
        sums = np.exp(log_parts - (top := log_parts.max(1))[:, None]).cumsum(1)
        owners = (sums < rng.random((len(x), 1)) * sums[:, -1:]).sum(1)
        room = min(len(x) // (POINTS_PER_AXIS * (size + 1)), _MOST_CLUSTERS) - len(self.shares)
        least, worst = (
            _LEAST_PER_AXIS * (size + 1),
            np.argsort(top + np.log(sums[:, -1]) - log_target)[: len(x) // 10 + 1],
        )
        for born, point in enumerate(rng.choice(worst, max(min(room, _MOST_BIRTHS), 0)), len(self.shares)):
            if len(own := np.flatnonzero(owners == (parent := owners[point]))) >= 4 * least and parent < len(
                self.shares
            ):
                gaps = (((x[own] - x[point]) @ self._whiten[parent].T) ** 2).sum(1)
                owners[own[np.argsort(gaps)[: max(len(own) // 3, 2 * least)]]] = born
        groups = [own for own in members(owners).values() if len(own) >= least] or [np.arange(len(x))]
        if room <= 0 and len(groups) > 3 and rng.random() < 0.2:  # The smallest makes room for a birth.
            groups.pop(int(np.argmin([len(own) for own in groups])))
        counts = np.array([len(own) for own in groups])
        centres, roots = [x[own].mean(0) for own in groups], [covariance_root(x[own]) for own in groups]
        return Clusters(counts / counts.sum(), np.array(centres), np.array(roots))
