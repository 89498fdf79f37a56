"""The rows of a long table, sorted into runs and conditions, and those of them that probes ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.arrays import Floats
from retrodict.likelihood.signature import Probe, distinct_points
from retrodict.models.table.rounding import match
from retrodict.numerics.rows import Columns, number_rows, take
from retrodict.problem.dataset import label_of


@dataclass(frozen=True, eq=False)
class LongTable:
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

    def of_runs(self, runs: np.ndarray) -> "LongTable":
        """Only those runs, in that order."""
        renumbered = np.full(self.num_runs, -1, np.int32)
        renumbered[runs] = np.arange(len(runs))
        kept = renumbered[self.run] >= 0
        values, outputs = take(self.values, runs), take(self.outputs, kept)
        return LongTable(values, self.conditions, renumbered[self.run[kept]], self.setting[kept], outputs)

    def codes(self, points: Columns, size: int) -> list[np.ndarray]:
        """A code for each setting, and one for each of `size` points, equal where they agree up to rounding."""
        num_settings, columns = int(self.setting.max(initial=-1)) + 1, []
        for name, column in self.conditions.items():
            levels, level = np.unique(column, return_inverse=True)
            tabled, wanted = match(levels, points[name])
            if len(np.unique(tabled)) < len(levels) and self._num_pairs(tabled[level]) < self._num_pairs(level):
                # Levels that one run holds side by side are not two spellings of one.
                tabled, wanted = match(levels, points[name], aliases=False)
            columns.append(np.concatenate([tabled[level], wanted]))
        return np.split(number_rows(columns, num_settings + size)[0], [num_settings])

    def _num_pairs(self, codes: np.ndarray) -> int:
        """How many distinct pairs of a run and a code there are, given a code for each setting."""
        return len(number_rows([self.run, codes[self.setting]], len(self.run))[1])


class TableQuery:
    """The rows that serve the distinct points of some probes. Points that differ only by rounding share a slot."""

    def __init__(self, rows: LongTable, probes: Sequence[Probe]) -> None:
        for probe in probes:
            if any(probe.orders):
                raise ProblemError(
                    f"{probe.place}: a table gives no derivatives of {probe.output}. Table the derivative as an output."
                )
        self.rows, self.probes = rows, probes
        self.points, self.positions = distinct_points(probes, list(rows.conditions))
        self.size = max(int(position.max(initial=-1)) for position in self.positions) + 1
        settings, wanted = rows.codes(self.points, self.size)
        slots, self._slot_of_point = np.unique(wanted, return_inverse=True)
        self._num_slots, self._used = len(slots), np.flatnonzero(np.isin(settings, slots)[rows.setting])
        self._run, self._slot = rows.run[self._used], np.searchsorted(slots, settings)[rows.setting[self._used]]

    def absent(self) -> np.ndarray:
        """The points that no run has."""
        return np.flatnonzero(np.bincount(self._slot, minlength=self._num_slots)[self._slot_of_point] == 0)

    def complete_runs(self) -> np.ndarray:
        """Those that have a row, be it empty, for every point."""
        pairs = np.unique(self._run.astype(np.int64) * self._num_slots + self._slot)
        counts = np.bincount(pairs // max(self._num_slots, 1), minlength=self.rows.num_runs)
        return np.flatnonzero(counts == self._num_slots)

    def pivot(self, column: Floats, runs: np.ndarray) -> Floats:
        """(run, point) from a column of the table, NaN where it has no number."""
        position = np.full(self.rows.num_runs, -1)
        position[runs] = np.arange(len(runs))
        which, numbers = position[self._run], column[self._used]
        kept = (which >= 0) & np.isfinite(numbers)
        dense = np.full((len(runs), self._num_slots), np.nan)
        dense[which[kept], self._slot[kept]] = numbers[kept]
        return dense[:, self._slot_of_point]

    def gather(self, runs: np.ndarray, columns: Sequence[str] | None = None) -> list[Floats]:
        """(run, point) for each probe: of its output, or of another column."""
        columns = columns or [probe.output for probe in self.probes]
        dense = {name: self.pivot(self.rows.outputs[name], runs) for name in dict.fromkeys(columns)}
        return [dense[name][:, position] for name, position in zip(columns, self.positions, strict=True)]

    def describe(self, point: int) -> str:
        """Who asks for a point, and its conditions."""
        probe, position = next(pair for pair in zip(self.probes, self.positions, strict=True) if point in pair[1])
        conditions = ", ".join(f"{name} = {label_of(column[point])}" for name, column in self.points.items())
        return f"{conditions} ({probe.locate(int(np.argmax(position == point)))})"

    def split(self, outputs: Floats) -> list[Floats]:
        return np.split(outputs, np.cumsum([probe.size for probe in self.probes])[:-1], axis=1)

    def check(self) -> None:
        if not self.rows.num_runs:
            raise ProblemError(
                "The table holds no runs yet. `retrodict fit` writes next_runs.csv with the first to make."
            )
        if len(absent := self.absent()):
            raise ProblemError(
                f"The table has no runs at {self.describe(absent[0])}, and conditions are never interpolated. "
                "Use conditions that it holds, or add runs at these and fit again."
            )


def uncertainty_of(output: str) -> str:
    return f"{output}_uncertainty"
