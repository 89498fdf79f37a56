"""Evenly spaced points over a model's domain, for maps and norms."""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from retrodict.inference.model import Model
from retrodict.inference.setup import Setup
from retrodict.language.arrays import Floats
from retrodict.language.tree import Name, applications
from retrodict.numerics.rows import take
from retrodict.results.quantities import Quantity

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


def domain_grid(model: Model) -> EvaluationGrid:
    return grid_over(model, model.signature.domain, _POINTS_ALONG[len(model.signature.domain)])


def coordinates_of(setup: Setup, quantity: Quantity) -> dict[str, tuple[float, float]]:
    """The range of each condition that it needs and that has one: from the domain, or else from a field."""
    known = dict(setup.signature.domain)
    for use in applications(quantity.nodes, setup.prior.unknowns):
        if basis := setup.prior.unknowns[use.name].basis:
            known |= {
                a.name: ends
                for a, ends in zip(use.args, basis.box, strict=True)
                if isinstance(a, Name) and a.name not in known
            }
    return {name: ends for name, ends in known.items() if name in quantity.needs}


def grid_over(
    model: Model, box: Mapping[str, tuple[float, float]], count: int, held: Mapping[str, Any] | None = None
) -> EvaluationGrid:
    """With `count` points along each coordinate. If it spans the model's space, what lies outside that is masked."""
    axes, domain = {name: np.linspace(*ends, count) for name, ends in box.items()}, model.signature.domain
    grid = EvaluationGrid(axes, np.ones([count] * len(axes), bool))
    # The region is the same at all times.
    known: dict[str, Any] = {name: ends[0] for name, ends in domain.items() if name.lower() in ("t", "time")}
    known |= {**(held or {}), **grid.inside}
    if not (axes and domain and set(domain) <= set(known)):
        return grid
    points = np.column_stack([np.broadcast_to(known[name], grid.mask.size) for name in domain])
    return EvaluationGrid(axes, model.contains(points).reshape(grid.mask.shape))


def other_conditions(setup: Setup, names: Iterable[str], held: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """For conditions that a grid does not vary, their values at the first reading that best matches those `held`."""
    chosen = {name: value for name, value in (held or {}).items() if name not in setup.signature.domain}
    rows = []
    for observation in setup.likelihood.observations:
        columns = observation.row_set.columns
        matches = sum((columns[name] == chosen[name] for name in chosen if name in columns), np.zeros(1))
        rows.append((matches.max(), take(columns, matches.argmax())))
    found = ChainMap(*(row for _, row in sorted(rows, key=lambda pair: -pair[0])))
    return {name: found[name] for name in names if name in found}
