"""One axis of a staggered mesh, as sparse operators: layers between the steps in the equations, cut into equal cells.

States are held at the cells' centres, and fluxes on their faces. The `nodes` are each layer's low edge, cells and high
edge, end to end. Operators count distance in cells, so that they hold wherever the layers' ends lie. Near an edge they
take one more point, all on one side, which keeps their order (Corbino and Castillo 2020).
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from retrodict.language.arrays import Floats
from retrodict.models.solver.shared.stages import Sparse

THINNEST_LAYER = 1e-7  # Of the span.


def lagrange(offsets: Floats, derivative: int) -> Floats:
    """The weights (..., node) that give a derivative at zero of the polynomial through nodes at these offsets."""
    powers = offsets[..., None, :] ** np.arange(offsets.shape[-1])[:, None]
    weights = np.linalg.inv(powers)[..., derivative] * math.factorial(derivative)
    return np.where(np.abs(weights) > 1e-13, weights, 0.0)


def cuts_at(low: float, high: float, steps: Floats) -> Floats:
    """(lane or 1, layer + 1). A step that lies outside or on another gives way to a harmless cut, to keep the count."""
    shares = np.sort((steps - low) / (high - low), axis=1)
    useful = np.min([np.diff(shares, prepend=-1.0), shares, 1 - shares], axis=0) > THINNEST_LAYER
    spare = np.arange(1, steps.shape[1] + 1) * 0.6180339887498949 % 1
    inner = low + np.sort(np.where(useful, shares, spare), axis=1) * (high - low)
    return np.pad(inner, [(0, 0), (1, 1)], constant_values=(low, high))


@dataclass(frozen=True)
class MeshAxis:
    num_layers: int
    num_cells: int
    """In each layer."""
    order: int
    is_seamless: bool
    """Periodic and of one layer. It then has no edges, and as many faces as cells."""

    @property
    def size(self) -> int:
        return self.num_layers * self.num_cells

    @property
    def centres(self) -> Floats:
        """Within a layer, as are the faces and the nodes."""
        return np.arange(0.5, self.num_cells, dtype=float)

    @property
    def faces(self) -> Floats:
        return np.arange(self.num_cells + (not self.is_seamless), dtype=float)

    @property
    def nodes(self) -> Floats:
        return self.centres if self.is_seamless else np.r_[0, self.centres, self.num_cells]

    def places(self, cuts: Floats) -> Floats:
        """The centres (lane, cell) in the user's units, for `cuts` (lane, cut)."""
        return (cuts[:, :-1, None] + np.diff(cuts)[..., None] * self.centres / self.num_cells).reshape(len(cuts), -1)

    def to_faces(self, derivative: int, upwind: int | None = None) -> Sparse:
        """(face, node). At second order, `upwind` takes four cells, biased low (-1), high (1) or to neither side."""
        plain = self._stencil(self.nodes, self.faces, self.order + derivative // 2 * 2, derivative)
        if upwind is None or derivative or self.order > 2:
            return plain
        divergence = self.divergence()
        second = divergence @ self._stencil(self.nodes, self.faces, 2, 1, num_more=0)
        is_inner = abs(divergence).sum(0) > 1.5
        bias = ((divergence > 0) * ((1 - upwind) / 12) + (divergence < 0) * ((1 + upwind) / 12)).T
        return plain - sparse.diags_array(is_inner * 1.0) @ bias @ second

    def to_centres(self, derivative: int) -> Sparse:
        """(cell, node)."""
        return self._stencil(self.nodes, self.centres, self.order + (derivative + 1) // 2 * 2 - 1, derivative, 0)

    def divergence(self) -> Sparse:
        """(cell, face)."""
        return self._stencil(self.faces, self.centres, self.order, 1)

    def padded(self, num_extrapolated: int = 0) -> Sparse:
        """(node, cell). The edges are extrapolated from so many cells, or left as zero."""
        if self.is_seamless:
            return sparse.eye_array(self.size, format="csr")
        low, high = (self._end(outward, self.extrapolation(num_extrapolated)) for outward in (-1, 1))
        return self._each_layer(sparse.vstack([low, sparse.eye_array(self.num_cells), high]))

    @staticmethod
    def extrapolation(count: int) -> Floats:
        """The weights of the nearest cells, for the value on an edge."""
        return lagrange(np.arange(0.5, count, dtype=float), 0) if count else np.zeros(0)

    def near_ends(self, layers: np.ndarray, outward: int, weights: Floats) -> Sparse:
        """(layer, cell): a weighted sum of the cells nearest to one end of each."""
        return self._each_layer(self._end(outward, weights))[layers]

    def end_nodes(self, layers: np.ndarray, outward: int) -> Sparse:
        """(node, layer): puts a value on one end of each."""
        rows = layers * len(self.nodes) + (outward > 0) * (len(self.nodes) - 1)
        return sparse.eye_array(self.num_layers * len(self.nodes), format="csc")[:, rows].tocsr()

    def coordinates(self, counts: Floats, margin: float) -> Sparse:
        """(place, cut or the number one). An edge lies just inside, on its own layer's side of a step."""
        inward = ((counts == 0) * 1.0 - (counts == self.num_cells)) * (not self.is_seamless)
        shares = counts / self.num_cells + 1e-11 * inward
        return self._of_cuts(1 - shares, shares, margin * inward)

    def widths(self, count: int) -> Sparse:
        """As `coordinates`, for the width of the cells, so many times in each layer."""
        return self._of_cuts(*np.outer([-1, 1, 0], np.full(count, 1 / self.num_cells)))

    def interpolation(self, cuts: Floats, places: Floats, derivative: int) -> tuple[np.ndarray, Floats]:
        """Indices of nodes and their weights (..., point, node), in the user's units. `cuts` are (..., point, cut)."""
        count, layer = self.order + 2, (places[:, None] >= cuts[..., 1:-1]).sum(-1, keepdims=True)
        low, high = (np.take_along_axis(cuts, layer + side, -1) for side in (0, 1))
        width = (high - low) / self.num_cells
        target = (places[:, None] - low) / width
        first = np.floor(target - 0.5).astype(int) - count // 2 + 1
        if self.is_seamless:
            index = first + np.arange(count)
            return index % self.num_cells, lagrange(index + 0.5 - target, derivative) / width**derivative
        index = np.clip(first + 1, 0, len(self.nodes) - count) + np.arange(count)
        return layer * len(self.nodes) + index, lagrange(self.nodes[index] - target, derivative) / width**derivative

    def _stencil(self, sources: Floats, targets: Floats, count: int, derivative: int, num_more: int = 1) -> Sparse:
        """(target, source), centred on `count` evenly spaced sources where it can be."""
        has_edges = len(sources) > self.num_cells + 1
        origin = sources[int(has_edges)]
        index = np.rint(targets - origin - (count - 1) / 2).astype(int)[:, None] + np.arange(count)
        is_centred = self.is_seamless | ((index[:, 0] >= 0) & (index[:, -1] < len(sources) - 2 * has_edges))
        centred = np.broadcast_to(lagrange(index[0] + origin - targets[0], derivative), index.shape)[is_centred]
        rows, reach = np.flatnonzero(~is_centred), count + num_more
        near = np.where(index[rows, :1] < 0, 0, len(sources) - reach) + np.arange(reach)
        weights = np.append(centred, lagrange(sources[near] - targets[rows, None], derivative))
        columns = np.append((index[is_centred] + has_edges) % len(sources), near)
        rows = np.append(np.flatnonzero(is_centred).repeat(count), rows.repeat(reach))
        return self._each_layer(sparse.csr_array((weights, (rows, columns)), shape=(len(targets), len(sources))))

    def _end(self, outward: int, weights: Floats) -> Sparse:
        return sparse.csr_array(np.pad(weights, (0, self.num_cells - len(weights)))[None, ::-outward])

    def _each_layer(self, operator: Sparse) -> Sparse:
        return sparse.kron(sparse.eye_array(self.num_layers), sparse.coo_array(operator), format="csr")

    def _of_cuts(self, low: Floats, high: Floats, constant: Floats) -> Sparse:
        layers = np.arange(self.num_layers).repeat(len(low))
        columns = np.r_[layers, layers + 1, np.full(len(layers), self.num_layers + 1)]
        weights = np.concatenate([np.tile(each, self.num_layers) for each in (low, high, constant)])
        return sparse.csr_array((weights, (np.tile(np.arange(len(layers)), 3), columns)))
