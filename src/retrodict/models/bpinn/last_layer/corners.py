"""Corners that point into the region, where the state's slope is infinite.

Plain least squares would rather miss the equation everywhere than follow such a corner, however fine the network.
Residuals weighted by their distance from it do not, as in Kondratiev's norms.
"""

from functools import lru_cache

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer.splines import SplineLayer
from retrodict.models.equations.geometry import Geometry
from retrodict.models.equations.shapes import Polygon


def corner_factors(geometry: Geometry, layer: SplineLayer, points: Floats) -> Floats:
    """What to multiply residuals by that are already scaled to their cells. One where there is no such corner."""
    if not len(corners := _inward_corners(geometry)):
        return np.ones(len(points))
    plane = [geometry.coordinates.index(name) for name in geometry.space]
    span = (geometry.high - geometry.low)[plane].mean()
    widths = np.array([np.diff(layer.axes[i].edges)[layer.axes[i].cell_of(points[:, i])] for i in plane]) / span
    distances = np.linalg.norm(points[:, None, plane] - corners, axis=2).min(axis=1) / span + widths.max(axis=0)
    usual = np.sqrt(np.prod([1 / layer.axes[i].num_cells for i in plane]))
    return distances * np.sqrt(widths.prod(axis=0)) / widths.min(axis=0) ** 2 * usual


@lru_cache(maxsize=8)
def _inward_corners(geometry: Geometry) -> Floats:
    """(corner, 2): those around which the region takes up clearly more than half a turn."""
    corners = [shape.corners for shape in geometry.shapes.values() if isinstance(shape, Polygon)]
    if not (corners and geometry.region):
        return np.empty((0, 2))
    low, high = np.array([geometry.domain[name] for name in geometry.space]).T
    angles = (np.arange(72) + 0.5) * np.pi / 36
    rings = np.concatenate(corners)[:, None] + 1e-6 * (high - low).min() * np.column_stack(
        [np.cos(angles), np.sin(angles)]
    )
    inside = geometry.region(rings.reshape(-1, 2)).reshape(rings.shape[:2]) & ((rings > low) & (rings < high)).all(
        axis=2
    )
    return np.concatenate(corners)[inside.mean(axis=1) > 0.55]
