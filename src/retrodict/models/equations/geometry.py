"""Where equations hold: a box of up to four coordinates, perhaps cut to shapes in two of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator

from retrodict.errors import ProblemError, did_you_mean, listing
from retrodict.language.arrays import Floats
from retrodict.models.equations.shapes import Shape

MAX_COORDINATES = 4
_ROUNDING = 1e-9  # Of a coordinate's span.
NEAR_OUTLINE = 1e-3  # Of the box: sensors on a curved edge are written with few digits.
_TRIAL_POINTS = 4096  # For the share of a face that lies in the region.


@dataclass(frozen=True)
class Face:
    """The points of the region with some coordinates fixed and, if `shape` is named, on that shape's outline."""

    fixed: tuple[tuple[str, float], ...] = ()
    shape: str | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Geometry:
    """Points are (point, coordinate), in the user's units and the order of `domain`."""

    domain: Mapping[str, tuple[float, float]]
    time: str | None = None
    periodic: tuple[str, ...] = ()
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    region: Callable[[Floats], np.ndarray] | None = None
    """Membership in the plane of the two `space` coordinates; None for the whole box."""

    @property
    def coordinates(self) -> tuple[str, ...]:
        return tuple(self.domain)

    @property
    def space(self) -> tuple[str, ...]:
        return tuple(name for name in self.domain if name != self.time)

    @property
    def low(self) -> Floats:
        return np.array([low for low, _ in self.domain.values()])

    @property
    def high(self) -> Floats:
        return np.array([high for _, high in self.domain.values()])

    def contains(self, points: Floats) -> np.ndarray:
        """Whether each point lies in the region or on its edge, to within rounding."""
        span, inside = self.high - self.low, self.is_inside(points)
        if self.region:
            for step in np.indices((3, 3)).reshape(2, -1).T - 1:
                moved = points[:, self.plane] + NEAR_OUTLINE * step * span[self.plane]
                inside |= self.region(moved) & self._in_box(points)
        return inside

    def interior(self, count: int, rng: Generator | None = None) -> Floats:
        """About `count` evenly spread points (exactly, in a box). With `rng` they are shifted, to give unseen ones."""
        return self.on([Face()], count, rng)[0]

    def faces(self, fixed: Mapping[str, float], surface: str | None = None) -> tuple[Face, ...]:
        """What a place means. `surface` is a shape's name, `box` for the box's sides, or `boundary` for all."""
        for name, value in fixed.items():
            low, high = self.domain[name]
            if not low - _ROUNDING * (high - low) <= value <= high + _ROUNDING * (high - low):
                raise ProblemError(
                    f"{name} = {value:g} is outside the domain, where {name} runs from {low:g} to {high:g}. "
                    "Move the condition or widen the domain."
                )
        at = {name: self._snapped(name, value) for name, value in fixed.items()}
        if surface not in (None, "boundary", "box", *self.shapes):
            hint = did_you_mean(str(surface), ["boundary", *self.shapes]) or " Write it as in 'at x = 0'."
            raise ProblemError(f"{surface!r} is not a place.{hint}")
        sides = [name for name in self.space or self.coordinates if name not in (*self.periodic, *at)]
        found = [Face(tuple(sorted(at.items())))] if surface is None else []
        if surface in ("boundary", "box"):
            found += [Face(tuple(sorted((at | {name: end}).items()))) for name in sides for end in self.domain[name]]
        found += [Face(tuple(sorted(at.items())), name) for name in self.shapes if surface in ("boundary", name)]
        if not (found := [face for face in found if self.size(face)]):
            raise ProblemError(f"No part of the region ({listing(self.domain)}) lies there. Choose another place.")
        return tuple(found)

    def side(self, face: Face) -> tuple[str, int] | None:
        """For a whole side of the box, its coordinate and its outward direction, -1 or 1."""
        if face.shape or len(face.fixed) != 1 or face.fixed[0][1] not in self.domain[face.fixed[0][0]]:
            return None
        name, value = face.fixed[0]
        return name, -1 if value == self.domain[name][0] else 1

    def size(self, face: Face) -> float:
        """Its length, area or volume, in a box scaled to sides of one; 1 for a single point."""
        whole = self.shapes[face.shape].perimeter / (self.high - self.low)[self.plane].mean() if face.shape else 1.0
        return float(whole * self._share(face))

    def on(self, faces: Sequence[Face], count: int, rng: Generator | None = None) -> tuple[Floats, Floats]:
        """About `count` evenly spread points on the faces, and outward unit normals (zero where there are none).

        A face that is a single point gives that point once.
        """
        sizes = np.array([self.size(face) for face in faces])
        parts = [
            self._spread(face, max(1, round(count * size / sizes.sum() / self._share(face))), rng)
            for face, size in zip(faces, sizes, strict=True)
        ]
        return np.concatenate([points for points, _ in parts]), np.concatenate([normals for _, normals in parts])

    @property
    def plane(self) -> list[int]:
        return [self.coordinates.index(name) for name in self.space]

    def _snapped(self, name: str, value: float) -> float:
        low, high = self.domain[name]
        return next((end for end in (low, high) if abs(value - end) <= _ROUNDING * (high - low)), value)

    def _in_box(self, points: Floats) -> np.ndarray:
        margin = _ROUNDING * (self.high - self.low)
        return np.all((points >= self.low - margin) & (points <= self.high + margin), axis=1)

    def is_inside(self, points: Floats) -> np.ndarray:
        """Without the slack that `contains` allows readings on an outline, which can be wider than a cell."""
        inside = self._in_box(points)
        return inside & self.region(points[:, self.plane]) if self.region else inside

    def _share(self, face: Face) -> float:
        """How much of the face belongs to the region."""
        if not (self.region or face.shape) or len(face.fixed) == len(self.domain):
            return float(len(self._spread(face, 1, None)[0]))
        return len(self._spread(face, _TRIAL_POINTS, None)[0]) / _TRIAL_POINTS

    def _spread(self, face: Face, count: int, rng: Generator | None) -> tuple[Floats, Floats]:
        fixed, span = dict(face.fixed), self.high - self.low
        free = [i for i, name in enumerate(self.domain) if name not in fixed and not (face.shape and i in self.plane)]
        shares = _lattice(count, len(free) + bool(face.shape), rng)
        points = np.tile([fixed.get(name, low) for name, (low, _) in self.domain.items()], (len(shares), 1))
        points[:, free] += shares[:, bool(face.shape) :] * span[free]
        normals = np.zeros_like(points)
        if face.shape:
            points[:, self.plane], normals[:, self.plane] = self.shapes[face.shape].outline(shares[:, 0])
            return self._on_outline(points, normals)
        for name in [name for name in fixed if name != self.time] or fixed:
            low, high = self.domain[name]
            normals[:, self.coordinates.index(name)] = (fixed[name] == high) - (fixed[name] == low)
        normals /= np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), 1)
        is_point = set(self.space) <= set(fixed)
        kept = self.contains(points) if is_point else self.is_inside(points - 1e-7 * span * normals)
        return points[kept], normals[kept]

    def _on_outline(self, points: Floats, normals: Floats) -> tuple[Floats, Floats]:
        """Those of a shape's points that count, with their normals turned outward."""
        step = 1e-7 * (self.high - self.low).min() * normals
        ahead, behind = self.is_inside(points + step), self.is_inside(points - step)
        # A shape that does not cut the region marks a line inside it.
        kept = ahead != behind if self.region else ahead | behind
        return points[kept], np.where(ahead & ~behind, -1.0, 1.0)[kept, None] * normals[kept]


def _lattice(count: int, dimension: int, rng: Generator | None) -> Floats:
    """A Kronecker lattice in the unit cube: even steps along the first axis, irrational ones along the others."""
    if not dimension:
        return np.zeros((1, 0))
    # The golden ratio and its kin for two and three further axes (Roberts, 2018).
    ratio = (1.0, 1.618033988749895, 1.324717957244746, 1.220744084605760)[dimension - 1]
    steps = np.array([1 / count, *ratio ** -np.arange(1.0, dimension)])
    start = rng.random(dimension) if rng else np.full(dimension, 0.5)
    start[0] /= count
    return (start + np.arange(count)[:, None] * steps) % 1
