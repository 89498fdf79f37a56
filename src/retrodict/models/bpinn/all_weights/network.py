"""A multilayer perceptron whose weights are stored as standard normals.

`hidden` is (draw, weight): each layer's (input + 1, unit) matrix in turn, with the biases as its last row.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from retrodict.language.algebra import differentiate
from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.language.tree import Call, Name, Node
from retrodict.models.bpinn.shared.jets import Axes, Jet, activate, coordinate_jet, splits


@dataclass(frozen=True, eq=False, kw_only=True)
class Perceptron:
    """It has one output for each state of each experiment: `offsets + scales * (units, 1) @ output weights`."""

    widths: list[int]
    activation: str
    centre: Floats
    half_span: Floats
    """The network sees (coordinates - centre) / half_span."""
    weight_sds: list[float]
    bias_sds: list[float]
    """The priors of each hidden layer."""
    offsets: Floats
    scales: Floats

    @cached_property
    def shapes(self) -> list[tuple[int, int]]:
        return [(before + 1, width) for before, width in itertools.pairwise([len(self.centre), *self.widths])]

    @property
    def num_hidden(self) -> int:
        return sum(rows * width for rows, width in self.shapes)

    @property
    def num_output_weights(self) -> int:
        return len(self.scales) * (self.widths[-1] + 1)

    @property
    def num_weights(self) -> int:
        return self.num_hidden + self.num_output_weights

    def inputs(self, points: Floats, wanted: Iterable[Axes]) -> Jet:
        return coordinate_jet(points, self.centre, self.half_span, wanted)

    def matrices(self, hidden: Array) -> list[Array]:
        ends = itertools.accumulate((rows * width for rows, width in self.shapes), initial=0)
        return [
            hidden[:, start:stop].reshape(len(hidden), *shape)
            for (start, stop), shape in zip(itertools.pairwise(ends), self.shapes, strict=True)
        ]

    def units(self, inputs: Jet, hidden: Array, xp: Namespace = np, depth: int | None = None) -> Jet:
        """The jet (draw, point, unit) of the last hidden layer, or of the one after `depth` layers."""
        for index, matrix in enumerate(self.matrices(hidden)[:depth]):
            inputs = self.layer(index, inputs, matrix, xp)
        return inputs

    def layer(self, index: int, inputs: Jet, matrix: Array, xp: Namespace = np) -> Jet:
        return activate(self._function, self._sums(index, inputs, matrix, xp), xp)

    def jacobian(self, inputs: Jet, hidden: Floats, cotangents: Jet) -> Floats:
        """Backpropagation, for one draw: (point, weight) of each point's sum of `cotangents` times `units`."""
        matrices, parts = self.matrices(hidden), []
        before = [self.units(inputs, hidden, depth=index) for index in range(len(matrices))]
        for index in reversed(range(len(matrices))):
            sd, sums = self.weight_sds[index], self._sums(index, before[index], matrices[index], np)
            derivative = activate(differentiate(self._function, Name("a")), sums)
            on_sums = {axes: np.zeros_like(derivative[()]) for axes in inputs}
            for axes, cotangent in cotangents.items():
                for part, rest in splits(axes):
                    on_sums[part] += cotangent * derivative[rest]
            given = np.stack([before[index][axes].reshape(len(inputs[()]), -1) for axes in on_sums], axis=-1)
            of_weights = sd * given @ np.stack([cotangent[0] for cotangent in on_sums.values()], axis=1)
            parts += [self.bias_sds[index] * on_sums[()][0], of_weights.reshape(len(given), -1)]
            cotangents = {axes: sd * cotangent @ matrices[index][0, :-1].T for axes, cotangent in on_sums.items()}
        return np.hstack(parts[::-1])

    @property
    def _function(self) -> Node:
        return Call(self.activation, (Name("a"),))

    def _sums(self, index: int, inputs: Jet, matrix: Array, xp: Namespace) -> Jet:
        weights, biases = self.weight_sds[index] * matrix[:, :-1], self.bias_sds[index] * matrix[:, -1:]
        sums: Jet = dict.fromkeys(inputs)
        if index:
            stacked, size = xp.concatenate(list(inputs.values()), axis=1) @ weights, inputs[()].shape[1]
            sums = {axes: stacked[:, i * size : (i + 1) * size] for i, axes in enumerate(inputs)}
        else:
            # The first layer is linear in the coordinates: its first derivatives are its weights, and the rest is zero.
            sums |= {axes: weights[:, axes[0], None] / self.half_span[axes] for axes in inputs if len(axes) == 1}
            sums[()] = sum(inputs[()][:, axis, None] * weights[:, axis, None] for axis in range(len(self.centre)))
        return sums | {(): sums[()] + biases}
