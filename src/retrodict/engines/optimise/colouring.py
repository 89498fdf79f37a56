"""Axes that one run can move together, as each moves its own group's readings (Curtis, Powell and Reid 1974)."""

from dataclasses import dataclass

import numpy as np

from retrodict.engines.optimise.objective import Objective
from retrodict.language.arrays import Floats
from retrodict.problem.series import find_labels

_FEWEST_GROUPS = 12  # With fewer, a run for each axis costs as little.


@dataclass(frozen=True, eq=False)
class Colouring:
    """Axes are counted among the signal axes. Each shared one has a colour, and then each column of `blocks`."""

    shared: np.ndarray
    blocks: np.ndarray
    """(group, unknown)"""
    groups: np.ndarray
    """The group of each reading."""

    @classmethod
    def of(cls, objective: Objective) -> "Colouring | None":
        """By the column with the most groups. Whether the model keeps them apart is for the caller to check."""
        target, signal = objective.target, objective.signal
        if target.widening or target.predictor.has_correction or target.predictor.is_local:
            return None
        axes = {u: np.r_[u.axes] for u in target.prior.unknowns.values() if u.groups is not None}
        moved = [unknown for unknown in axes if np.isin(axes[unknown], signal).all()]
        if not moved or len(axes[first := max(moved, key=lambda u: len(axes[u]))]) < _FEWEST_GROUPS:
            return None
        assert first.groups is not None
        labels = [o.row_set.columns.get(str(first.per)) for o in target.likelihood.observations]
        if not labels or any(own is None or not np.isin(own, first.groups).all() for own in labels):
            return None
        alike = [
            axes[unknown] for unknown in moved if unknown.per == first.per and len(axes[unknown]) == len(axes[first])
        ]
        blocks = np.searchsorted(signal, np.column_stack(alike))
        groups = np.concatenate([find_labels(first.groups, own, first.name) for own in labels])
        return cls(np.setdiff1d(np.arange(len(signal)), blocks), blocks, groups)

    @property
    def half(self) -> np.ndarray:
        """About half of the groups, in no pattern that a model is likely to share."""
        return np.random.default_rng(0).permutation(len(self.blocks)) % 2 == 0

    def moves(self) -> np.ndarray:
        """(point, axis): none, then each colour, then all the axes of `half` of the groups, and those of the rest."""
        chosen = [
            self.shared[:0],
            *self.shared[:, None],
            *self.blocks.T,
            self.blocks[self.half],
            self.blocks[~self.half],
        ]
        return np.array([np.isin(np.arange(self.shared.size + self.blocks.size), axes) for axes in chosen])

    def keeps_groups_apart(self, changes: Floats) -> bool:
        """From the changes (search, 2, reading) that the last two `moves` make."""
        size, is_moved = np.abs(changes), np.array([self.half, ~self.half])[:, self.groups]
        return bool(((size * ~is_moved).max((1, 2)) <= 1e-9 * size.max((1, 2))).all())

    def sums(self, x: Floats) -> Floats:
        """From (..., colour, reading) to (..., axis): each axis's colour, summed over the readings that it moves."""
        total = np.empty((*x.shape[:-2], self.shared.size + self.blocks.size))
        total[..., self.shared] = x[..., : len(self.shared), :].sum(-1)
        total[..., self.blocks.T] = self._by_group(x[..., len(self.shared) :, :])
        return total

    def gram(self, jacobian: Floats) -> Floats:
        """J Jᵀ (search, axis, axis), from J (search, colour, reading)."""
        shared, blocks, size = self.shared, self.blocks, self.shared.size + self.blocks.size
        common, own = np.split(jacobian, [len(shared)], axis=1)
        total, rows = np.zeros((len(jacobian), size, size)), self._by_group(own[:, :, None] * jacobian[:, None])
        coupling, within = np.split(np.moveaxis(rows, -1, 1), [len(shared)], axis=-1)
        total[:, shared[:, None], shared] = common @ common.mT
        total[:, blocks[..., None], shared] = total[:, shared, blocks[..., None]] = coupling
        total[:, blocks[..., None], blocks[:, None]] = within
        return total

    def _by_group(self, x: Floats) -> Floats:
        lead, count = int(np.prod(x.shape[:-1])), len(self.blocks)
        bins = np.arange(lead)[:, None] * count + self.groups
        return (
            np.bincount(bins.ravel(), x.ravel(), lead * count).reshape(*x.shape[:-1], count).astype(float, copy=False)
        )
