"""Many files as one table, with a column that names each row's file."""

import glob
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from retrodict.errors import ProblemError, listing
from retrodict.tables.headers import ColumnQuery
from retrodict.tables.numbers import NumberStyle
from retrodict.tables.stack import Part, Stack
from retrodict.tables.table import Table

FILE = "file"
MAX_FILES = 100_000


def is_pattern(path: Path) -> bool:
    return bool(re.search(r"[*?]|\[.+\]", str(path))) and not os.path.lexists(path)


def matching(pattern: Path) -> list[Path]:
    """In the order in which people count: run2 before run10. A folder that exists is taken as it is spelt."""
    root = next((folder for folder in pattern.parents if os.path.isdir(folder)), Path())
    names = glob.iglob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
    found = [path for name in names if (path := root / name).is_file() and not path.name.startswith("~$")]
    if not found:
        there = listing(sorted(path.name for path in root.iterdir()), 8) or "nothing"
        raise ProblemError(f"No file matches {pattern}. Its folder holds {there}. Correct the pattern.")
    return sorted(found, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(30), str(path)))


def stems(paths: Sequence[Path]) -> list[str]:
    """Each file's stem or, where those repeat, as much more of its path as tells it from the others."""
    if not 0 < len(paths) <= MAX_FILES:
        raise ProblemError(f"{len(paths):,} files are given. Give 1 to {MAX_FILES:,}.")
    seen: set[str] = set()
    for path in paths:
        if (real := os.path.realpath(path)) in seen:
            raise ProblemError(f"{path} is given twice, which would count its rows twice. Give it once.")
        seen.add(real)
    whole = [Path(os.path.abspath(path)) for path in paths]
    root = os.path.commonpath([path.parent for path in whole])
    within = [path.relative_to(root) for path in whole]
    options = [path.stem for path in within], [(path.parent / path.stem).as_posix() for path in within]
    return next((names for names in options if len(set(names)) == len(names)), [path.as_posix() for path in within])


def from_files(
    query: ColumnQuery,
    paths: Sequence[Path],
    read: Callable[[ColumnQuery, Path], Table],
    skip: Callable[[str, ProblemError], None] | None,
) -> Table:
    own, names, tables = tuple(name for name in query.wanted if name != FILE), stems(paths), dict[str, Table]()
    for stem, path in zip(names, paths, strict=True):
        try:
            table = read(replace(query, wanted=own, label=str(path)), path)
            if not len(table):
                raise ProblemError(f"{path} has a header but no rows. Add the readings, or move it away.")
            tables[stem] = table
        except ProblemError as error:
            if skip is None or (not tables and stem == names[-1]):
                raise
            skip(stem, error)
    first = next(iter(tables.values()))
    if FILE in query.wanted and (holder := next((t for t in tables.values() if FILE in t.headers), None)):
        if len(paths) == 1:  # As a table simulated from many files has.
            return read(replace(query, label=holder.label), paths[0])
        raise ProblemError(
            f"{holder.label} has a column {FILE!r} of its own, which is also the name of each row's file. Rename it."
        )
    # Columns are matched by what is asked of them, since their order and spelling may differ from file to file.
    keys = {i: header for i, header in enumerate(first.all_headers) if header and header != FILE}
    keys = {i: header for i, header in keys.items() if all(t.all_headers.count(header) == 1 for t in tables.values())}
    wanted = {first.position(key): key for key in own}
    parts = [
        Part(table, stem, f" of {stem}", {i: table.position(key) for i, key in (keys | wanted).items()})
        for stem, table in tables.items()
    ]
    headers = [header if i in parts[0].columns else "" for i, header in enumerate(first.all_headers)]
    stack = Stack(query, [*headers, FILE], parts, NumberStyle(), "Use it as a label, or name the files by number.")
    stack.note(f"Read from {len(parts):,} {'files' if parts[1:] else 'file'}: {listing(tables, 6)}.")
    for place in query.places:
        if len(found := dict.fromkeys(table.all_headers[place - 1] for table in tables.values())) > 1:
            stack.note(f"Column {place} has different names in different files: {listing(map(repr, found), 4)}.", True)
    return stack
