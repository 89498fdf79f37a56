"""Where a cell runs the model, and the polynomial through those runs."""

import itertools

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.numerics.points import lattice

NEIGHBOUR = 2 / 3
"""The centre of the next cell after a split in three, in half-widths."""
OFF_LATTICE = 0.9189385
"""No simple fraction of the spacing, so that a model which oscillates in step with the lattice is found out."""
CORNER = 0.999


class Stencil:
    """Offsets run from -1 to 1 across a cell.

    The nodes are the centre, its neighbours along one axis or two, and one point off the lattice on each axis. The
    neighbours are nodes of the cell's children too. A cell where the model fails is also run in its corners.
    """

    def __init__(self, size: int) -> None:
        steps = np.array([s for s in itertools.product((0, -1, 1), repeat=size) if np.count_nonzero(s) <= 2])
        self.size = len(steps) + size
        corners = lattice([np.array([-CORNER, CORNER])] * size)
        self.offsets = np.concatenate([steps * NEIGHBOUR, np.eye(size) * OFF_LATTICE, corners])
        """(node, axis): `size` nodes, then the corners."""
        powers = np.concatenate([steps % 3, 3 * np.eye(size, dtype=int)])
        self.powers = np.array(sorted(powers.tolist(), key=lambda p: (sum(p), p[::-1])))
        """(monomial, axis): the constant, the linear ones in order of axis, and then those that bend."""
        self.degree = self.powers.sum(1)
        self._basis = self.basis(self.offsets)
        self._inverse = np.linalg.inv(self._basis[: self.size])
        shifts = NEIGHBOUR * np.eye(size)[:, None, :] * np.array([-1, 0, 1])[:, None]
        nodes = self.offsets * np.where(np.eye(size), 1 / 3, 1.0)[:, None, None, :] + shifts[:, :, None, :]
        same = np.abs(nodes[..., None, :] - self.offsets).max(-1) < 1e-9
        self.inherited = np.where(same.any(-1), same.argmax(-1), -1)
        """(axis split, child, node): the parent's node at the same place, or -1."""

    def basis(self, offsets: Floats) -> Floats:
        """(point, monomial)."""
        square = offsets * offsets
        table = np.stack([np.ones_like(offsets), offsets, square, square * offsets]).transpose(2, 0, 1)
        return np.prod([column[powers] for column, powers in zip(table, self.powers.T, strict=True)], axis=0).T

    def fit(self, predictions: Floats, valid: np.ndarray) -> Floats:
        """Coefficients (cell, monomial, term) from predictions (cell, node, term), which are zero where not valid."""
        coefficients = self._inverse @ predictions[:, : self.size]
        if (partial := ~valid[:, : self.size].all(1)).any():
            design = valid[partial, :, None] * self._basis
            simplest = np.diag(1e-11 * 100.0**self.degree)
            coefficients[partial] = np.linalg.solve(design.mT @ design + simplest, design.mT) @ predictions[partial]
        return coefficients
