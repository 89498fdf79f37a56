"""Telling the rows of data from what surrounds them: units, comments, totals, footers and further tables."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice, zip_longest
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from retrodict.errors import listing
from retrodict.tables.cells import TextColumn, is_missing, is_value, is_words
from retrodict.tables.headers import BY_POSITION, COMMENT_MARK, ColumnQuery, Unsettled, tidy, unmarked
from retrodict.tables.numbers import NumberStyle, proven_mark
from retrodict.tables.table import Table, check_rows

Row = tuple[int, list[str]]  # The number that the user sees, and the cells.

HEADER_ROWS = 5000  # The header must be among this many rows.
SAMPLE_ROWS = 200  # This many rows below it show what the table is like.
LOOKAHEAD_ROWS = 60  # A row heads values if they start within this many rows.
MAX_DATA_UNDER_TITLE = 3  # A title has numbers below it only by chance, and so few.
BATCH_ROWS = 4000  # Few enough to stay in the processor's cache.

_SPREADSHEET_ERROR = re.compile(r"\s*#(N/?A|NV|NAME\?|[A-Z/0]+!|#+)\s*", re.IGNORECASE)
_TOTAL = re.compile(
    r"(grand |sub-?)?(totals?|sum|summe|gesamt|mean|average|avg|mittelwert|median|sd|sem|std\.? ?(dev\.?)?|stdev"
    r"|standard deviation|count|min|max|minimum|maximum|n|%? ?(cv|rsd) ?%?|se|var(iance)?|range|(95 ?% ?)?ci)"
    r"( of .*| \(.*\))?\s*:?",
    re.IGNORECASE,
)
NO_READING = re.compile(r"(n\.?d|bdl|blq|blo[dq]|lo[dq]|err(or)?|fail(ed)?)\b|#\w", re.IGNORECASE)
_UNIT = re.compile(r"[^-+\d<>~.,].*|1\s*/.+|10\s*[\^*\u207b\u00b2\u00b3\u2070-\u2079].+", re.DOTALL)


def headers_of(cells: Sequence[str]) -> list[str]:
    headers = [tidy(cell) for cell in cells]
    return [unmarked(headers[0]), *headers[1:]] if headers else []


def is_comment(cells: Sequence[str]) -> bool:
    return bool(cells and COMMENT_MARK.match(cells[0])) and not _SPREADSHEET_ERROR.fullmatch(cells[0])


def is_data(cells: Sequence[str]) -> bool:
    return not is_comment(cells) and any(map(is_value, cells))


def header_score(query: ColumnQuery, cells: Sequence[str], below: Iterable[Sequence[str]]) -> tuple[int, int, int]:
    """Rank rows as the header: by the wanted names held, by heading values, and by the number of names."""
    headers = headers_of(cells)
    num_names = sum(map(is_words, headers))
    first = next((row for row in islice(filter(is_data, below), 5) if num_names <= len(row) <= len(cells) + 1), ())
    headed = [cell for header, cell in zip(headers, first, strict=False) if is_words(header) and cell.strip()]
    num_values = sum(not is_words(cell) for cell in headed) if any(map(is_value, headed)) else 0
    return query.count(headers), num_values, num_names


class Body:
    """Takes the rows under a header one by one, and keeps those that are data.

    `anchored` says that a cell cannot have slipped into another column, as in a spreadsheet. A header that is
    numbered 0 is not in the file.
    """

    def __init__(self, query: ColumnQuery, header: Row, sample: Sequence[Row], *, anchored: bool) -> None:
        self.query, self.anchored = query, anchored
        self.header_row, self.headers = header[0], headers_of(header[1])
        self.width = len(self.headers)
        self.wanted = sorted(query.locate(self.headers).values())
        named = [i + 1 for i, name in enumerate(self.headers) if name or i in self.wanted]
        self.num_named = self.width if query.is_by_position else max(named, default=0)
        self.columns = [TextColumn() for _ in range(self.num_named)]
        self.ended_at: int | None = None
        self.leaves_numbers = False  # Whether any lie below the end.

        self.sample = data = self._leading_data(sample)
        by_column = list(zip_longest(*data, fillvalue=""))[: self.num_named]
        self.numeric = [i for i, cells in enumerate(by_column) if sum(map(is_value, cells)) > sum(map(is_words, cells))]
        self.filled = [i for i in self.numeric if 2 * sum(map(is_value, by_column[i])) > len(data)]
        self.labels = {c.strip() for i, cells in enumerate(by_column) if i not in self.numeric for c in cells[1:]}
        self.single_cells = not anchored and self.num_named > 1 and all(len(cells) == 1 for cells in data)
        values = (cell for i in self.numeric for cell in by_column[i])
        self.marks = frozenset(filter(None, map(proven_mark, values)))

        self._numbers: list[NDArray[np.int64]] = []
        self._pending: list[Row] = []
        self._skipped: dict[str, list[int]] = defaultdict(list)
        self._units: list[list[str]] = []
        self._started = self._after_blank = False
        self._total_like_labels: set[str] = set()
        self._num_rows = self._doubtful_total = 0
        self._is_under_other_names = False

    def _leading_data(self, sample: Sequence[Row]) -> list[list[str]]:
        """The rows of data before the first words that follow a blank row, or that stand in the table's margin."""
        data: list[list[str]] = []
        after_blank = False
        for _, cells in sample:
            if self._is_in_margin(cells, data):
                break
            if is_data(cells):
                data.append(cells)
            elif data and after_blank and not is_comment(cells) and any(map(is_words, cells)):
                break
            after_blank = not "".join(cells).strip()
        return data

    def _is_in_margin(self, cells: list[str], data: list[list[str]]) -> bool:
        """Whether a row starts with words left of an indented table, and has more where that has numbers."""
        if self.headers[0] or not (cells and data and is_words(cells[0])) or is_comment(cells):
            return False
        is_indented = not any(row[0].strip() for row in data)
        return is_indented and any(is_value(a) and is_words(b) for a, b in zip(data[-1], cells, strict=False))

    def add(self, number: int, cells: list[str]) -> None:
        if not "".join(cells).strip():
            self._after_blank = True
            return
        if is_comment(cells) and not self._starts_with_label(cells):
            self._skipped["Comments"].append(number)
            return
        if self.ended_at is not None:
            self._check_not_data(number, cells)
        elif not self._started and self._is_units(cells):
            self._units.append(cells)
            self._skipped["Units"].append(number)
        elif is_value(cells[0]) or not self._set_aside(number, cells):
            self._started = True
            self._pending.append((number, cells if len(cells) == self.width else self._fitted(number, cells)))
            if len(self._pending) == BATCH_ROWS:
                self._flush()
        self._after_blank = False

    def add_regular(self, first_number: int, columns: Sequence[list[str]]) -> None:
        """Take consecutive rows that are known to be data, as columns."""
        self._flush()
        self._after_blank = False
        self._store(first_number + np.arange(len(columns[0])), columns)

    def table(self, notes: Sequence[str], separator: str = ",", cautions: Sequence[str] = ()) -> Table:
        self._check_last_rows()
        self._flush()
        rows = np.concatenate([np.zeros(0, dtype=np.int64), *self._numbers])
        notes = [*notes, "Numbers have decimal commas."] if "," in self.marks else list(notes)
        notes.append(f"The header is row {self.header_row}." if self.header_row else "There is no header.")
        cautions = list(cautions)
        for kind, numbers in self._skipped.items():
            note = f"{kind} in row{'s' if len(numbers) > 1 else ''} {listing(map(str, numbers), 6)}: skipped."
            (cautions if kind == "Totals" else notes).append(note)
        if self.ended_at is not None:
            is_expected = self.query.table and not self.leaves_numbers
            (notes if is_expected else cautions).append(
                f"The table ends above row {self.ended_at}; the rest is not read."
            )
        style, headers = NumberStyle(self.marks, separator), self.headers[: self.num_named]
        return Table(self.query, headers, rows, self.columns.__getitem__, notes, style, cautions)

    def refuse(self, number: int, fault: str, remedy: str = "") -> NoReturn:
        raise Unsettled.of(f"{self.query.label}, row {number}: {fault}", remedy)

    def _flush(self) -> None:
        if self._pending:
            numbers, rows = zip(*self._pending, strict=True)
            self._store(np.array(numbers), list(zip(*rows, strict=True)))
            self._pending = []

    def _store(self, numbers: NDArray[np.int64], columns: Sequence[Sequence[str]]) -> None:
        self._numbers.append(numbers)
        self._num_rows += len(numbers)
        check_rows(self._num_rows, self.query.label)
        for column, cells in zip(self.columns, columns, strict=False):
            column.extend(cells)

    def _starts_with_label(self, cells: list[str]) -> bool:
        """Where no row starts with a number, #1 and %RH are labels rather than comments."""
        return 0 not in self.numeric and bool(re.match(r"#\d|[%!]\w", cells[0])) and any(map(is_value, cells[1:]))

    def _is_units(self, cells: list[str]) -> bool:
        cells = [cell.strip() for cell in cells]
        if re.fullmatch(r"[-\u2013\u2014=:+]+", "".join(cells)):
            return True
        over_numbers = [cell for i, cell in enumerate(cells) if i in self.numeric and not is_missing(cell)]
        units = [
            cell for cell in over_numbers if is_words(cell) and _UNIT.fullmatch(cell) and not NO_READING.match(cell)
        ]
        others = set(over_numbers) - set(units)
        labels = [cell for i, cell in enumerate(cells) if i not in self.numeric and is_words(cell)]
        # A label beside a word is a reading such as "n.d.". A pure number's unit may be written 1.
        if len(units) == 1 and (others or any(label[0] not in "([" for label in labels)):
            return False
        return bool(units) and others <= {"1"} and self.labels.isdisjoint(labels) and len(self._units) < 3

    def _set_aside(self, number: int, cells: list[str]) -> bool:
        """Deal with a row that is not data, and say whether this was one."""
        if not self.numeric:
            return False
        if self._repeats_header(cells) or cells in self._units:
            if self._after_blank and self._started:
                self._refuse_second_table(number)
            self._skipped["The header again"].append(number)
            return True
        position = next((i for i, cell in enumerate(cells) if is_words(cell)), None)
        if position is None:
            return False
        if self._is_total(number, position, cells[position].strip()):
            self._skipped["Totals"].append(number)
            return True
        if self._started and not "".join(cells[:position]).strip() and self._ends_table(cells, position):
            self.ended_at = number
        return self.ended_at is not None

    def _ends_table(self, cells: list[str], position: int) -> bool:
        """Whether a row that starts with words, at `position`, is a footer or the start of something else."""
        first = cells[position].strip()
        if any(is_value(cells[i]) for i in self.wanted or self.numeric if i < len(cells)):
            is_title = first.endswith(":") or bool(self.query.table and position in self.numeric)
            return (self._after_blank and is_title) or self._is_in_margin(cells, self.sample)
        if position in self.numeric and self.num_named > 1:
            return self._after_blank or not any(map(is_value, cells))
        # A lone label may be a row of missing readings, and a word in a lone column a damaged reading.
        apart = self._after_blank or len(cells) == 1 < self.width
        return apart and first not in self.labels and all(is_words(cells[i]) for i in self.numeric if i < len(cells))

    def _repeats_header(self, cells: list[str]) -> bool:
        if not self.header_row or tidy(cells[0]) != self.headers[0]:
            return False
        return headers_of(cells[: self.num_named]) == self.headers[: self.num_named]

    def _is_total(self, number: int, position: int, word: str) -> bool:
        if not _TOTAL.fullmatch(word):
            return False
        if position in self.numeric or re.match("grand|sub|.*:", word, re.IGNORECASE):
            return self._started
        # In a column of labels, "total" may name a thing that was measured. Then it is likely to have come before.
        if position >= self.num_named or word in self._total_like_labels:
            return False
        plain = re.match("total|sum|gesamt|mean|average", word, re.IGNORECASE)
        if (plain and self._after_blank and self._started) or number - 1 in self._skipped.get("Totals", [])[-1:]:
            return True
        self._total_like_labels.add(word)
        if plain and self._started:
            self._doubtful_total = number
        return False

    def _check_last_rows(self) -> None:
        if len(self._pending) < 3:
            return
        number, last = self._pending[-1]
        if self._doubtful_total in [row for row, _ in self._pending[-3:]]:
            number = self._doubtful_total
        elif not self._sums_the_rest(last):
            return
        self.refuse(
            number,
            "this looks like a row of totals. Delete it or put # before it; if it is a reading, move it to the top.",
        )

    def _sums_the_rest(self, last: list[str]) -> bool:
        """Whether a last row has a gap where its label would be, and the sums of the wanted columns."""
        present = [i for i in self.wanted if is_value(last[i])]
        if not present or last[0].strip() or not all(cells[0].strip() for _, cells in self._pending[:-1]):
            return False
        try:
            values = np.array([[float(cells[i].replace(",", ".") or 0) for i in present] for _, cells in self._pending])
        except ValueError:
            return False
        with np.errstate(all="ignore"):
            return bool(values[-1].any() and np.allclose(values[:-1].sum(axis=0), values[-1], rtol=1e-4, atol=0))

    def _check_not_data(self, number: int, cells: list[str]) -> None:
        """Below the end of the table, a row like its own may be data, and must not be dropped unseen."""
        num_cells = max(i + 1 for i, cell in enumerate(cells) if cell.strip())
        needed = [i for i in self.filled if i in self.wanted] or self.numeric
        if not is_data(cells) and sum(map(is_words, cells)) > 1:
            self._is_under_other_names = not (self.query.names and self.query.is_held(headers_of(cells)))
        is_like = num_cells <= self.width and all(i < len(cells) and is_value(cells[i]) for i in needed)
        is_other = self._is_under_other_names and num_cells <= max(self.filled, default=0)
        if self.query.table is None and (self._repeats_header(cells) or (is_like and not is_other)):
            self._refuse_second_table(self.ended_at or number)
        self.leaves_numbers |= is_like

    def _refuse_second_table(self, number: int) -> NoReturn:
        self.refuse(
            number,
            "text interrupts the data, and more numbers or a second table follow. If they belong to the same table, "
            "put # before each row of text; if not, move them to a file of their own.",
            "Or choose one, as in table = 1.",
        )

    def _fitted(self, number: int, cells: list[str]) -> list[str]:
        """A row cut or padded to the header's width, if that cannot put a cell in the wrong column."""
        if len(cells) < self.width:
            needed = max((*self.wanted, *self.filled), default=0)
            safe = len(cells) > needed or (len(cells) == 1 and not self.single_cells)
        else:
            extra, last = cells[self.num_named :], self.num_named - 1
            remark = last in self.numeric or (is_words(cells[last]) and last not in self.wanted)
            safe = not "".join(extra).strip() or (remark and not is_value(next(filter(str.strip, extra))))
        if not safe and not self.anchored:
            above = f"the header in row {self.header_row} has" if self.header_row else "the other rows have"
            self.refuse(
                number,
                f"{above} {self.width} cells and this row has {len(cells)}, so they do "
                "not line up. Give each column one name and each row one cell for it, with NaN for a missing value "
                "and quotes around any cell that holds the separator.",
                "" if self.query.is_by_position or self._pending else BY_POSITION,
            )
        return (cells + [""] * self.width)[: self.width]
