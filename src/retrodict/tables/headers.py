"""Matching the names that a problem uses to the headers of a table."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from retrodict.errors import ProblemError, did_you_mean, listing
from retrodict.tables.cells import unescape

COMMENT_MARK = re.compile(r"\s*(#+|%+|//+|!+)\s*")


class MissingColumn(ProblemError):
    """A table lacks a column. `headers` are those of the row that came closest."""

    def __init__(self, name: str, headers: Sequence[str], label: str) -> None:
        self.name, self.headers, self.label = name, [header for header in headers if header], label
        longer = [header for header in self.headers if re.match(rf"{re.escape(name)}\W", header, re.IGNORECASE)]
        hint = f" Did you mean {longer[0]!r}?" if longer else did_you_mean(name, self.headers)
        found = f"Its columns are {listing(repr(header[:40]) for header in self.headers)}."
        super().__init__(
            f"{label} has no column {name!r}.{hint} {found if self.headers else 'It is empty.'} "
            "Correct the name, or add it to the row of names above the data."
        )

    def __reduce__(self) -> tuple[type, tuple[str, list[str], str]]:
        """Let the error cross from a worker process."""
        return MissingColumn, (self.name, self.headers, self.label)


def tidy(header: str) -> str:
    """A header on one line, without surrounding space or invisible characters."""
    return " ".join(unescape(re.sub("[\ufeff\u200b]", "", header).strip()).split())


def unmarked(header: str) -> str:
    """A header without its leading comment mark, unless the mark is all there is."""
    mark = COMMENT_MARK.match(header)
    return (mark and header[mark.end() :]) or header


def spelling(name: str) -> str:
    """What is left of a name once differences that a reader cannot see are gone."""
    return unicodedata.normalize("NFKC", unmarked(tidy(name)))


@dataclass(frozen=True)
class ColumnQuery:
    """What is asked of a table, and what messages call it."""

    wanted: tuple[str, ...]
    reserved: Collection[str]
    label: str

    def positions(self, name: str, headers: Sequence[str]) -> list[int]:
        """Where the headers that fit `name` best are. More than one is an ambiguity."""
        if name in headers:
            return [i for i, header in enumerate(headers) if header == name]
        target, spelt = spelling(name), [spelling(header) for header in headers]
        if target in spelt:
            return [i for i, header in enumerate(spelt) if header == target]
        taken = {spelling(other) for other in (*self.wanted, *self.reserved)}
        return [i for i, header in enumerate(spelt) if header.casefold() == target.casefold() and header not in taken]

    def count(self, headers: Sequence[str]) -> int:
        """How many of the wanted names these headers hold."""
        return sum(bool(self.positions(name, headers)) for name in self.wanted)

    def position(self, name: str, headers: Sequence[str]) -> int:
        """The one column that serves as `name`."""
        found = self.positions(name, headers)
        if not found:
            raise MissingColumn(name, headers, self.label)
        if len(found) > 1:
            columns = " and ".join(f"{i + 1} ({headers[i]!r})" for i in found[:4])
            raise ProblemError(f"In {self.label}, columns {columns} could each be {name!r}. Give each its own name.")
        return found[0]

    def locate(self, headers: Sequence[str]) -> dict[str, int]:
        """The column of every wanted name."""
        found = {name: self.position(name, headers) for name in self.wanted}
        users: dict[int, str] = {}
        for name, position in found.items():
            # One header cannot stand in for two names that differ in case.
            if spelling(users.setdefault(position, name)) != spelling(name):
                raise MissingColumn(name, headers, self.label)
        return found
