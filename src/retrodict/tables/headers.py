"""Matching the names that a problem uses to the headers of a table."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

from retrodict.errors import ProblemError, did_you_mean, listing
from retrodict.tables.cells import unescape

COMMENT_MARK = re.compile(r"\s*(#+|%+|//+|!+)\s*")
BY_POSITION = "Or give every column by position, as in columns = { x = 1, y = 2 }."

Key = str | int  # A column's name, or its position counted from 1.


class Unsettled(ProblemError):
    """A layout that could be read in several ways. `remedy` names the key of `[[data]]` that would settle it."""

    remedy = ""

    @classmethod
    def of(cls, message: str, remedy: str) -> Self:
        error = cls(message)
        error.remedy = remedy
        return error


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

    wanted: tuple[Key, ...]
    reserved: Collection[str]
    label: str
    table: int | None = None
    """Which of several, counted from 1."""
    shape: Literal["", "wide", "matrix"] = ""

    @cached_property
    def names(self) -> list[str]:
        return [key for key in self.wanted if isinstance(key, str)]

    @property
    def places(self) -> list[int]:
        return [key for key in self.wanted if not isinstance(key, str)]

    @property
    def is_by_position(self) -> bool:
        """Whether the table must be found with no name to go by."""
        return not self.names and bool(self.wanted or self.shape)

    @cached_property
    def _words(self) -> list[str]:
        return [word for name in self.names for word in re.findall(r"\w+", spelling(name).casefold())]

    def is_mentioned(self, text: str) -> bool:
        """A quick test that most rows fail, and every row that holds the names passes."""
        text = spelling(text).casefold()
        return all(word in text for word in self._words)

    def is_held(self, headers: Sequence[str]) -> bool:
        return self.count(headers) == len(self.names)

    def positions(self, name: Key, headers: Sequence[str]) -> list[int]:
        """Where the headers that fit `name` best are. More than one is an ambiguity."""
        if not isinstance(name, str):
            return [name - 1] if name <= len(headers) else []
        if name in headers:
            return [i for i, header in enumerate(headers) if header == name]
        target, spelt = spelling(name), [spelling(header) for header in headers]
        if target in spelt:
            return [i for i, header in enumerate(spelt) if header == target]
        taken = {spelling(other) for other in (*self.names, *self.reserved)}
        return [i for i, header in enumerate(spelt) if header.casefold() == target.casefold() and header not in taken]

    def count(self, headers: Sequence[str]) -> int:
        """How many of the wanted names these headers hold."""
        return sum(bool(self.positions(name, headers)) for name in self.names)

    def position(self, name: Key, headers: Sequence[str]) -> int:
        """The one column that serves as `name`."""
        found = self.positions(name, headers)
        if not found:
            if not isinstance(name, str):
                raise ProblemError(f"{self.label} has {len(headers)} columns, so none is at {name}. Count them from 1.")
            raise MissingColumn(name, headers, self.label)
        if len(found) > 1:
            columns = " and ".join(f"{i + 1} ({headers[i]!r})" for i in found[:4])
            raise Unsettled.of(
                f"In {self.label}, columns {columns} could each be {name!r}. Give each its own name.",
                f"Or choose one by position, as in columns = {{ x = {found[0] + 1} }}.",
            )
        return found[0]

    def locate(self, headers: Sequence[str]) -> dict[Key, int]:
        """The column of every wanted name."""
        found = {name: self.position(name, headers) for name in self.wanted}
        users: dict[int, str] = {}
        for name in self.names:
            # One header cannot stand in for two names that differ in case.
            if spelling(users.setdefault(found[name], name)) != spelling(name):
                raise MissingColumn(name, headers, self.label)
        return found
