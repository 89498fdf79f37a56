"""Design matrices: the linear map from output weights to the states and their derivatives at a set of points."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer.network import Network
from retrodict.models.bpinn.shared.formulation import Channel

LARGE_BLOCK = 100  # Weights in one cell. The Hessian's blocks are then added one by one, to save memory.
SAME_PARTIALS = 1e-6  # The relative error of partials that come from finite differences.


class Design(ABC):
    """Arrays called `values`, `partials` and `cotangents` have the shape (draw, channel, point)."""

    def __init__(self, network: Network, channels: Sequence[Channel], points: Floats, experiments: np.ndarray) -> None:
        self.network, self.channels, self.num_points = network, list(channels), len(points)
        self._points, self._experiments = points, experiments
        self._offsets = np.array([[0.0 if any(orders) else network.offsets[state]] for state, orders in channels])

    @property
    @abstractmethod
    def num_entries(self) -> int:
        """How many numbers one draw's Hessian passes through."""

    @abstractmethod
    def change(self, steps: Floats) -> Floats:
        """What steps (..., weight) do to the values."""

    @abstractmethod
    def gradient(self, cotangents: Floats) -> Floats:
        """From a gradient in the values to the gradient in the weights."""

    @abstractmethod
    def sensitivity(self, partials: Floats) -> Floats:
        """For one draw: how much each point's residual moves when one unit moves by its state's scale, squared."""

    @abstractmethod
    def add_hessian(self, partials: Floats, bands: Floats) -> None:
        """Gauss-Newton Hessian: add J'J to `bands`, for residuals that have these partials in the design's values."""

    @cached_property
    def cells(self) -> np.ndarray:
        """Each point's cell, numbered through all the experiments."""
        return self.network.layer.cell_of(self._points) * self.network.num_experiments + self._experiments

    def residual_change(self, steps: Floats, partials: Floats) -> Floats:
        """Jacobian-vector product, for residuals that have these partials in the values."""
        return np.einsum("...cp,...cp->...p", self.change(steps), partials)

    def values(self, weights: Floats) -> Floats:
        return self.change(weights) + self._offsets

    def _scaled(self, partials: Floats) -> Floats:
        return partials * self.network.scales[[channel.state for channel in self.channels]][:, None]

    @cached_property
    def _by_state(self) -> dict[int, list[int]]:
        states = [channel.state for channel in self.channels]
        return {state: [i for i, other in enumerate(states) if other == state] for state in sorted(set(states))}


