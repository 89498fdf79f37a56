"""One axis of a finite-volume mesh: layers between the steps in the equations, each cut into equal cells."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from retrodict.language.arrays import Array, Floats

THINNEST_LAYER = 1e-7  # Of the span.
_NODES = 4  # Cubic interpolation, so that second derivatives keep the scheme's order.


@dataclass(frozen=True, eq=False)
class MeshAxis:
    """Values along it are (lane, before, layer, cell, after), where `before` and `after` count the other axis."""

    cuts: Floats
    """(lane or 1, layer + 1). They move with the unknowns, so that the error changes smoothly."""
    num_cells: int
    """In each layer."""

    @classmethod
    def cut_at(cls, low: float, high: float, steps: Floats, num_cells: int) -> "MeshAxis":
        """A step that lies outside or on another is replaced by a harmless cut, to keep the number of layers."""
        shares = np.sort((steps - low) / (high - low), axis=1)
        useful = np.min([np.diff(shares, prepend=-1.0), shares, 1 - shares], axis=0) > THINNEST_LAYER
        spare = np.arange(1, steps.shape[1] + 1) * 0.6180339887498949 % 1
        inner = low + np.sort(np.where(useful, shares, spare), axis=1) * (high - low)
        return cls(np.pad(inner, [(0, 0), (1, 1)], constant_values=(low, high)), num_cells)

    def select(self, index: Array) -> "MeshAxis":
        return self if len(self.cuts) == 1 else replace(self, cuts=self.cuts[index])

    @property
    def num_layers(self) -> int:
        return self.cuts.shape[1] - 1

    @property
    def size(self) -> int:
        return self.num_layers * self.num_cells

    @cached_property
    def width(self) -> Floats:
        """(lane or 1, 1, layer, 1, 1)."""
        return np.diff(self.cuts)[:, None, :, None, None] / self.num_cells

    @cached_property
    def centres(self) -> Floats:
        """(lane or 1, layer, cell)."""
        return self._at(np.arange(self.num_cells) + 0.5)

    @cached_property
    def faces(self) -> Floats:
        """(lane or 1, layer, cell + 1). The outer two lie just inside, on their own layer's side of a step."""
        faces = self._at(np.arange(self.num_cells + 1.0))
        margin = 1e-11 * np.diff(self.cuts) + 16 * np.spacing(np.abs(self.cuts).max())
        faces[..., 0] += margin
        faces[..., -1] -= margin
        return faces

    def _at(self, counts: Array) -> Floats:
        return self.cuts[:, :-1, None] + self.width[:, 0, :, 0] * counts

    def values(self, cells: Floats, low: Floats, high: Floats, upwind: int | None = None) -> Floats:
        """On the faces: from two cells, or from four biased `upwind`: to the low side (-1), the high (1) or neither."""
        inner = (cells[..., 1:, :] + cells[..., :-1, :]) * 0.5
        if upwind is not None:
            padded = np.concatenate([2 * low - cells[..., :1, :], cells, 2 * high - cells[..., -1:, :]], axis=-2)
            second = np.diff(padded, 2, axis=-2)
            inner -= second[..., :-1, :] * ((1 - upwind) / 12) + second[..., 1:, :] * ((1 + upwind) / 12)
        return np.concatenate([low, inner, high], axis=-2)

    def derivatives(self, cells: Floats, low: Floats, high: Floats) -> Floats:
        """On the faces."""
        inner = cells[..., 1:, :] - cells[..., :-1, :]
        first = (cells[..., :1, :] - low) * (8 / 3) - inner[..., :1, :] / 3
        last = (high - cells[..., -1:, :]) * (8 / 3) - inner[..., -1:, :] / 3
        return np.concatenate([first, inner, last], axis=-2) / self.width

    def divergence(self, faces: Floats) -> Floats:
        return (faces[..., 1:, :] - faces[..., :-1, :]) / self.width

    def stencil(self, places: Floats, order: int) -> tuple[np.ndarray, Floats]:
        """Indices and weights (lane or 1, point, node) of cubic interpolation, or a derivative of it, within a layer.

        They refer to each layer's low edge, cells and high edge, end to end.
        """
        layer = (places[:, None] >= self.cuts[:, None, 1:-1]).sum(-1)
        width = np.take_along_axis(self.width[:, 0, :, 0, 0], layer, 1)
        count = (places - np.take_along_axis(self.cuts, layer, 1)) / width
        first = np.clip(np.floor(count - 0.5).astype(int), 0, self.num_cells + 2 - _NODES)
        nodes = first[..., None] + np.arange(_NODES)
        offsets = np.clip(nodes - 0.5, 0, self.num_cells) - count[..., None]
        powers = offsets[..., None, :] ** np.arange(_NODES)[:, None]
        weights = np.linalg.inv(powers)[..., order] * np.prod(np.arange(1, order + 1)) / width[..., None] ** order
        return layer[..., None] * (self.num_cells + 2) + nodes, weights


def extrapolated(cells: Floats) -> tuple[Floats, Floats]:
    """Values on the low and high edges of each layer, along the parabola through the three nearest cells."""
    weights = np.array([15, -10, 3])[:, None] / 8
    low, high = (cells[..., :3, :], cells[..., :-4:-1, :])
    return (low * weights).sum(-2, keepdims=True), (high * weights).sum(-2, keepdims=True)
