"""A sum of many sines at many fixed points, without a table of every sine at every point.

The sum is taken one axis at a time onto a lattice. Along an axis on which the points have too many distinct places,
the lattice is even and holds the coefficients of cubic B-splines, as in a non-uniform FFT (Beylkin 1995).
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from retrodict.language.arrays import Floats

_OVERSAMPLING = 3  # Nodes to half the shortest wave. That wave is then wrong by 0.2%, and longer ones by far less.
_WORTH_COMPARING = 20_000
_SPLINES = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6


class SineTransform:
    """`waves` (term, axis) count the half waves of each sine across `widths`. `offsets` are (axis, point)."""

    def __init__(self, waves: np.ndarray, widths: Floats, offsets: Sequence[Floats], orders: Sequence[int]) -> None:
        self._counts, self._tables = waves.max(0), list[Floats]()
        self._places = np.ravel_multi_index(tuple(waves.T - 1), self._counts)
        size = len(offsets[0])
        nodes, weights = np.zeros((size, 1), int), np.ones((size, 1))
        for x, count, width, order in zip(offsets, self._counts, widths, orders, strict=True):
            frequencies, step = np.arange(1, count + 1) * np.pi / width, width / count / _OVERSAMPLING
            _, first, near = np.unique(np.round(x / width, 12), return_index=True, return_inverse=True)
            line, near, shares = x[first], near[:, None], np.ones((size, 1))
            gains = np.sqrt(2 / width) * frequencies**order
            if len(line) > 1.5 * (np.ptp(x) / step + 4):
                cells, within = np.divmod((x - x.min()) / step, 1)
                line = x.min() + step * np.arange(-1, cells.max() + 3)
                near, shares = cells.astype(int)[:, None] + np.arange(4), within[:, None] ** np.arange(4) @ _SPLINES
                gains = gains / np.sinc(frequencies * step / (2 * np.pi)) ** 4
            self._tables.append(gains * np.sin(line[:, None] * frequencies + order * np.pi / 2))
            nodes = (nodes[:, :, None] * len(line) + near[:, None]).reshape(size, -1)
            weights = (weights[:, :, None] * shares[:, None]).reshape(size, -1)
        self.size = int(np.prod([max(table.shape) for table in self._tables]))
        """The most numbers that one draw takes on the way."""
        shape = (size, int(np.prod([len(table) for table in self._tables])))
        starts = np.arange(size + 1) * nodes.shape[1]
        self._reading = sparse.csr_array((weights.ravel(), nodes.ravel(), starts), shape)

    def __call__(self, coefficients: Floats) -> Floats:
        """From (term, draw) to (point, draw)."""
        full = np.zeros((self._counts.prod(), coefficients.shape[1]))
        full[self._places] = coefficients
        return self._reading @ _along_axes(self._tables, full)

    def transposed(self, cotangents: Floats) -> Floats:
        """From (point, draw) to (term, draw)."""
        return _along_axes([table.T for table in self._tables], self._reading.T @ cotangents)[self._places]


def _along_axes(tables: Sequence[Floats], lattice: Floats) -> Floats:
    """The Kronecker product of the tables, times a matrix."""
    count = lattice.shape[1]
    if count > 1 and len(lattice) > _WORTH_COMPARING and (lattice == lattice[:, :1]).all():  # One draw in every lane.
        return np.repeat(_along_axes(tables, lattice[:, :1].copy()), count, axis=1)
    for table in tables:  # Each product moves the first axis to the end.
        lattice = lattice.reshape(table.shape[1], -1).T @ table.T
    return np.ascontiguousarray(lattice.reshape(count, -1).T)
