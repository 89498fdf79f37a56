"""Discs and polygons in the plane, and regions made by adding and cutting them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from retrodict.errors import ProblemError, did_you_mean
from retrodict.language.arrays import Floats
from retrodict.language.parser import parse
from retrodict.language.printer import show
from retrodict.language.resolver import Resolver
from retrodict.language.tree import Call, Name, Node, Number, is_call, walk

_BRACKETED_CORNER = re.compile(r"(?<=[(,])\s*[(\[]([^()\[\],]+,[^()\[\],]+)[)\]]")


@dataclass(frozen=True, eq=False)
class Disc:
    centre: Floats
    radius: float

    @property
    def perimeter(self) -> float:
        return 2 * np.pi * self.radius

    def contains(self, points: Floats) -> np.ndarray:
        return np.linalg.norm(points - self.centre, axis=-1) <= self.radius

    def outline(self, share: Floats) -> tuple[Floats, Floats]:
        """Points at shares of the way round, and unit normals there."""
        normals = np.column_stack([np.cos(2 * np.pi * share), np.sin(2 * np.pi * share)])
        return self.centre + self.radius * normals, normals


@dataclass(frozen=True, eq=False)
class Polygon:
    corners: Floats

    @property
    def edges(self) -> Floats:
        return np.roll(self.corners, -1, axis=0) - self.corners

    @property
    def perimeter(self) -> float:
        return float(np.linalg.norm(self.edges, axis=1).sum())

    def contains(self, points: Floats) -> np.ndarray:
        """The even-odd rule: a ray from a point inside crosses an odd number of edges."""
        inside, (x, y) = np.zeros(len(points), bool), points.T
        for (x0, y0), (x1, y1) in zip(self.corners, np.roll(self.corners, -1, axis=0), strict=True):
            if y0 != y1:
                inside ^= ((y0 > y) != (y1 > y)) & (x < x0 + (y - y0) * (x1 - x0) / (y1 - y0))
        return inside

    def outline(self, share: Floats) -> tuple[Floats, Floats]:
        """Points at shares of the way round, and unit normals there."""
        lengths = np.linalg.norm(self.edges, axis=1)
        ends = np.cumsum(lengths)
        edge = np.searchsorted(ends, share * ends[-1], side="right")
        along = self.edges[edge] / lengths[edge, None]
        points = self.corners[edge] + along * (share * ends[-1] - (ends - lengths)[edge])[:, None]
        return points, along[:, ::-1] * [1, -1]


class Shape(Protocol):
    """A disc, a polygon, or a named boundary of a mesh."""

    @property
    def perimeter(self) -> float: ...

    def outline(self, share: Floats) -> tuple[Floats, Floats]: ...


def read_shape(text: str, resolver: Resolver) -> Disc | Polygon:
    written = parse(_BRACKETED_CORNER.sub(r"\1", text))
    if isinstance(written, Call) and not written.keywords:
        args = [resolver.resolve(arg) for arg in written.args]
        numbers = np.array([arg.value if isinstance(arg, Number) else np.nan for arg in args])
        if not np.isfinite(numbers).all():
            raise ProblemError(f"{text!r} must be made of numbers and constants. Put them in place of any unknown.")
        match written.function, len(numbers):
            case "disc", 3 if numbers[2] > 0:
                return Disc(numbers[:2], numbers[2])
            case "rectangle", 4:
                return Polygon(numbers[[[0, 1], [2, 1], [2, 3], [0, 3]]])
            case "polygon", count if count >= 6 and count % 2 == 0:
                return Polygon(numbers.reshape(-1, 2))
    raise ProblemError(
        f"{text!r} is not a shape. Write disc(x, y, radius), rectangle(x0, y0, x1, y1) or "
        "polygon(x1, y1, x2, y2, x3, y3, ...)."
    )


def read_region(text: str, shapes: Mapping[str, Disc | Polygon]) -> Callable[[Floats], np.ndarray]:
    """Membership of `box` and shapes joined by + (either), - (cut out) and * (both). `box` holds every point."""
    nodes = walk(parse(text))
    for node in nodes:
        if isinstance(node, Name) and node.name not in (*shapes, "box"):
            raise ProblemError(
                f"{node.name!r} is not a shape.{did_you_mean(node.name, shapes) or ' Add it to shapes.'}"
            )
        if not isinstance(node, Name) and not is_call(node, "+", "-", "*"):
            raise ProblemError(f"{show(node)} is not a region. Join `box` and named shapes with +, - and *.")

    def contains(points: Floats) -> np.ndarray:
        inside: dict[Node, np.ndarray] = {}
        for node in nodes:
            if isinstance(node, Name):
                inside[node] = np.ones(len(points), bool) if node.name == "box" else shapes[node.name].contains(points)
            elif isinstance(node, Call):
                a, b = (inside[arg] for arg in node.args)
                inside[node] = {"+": a | b, "-": a & ~b, "*": a & b}[node.function]
        return inside[nodes[-1]]

    return contains
