"""Measured inputs as functions of their coordinates."""

import itertools
from collections.abc import Sequence

import numpy as np

from retrodict.errors import ProblemError, listing
from retrodict.language.arrays import Array, Namespace
from retrodict.language.functions import is_text
from retrodict.problem.dataset import Dataset, as_text, is_missing, label_of
from retrodict.problem.problem import Input
from retrodict.problem.settings import as_tuple


class Series:
    """Linear or stepwise between readings, and level beyond the first and last. Replicates are averaged.

    Over several columns the readings must fill a grid. A column of text picks one of several series, which then
    need not share their other coordinates.
    """

    def __init__(self, name: str, stated: Input, dataset: Dataset) -> None:
        self.name, self.over, self.step = name, as_tuple(stated.over), stated.interpolate == "step"
        present = ~np.any([is_missing(column) for column in dataset.columns.values()], axis=0)
        if not present.any():
            raise ProblemError(f"{dataset.label} has no complete row. Fill in {stated.value}.")
        found = [np.unique(dataset.columns[column][present], return_inverse=True) for column in self.over]
        self.knots: list[np.ndarray] = [knots for knots, _ in found]
        """The distinct values along each of `over`; the slope or the level jumps there."""
        shape = tuple(len(knots) for knots in self.knots)
        if np.prod(shape, dtype=float) > max(1e6, 100 * present.sum()):
            raise self._not_a_grid(dataset)
        cells = np.ravel_multi_index([index for _, index in found], shape)
        sums, counts = (np.bincount(cells, w, np.prod(shape)) for w in (dataset.columns[stated.value][present], None))
        self.table = np.where(counts, sums / np.maximum(counts, 1), np.nan).reshape(shape)
        if not counts.all():
            self._fill_gaps(dataset)

    def _fill_gaps(self, dataset: Dataset) -> None:
        """Complete each line along the axis with most knots, as the interpolation along it would."""
        axis = int(np.argmax([0 if is_text(knots) else len(knots) for knots in self.knots]))
        knots, lines = self.knots[axis], np.moveaxis(self.table, axis, -1)
        for index in np.ndindex(lines.shape[:-1]):
            known = ~np.isnan(line := lines[index])
            if is_text(knots) or known.sum() < (1 if self.step else 2):
                raise self._not_a_grid(dataset)
            held = line[known][np.maximum(np.cumsum(known) - 1, 0)]
            line[:] = held if self.step else np.interp(knots, knots[known], line[known])

    def _not_a_grid(self, dataset: Dataset) -> ProblemError:
        return ProblemError(
            f"The rows of {dataset.label} are scattered over {', '.join(self.over)}, not on a grid. "
            "Grid them first, or make the input an unknown field and these rows [[data]] about it."
        )

    def __call__(self, args: Sequence[Array], orders: Sequence[int], xp: Namespace) -> Array:
        total: Array = 0.0
        sides = [self._neighbours(*along, xp) for along in zip(self.knots, args, orders, strict=True)]
        table = xp.asarray(self.table)
        for corner in itertools.product(*sides):
            term = table[tuple(index for index, _ in corner)]
            for _, weight in corner:
                term = term * weight
            total = total + term
        return total

    def _neighbours(self, knots: np.ndarray, x: Array, order: int, xp: Namespace) -> list[tuple[Array, Array]]:
        if is_text(knots):
            return [(find_labels(knots, x, self.name), 1.0)]
        left = xp.searchsorted(knots, x, side="right") - 1
        if self.step or len(knots) == 1 or order > 1:
            return [(xp.maximum(left, 0), float(order == 0))]
        left, knots = xp.clip(left, 0, len(knots) - 2), xp.asarray(knots)
        gap = knots[left + 1] - knots[left]
        share = (x - knots[left]) / gap
        if order:
            slope = ((share >= 0) & (share <= 1)) / gap
            return [(left, -slope), (left + 1, slope)]
        return [(left, 1 - xp.clip(share, 0, 1)), (left + 1, xp.clip(share, 0, 1))]


def find_labels(known: np.ndarray, asked: Array, owner: str) -> np.ndarray:
    """The position of each asked label among the sorted known ones."""
    asked = np.asarray(asked)
    if is_text(known) != is_text(asked):
        known, asked = as_text(known), as_text(asked.ravel()).reshape(asked.shape)
    order = np.argsort(known)
    index = order[np.minimum(np.searchsorted(known, asked, sorter=order), len(known) - 1)]
    if (unknown := np.ravel(known[index] != asked)).any():
        label = label_of(asked.ravel()[unknown][0])
        raise ProblemError(f"{owner} has no value for {label!r}. Use one of {listing(map(label_of, known))}.")
    return index
