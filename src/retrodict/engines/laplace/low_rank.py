"""A normal distribution that differs from the prior in a few directions (Flath et al. 2011)."""

from dataclasses import dataclass

import numpy as np

from retrodict.language.arrays import Floats


@dataclass(frozen=True, eq=False)
class LowRankNormal:
    """Its sd is `sds` along the orthonormal `directions` (rank, axis), and 1 across them."""

    mean: Floats
    directions: Floats
    sds: Floats

    @classmethod
    def of(cls, mean: Floats, root: Floats, least: float = 1e-4, most: int | None = None) -> "LowRankNormal":
        """With the precision I + RᵀR, for the `root` R. It keeps up to the `most` eigenvalues above the `least`."""
        if len(root) >= root.shape[1]:
            eigenvalues, vectors = np.linalg.eigh(root.T @ root)
            kept = np.flatnonzero(eigenvalues > least)[::-1][:most]
            return cls(mean, vectors.T[kept], (1 + eigenvalues[kept]) ** -0.5)
        eigenvalues, vectors = np.linalg.eigh(root @ root.T)
        kept = np.flatnonzero(eigenvalues > max(least, 1e-13 * eigenvalues.max(initial=0)))[::-1][:most]
        directions = (vectors[:, kept] / np.sqrt(eigenvalues[kept])).T @ root
        # The Gram matrix squares the condition, which may leave the weak directions slightly skew.
        if len(kept) and eigenvalues[kept[0]] > 1e10 * eigenvalues[kept[-1]]:
            directions = np.linalg.inv(np.linalg.cholesky(directions @ directions.T)) @ directions
        return cls(mean, directions, (1 + eigenvalues[kept]) ** -0.5)

    @property
    def root(self) -> Floats:
        """As `of` takes it."""
        return np.sqrt(np.maximum(self.sds**-2 - 1, 0))[:, None] * self.directions

    @property
    def log_determinant(self) -> float:
        """Of the covariance's square root."""
        return float(np.log(self.sds).sum())

    def scaled(self, vectors: Floats, power: int = 1) -> Floats:
        """(..., axis) times a power of the covariance's symmetric square root."""
        return vectors + (vectors @ self.directions.T * (self.sds**power - 1)) @ self.directions

    def coloured(self, white: Floats) -> Floats:
        return self.mean + self.scaled(white)

    def whitened(self, z: Floats) -> Floats:
        return self.scaled(z - self.mean, -1)
