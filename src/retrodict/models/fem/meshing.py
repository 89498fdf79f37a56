"""Meshes for a `domain`: a box cut where its coefficients step, or triangles within `shapes`."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import skfem
from scipy.spatial import Delaunay, KDTree

from retrodict.language.arrays import Floats
from retrodict.models.equations.geometry import Geometry
from retrodict.models.equations.shapes import Disc, Polygon
from retrodict.models.fem.variation import bisected
from retrodict.models.meshes.elements import lagrange
from retrodict.models.meshes.mesh import Mesh
from retrodict.models.solver.shared.form import Unsolvable

_BOXES = (skfem.MeshLine1, skfem.MeshQuad1, skfem.MeshHex1)
_LEAST_ON_DISC = 12  # Sides, at the first refinement.
_GRADING = 0.5  # How fast cells may grow with the distance from a small feature.
_MOST_SPLITS, _FEW_CORNERS = 12, 16  # A polygon with more corners stands for a curve.


def box_mesh(edges: Sequence[Floats]) -> Mesh:
    """From the edges of the cells along each axis."""
    return Mesh(_BOXES[len(edges) - 1].init_tensor(*edges))


def shaped_mesh(geometry: Geometry, width: float, refinement: float) -> Mesh:
    """A conforming Delaunay triangulation, with sides of `width / refinement`, and less near small features.

    Every shape's outline is made of sides, which are curved on a disc.
    """
    low, high = geometry.low[geometry.plane], geometry.high[geometry.plane]
    box = Polygon(np.array([low, [high[0], low[1]], high, [low[0], high[1]]]))
    shapes = [box, *(shape for shape in geometry.shapes.values() if isinstance(shape, Disc | Polygon))]
    tolerance = 1e-9 * (high - low).max()

    def is_inside(points: Floats) -> np.ndarray:
        assert geometry.region
        return box.contains(points) & geometry.region(points)

    arcs = [
        _Arcs(shape, _corners(shape, shapes, tolerance), width, refinement).beside(is_inside, 100 * tolerance)
        for shape in shapes
    ]
    # The state's gradient may be infinite at a corner, so the cells shrink towards each.
    corners = [
        shape.corners for shape in shapes[1:] if isinstance(shape, Polygon) and len(shape.corners) <= _FEW_CORNERS
    ]
    num_gradings = round(2 + 2 * np.log2(refinement)) if corners else 0
    for each, _ in itertools.product(arcs, range(num_gradings)):
        ends = each.ends()
        distances = KDTree(np.concatenate(corners)).query(ends.mean(1))[0]
        each.split(np.linalg.norm(ends[:, 1] - ends[:, 0], axis=1) > 2 * _GRADING / refinement * distances)
    for _ in range(_MOST_SPLITS):
        ends = np.concatenate([each.ends() for each in arcs])
        # A side with no other node in the circle about it is sure to be in the triangulation (Gabriel and Sokal 1969).
        radii = np.linalg.norm(ends[:, 1] - ends[:, 0], axis=1) / 2
        nodes = _distinct(ends.reshape(-1, 2), tolerance)
        is_crowded = KDTree(nodes).query_ball_point(ends.mean(1), radii * (1 - 1e-6), return_length=True) > 0
        if not is_crowded.any():
            break
        for each, chosen in zip(arcs, np.split(is_crowded, np.cumsum([len(a.spans) for a in arcs])), strict=False):
            each.split(chosen)
    inner = _inner_points(low, high, ends.mean(1), 2 * radii, width / refinement, _GRADING / refinement)
    points = np.concatenate([nodes, inner[is_inside(inner)]])
    triangles = Delaunay(points - low).simplices
    areas = np.abs(np.linalg.det(points[triangles[:, 1:]] - points[triangles[:, :1]]))
    triangles = triangles[is_inside(points[triangles].mean(1)) & (areas > tolerance * radii.min())]
    used, triangles = np.unique(triangles, return_inverse=True)
    topology = skfem.MeshTri1(np.ascontiguousarray(points[used].T), np.ascontiguousarray(triangles.reshape(-1, 3).T))
    middles = topology.p.T[topology.facets].mean(0)
    sides, found = KDTree(middles.copy()), []
    for each in arcs:
        gaps, facets = sides.query(each.ends().mean(1))
        if (gaps > 10 * tolerance).any():
            raise Unsolvable("its shapes touch, or meet at too sharp an angle, to be meshed")
        middles[facets] = each.shape.outline(each.spans.mean(1))[0]
        found.append(facets)
    curved = Mesh(topology).mapped(slice(None), lagrange(topology.refdom, 2).doflocs)[0]
    curved[:, 3:] = middles[topology.t2f.T]
    return Mesh(topology, boundaries=dict(zip(geometry.shapes, found[1:], strict=True)), curved=curved)


class _Arcs:
    """Pieces of one outline, as `spans` (piece, end) of the way round it."""

    def __init__(self, shape: Disc | Polygon, corners: Floats, width: float, refinement: float) -> None:
        self.shape = shape
        density = max(shape.perimeter / width, _LEAST_ON_DISC) * refinement
        shares = [
            np.linspace(a, b, 1 + int(np.ceil(max((b - a) * density, refinement))))
            for a, b in itertools.pairwise(corners)
        ]
        self.spans = np.concatenate([np.column_stack([each[:-1], each[1:]]) for each in shares])

    def ends(self) -> Floats:
        """(piece, end, axis)"""
        return self.shape.outline(self.spans.ravel() % 1)[0].reshape(-1, 2, 2)

    def beside(self, is_inside: Callable[[Floats], np.ndarray], step: float) -> "_Arcs":
        """Only those that have the region on one side at least."""
        points, normals = self.shape.outline(self.spans.mean(1))
        self.spans = self.spans[is_inside(points + step * normals) | is_inside(points - step * normals)]
        return self

    def split(self, chosen: np.ndarray) -> None:
        (first, last), middles = self.spans[chosen].T, self.spans[chosen].mean(1)
        halves = np.column_stack([first, middles]), np.column_stack([middles, last])
        self.spans = np.concatenate([self.spans[~chosen], *halves])


def _corners(shape: Disc | Polygon, shapes: Sequence[Disc | Polygon], tolerance: float) -> Floats:
    """Shares of the way round, from 0 to 1, at which the outline bends or meets another."""
    shares = np.linspace(0, 1, 4096, endpoint=False) + 1 / 9973
    found = [np.array([0.0, 1.0])]
    if isinstance(shape, Polygon):
        found.append(np.cumsum(np.linalg.norm(shape.edges, axis=1)) / shape.perimeter)
    for other, side in itertools.product([other for other in shapes if other is not shape], (-1, 1)):

        def is_within(shares: Floats, other: Disc | Polygon = other, side: int = side) -> np.ndarray:
            points, normals = shape.outline(shares % 1)
            return other.contains(points + side * tolerance / 100 * normals)

        first = shares[is_within(shares) != is_within(shares + 1 / 4096)]
        found.append(bisected(is_within, first, first + 1 / 4096) % 1)
    corners = np.sort(np.concatenate(found))
    corners = corners[np.diff(corners, prepend=-1) > tolerance / shape.perimeter]
    return np.append(corners[:-1], 1.0)


def _distinct(points: Floats, tolerance: float) -> Floats:
    repeated = KDTree(points).query_pairs(10 * tolerance, output_type="ndarray")[:, 1]
    return np.delete(points, repeated, axis=0)


def _inner_points(low: Floats, high: Floats, middles: Floats, lengths: Floats, width: float, grading: float) -> Floats:
    """The centres of a quadtree's squares, which are small near short sides, and keep clear of all sides."""
    tree, kept = KDTree(middles), []
    counts = np.ceil((high - low) / width).astype(int)
    size = (high - low) / counts
    centres = low + (np.indices(tuple(counts)).reshape(2, -1).T + 0.5) * size
    while len(centres):
        distances, nearest = tree.query(centres, k=list(range(1, min(8, len(middles)) + 1)))
        is_large = size.max() > 1.3 * (lengths[nearest] + grading * distances).min(1)
        kept.append(centres[~is_large & (distances > 0.7 * lengths[nearest]).all(1)])
        size = size / 2
        centres = (centres[is_large][:, None] + size * (np.indices((2, 2)).reshape(2, -1).T - 0.5)).reshape(-1, 2)
    return np.concatenate(kept)
