"""Several tables, or several columns of one, as one long table."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from retrodict.errors import ProblemError, listing
from retrodict.tables.cells import TextColumn
from retrodict.tables.headers import ColumnQuery
from retrodict.tables.numbers import Numbers, NumberStyle, to_numbers
from retrodict.tables.table import MOST_NAMED_ROWS, Column, Reason, Table, check_rows


class Part(NamedTuple):
    table: Table
    label: str
    """What the last column holds in each of this part's rows."""
    place: str
    """Follows a row's number in messages."""
    columns: dict[int, int]
    """For each of the stack's other columns, its position in `table`."""


def _load(parts: Sequence[Part], last: int, position: int) -> Column:
    columns = [[p.label] * len(p.table) if position == last else p.table.load(p.columns[position]) for p in parts]
    if all(isinstance(column, np.ndarray) for column in columns):
        return np.concatenate(columns)  # type: ignore[arg-type]
    joined = TextColumn()
    for column in columns:
        joined.extend(Table.as_cells(column))
    return joined


def _convert(parts: Sequence[Part], last: int, style: NumberStyle, position: int) -> Numbers:
    """Each part keeps its own decimal mark."""
    if position == last:
        labels = TextColumn()
        labels.extend([part.label for part in parts])
        found, counts = to_numbers(labels, style), [len(part.table) for part in parts]
        return Numbers(np.repeat(found.values, counts), np.repeat(found.damaged, counts))
    each = [part.table.convert(part.columns[position]) for part in parts]
    values, damaged = np.concatenate([n.values for n in each]), np.concatenate([n.damaged for n in each])
    remarks = list(dict.fromkeys(remark for n in each for remark in n.remarks))
    return Numbers(values, damaged, remarks, max(n.caution for n in each))


class Stack(Table):
    """The last of the `headers` tells the parts apart. `remedy` says what to do if that must be a number and is not."""

    def __init__(
        self, query: ColumnQuery, headers: Sequence[str], parts: Sequence[Part], style: NumberStyle, remedy: str
    ) -> None:
        self.parts, self._remedy, self._last = parts, remedy, len(headers) - 1
        self._starts = np.cumsum([0, *(len(part.table) for part in parts)])
        check_rows(int(self._starts[-1]), query.label)
        rows = np.concatenate([part.table.rows for part in parts])
        self._inherited = self._remarks(np.arange(len(parts)))
        notes, cautions = self._inherited
        super().__init__(query, headers, rows, partial(_load, parts, self._last), notes, style, cautions)
        self.convert = cache(partial(_convert, parts, self._last, style))
        for part in parts:
            own = part.table.refuse_as_text
            self.refuse_as_text |= {ours: own[theirs] for ours, theirs in part.columns.items() if theirs in own}

    def take(self, which: ArrayLike) -> "Stack":
        """What was said of parts that are left out goes with them."""
        stack = super().take(which)
        stack._inherited = notes, cautions = self._remarks(np.unique(self._part_of(stack._kept)))
        earlier = {*self._inherited[0], *self._inherited[1]}
        stack.notes = [*notes, *cautions, *(note for note in self.notes if note not in earlier)]
        stack.cautions = [*cautions, *(caution for caution in self.cautions if caution not in earlier)]
        return stack

    def row_names(self) -> NDArray[Any]:
        if not 0 < len(self) <= MOST_NAMED_ROWS:
            return self.rows
        kept = np.arange(len(self)) if isinstance(self._kept, slice) else self._kept
        owners = self._part_of(kept)
        names = {part: self.parts[part].table.row_names() for part in np.unique(owners).tolist()}
        pairs = zip(owners.tolist(), (kept - self._starts[owners]).tolist(), strict=True)
        return np.array([f"{names[part][index]}{self.parts[part].place}" for part, index in pairs])

    def refuse_cell(self, position: int, index: int, reason: Reason, others: str) -> NoReturn:
        part = self.parts[number := int(self._part_of(index))]
        if position == self._last:
            raise ProblemError(
                f"In {self.label}, {self.all_headers[position]} is {part.label!r}, which cannot serve as a number or a "
                f"time. {self._remedy}"
            )
        part.table.refuse_cell(part.columns[position], index - int(self._starts[number]), reason, others)

    def _part_of(self, index: Any) -> Any:
        return np.searchsorted(self._starts, index, side="right") - 1

    def _remarks(self, present: NDArray[np.intp]) -> tuple[list[str], list[str]]:
        """The notes and the cautions of some parts, each with the files that it is about, unless that is all."""
        tables = list(dict.fromkeys(self.parts[i].table for i in present))
        about: dict[tuple[str, bool], list[str]] = {}
        for table in tables:
            for note in table.notes:
                about.setdefault((note, note in table.cautions), []).append(table.label)
        said: tuple[list[str], list[str]] = [], []
        for (note, is_caution), labels in about.items():
            said[is_caution].append(note if len(labels) == len(tables) else f"In {listing(labels, 3)}: {note}")
        return said[0][:20], said[1]
