"""What a target with latent axes of its own tells a chain sampler."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from retrodict.core.prior import Values
from retrodict.language.arrays import Floats

Move = Callable[[Floats, Generator], Floats]
"""From one point (axis,) to another, leaving the posterior as it is."""


@runtime_checkable
class Guided(Protocol):
    """Latent axes, such as weights, have too many equivalent modes for a search, so the target finds its own start."""

    groups: NDArray[np.intp]
    """A label for each latent axis. Axes that play the same part share a label, and so a scale."""
    paces: Floats
    """How fast trajectories should carry each latent axis: less than 1 where `move` does that work."""
    num_quick: int
    """So many latent axes come first that are close to standard normals, whatever the other axes are."""
    depth: int
    """How often a trajectory is worth doubling. Beside a good `move`, short ones serve."""
    acceptance: float
    """What the step size should first aim at."""

    @property
    def move(self) -> Move | None:
        """A move to make before each of the sampler's own."""
        ...

    def starts(self, count: int, rng: Generator) -> tuple[Floats, Floats]:
        """Independent points (count, axis) near the posterior, and a rough covariance of the prior's axes."""
        ...

    def watched(self, z: Floats, values: Values) -> dict[str, Floats]:
        """Quantities (draw,) that are not reported, but on which the chains must agree."""
        ...
