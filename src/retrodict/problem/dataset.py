"""From a table as stated in the problem to the columns that its expressions need."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from retrodict.errors import ProblemError, did_you_mean, listing, located
from retrodict.language.algebra import expand_derivatives
from retrodict.language.functions import is_text
from retrodict.language.parser import COMPARISONS, NAME, parse
from retrodict.language.program import Program
from retrodict.language.resolver import Resolver
from retrodict.language.tree import Name, Node, Text, is_call, names_in, symbols_in, walk
from retrodict.problem.problem import Problem, TableSource
from retrodict.problem.settings import as_tuple, check_keys, from_mapping
from retrodict.tables import Matrix, MissingColumn, Table, Wide, read_table
from retrodict.tables.cells import is_value
from retrodict.tables.headers import Key, Unsettled
from retrodict.tables.read import is_many

_HINTS = {"true": " Write 1 for true.", "false": " Write 0 for false.", "e": " For a power of e, write exp(...)."}


@dataclass(frozen=True, eq=False)
class Dataset:
    """Renamed and filtered columns. A missing cell is NaN, or "" in a column of text."""

    label: str
    columns: Mapping[str, np.ndarray]
    rows: np.ndarray
    """Row numbers as the user sees them: text, such as "5 of run2", where several files or columns were joined."""
    notes: list[str] = field(default_factory=list)
    """What was read, and how."""
    unused: list[str] = field(default_factory=list)
    """The other headers."""
    cautions: list[str] = field(default_factory=list)
    """The notes that a fit reports too."""
    num_filtered: int = 0
    """How many rows `where` left out."""
    unfiltered: Mapping[str, Any] | None = None
    """For a simulator, its conditions at those rows too ("columns"), and where ours lie among them ("kept")."""
    updates: Sequence[int] = ()
    """Where each stretch of rows starts that `update` added."""
    clock: str = ""
    """For a simulator, the first column, if nothing else uses it and it rises from row to row."""


def is_missing(column: np.ndarray) -> np.ndarray:
    return column == "" if is_text(column) else np.isnan(column)


def joined(old: Dataset, new: Dataset) -> Dataset:
    """With the rows that `update` adds, in the columns that both have."""
    names = [name for name in old.columns if name != old.clock and name in new.columns]
    pairs = {name: (old.columns[name], new.columns[name]) for name in names}
    columns = {name: np.hstack([*map(as_text, x)] if any(map(is_text, x)) else x) for name, x in pairs.items()}
    label, rows, updates = f"{old.label} and {new.label}", np.append(old.rows, new.rows), [*old.updates, len(old.rows)]
    return Dataset(label, columns, rows, old.notes + new.notes, unfiltered=old.unfiltered, updates=updates)


def compared_with_text(*roots: Node) -> set[str]:
    return {name for name, _ in _text_comparisons(roots)}


def absent_labels(roots: Sequence[Node], columns: Mapping[str, np.ndarray]) -> list[str]:
    """A sentence for each quoted label that its column never holds, which is most often a slip."""
    return [
        f"Column {name!r} is compared with {label!r}, which it never holds."
        + did_you_mean(label, set(columns[name].tolist()))
        for name, label in _text_comparisons(roots)
        if name in columns and is_text(columns[name]) and label not in columns[name]
    ]


def _text_comparisons(roots: Sequence[Node]) -> list[tuple[str, str]]:
    return [
        (column.name, label.value)
        for node in walk(*roots)
        if is_call(node, *COMPARISONS)
        for column, label in (node.args, node.args[::-1])
        if isinstance(column, Name) and isinstance(label, Text)
    ]


def read_dataset(
    source: TableSource,
    problem: Problem,
    resolver: Resolver,
    names: Collection[str],
    *,
    labels: Collection[str] = (),
    groups: Collection[str] = (),
    texts: Collection[str] = (),
    unbounded: Collection[str] = (),
    unfiltered: Collection[str] = (),
) -> Dataset:
    """Read the named columns as numbers, but `texts` as text, and `labels` and `groups` as whichever they hold.

    The `unbounded` ones may hold infinity.
    The `unfiltered` ones are also read at the rows of the same series that `where` leaves out.
    """
    table = open_table(source, problem, resolver, names)
    return dataset_of(table, source, problem, resolver, names, labels, groups, texts, unbounded, unfiltered)


def open_table(
    source: TableSource,
    problem: Problem,
    resolver: Resolver,
    names: Collection[str],
    skip: Callable[[str, ProblemError], None] | None = None,
) -> Table:
    """The whole table, found by the named columns and those of its filter. `skip` is that of `read_table`."""
    keep = _filter(source, problem, resolver)
    wanted = [header_of(name, source) for name in (*names, *(names_in(keep) if keep else []))]
    declared = [*problem.parameters, *problem.define, *resolver.functions]
    layout: dict[str, Any] = {"sheet": source.sheet, "table": source.table, "shape": _shape(source)}
    try:
        table = read_table(_location(source.file, problem), wanted, reserved=declared, skip=skip, **layout)
    except MissingColumn as error:
        raise _undeclared(error, source, declared) from None
    except Unsettled as error:
        raise ProblemError(f"{error} {error.remedy}".rstrip()) from None
    if not len(table):
        raise ProblemError(f"{table.label} has a header but no rows. Add the readings below it.")
    if keep:
        texts = {name: read_column(table, source, name, table.texts) for name in compared_with_text(keep)}
        for caution in absent_labels([keep], texts):
            table.note(caution, True)
    return table


def read_column(table: Table, source: TableSource, name: str, read: Callable[[Key], np.ndarray]) -> np.ndarray:
    """By `read`, a method of the table, unless the source says that it holds dates."""
    if isinstance(dates := source.columns.get(name), Mapping):
        return table.times(header_of(name, source), **{key: value for key, value in dates.items() if key != "from"})
    return read(header_of(name, source))


def kept_rows(table: Table, source: TableSource, problem: Problem, resolver: Resolver) -> np.ndarray:
    """Which rows pass the filter."""
    keep = _filter(source, problem, resolver)
    return _passing(keep, _deciding(keep, table, source), len(table)) if keep else np.ones(len(table), bool)


def _deciding(keep: Node, table: Table, source: TableSource) -> dict[str, np.ndarray]:
    texts = compared_with_text(keep)
    return {n: read_column(table, source, n, table.texts if n in texts else table.numbers) for n in names_in(keep)}


def _passing(keep: Node, deciding: Mapping[str, np.ndarray], num_rows: int) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.broadcast_to(Program([keep])(deciding)[0] != 0, num_rows)


def dataset_of(
    table: Table,
    source: TableSource,
    problem: Problem,
    resolver: Resolver,
    names: Collection[str],
    labels: Collection[str] = (),
    groups: Collection[str] = (),
    texts: Collection[str] = (),
    unbounded: Collection[str] = (),
    unfiltered: Collection[str] = (),
) -> Dataset:
    """As `read_dataset`, from some or all of the rows of an open table."""
    keep = _filter(source, problem, resolver)
    declared = [*problem.parameters, *problem.define, *resolver.functions]

    def column(table: Table, name: str, texts: Collection[str]) -> np.ndarray:
        kinds = [(texts, table.texts), (groups, table.groups), (labels, table.labels)]
        kinds.append((unbounded, partial(table.numbers, finite=False)))
        return read_column(table, source, name, next((read for names, read in kinds if name in names), table.numbers))

    notes, num_rows, wide = [], len(table), None
    if keep:
        deciding = {name: column(table, name, compared_with_text(keep)) for name in names_in(keep)}
        kept = _passing(keep, deciding, len(table))
        notes.append(f"where = {source.where!r} keeps {kept.sum():,} of {len(table):,} rows.")
        if not kept.any():
            seen = "; ".join(f"{n} holds {listing(map(label_of, np.unique(c)), 6)}" for n, c in deciding.items())
            raise ProblemError(f"where = {source.where!r} keeps no row of {table.label} ({seen}). Change the filter.")
        if unfiltered and set(unfiltered) <= set(names) and not kept.all():
            with suppress(ProblemError):  # Rows that cannot be read are no part of the series.
                every = {name: column(table, name, texts) for name in unfiltered}
                wide = _same_series(keep, kept, deciding, every)
        table = table.take(kept)
    keys = [header_of(name, source) for name in (*names, *(names_in(keep) if keep else []), *source.columns)]
    taken = {key if isinstance(key, str) else "".join(table.all_headers[key - 1 : key]) for key in keys}
    columns = {name: column(table, name, texts) for name in names}
    unused = [header for header in table.headers if header not in taken]
    first = "".join(table.headers[:1])
    clock = first if unfiltered and first in unused and NAME.fullmatch(first) else ""
    places = table.labels(clock) if clock and clock not in declared else np.zeros(2)
    clock = clock if not is_text(places) and (np.diff(places) > 0).all() and len(places) == len(table) else ""
    columns |= {clock: places} if clock else {}
    if wide and any(is_text(x) != is_text(columns[name]) for name, x in wide["columns"].items()):
        wide = None
    notes, cautions = table.notes + notes, table.cautions
    rows = table.row_names()
    return Dataset(table.label, columns, rows, notes, unused, cautions, num_rows - len(table), wide, clock=clock)


def _same_series(
    keep: Node, kept: np.ndarray, deciding: Mapping[str, np.ndarray], columns: Mapping[str, np.ndarray]
) -> dict[str, Any] | None:
    """A test such as `run == 'A'` picks one series among several, unless the whole table runs along one axis."""
    series = np.ones(len(kept), bool)
    numbers = [np.diff(x) for x in columns.values() if not is_text(x)]
    if not any((steps > 0).all() or (steps < 0).all() for steps in numbers):
        for test in walk(keep, stop=lambda node: not is_call(node, "and")):
            if _picks_labels(test):
                series &= Program([test])(deciding)[0] != 0
    if series.sum() == kept.sum():
        return None
    return {"columns": {name: x[series] for name, x in columns.items()}, "kept": np.flatnonzero(kept[series])}


def _picks_labels(test: Node) -> bool:
    if is_call(test, "or"):
        return all(map(_picks_labels, test.args))
    return is_call(test, "==") or (is_call(test, "!=") and bool(compared_with_text(test)))


def label_of(value: Any) -> str:
    """A group's name: 4, not 4.0."""
    return str(value) if isinstance(value, str) else f"{value:.15g}"


