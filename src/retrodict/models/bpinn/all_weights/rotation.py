"""Coordinates for the hidden weights in which one layer can change without upsetting the next.

A layer's units are nearly collinear, so the next layer sees only a few combinations of its own weights, and which
they are turns with the layer before. Its weights are therefore sampled in a frame that turns likewise: the Q of a QR
factorisation of the units at a few points. A rotation leaves the normal prior as it is, and has a Jacobian of one.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from retrodict.language.arrays import Array, Namespace
from retrodict.models.bpinn.all_weights.network import Perceptron
from retrodict.models.bpinn.shared.jets import Jet
from retrodict.models.equations.geometry import Geometry

UNITS_PER_POINT = 4  # With fewer, a reflection may come close to the one direction in which it is undefined.


@dataclass(frozen=True, eq=False)
class Rotation:
    network: Perceptron
    geometry: Geometry

    @cached_property
    def rank(self) -> int:
        """Enough points to fix a smooth function roughly. Each adds a reflection to every gradient."""
        return min(2 * len(self.geometry.domain) + 2, min(self.network.widths[:-1], default=0) // UNITS_PER_POINT)

    @property
    def groups(self) -> np.ndarray:
        """A label for each coordinate, shared by those that play the same part: a layer's rows that are alike."""
        labels: list[int] = []
        for index, (rows, width) in enumerate(self.network.shapes):
            own = np.minimum(np.arange(rows), self.rank) if index and self.rank else np.arange(rows) == rows - 1
            labels += np.repeat(own + max(labels, default=-1) + 1, width).tolist()
        return np.array(labels)

    def weights(self, coordinates: Array, xp: Namespace = np) -> Array:
        return self._turned(coordinates, xp, is_inverse=False)

    def coordinates(self, weights: Array) -> Array:
        return self._turned(weights, np, is_inverse=True)

    @cached_property
    def _inputs(self) -> Jet:
        return self.network.inputs(self.geometry.interior(self.rank), [()])

    def _turned(self, hidden: Array, xp: Namespace, is_inverse: bool) -> Array:
        if not self.rank:
            return hidden
        network, inputs, given = self.network, self._inputs, self.network.matrices(hidden)
        turned = list(given)
        for index in range(1, len(given)):
            inputs = network.layer(index - 1, inputs, (given if is_inverse else turned)[index - 1], xp)
            biases = np.full((len(hidden), self.rank, 1), network.bias_sds[index])
            normals = _householder(xp.concatenate([network.weight_sds[index] * inputs[()], biases], axis=-1), xp)
            for normal in normals if is_inverse else reversed(normals):
                turned[index] = turned[index] - normal[:, :, None] * (normal[:, None] @ turned[index])
        return xp.concatenate([matrix.reshape(len(hidden), -1) for matrix in turned], axis=1)


def _householder(rows: Array, xp: Namespace) -> list[Array]:
    """The v of each reflection I - v v' that makes (draw, row, column) triangular. Their signs never jump."""
    normals, index = [], np.arange(rows.shape[-1])
    for step in range(rows.shape[1]):
        row = rows[:, step] * (index >= step)
        normal = row - xp.sqrt((row * row).sum(-1, keepdims=True)) * (index == step)
        normals.append(normal * xp.sqrt(2 / (normal * normal).sum(-1, keepdims=True)))
        rows = rows - (rows * normals[-1][:, None]).sum(-1, keepdims=True) * normals[-1][:, None]
    return normals
