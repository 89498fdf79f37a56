"""Where the equations and conditions are imposed."""

import math
from collections.abc import Sequence

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer.splines import Axis, SplineLayer
from retrodict.models.equations.geometry import Face, Geometry
from retrodict.numerics.points import lattice

MAX_OUTLINE_POINTS = 3000


def points_per_cell(axis: Axis, num_coordinates: int) -> int:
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
    return np.concatenate([points[is_inside(geometry, points)], *outlines])


def face_points(geometry: Geometry, layer: SplineLayer, faces: Sequence[Face]) -> tuple[Floats, Floats]:
    """Points and outward normals."""
    parts = [(_outline if face.shape else _flat)(geometry, layer, face) for face in faces]
    return np.concatenate([points for points, _ in parts]), np.concatenate([normals for _, normals in parts])


def is_inside(geometry: Geometry, points: Floats) -> np.ndarray:
    """Without the slack that readings on an outline are allowed, which can be wider than a cell."""
    plane = [geometry.coordinates.index(name) for name in geometry.space]
    return geometry.region(points[:, plane]) if geometry.region else np.ones(len(points), bool)


def _flat(geometry: Geometry, layer: SplineLayer, face: Face) -> tuple[Floats, Floats]:
    fixed = dict(face.fixed)
    # A measured condition can have kinks within a cell, which few points would alias.
    per_cell = {1: 10, 2: 5}.get(len(layer.axes) - len(fixed), 3)
    axes = zip(geometry.coordinates, layer.axes, strict=True)
    points = lattice([np.array([fixed[name]]) if name in fixed else axis.nodes(per_cell)[0] for name, axis in axes])
    some, normals = geometry.on([face], 16)
    inward = 1e-9 * (geometry.high - geometry.low) * normals[0]
    points = np.concatenate([points[is_inside(geometry, points - inward)], some]) if geometry.region else points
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