def as_text(column: np.ndarray) -> np.ndarray:
    return column if is_text(column) else np.array(["" if np.isnan(v) else label_of(v) for v in column], str)


def _location(file: Any, problem: Problem) -> Any:
    """The shorter way to write each path, for messages."""
    if isinstance(file, list | tuple) and is_many(file):
        return [_location(each, problem) for each in file]
    path = problem.path(file)
    return path.relative_to(Path.cwd()) if isinstance(path, Path) and path.is_relative_to(Path.cwd()) else path


def _shape(source: TableSource) -> Wide | Matrix | None:
    if source.wide is not None and source.matrix is not None:
        raise ProblemError("A table cannot be both `wide` and a `matrix`. Keep one.")
    if source.wide is None:
        return None if source.matrix is None else from_mapping(Matrix, source.matrix, "matrix")
    wide = from_mapping(Wide, source.wide, "wide")
    return replace(wide, keep=[header_of(key, source) if key in source.columns else key for key in as_tuple(wide.keep)])


def _filter(source: TableSource, problem: Problem, resolver: Resolver) -> Node | None:
    if source.where is None:
        return None
    with located("where"):
        keep = resolver.resolve_test(parse(source.where))
        if unknown := sorted(symbols_in(keep) & {*problem.parameters, *resolver.functions}):
            raise ProblemError(f"{unknown[0]} is not a column. A filter can use only columns and constants.")
    return expand_derivatives(keep)


