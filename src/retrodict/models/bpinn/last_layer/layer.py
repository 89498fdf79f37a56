"""What the output layer needs from the hidden layer beneath it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import sparray

from retrodict.language.arrays import Floats

Orders: TypeAlias = tuple[int, ...]
"""How often to differentiate along each coordinate."""
Indices: TypeAlias = NDArray[np.intp]


class Smoothness(NamedTuple):
    """Of the state's prior, along each coordinate."""

    lengths: Floats
    """As shares of all the cells."""
    num_cells: Floats
    """Of the layer that it was chosen for. A finer layer keeps it, so that the two have the same prior."""


class Layer(Protocol):
    """Hidden units over the domain. Each point excites only a few neighbours, or all of them."""

    @property
    def num_units(self) -> int: ...

    @property
    def reach(self) -> int:
        """The largest difference between the numbers of two units that one point excites."""

    def cell_of(self, points: Floats) -> Indices:
        """A label for each point. Points with the same label excite the same units."""

    def units_at(self, points: Floats) -> Indices:
        """The units that each point excites, as (point, unit)."""

    def activations(self, points: Floats, orders: Sequence[Orders]) -> list[Floats]:
        """Each derivative of those units, as (point, unit)."""

    def precision(self, smoothness: Smoothness) -> sparray:
        """The prior precision of the output weights, for a state of size one."""
