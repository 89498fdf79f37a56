"""A table whose columns are converted when they are asked for."""

import datetime as dt
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import cache, lru_cache, partial
from itertools import islice
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from retrodict.errors import ProblemError
from retrodict.tables.cells import LONG_INTEGER, UNKNOWN, TextColumn, as_label, is_missing
from retrodict.tables.headers import ColumnQuery, Key, spelling
from retrodict.tables.numbers import Numbers, NumberStyle, fault, to_numbers
from retrodict.tables.times import UnreadableTime, elapsed

MAX_ROWS = 20_000_000
MOST_NAMED_ROWS = 200_000  # A name takes ten times the memory of a number.
_MAX_LABEL_CHARACTERS = 2.5e8  # 1 GB, as NumPy pads each label to the longest.

Column = TextColumn | NDArray[np.float64]
Reason = Callable[[str], str]  # What is wrong with a cell.


def check_rows(num_rows: int, label: str) -> None:
    if num_rows > MAX_ROWS:
        raise ProblemError(f"{label} has {num_rows:,} rows, over the limit of {MAX_ROWS:,}. Average or thin the rows.")


def _convert(load: Callable[[int], Column], style: NumberStyle, position: int) -> Numbers:
    column = load(position)
    if isinstance(column, TextColumn):
        return to_numbers(column, style)
    return Numbers(column, np.zeros(len(column), dtype=bool))


def _as_objects(load: Callable[[int], Column], position: int) -> NDArray[Any]:
    return np.array(list(load(position)), dtype=object)


