"""The best point that a fit has seen, for when it is interrupted."""

from dataclasses import dataclass

import numpy as np


@dataclass
class BestPoint:
    """Engines offer densities that they have computed anyway, and never read it, so it changes no result."""

    z: np.ndarray | None = None
    log_density: float = -np.inf
    """The log likelihood plus the standard normal log density of `z`."""

    def offer(self, z: np.ndarray, log_density: np.ndarray) -> None:
        """Points (point, axis), scored by the model itself or by a stand-in that is accurate there."""
        if (better := np.flatnonzero(log_density > self.log_density)).size:
            best = better[log_density[better].argmax()]
            self.z, self.log_density = z[best].copy(), float(log_density[best])

    def offer_unscored(self, z: np.ndarray) -> None:
        """Where training or a chain has got to. The latest serves until some point has a density."""
        if self.log_density == -np.inf:
            self.z = z.copy()
