"""Evenly spaced points over a model's domain, for maps and norms."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from retrodict.inference.model import Model
from retrodict.language.arrays import Floats
from retrodict.numerics.points import lattice

_POINTS_ALONG = {1: 201, 2: 45, 3: 13, 4: 7}


@dataclass(frozen=True)
class EvaluationGrid:
    axes: Mapping[str, Floats]
    mask: np.ndarray
    """Which points are in the domain, and not in a hole."""

    @property
    def inside(self) -> dict[str, Floats]:
        mesh = np.meshgrid(*self.axes.values(), indexing="ij")
        return {name: x[self.mask] for name, x in zip(self.axes, mesh, strict=True)}

    def image(self, inside: Floats) -> Floats:
        """Values at `inside` on the whole grid, with NaN elsewhere."""
        image = np.full(self.mask.shape, np.nan)
        image[self.mask] = inside
        return image.squeeze()


def box_grid(box: Mapping[str, tuple[float, float]], most_varied: int = 4) -> EvaluationGrid:
    """Coordinates past the first `most_varied` are held at their middle."""
    count = _POINTS_ALONG[min(len(box), most_varied)]
    axes = {
        name: np.linspace(*ends, count) if i < most_varied else np.array([np.mean(ends)])
        for i, (name, ends) in enumerate(box.items())
    }
    return EvaluationGrid(axes, np.ones([len(axis) for axis in axes.values()], bool))


def domain_grid(model: Model, most_varied: int = 4) -> EvaluationGrid:
    grid = box_grid(model.signature.domain, most_varied)
    return replace(grid, mask=model.contains(lattice(list(grid.axes.values()))).reshape(grid.mask.shape))
