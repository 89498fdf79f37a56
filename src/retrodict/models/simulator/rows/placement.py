"""For a model whose rows depend on each other: the table in which each row of the data, or of a question, lies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from retrodict.errors import ProblemError, listing
from retrodict.language.functions import is_text
from retrodict.models.simulator.rows.input_points import InputPoints
from retrodict.models.simulator.rows.trials import ROUGH, TrialRuns
from retrodict.models.simulator.sequence import (
    EVENNESS,
    axis_of,
    distinct,
    embeddings,
    first_matches,
    is_even,
    is_same,
    is_time,
    snapped,
    sorted_by_time,
)
from retrodict.numerics.rows import Columns, joined, size_of, take

MAX_STEP_GROWTH = 2
"""Rows continue an uneven series if no step is longer than this many of its longest."""
CLOCK = ":clock"
"""The name of a column that places rows, and that the model does not get."""
_DEPENDS = "The model's output at one row depends on the other rows"


@dataclass(frozen=True, eq=False)
class RowSource:
    """Rows that need outputs: a table of the data, or points that are asked for."""

    place: str
    table: Columns
    ids: np.ndarray
    """A number for each row, which no row of another source has."""
    is_read: np.ndarray
    """Which rows have a reading."""
    is_wanted: bool = True
    """If not, it serves only to place others."""
    gap: str = ""
    """What the first row lacked that had to be left out."""
    around: Columns | None = None
    """The table with the rows that `where` leaves out."""
    within: np.ndarray | None = None
    """Where the table's rows lie in `around`."""
    is_update: bool = False
    is_asked: bool = False
    clock: np.ndarray | None = None
    """A column that rises along the rows, though the model does not take it."""

    @property
    def is_data(self) -> bool:
        """Whether it is a block of the first fit."""
        return not self.is_asked and not self.is_update

    def part(self, rows: np.ndarray, rows_around: np.ndarray) -> "RowSource":
        part = replace(self, table=take(self.table, rows), ids=self.ids[rows], is_read=self.is_read[rows])
        if self.around is None or self.within is None or len(rows_around) == len(rows):
            return replace(part, around=None, within=None)
        within = np.searchsorted(rows_around, self.within[rows])
        return replace(part, around=take(self.around, rows_around), within=within)


