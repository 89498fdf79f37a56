"""A hidden layer, of splines or of stated dense units, with its outputs."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.language.tree import Node
from retrodict.models.bpinn.last_layer.splines import SplineLayer
from retrodict.models.bpinn.shared.jets import Orders, activate, axes_of, coordinate_jet

HIDDEN_SEED = 0
"""The hidden weights are part of the model, which must not change with the seed of the fit."""


@dataclass(frozen=True, eq=False)
class DenseLayer:
    """Random features: fully connected layers whose weights are drawn once from their prior.

    Its units are those of the last hidden layer, and a constant for the bias. Its methods are as in `SplineLayer`.
    """

    widths: tuple[int, ...]
    activation: Node
    """An expression in `a`."""
    bounds: Floats
    """As (coordinate, 2). The network sees each coordinate scaled to run from -1 to 1."""
    steepness: float
    """The sd of the first layer's weights."""

    @property
    def num_units(self) -> int:
        return self.widths[-1] + 1

    @property
    def reach(self) -> int:
        return self.num_units - 1

    def cell_of(self, points: Floats) -> np.ndarray:
        return np.zeros(len(points), np.intp)

    def units_at(self, points: Floats) -> np.ndarray:
        return np.broadcast_to(np.arange(self.num_units), (len(points), self.num_units))

    def activations(self, points: Floats, orders: Sequence[Orders]) -> list[Floats]:
        wanted = [axes_of(each) for each in orders]
        jets = coordinate_jet(points, self.bounds.mean(axis=1), np.diff(self.bounds)[:, 0] / 2, wanted)
        for weights, biases in self._hidden:
            inner = {axes: jet @ weights for axes, jet in jets.items()}
            jets = activate(self.activation, inner | {(): inner[()] + biases})
        return [np.column_stack([jets[axes], np.full(len(points), float(not axes))]) for axes in wanted]

    @cached_property
    def _hidden(self) -> list[tuple[Floats, Floats]]:
        rng = np.random.default_rng(HIDDEN_SEED)
        first = self.steepness * rng.standard_normal((len(self.bounds), self.widths[0]))
        # Each unit of the first layer turns at a point of the domain; later layers keep their inputs near size one.
        layers = [(first, np.sum(first * rng.uniform(-1, 1, first.shape), axis=0))]
        for shape in itertools.pairwise(self.widths):
            layers.append((rng.standard_normal(shape) / np.sqrt(shape[0]), rng.standard_normal(shape[1]) / 2))
        return layers


Layer: TypeAlias = SplineLayer | DenseLayer


@dataclass(frozen=True, eq=False)
class Network:
    """The output weights are numbered by experiment, then unit, then state."""

    layer: Layer
    offsets: Floats
    """Added to each output, so that weights of zero mean a typical state."""
    scales: Floats
    """How much each output varies."""
    num_experiments: int
    is_banded: bool = True
    """False where readings tie distant points together."""

    @property
    def size(self) -> int:
        return self.num_experiments * self.layer.num_units * len(self.scales)

    @property
    def band_width(self) -> int:
        return (self.layer.reach + 1) * len(self.scales) if self.is_banded else self.size

    @property
    def splines(self) -> SplineLayer:
        assert isinstance(self.layer, SplineLayer), "only the automatic layer is trained and grown"
        return self.layer