class ScatteredDesign(Design):
    """For any points, as a sparse matrix."""

    def __init__(self, network: Network, channels: Sequence[Channel], points: Floats, experiments: np.ndarray) -> None:
        super().__init__(network, channels, points, experiments)
        layer = network.layer
        self._activations = np.array(layer.activations(points, [channel.orders for channel in channels]))
        self._first = (layer.units_at(points) + experiments[:, None] * layer.num_units) * len(network.scales)
        columns = np.array([self._first + channel.state for channel in channels], np.int32)
        starts = np.arange(0, columns.size + 1, columns.shape[2], dtype=np.int32)
        shape = (len(starts) - 1, network.size)
        self._matrix = sparse.csr_array((self._activations.ravel(), columns.ravel(), starts), shape)

    @property
    def num_entries(self) -> int:
        num_cells, num_units = len(np.unique(self.cells)), self._activations.shape[2] * len(self._by_state)
        return int(self._activations.size + num_cells * num_units**2)

    def change(self, steps: Floats) -> Floats:
        changes = (self._matrix @ steps.reshape(-1, self.network.size).T).T
        return changes.reshape(*steps.shape[:-1], len(self.channels), self.num_points)

    def gradient(self, cotangents: Floats) -> Floats:
        return (self._matrix.T @ cotangents.reshape(len(cotangents), -1).T).T

    def sensitivity(self, partials: Floats) -> Floats:
        scaled = self._scaled(partials)
        by_state = [np.einsum("cp,cpu->pu", scaled[own], self._activations[own]) for own in self._by_state.values()]
        return np.sum(np.hstack(by_state) ** 2, axis=1)

    def add_hessian(self, partials: Floats, bands: Floats) -> None:
        means = partials.mean(axis=(1, 2))
        if len(self.channels) == 1 and np.all(np.ptp(partials, axis=(1, 2)) <= SAME_PARTIALS * np.abs(means)):
            places, entries = self._gram
            bands.reshape(len(bands), -1)[:, places] += means[:, None] ** 2 * entries
        else:
            self._add_blocks(partials, bands)

    @cached_property
    def _gram(self) -> tuple[np.ndarray, Floats]:
        """J'J for partials of one, as plain readings with one sd have but for a factor: its places and entries."""
        band = np.zeros((1, self.network.size, self.network.band_width))
        self._add_blocks(np.ones((1, 1, self.num_points)), band)
        places = np.flatnonzero(band)
        return places, band.take(places)

    def _add_blocks(self, partials: Floats, bands: Floats) -> None:
        members, activations, numbers = self._groups
        grouped = partials[:, :, members]
        parts = [np.einsum("dcgp,cgpu->dgpu", grouped[:, own], activations[i]) for i, own in self._by_state.items()]
        rows = np.concatenate(parts, axis=3)
        if numbers.shape[1] >= LARGE_BLOCK:
            _add_one_by_one(rows, numbers, bands)
            return
        # A copy, since NumPy's path for a matrix times its own transpose is slow on small ones.
        blocks = np.ascontiguousarray(rows.swapaxes(2, 3)) @ rows
        # Draw by draw, which is faster than transposing all the blocks and back.
        lower, places = self._places
        for band, block in zip(bands, blocks, strict=True):
            np.add.at(band.reshape(-1), places, block.take(lower))

    @cached_property
    def _groups(self) -> tuple[np.ndarray, dict[int, Floats], np.ndarray]:
        """Points of one cell share a dense block: who is in each, their activations, and which weights it is about."""
        members, present = _equal_groups(np.unique(self.cells, return_inverse=True)[1])
        activations = {
            state: np.ascontiguousarray(self._activations[own][:, members] * present[:, :, None])
            for state, own in self._by_state.items()
        }
        return members, activations, np.hstack([self._first[members[:, 0]] + state for state in self._by_state])

    @cached_property
    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        return _band_places(self._groups[2], self.network.band_width)


def _band_places(numbers: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """For blocks about these weights: which entries lie in the lower triangle, and where in the flattened band."""
    rows, columns = numbers[..., :, None], numbers[..., None, :]
    lower = np.flatnonzero(rows >= columns)
    return lower, (rows + columns * (width - 1)).take(lower)


def _add_one_by_one(rows: Floats, numbers: np.ndarray, bands: Floats) -> None:
    """Most blocks are alike but for a shift."""
    width, pattern = bands.shape[2], np.empty(0, int)
    for group, own in enumerate(numbers):
        if not np.array_equal(pattern, own - own.min()):
            pattern = own - own.min()
            lower, places = _band_places(pattern, width)
        for band, row in zip(bands, rows[:, group], strict=True):
            np.add.at(band.reshape(-1)[own.min() * width :], places, (row.T @ row).take(lower))


def _equal_groups(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points as (group, member), each group within one cell, and which places are taken rather than padding."""
    counts = np.bincount(cells)
    size = int(np.quantile(counts, 0.75, method="higher"))
    num_groups = -(-counts // size)
    order = np.argsort(cells, kind="stable")
    padding = num_groups * size - counts
    places = np.arange(len(cells)) + (np.cumsum(padding) - padding)[cells[order]]
    members = np.full((num_groups.sum(), size), -1)
    members.ravel()[places] = order
    return np.where(members < 0, members[:, :1], members), members >= 0
