"""A table whose columns are converted when they are asked for."""

import datetime as dt
from collections.abc import Callable, Sequence
from copy import copy
from functools import cache, partial
from itertools import islice
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from retrodict.errors import ProblemError
from retrodict.tables.cells import LONG_INTEGER, UNKNOWN, TextColumn, as_label, is_missing
from retrodict.tables.headers import ColumnQuery, spelling
from retrodict.tables.numbers import Numbers, NumberStyle, fault, to_numbers
from retrodict.tables.times import UnreadableTime, elapsed

MAX_ROWS = 20_000_000
_MAX_LABEL_CHARACTERS = 2.5e8  # 1 GB, as NumPy pads each label to the longest.

Column = TextColumn | NDArray[np.float64]


def check_rows(num_rows: int, label: str) -> None:
    if num_rows > MAX_ROWS:
        raise ProblemError(f"{label} has {num_rows:,} rows, over the limit of {MAX_ROWS:,}. Average or thin the rows.")


def _convert(load: Callable[[int], Column], style: NumberStyle, position: int) -> Numbers:
    column = load(position)
    if isinstance(column, TextColumn):
        return to_numbers(column, style)
    return Numbers(column, np.zeros(len(column), dtype=bool))


class Table:
    """Named columns of equal length.

    `rows` are the row numbers that the user sees in the file, and `notes` say what was read and how.
    Converting a column may add a note. `cautions` are the notes that a user should see without asking.
    """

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
        self._query, self._headers = query, list(headers)
        self._kept: NDArray[np.intp] | slice = slice(None)
        self._load = cache(load)
        self._convert = cache(partial(_convert, self._load, style or NumberStyle()))
        query.locate(headers)
        for name in query.wanted:
            self._position(name)

    def __len__(self) -> int:
        return len(self.rows)

    def has(self, name: str) -> bool:
        return bool(self._query.positions(name, self._headers))

    def take(self, which: ArrayLike) -> "Table":
        """The rows chosen by a mask or by indices."""
        chosen = np.arange(len(self))[np.asarray(which) if np.size(which) else slice(0)]
        table = copy(self)
        table.rows = self.rows[chosen]
        table._kept = chosen if isinstance(self._kept, slice) else self._kept[chosen]
        return table

    def numbers(self, name: str, *, finite: bool = True) -> NDArray[np.float64]:
        """A column as floats, NaN where a cell is missing. Infinities are refused unless `finite` is false."""
        numbers = self._convert(self._position(name))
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

    def labels(self, name: str) -> NDArray[Any]:
        """A column as floats if every cell that is present is a number, else as text with "" where missing."""
        numbers = self._convert(self._position(name))
        if not numbers.damaged[self._kept].any() and not self._holds_labels(name, numbers):
            return self.numbers(name, finite=False)
        return self.texts(name)

    def groups(self, name: str) -> NDArray[Any]:
        """As `labels`, but as text wherever numbers would merge labels, such as 1.1 and 1.10, or long serials."""
        labels = self.labels(name)
        if labels.dtype.kind == "U":
            return labels
        numbers, texts = np.unique(labels[~np.isnan(labels)]), self.texts(name)
        if len(np.unique(texts[~np.isnan(labels)])) > len(numbers):
            self.note(f"Column {name!r} spells one number in several ways, which count as different labels.", True)
            return texts
        return texts if np.any(np.abs(numbers) >= LONG_INTEGER) else labels

    def texts(self, name: str) -> NDArray[Any]:
        """A column as it is written, with "" where missing."""
        if reason := self.refuse_as_text.get(self._position(name)):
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
        name: str,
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

    def _holds_labels(self, name: str, numbers: Numbers) -> bool:
        """Whether cells that could pass for numbers are better read as text: truth values, or no number at all."""
        column = self._load(self._position(name))
        if not isinstance(column, TextColumn):
            return False
        if np.isnan(numbers.values).all():
            return any(map(as_label, column))
        first = next((cell for cell in column if not is_missing(cell)), "0")
        return first.lower() in ("true", "false")

    def _position(self, name: str) -> int:
        position = self._query.position(name, self._headers)
        if spelling(self._headers[position]) != spelling(name):
            self.note(f"Column {self._headers[position]!r} serves as {name!r}, which differs only in case.", True)
        return position

    def _cells(self, name: str) -> list[str]:
        column = self._load(self._position(name))
        if not isinstance(column, TextColumn):
            return [repr(value).removesuffix(".0") for value in column[self._kept].tolist()]
        cells = np.array(list(column), dtype=object)[self._kept].tolist()
        # Other columns are only ever copied, as into a simulated table.
        if name in self._query.wanted and (unknown := UNKNOWN.keys() & cells):
            self._refuse(name, min(map(cells.index, unknown)), fault)
        return cells

    def _refuse(self, name: str, index: int, reason: Callable[[str], str], count: int = 1) -> NoReturn:
        position = self._position(name)
        original = index if isinstance(self._kept, slice) else int(self._kept[index])
        cell = str(next(islice(self._load(position), original, None)))
        others = f" The column has {count:,} such cells." if count > 1 else ""
        raise ProblemError(
            f"{self.label}, row {self.rows[index]}, column {self._headers[position]!r}: "
            f"{'the cell' if cell in UNKNOWN else repr(cell[:60])} {reason(cell)}.{others}"
        ) from None