class Table:
    """Named columns of equal length.

    `rows` are the row numbers that the user sees in the file, and `notes` say what was read and how.
    Converting a column may add a note. `cautions` are the notes that a user should see without asking.
    `load` and `convert` give all the cells, or all the numbers, at a position counted from 0.
    """

    is_sheet = False

    def __init__(
        self,
        query: ColumnQuery,
        headers: Sequence[str],
        rows: NDArray[np.int64],
        load: Callable[[int], Column],
        notes: Sequence[str],
        style: NumberStyle | None = None,
        cautions: Sequence[str] = (),
    ) -> None:
        self.label, self.rows = query.label, rows
        self.notes, self.cautions = [*notes, *cautions], list(cautions)
        self.headers = [header for header in headers if header]
        self.refuse_as_text: dict[int, str] = {}  # By position, why a column may not serve as labels.
        self.all_headers, self.style = list(headers), style or NumberStyle()
        self._query, self._file_rows = query, rows
        self._kept: NDArray[np.intp] | slice = slice(None)
        self.load = cache(load)
        self.convert = cache(partial(_convert, self.load, self.style))
        self._objects = lru_cache(4)(partial(_as_objects, self.load))
        query.locate(headers)
        for name in query.wanted:
            self.position(name)

    def __len__(self) -> int:
        return len(self.rows)

    def has(self, name: Key) -> bool:
        return bool(self._query.positions(name, self.all_headers))

    def wanted_positions(self) -> list[int]:
        return list(map(self.position, self._query.wanted))

    def row_names(self) -> NDArray[Any]:
        """What messages call each row."""
        return self.rows

    def take(self, which: ArrayLike) -> Self:
        """The rows chosen by a mask or by indices. Notes that they give rise to are theirs alone."""
        chosen = np.flatnonzero(which) if np.asarray(which).dtype == bool else np.asarray(which, np.intp)
        table = copy(self)
        table.rows, table.notes, table.cautions = self.rows[chosen], list(self.notes), list(self.cautions)
        table._kept = chosen if isinstance(self._kept, slice) else self._kept[chosen]
        return table

    @staticmethod
    def as_cells(column: Iterable[str] | NDArray[np.float64]) -> list[str]:
        if isinstance(column, np.ndarray):
            return [repr(value).removesuffix(".0") for value in column.tolist()]
        return list(column)

    def numbers(self, name: Key, *, finite: bool = True) -> NDArray[np.float64]:
        """A column as floats, NaN where a cell is missing. Infinities are refused unless `finite` is false."""
        numbers = self.convert(self.position(name))
        values, damaged = numbers.values[self._kept], numbers.damaged[self._kept]
        if damaged.any():
            self._refuse(name, int(damaged.argmax()), fault, int(damaged.sum()))
        if finite and (infinite := np.isinf(values)).any():
            reason = "is infinite. Correct it, or empty the cell if the reading is missing"
            self._refuse(name, int(infinite.argmax()), lambda _: reason, int(infinite.sum()))
        for remark in numbers.remarks:
            self.note(f"Column {name!r} {remark}.")
        if numbers.caution:
            self.note(f"Column {name!r} {numbers.caution}.", True)
        return values.copy()

    def labels(self, name: Key) -> NDArray[Any]:
        """A column as floats if every cell that is present is a number, else as text with "" where missing."""
        numbers = self.convert(self.position(name))
        if not numbers.damaged[self._kept].any() and not self._holds_labels(name, numbers):
            return self.numbers(name, finite=False)
        return self.texts(name)

    def groups(self, name: Key) -> NDArray[Any]:
        """As `labels`, but as text wherever numbers would merge labels, such as 1.1 and 1.10, or long serials."""
        labels = self.labels(name)
        if labels.dtype.kind == "U":
            return labels
        numbers, texts = np.unique(labels[~np.isnan(labels)]), self.texts(name)
        if len(np.unique(texts[~np.isnan(labels)])) > len(numbers):
            self.note(f"Column {name!r} spells one number in several ways, which count as different labels.", True)
            return texts
        return texts if np.any(np.abs(numbers) >= LONG_INTEGER) else labels

    def texts(self, name: Key) -> NDArray[Any]:
        """A column as it is written, with "" where missing."""
        if reason := self.refuse_as_text.get(self.position(name)):
            raise ProblemError(reason)
        cells = self._cells(name)
        label = {cell: as_label(cell) for cell in dict.fromkeys(cells)}
        if max(map(len, label), default=0) * len(cells) > _MAX_LABEL_CHARACTERS:
            raise ProblemError(f"Column {name!r} of {self.label} holds text too long for labels. Use short names.")
        for text in filter(is_missing, filter(None, label.values())):
            self.note(f"Column {name!r} holds {text!r}, which counts as a label; a missing one is left empty.", True)
        first_like: dict[str, str] = {}
        for text in label.values():
            if (like := first_like.setdefault(spelling(text).casefold().rstrip("."), text)) != text:
                self.note(f"Column {name!r} holds both {like!r} and {text!r}, which count as different labels.", True)
                break
        return np.array([label[cell] for cell in cells], dtype=str)

    def times(
        self,
        name: Key,
        *,
        since: dt.date | dt.time | str | None = None,
        unit: str = "day",
        format: str | None = None,
    ) -> NDArray[np.float64]:
        """Dates, clock times or durations as the time in `unit` after `since`, by default after the first of them."""
        cells = self._cells(name)
        try:
            values, remark, doubt = elapsed(cells, since, unit, format)
        except UnreadableTime as error:
            cell, reason = error.args
            self._refuse(name, cells.index(cell), lambda _: reason)
        except ProblemError as error:
            raise ProblemError(f"Column {name!r} of {self.label}: {error}") from None
        self.note(f"Column {name!r} {remark}.")
        if doubt:
            self.note(f"Column {name!r} {doubt}.", True)
        return values

    def note(self, note: str, caution: bool = False) -> None:
        if note not in self.notes:
            self.notes.append(note)
            if caution:
                self.cautions.append(note)

    def _holds_labels(self, name: Key, numbers: Numbers) -> bool:
        """Whether cells that could pass for numbers are better read as text: truth values, or no number at all."""
        column = self.load(self.position(name))
        if not isinstance(column, TextColumn):
            return False
        if np.isnan(numbers.values).all():
            return any(map(as_label, column))
        first = next((cell for cell in column if not is_missing(cell)), "0")
        return first.lower() in ("true", "false")

    def position(self, name: Key) -> int:
        position = self._query.position(name, self.all_headers)
        if isinstance(name, str) and spelling(self.all_headers[position]) != spelling(name):
            self.note(f"Column {self.all_headers[position]!r} serves as {name!r}, which differs only in case.", True)
        return position

    def _cells(self, name: Key) -> list[str]:
        column = self.load(self.position(name))
        if not isinstance(column, TextColumn):
            return self.as_cells(column[self._kept])
        cells = self._objects(self.position(name))[self._kept].tolist()
        # Other columns are only ever copied, as into a simulated table.
        if name in self._query.wanted and (unknown := UNKNOWN.keys() & cells):
            self._refuse(name, min(map(cells.index, unknown)), fault)
        return cells

    def _refuse(self, name: Key, index: int, reason: Reason, count: int = 1) -> NoReturn:
        original = index if isinstance(self._kept, slice) else int(self._kept[index])
        others = f" The column has {count:,} such cells." if count > 1 else ""
        self.refuse_cell(self.position(name), original, reason, others)

    def refuse_cell(self, position: int, index: int, reason: Reason, others: str) -> NoReturn:
        """`index` counts all the rows, whichever are taken."""
        cell = str(next(islice(self.load(position), index, None)))
        raise ProblemError(
            f"{self.label}, row {self._file_rows[index]}, column {self.all_headers[position] or position + 1!r}: "
            f"{'the cell' if cell in UNKNOWN else repr(cell[:60])} {reason(cell)}.{others}"
        ) from None