class Placement:
    """`places` gives for each source the number of its table among `tables`, and its rows there.

    Unless `is_cautious`, the user has said which rows are meant, and they are taken as they stand.
    """

    def __init__(self, trials: TrialRuns, inputs: InputPoints, is_cautious: bool, sources: Sequence[RowSource]) -> None:
        self.trials, self.inputs, self.is_cautious = trials, inputs, is_cautious
        self.tables: list[Columns] = []
        self.places: dict[RowSource, tuple[int, np.ndarray]] = {}
        num_fitted = 0
        for source in _in_placing_order(sources):
            self.places[source] = self._place(source, range(num_fitted))
            num_fitted = num_fitted if source.is_asked else len(self.tables)
        if is_cautious:
            for source in sources:
                self._check_filter(source)

    def _place(self, source: RowSource, known: range) -> tuple[int, np.ndarray]:
        """`known` are the tables of the data so far."""
        is_widened = source.around is not None and not self.is_cautious
        hosts = range(0) if is_widened or (known and self._is_path(source, self.tables[known[-1]])) else known
        if found := self._among(source, hosts):
            return found
        for number in reversed(hosts):
            if (index := self._extend(number, source)) is not None:
                return number, index
        table, index = self._own_table(source)
        if known and not source.is_data and not any(self._starts_like(table, self.tables[i], source) for i in known):
            raise _no_place(source, self.tables[known[-1]])
        if source.is_data and self.is_cautious and any(_lies_amid(table, self.tables[number]) for number in hosts):
            raise ProblemError(
                f"{source.place}: {_DEPENDS}, and these rows lie between those of another block. Put them in one "
                'table, with the missing readings left empty, or if they are a series of their own add rows = "kept".'
            )
        for number, other in enumerate(self.tables):
            if is_same(other, table):
                return number, index
        self.tables.append(table)
        return len(self.tables) - 1, index

    def _is_path(self, source: RowSource, fitted: Columns) -> bool:
        """Whether rows that turn back along an axis, as a load does and time does not, differ for that reason."""
        if not (found := axis_of(fitted)) or is_time(found[0]) or not source.is_asked:
            return False
        table, trials = source.table, self.trials
        if not (np.diff(table[found[0]]) * found[1] < 0).any() or not trials.is_grid_independent(fitted):
            return False
        path = joined([take(fitted, [0]), table])
        order = np.append(0, 1 + np.argsort(table[found[0]] * found[1], kind="stable"))
        every = np.arange(len(order))
        return trials.works(path) and not trials.agree(take(path, order), every, path, order, ROUGH)

    def _among(self, source: RowSource, known: range) -> tuple[int, np.ndarray] | None:
        """Where the source's rows are rows of a table. A block of data that has no axis is a series of its own."""
        candidates = [number for number in known if not source.is_data or axis_of(self.tables[number])]
        found = [(number, index) for number in candidates for index in embeddings(self.tables[number], source.table)]
        if whole := [pair for pair in found if is_same(self.tables[pair[0]], source.table)]:
            return whole[0]
        for number, index in found[1:]:
            if not self.trials.agree(self.tables[found[0][0]], found[0][1], self.tables[number], index):
                if source.is_data:
                    return None
                raise ProblemError(
                    f"{source.place}: these rows occur at several places in the data. {_DEPENDS}, so it is not clear "
                    "which are meant. Give the table from its first row on."
                )
        return found[0] if found else None

    def _extend(self, number: int, source: RowSource) -> np.ndarray | None:
        """Add the source's rows to a table, along its axis, if they belong to that series and leave it as it is."""
        table, trials = self.tables[number], self.trials
        if not (found := axis_of(table)) or (np.diff(table[found[0]]) * found[1] < 0).any():
            return None
        axis, way = found
        new = distinct(take(source.table, first_matches(table, source.table) < 0))
        constant, places = _constant_columns(table), snapped(new[axis], table[axis])
        if not len(places) or np.isin(places, table[axis]).any() or len(np.unique(places)) < len(places):
            return None
        # A setting that the table holds constant may change only in a continuation, and a label never.
        continues = _continues(table[axis] * way, places * way)
        if _varies(table, new, [name for name in constant if is_text(table[name]) or not continues]):
            return None
        both = joined([table, new])
        order = np.argsort(both[axis] * way, kind="stable")
        merged, moved = take(both, order), np.argsort(order)[: size_of(table)]
        # More data may change the old rows, as where outputs are normalised. A question may not.
        is_more_data = continues and not source.is_asked
        if not (is_more_data or (trials.works(merged) and trials.agree(table, np.arange(len(moved)), merged, moved))):
            return None
        beyond = (places * way)[places * way > table[axis][-1] * way]
        if len(beyond) and not _continues(table[axis] * way, beyond) and not trials.is_grid_independent(table):
            return None
        self.tables[number] = merged
        self.places |= {other: (number, moved[rows]) for other, (owner, rows) in self.places.items() if owner == number}
        return first_matches(merged, source.table)

    def _starts_like(self, table: Columns, fitted: Columns, source: RowSource) -> bool:
        """Whether a table can stand by itself as another series of the fitted kind."""
        if not (found := axis_of(fitted)):
            # Nothing tells an update of the old series from a new one.
            return not source.is_update and self.trials.is_causal(fitted)
        axis, way = found
        old, new = fitted[axis] * way, snapped(table[axis], fitted[axis]) * way
        starts = old[np.append(True, np.diff(old) < 0)]
        if not np.isin(new[np.append(True, (np.diff(new) < 0) & is_time(axis))], starts).all():
            return False
        steps, more = np.diff(old)[np.diff(old) > 0], np.diff(new)[np.diff(new) > 0]
        more = more if is_time(axis) else np.abs(np.diff(new))
        if np.array_equal(new, old[: len(new)]) or is_even(np.append(steps, more)):
            return True
        if self.trials.is_grid_independent(fitted):
            return True
        # The fitted series on another grid would differ from the fit by the error of its steps.
        others = [name for name in fitted if name != axis]
        is_other = _varies(fitted, table, others) and first_matches(fitted, table).min() < 0
        is_fine = more.max(initial=0) <= (1 + EVENNESS) * steps.max()
        return is_other and (is_fine or source.is_update) and self.trials.uses_step_size(fitted, axis)

    def _own_table(self, source: RowSource) -> tuple[Columns, np.ndarray]:
        """The source's whole table, and where its rows lie in that."""
        table, index, trials = source.table, np.arange(size_of(source.table)), self.trials
        if source.around is not None and source.within is not None and not self.is_cautious:
            table, index = source.around, source.within
        table, index = self._with_inputs(source, table, index)
        if self.is_cautious:
            table, index = self._without_replicates(source, table, index)
        if source.gap and not trials.is_grid_independent(table):
            raise ProblemError(
                f"{source.place}: {source.gap}. {_DEPENDS}, so that row cannot be left out. Fill it in, with 0 "
                "if there was none, or remove the row."
            )
        return table, index

    def _with_inputs(self, source: RowSource, table: Columns, index: np.ndarray) -> tuple[Columns, np.ndarray]:
        full, axis = self.inputs.added_to(table), str(self.inputs.axis)
        if full is table or (full is None and self.trials.is_grid_independent(table)):
            return table, index
        place = f"{source.place}: the input {listing(self.inputs.names)} has points between these rows"
        if full is None:
            raise ProblemError(
                f"{place}. {_DEPENDS}, but its other columns are not known there. Make those inputs too, or give "
                "the table a row for each point, with the readings left empty."
            )
        found = first_matches(full, take(table, index))
        steps = np.diff(full[axis][: found.max() + 1])
        steps = steps[steps * np.median(steps) > 0] if len(steps) else steps
        was_even = is_even(np.diff(self.inputs.points)) or is_even(np.diff(np.unique(table[axis])))
        if was_even and not is_even(steps) and not self.trials.uses_step_size(full, axis):
            raise ProblemError(
                f"{place}. Together they are unevenly spaced, and the model takes one step for each row. Give the "
                f"input a point at each reading, all evenly spaced, or have the model take its steps from {axis}."
            )
        return full, found

    def _without_replicates(self, source: RowSource, table: Columns, index: np.ndarray) -> tuple[Columns, np.ndarray]:
        """Rows that repeat are part of the series, as for days without rain, unless they repeat its axis too."""
        trials, own = self.trials, take(table, index)
        if not trials.works(table, index[source.is_read]):
            # Many solvers refuse a time that repeats or goes back, and some models a row that nobody measured.
            for fewer in (distinct(table), sorted_by_time(distinct(table)), distinct(take(own, source.is_read))):
                found = np.maximum(first_matches(fewer, own), 0)
                if trials.works(fewer, found[source.is_read]):
                    return fewer, found
            return table, index
        once = distinct(table)
        if size_of(once) == size_of(table) or not (axis := _replicated_axis(table, once)):
            return table, index
        if source.is_asked and not is_time(axis):
            return table, index
        found = first_matches(once, own)
        if is_time(axis) and (np.diff(table[axis]) < 0).any():
            return once, found
        if trials.agree(table, index, once, found):
            return table, index
        raise ProblemError(
            f"{source.place}: some rows repeat the same {axis}. {_DEPENDS}, so it matters whether they are replicates. "
            'If they are, add rows = "distinct" to [model]; if each is a further step, add rows = "kept".'
        )

    def _check_filter(self, source: RowSource) -> None:
        if source.around is None or source.within is None:
            return
        owner, index = self.places[source]
        wide, within = self._without_replicates(source, *self._with_inputs(source, source.around, source.within))
        if self.trials.works(wide, within) and not self.trials.agree(self.tables[owner], index, wide, within, ROUGH):
            raise ProblemError(
                f"{source.place}: {_DEPENDS}, and `where` leaves some out. If only their "
                'readings are to go, add rows = "all" to [model]. If the model is not to see them, add rows = "kept".'
            )


