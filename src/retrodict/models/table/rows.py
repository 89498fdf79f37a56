"""The rows of a long table, sorted into runs and conditions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.table.rounding import match
from retrodict.numerics.rows import Columns, number_rows


@dataclass(frozen=True, eq=False)
class Rows:
    values: Mapping[str, Floats]
    """Each parameter, (run,)."""
    conditions: Columns
    """Each condition, (setting,): the distinct combinations."""
    run: np.ndarray
    setting: np.ndarray
    """(row,), as is `run`."""
    outputs: Mapping[str, Floats]
    """(row,), NaN where a run failed. An output's uncertainty is under `uncertainty_of` its name."""

    @property
    def num_runs(self) -> int:
        return max(map(len, self.values.values()), default=0)

    def of_runs(self, runs: np.ndarray) -> "Rows":
        """Only those runs, in that order."""
        renumbered = np.full(self.num_runs, -1, np.int32)
        renumbered[runs] = np.arange(len(runs))
        kept = renumbered[self.run] >= 0
        return replace(
            self,
            values={name: column[runs] for name, column in self.values.items()},
            run=renumbered[self.run[kept]],
            setting=self.setting[kept],
            outputs={name: column[kept] for name, column in self.outputs.items()},
        )

    def lookup(self, points: Columns, size: int) -> "Lookup":
        """Where the rows for `size` distinct points lie."""
        num_settings = int(self.setting.max(initial=-1)) + 1
        columns = []
        for name, column in self.conditions.items():
            levels, level = np.unique(column, return_inverse=True)
            tabled, wanted = match(levels, points[name])
            if len(np.unique(tabled)) < len(levels) and self._num_pairs(tabled[level]) < self._num_pairs(level):
                # Levels that one run holds side by side are not two spellings of one.
                tabled, wanted = match(levels, points[name], aliases=False)
            columns.append(np.concatenate([tabled[level], wanted]))
        codes = number_rows(columns, num_settings + size)[0]
        distinct, place = np.unique(codes[num_settings:], return_inverse=True)
        slots = np.full(len(codes), -1)
        slots[distinct] = np.arange(len(distinct))
        slot = slots[codes[:num_settings]][self.setting]
        rows = np.flatnonzero(slot >= 0)
        return Lookup(self, rows, slot[rows], place)

    def _num_pairs(self, codes: np.ndarray) -> int:
        """How many distinct pairs of a run and a code there are, given a code for each setting."""
        return len(number_rows([self.run, codes[self.setting]], len(self.run))[1])


@dataclass(frozen=True, eq=False)
class Lookup:
    """The rows that serve some points. Points that differ only by rounding share a slot."""

    table: Rows
    rows: np.ndarray
    slot: np.ndarray
    """(row,)"""
    place: np.ndarray
    """(point,): the slot of each."""

    @property
    def num_slots(self) -> int:
        return int(self.place.max(initial=-1)) + 1

    def absent(self) -> np.ndarray:
        """The points that no run has."""
        return np.flatnonzero(np.bincount(self.slot, minlength=self.num_slots)[self.place] == 0)

    def complete(self) -> np.ndarray:
        """The runs that have a row, be it empty, for every point."""
        pairs = np.unique(self.table.run[self.rows].astype(np.int64) * self.num_slots + self.slot)
        counts = np.bincount(pairs // max(self.num_slots, 1), minlength=self.table.num_runs)
        return np.flatnonzero(counts == self.num_slots)

    def gather(self, column: Floats, runs: np.ndarray) -> Floats:
        """(run, point) from a column of the table, NaN where it has no number."""
        position = np.full(self.table.num_runs, -1)
        position[runs] = np.arange(len(runs))
        which, numbers = position[self.table.run[self.rows]], column[self.rows]
        used = (which >= 0) & np.isfinite(numbers)
        dense = np.full((len(runs), self.num_slots), np.nan)
        dense[which[used], self.slot[used]] = numbers[used]
        return dense[:, self.place]


def uncertainty_of(output: str) -> str:
    return f"{output}_uncertainty"
