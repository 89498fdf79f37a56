"""Collocation points for a spline layer, and their weights near corners."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer.splines import SplineBasis, SplineLayer
from retrodict.models.equations.geometry import Face, Geometry
from retrodict.models.equations.shapes import Polygon
from retrodict.numerics.points import lattice

MAX_OUTLINE_POINTS = 3000  # However fine the finest cell, which otherwise sets their spacing.
REENTRANT_SHARE = 0.55  # Of a full turn around a corner: clearly more than a straight edge has.


def points_per_cell(axis: SplineBasis, num_coordinates: int) -> int:
    """Along one axis: at least as many points as units, and plenty more where that is cheap."""
    margin = 1.25 if num_coordinates < 4 else 1.0
    return max({1: 4, 2: 3}.get(num_coordinates, 2), math.ceil(margin * axis.num_units / axis.num_cells))


def interior_points(geometry: Geometry, layer: SplineLayer) -> Floats:
    """Gauss points in each cell, so that they crowd where the knots do."""
    points = lattice([axis.nodes(points_per_cell(axis, len(layer.axes)))[0] for axis in layer.axes])
    if not geometry.region:
        return points
    # A cell that the outline cuts may keep few of its own points, or none.
    outlines = [_outline(geometry, layer, Face(shape=name))[0] for name in geometry.shapes]
    return np.concatenate([points[geometry.is_inside(points)], *outlines])


def face_points(geometry: Geometry, layer: SplineLayer, faces: Sequence[Face]) -> tuple[Floats, Floats]:
    """Points and outward normals."""
    parts = [(_outline if face.shape else _flat)(geometry, layer, face) for face in faces]
    return np.concatenate([points for points, _ in parts]), np.concatenate([normals for _, normals in parts])


def _flat(geometry: Geometry, layer: SplineLayer, face: Face) -> tuple[Floats, Floats]:
    fixed = dict(face.fixed)
    # A measured condition can have kinks within a cell, which few points would alias.
    per_cell = {1: 10, 2: 5}.get(len(layer.axes) - len(fixed), 3)
    axes = zip(geometry.coordinates, layer.axes, strict=True)
    points = lattice([np.array([fixed[name]]) if name in fixed else axis.nodes(per_cell)[0] for name, axis in axes])
    some, normals = geometry.on([face], 16)
    inward = 1e-9 * (geometry.high - geometry.low) * normals[0]
    points = np.concatenate([points[geometry.is_inside(points - inward)], some]) if geometry.region else points
    return points, np.tile(normals[0], (len(points), 1))


def _outline(geometry: Geometry, layer: SplineLayer, face: Face) -> tuple[Floats, Floats]:
    fixed, axes = dict(face.fixed), dict(zip(geometry.coordinates, layer.axes, strict=True))
    time = geometry.time if geometry.time not in fixed else None
    once = Face((*face.fixed, (time, float(axes[time].centres[0]))), face.shape) if time else face
    if not (size := geometry.size(once)):
        return np.empty((0, len(axes))), np.empty((0, len(axes)))
    finest = min(np.diff(axes[name].edges).min() / np.ptp(axes[name].edges) for name in geometry.space)
    points, normals = geometry.on([once], int(np.clip(5 * size / finest, 32, MAX_OUTLINE_POINTS)))
    if not time:
        return points, normals
    times = axes[time].nodes(points_per_cell(axes[time], len(axes)))[0]
    repeated = np.repeat(points, len(times), axis=0)
    repeated[:, geometry.coordinates.index(time)] = np.tile(times, len(points))
    return repeated, np.repeat(normals, len(times), axis=0)


def corner_factors(geometry: Geometry, layer: SplineLayer, points: Floats) -> Floats:
    """Kondratiev's weighted norm: factors for residuals, growing with the distance from any re-entrant corner.

    The state's gradient is infinite there. Plain least squares would miss the equation everywhere to smooth it.
    """
    if not len(corners := reentrant_corners(geometry)):
        return np.ones(len(points))
    plane = geometry.plane
    span = (geometry.high - geometry.low)[plane].mean()
    widths = np.array([np.diff(layer.axes[i].edges)[layer.axes[i].cell_of(points[:, i])] for i in plane]) / span
    distances = np.linalg.norm(points[:, None, plane] - corners, axis=2).min(axis=1) / span + widths.max(axis=0)
    usual = np.sqrt(np.prod([1 / layer.axes[i].num_cells for i in plane]))
    return distances * np.sqrt(widths.prod(axis=0)) / widths.min(axis=0) ** 2 * usual


@lru_cache(maxsize=8)
def reentrant_corners(geometry: Geometry) -> Floats:
    """(corner, 2)."""
    corners = [shape.corners for shape in geometry.shapes.values() if isinstance(shape, Polygon)]
    if not (corners and geometry.region):
        return np.empty((0, 2))
    low, high = np.array([geometry.domain[name] for name in geometry.space]).T
    angles = (np.arange(72) + 0.5) * np.pi / 36
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    rings = np.concatenate(corners)[:, None] + 1e-6 * (high - low).min() * directions
    inside = geometry.region(rings.reshape(-1, 2)).reshape(rings.shape[:2]) & np.all((rings > low) & (rings < high), 2)
    return np.concatenate(corners)[inside.mean(axis=1) > REENTRANT_SHARE]