def _in_placing_order(sources: Sequence[RowSource]) -> list[RowSource]:
    """Blocks of data by where they start, the fuller first, so that their order in the file does not matter."""
    blocks = [source for source in sources if source.is_data]
    if axis := axis_of(max((block.table for block in blocks), key=size_of, default={})):
        blocks.sort(key=lambda block: (np.min(block.table[axis[0]] * axis[1]), -size_of(block.table)))
    return blocks + [source for source in sources if not source.is_data]


def _continues(old: np.ndarray, new: np.ndarray) -> bool:
    """Whether the new places follow the old ones, which rise, with steps like theirs."""
    steps, more = np.diff(np.unique(old)), np.diff(np.sort(new), prepend=old[-1])
    if more[0] <= 0:
        return False
    return is_even(np.append(steps, more)) if is_even(steps) else bool(more.max() <= MAX_STEP_GROWTH * steps.max())


def _lies_amid(table: Columns, other: Columns) -> bool:
    """Whether it starts part of the way through the other, with nothing to mark it as another series."""
    if not (found := axis_of(other)):
        return False
    axis = found[0]
    is_within = other[axis].min() < table[axis][0] < other[axis].max()
    shared = take(table, np.isin(snapped(table[axis], other[axis]), other[axis]))
    conflicts = len(shared[axis]) and first_matches(other, shared).min() < 0
    return bool(is_within and not conflicts and not _varies(other, table, _constant_columns(other)))


def _constant_columns(table: Columns) -> list[str]:
    return [name for name, column in table.items() if (column == column[0]).all()]


def _varies(table: Columns, other: Columns, names: Sequence[str]) -> bool:
    """Whether the other table holds a value that the table does not."""
    return any(not np.isin(snapped(other[name], table[name]), table[name]).all() for name in names)


def _replicated_axis(table: Columns, once: Columns) -> str | None:
    """The column along which the table is one series measured several times, if it looks like that."""
    for name in [name for name, column in once.items() if not is_text(column) and (np.diff(column) > 0).all()]:
        steps = np.diff(table[name])
        if is_time(name) or (size_of(once) > 2 and steps.all() and not ((steps[1:] < 0) & (steps[:-1] < 0)).any()):
            return name
    return None


def _no_place(source: RowSource, fitted: Columns) -> ProblemError:
    if not (found := axis_of(fitted)):
        return ProblemError(
            f"{source.place}: {_DEPENDS}, and nothing shows whether the new rows continue the old ones. Add them to "
            "the data's file, with or without readings, or as another [[data]] block, and fit again."
        )
    axis, places = found[0].replace(CLOCK, "the data's first column"), fitted[found[0]]
    return ProblemError(
        f"{source.place}: {_DEPENDS}, and these rows do not fit into the data's table. Give "
        f"rows of that table, rows that continue it from {axis} = {places[-1]:g} with the same steps, or a whole "
        f"table that starts like it at {axis} = {places[0]:g}."
    )