def header_of(name: str, source: TableSource) -> Key:
    entry = source.columns.get(name)
    if isinstance(entry, Mapping):
        check_keys(entry, ("from", "since", "unit", "format"), f"columns {name}", required=["from", "since", "unit"])
        return entry["from"] if type(entry["from"]) is int else str(entry["from"])
    if entry is None and (renamed := [new for new, old in source.columns.items() if old == name]):
        raise ProblemError(f"Column {name!r} is renamed to {renamed[0]!r}, which hides the old name. Use the new one.")
    return name if entry in (None, "") else entry


def _undeclared(error: MissingColumn, source: TableSource, declared: list[str]) -> ProblemError:
    """Any name that nothing declares is looked for among the columns, so a misspelt parameter ends up here."""
    has_numbers = sum(map(is_value, error.headers))
    if error.headers and has_numbers == len(error.headers) and not source.matrix:
        return ProblemError(
            f"{error.label} has no row of names that holds {error.name!r}; its closest is {listing(error.headers, 6)}. "
            "Give its columns by position, as in columns = { x = 1, y = 2 }, or read a grid with `matrix`."
        )
    is_wide = not source.wide and (len(error.headers) > 8 or has_numbers > 1)
    wide = " If each column is a series, read it with `wide`." if is_wide else ""
    if error.name in [
        *(header_of(name, source) for name in source.columns),
        *as_tuple((source.wide or {}).get("keep")),
    ]:
        return ProblemError(f"{error} Or give its position, counted from 1.")
    made = shape.made if (shape := _shape(source)) else ()
    hint = _HINTS.get(error.name.casefold()) or did_you_mean(
        error.name, [*declared, *source.columns, *error.headers, *made]
    )
    if not hint and not NAME.fullmatch(error.name):
        hint = " The left of ~ must be a column as it is. For noise that acts on logs, write y ~ lognormal(log(f), sd)."
    return ProblemError(
        f"{error.name!r} is not a parameter, a definition or a column of {error.label} ({listing(error.headers)})."
        + (hint or f' Declare it, or name its column with columns = {{ {error.name} = "..." }}.')
        + wide
    )
