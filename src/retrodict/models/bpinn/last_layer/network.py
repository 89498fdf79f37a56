"""A hidden layer with its outputs."""

from dataclasses import dataclass
from typing import NamedTuple

from scipy import sparse

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer.layer import Layer, Orders, Smoothness


class Channel(NamedTuple):
    """One derivative of one of the network's outputs."""

    state: int
    orders: Orders


@dataclass(frozen=True, eq=False)
class Network:
    """A hidden layer, and how the output weights are numbered: by experiment, then unit, then state."""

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

    def precision(self, smoothness: Smoothness) -> sparse.csr_array:
        of_one = sparse.kron(self.layer.precision(smoothness), sparse.diags_array(self.scales**-2.0), "coo")
        return sparse.csr_array(sparse.kron(sparse.eye_array(self.num_experiments), of_one, "coo"))
