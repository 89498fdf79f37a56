"""A masked residual network whose outputs for each axis depend on earlier axes alone (MADE; Germain et al. 2015).

Arrays are (unit, point), in single precision. A hidden layer is a constant 1, then a block of units for each axis, of
which the first is that axis itself.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.random import Generator

from retrodict.language.arrays import Array, Floats
from retrodict.numerics.linalg import inverse
from retrodict.runtime.serialisation import State

NUM_UNITS, LEAST_BLOCK, NUM_HIDDEN = 120, 4, 3
LEARNING_RATE = 0.03
_WARM_UP, _COOLING = 20, 4000  # In steps: of the rate's rise, and of its slow fall.
_MOMENTUM_RATE, _VARIANCE_RATE, _AVERAGE_RATE = 0.1, 0.02, 0.03  # Of the running means.
_STEPS_PER_WHITENING = 25
_CLIP = 3.0  # No point's gradient may exceed the median by more than this factor.


@dataclass(frozen=True)
class Network:
    """The architecture. Its weights and the optimiser's moments are plain data, a list with an entry for each layer."""

    num_axes: int
    outputs_per_axis: int

    @property
    def _block(self) -> int:
        return max(NUM_UNITS // self.num_axes, LEAST_BLOCK)

    @cached_property
    def _inputs(self) -> np.ndarray:
        """The units that hold the constant and the axes."""
        return np.r_[0, 1 + self._block * np.arange(self.num_axes)]

    @cached_property
    def _masks(self) -> list[Floats]:
        axes = np.arange(self.num_axes)
        degrees = np.r_[-1, np.repeat(axes, self._block)]
        hidden = degrees[:, None] >= degrees
        hidden[self._inputs] = False
        last = np.tile(axes, self.outputs_per_axis)[:, None] > degrees
        return [mask.astype(np.float32) for mask in (hidden[:, self._inputs], *[hidden] * (NUM_HIDDEN - 1), last)]

    def initial(self, outputs: Floats, rng: Generator) -> list[State]:
        """Layers that give these `outputs` for every axis, whatever the inputs."""
        weights = [0.8 * m * rng.standard_normal(m.shape) / np.sqrt(m.sum(1)[:, None] + 1e-9) for m in self._masks]
        weights[-1][:] = 0
        weights[-1][:, 0] = np.repeat(outputs, self.num_axes)
        zero = np.zeros((), np.float32)
        single = [w.astype(np.float32) for w in weights]
        return [{"weights": w, "average": w, "momentum": zero, "variance": zero, "gram": zero} for w in single]

    def outputs(self, layers: list[State], x: Floats) -> Floats:
        """(output, axis, point), with the averaged weights."""
        return self._forward([layer["average"] for layer in layers], x)[0]

    def generate(self, layers: list[State], count: int, draw: Callable[[int, Floats], Floats]) -> Floats:
        """As `outputs`, where `draw` makes each axis in turn from its number and its outputs."""
        *hidden, last = (layer["average"] for layer in layers)
        last = last.reshape(self.outputs_per_axis, self.num_axes, -1)
        x, units = np.ones((self.num_axes + 1, count), np.float32), np.ones((NUM_HIDDEN, last.shape[2], count), "f4")
        outputs: Array = np.empty((self.outputs_per_axis, self.num_axes, count), np.float32)
        for axis, start in enumerate(self._inputs[1:]):
            outputs[:, axis] = last[:, axis, :start] @ units[-1, :start]
            x[axis + 1] = draw(axis, outputs[:, axis])
            end, below = start + self._block, x[: axis + 2]
            block = np.zeros((self._block, count), np.float32)
            block[0] = x[axis + 1]
            for weights, own in zip(hidden, units, strict=True):
                sums = weights[start:end, : len(below)] @ below
                block += sums * sigmoid(sums)
                own[start:end], below = block, own[:end]
        return outputs

    def trained(
        self, layers: list[State], num_steps: int, batches: Iterable[tuple[Floats, Callable[[Floats], Floats]]]
    ) -> list[State]:
        """After `num_steps` earlier steps, one more up the gradient in the outputs that each batch of inputs brings.

        This is Adam (Kingma and Ba 2015) on whitened inputs to each layer. A Cholesky factor whitens them, as it keeps
        the masks.
        """
        layers = [dict(layer) for layer in layers]
        for step, (x, gradient_at) in enumerate(batches, num_steps + 1):
            weights = [layer["weights"] for layer in layers]
            outputs, inputs, gates = self._forward(weights, x)
            gradients = _backward(weights, inputs, gates, gradient_at(outputs).reshape(-1, x.shape[1]))
            for layer, mask, own, gradient in zip(layers, self._masks, inputs, gradients, strict=True):
                if step % _STEPS_PER_WHITENING == 1:
                    layer |= _whitening(layer["gram"], own)
                layer |= _adam_step(layer, gradient @ layer["whiten"].T * mask, step)
        return layers

    def _forward(self, weights: list[Floats], x: Floats) -> tuple[Floats, list[Floats], list[tuple[Floats, Floats]]]:
        """With each layer's inputs, and the two factors of each SiLU."""
        units = np.zeros((weights[-1].shape[1], x.shape[1]), np.float32)
        units[0], units[self._inputs[1:]] = 1, x
        inputs, gates = [units[self._inputs]], []
        for own in weights[:-1]:
            sums = own @ inputs[-1]
            gates.append((sums, sigmoid(sums)))
            units = units + sums * gates[-1][1]
            inputs.append(units)
        return (weights[-1] @ units).reshape(self.outputs_per_axis, *x.shape), inputs, gates


def sigmoid(x: Floats) -> Floats:
    """Through tanh, which NumPy vectorises. Its error is absolute, so far tails are 0 and 1."""
    y = np.tanh(0.5 * x)
    y *= 0.5
    y += 0.5
    return y


def _backward(
    weights: list[Floats], inputs: list[Floats], gates: list[tuple[Floats, Floats]], of_outputs: Floats
) -> list[Floats]:
    norms = np.sqrt(np.einsum("in,in->n", of_outputs, of_outputs)) + 1e-20
    of_outputs = of_outputs * (np.minimum(_CLIP * np.median(norms) / norms, 1) / len(norms))
    gradients, of_units = [of_outputs @ inputs[-1].T], weights[-1].T @ of_outputs
    for index, (sums, gate) in reversed(list(enumerate(gates))):
        of_sums = of_units * gate * (1 + sums * (1 - gate))
        gradients.insert(0, of_sums @ inputs[index].T)
        if index:
            of_units += weights[index].T @ of_sums
    return gradients


def _whitening(gram: Floats, inputs: Floats) -> State:
    wide = inputs.astype(float)
    gram = (0.8 * gram if gram.ndim else 4 * (wide @ wide.T) / 5 / wide.shape[1]) + wide @ wide.T / 5 / wide.shape[1]
    root = np.linalg.cholesky(gram + 1e-3 * np.diag(np.diag(gram) + 1))
    return {"gram": gram, "whiten": np.tril(inverse(root)).astype(np.float32)}


def _adam_step(layer: State, gradient: Floats, step: int) -> State:
    momentum = layer["momentum"] + _MOMENTUM_RATE * (gradient - layer["momentum"])
    variance = layer["variance"] + max(_VARIANCE_RATE, 1 / step) * (gradient * gradient - layer["variance"])
    rate = LEARNING_RATE * min(step / _WARM_UP, 1) / (gradient.shape[1] * (1 + step / _COOLING)) ** 0.5
    weights = layer["weights"] + (rate * momentum / (np.sqrt(variance) + 1e-12)) @ layer["whiten"]
    average = layer["average"] + max(_AVERAGE_RATE, 10 / (10 + step)) * (weights - layer["average"])
    return {"weights": weights, "average": average, "momentum": momentum, "variance": variance}
