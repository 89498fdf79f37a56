"""Tables with a column for each well, sample or wavelength."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from retrodict.errors import ProblemError, listing
from retrodict.tables.cells import is_value
from retrodict.tables.headers import ColumnQuery, Key
from retrodict.tables.stack import Part, Stack
from retrodict.tables.table import Table


@dataclass(frozen=True, kw_only=True)
class Wide:
    """Every column but those to `keep` becomes rows, with its header under `names` and its cells under `values`."""

    keep: str | int | Sequence[str | int] = ()
    names: str
    values: str

    @property
    def made(self) -> tuple[str, ...]:
        return self.values, self.names

    def query(self, query: ColumnQuery) -> ColumnQuery:
        """What to ask of the file. A column that the problem uses is kept too."""
        keep: Sequence[Key] = [self.keep] if isinstance(self.keep, str | int) else self.keep
        if clash := set(keep) & set(self.made):
            raise ProblemError(f"`wide` keeps {clash.pop()!r} and makes a column of that name. Choose another name.")
        wanted = dict.fromkeys([*keep, *(name for name in query.wanted if name not in self.made)])
        return replace(query, wanted=tuple(wanted), shape="wide")

    def reshape(self, query: ColumnQuery, table: Table) -> Table:
        headers, kept = table.all_headers, set(table.wanted_positions())
        others = [i for i, header in enumerate(headers) if i not in kept and header]
        if not others:
            raise ProblemError(
                f"`wide` leaves no column of {table.label} ({listing(table.headers)}) to become rows. "
                "Keep fewer, or leave `wide` out."
            )
        if again := [i for i in others if headers[i] in {headers[k] for k in kept}]:
            raise ProblemError(
                f"In {table.label}, column {again[0] + 1} is another {headers[again[0]]!r}, but `wide` gives every "
                "series the same one. If they are the same, add its position to `keep`. If not, give each series a "
                "[[data]] block, with `columns` by position."
            )
        for i in sorted(set(range(len(headers))) - kept - set(others)):
            table.note(f"Column {i + 1} has no name, and is not read.", i > 0 and any(Table.as_cells(table.load(i))))
        odd = [others[i] for i in _odd_ones([headers[i] for i in others])]
        remarks = {i for i in odd if np.isnan(table.convert(i).values).all()}  # They have no number to lose.
        others, kept = [i for i in others if i not in remarks], kept | remarks
        if named := listing(repr(headers[i]) for i in odd if i not in remarks):
            table.note(f"{self.names} includes {named}, unlike the rest; `keep` would spare it.", True)
        table.note(f"{len(others)} columns become rows, from {headers[others[0]]!r} to {headers[others[-1]]!r}.")
        same = {i: i for i in kept}
        parts = [Part(table, headers[i], f" under {headers[i]}", same | {len(headers): i}) for i in others]
        names = [*(header if i in kept else "" for i, header in enumerate(headers)), *self.made]
        remedy = "If that column is not one of the series, add it to `keep` in `wide`. If it is, correct its header."
        return Stack(query, names, parts, table.style, remedy)


def _odd_ones(names: Sequence[str]) -> list[int]:
    """Among numbers, or names such as A1 and H12, a temperature or a mean has probably been left in by mistake."""
    forms = ["0" if is_value(name) else re.sub(r"\d+", "0", re.sub(r"[^\W\d]+", "a", name)) for name in names]
    usual, count = Counter(forms).most_common(1)[0]
    is_pattern = "0" in usual and count >= max(2, 0.6 * len(names))
    return [i for i, form in enumerate(forms) if is_pattern and form != usual]
