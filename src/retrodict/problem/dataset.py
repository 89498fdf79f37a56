"""From a table as stated in the problem to the columns that its expressions need."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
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


@dataclass(frozen=True, kw_only=True)
class ColumnKinds:
    """How to read each column. One that is not listed holds finite numbers."""

    texts: Collection[str] = ()
    groups: Collection[str] = ()
    """Numbers or text, but text wherever numbers would merge labels."""
    labels: Collection[str] = ()
    """Numbers or text, whichever they hold."""
    unbounded: Collection[str] = ()
    """Numbers that may be infinite."""
    unfiltered: Collection[str] = ()
    """Also read at the rows of the same series that `where` leaves out."""

    def read(self, table: Table, source: TableSource, name: str) -> np.ndarray:
        header = header_of(name, source)
        if isinstance(dates := source.columns.get(name), Mapping):
            return table.times(header, **{key: value for key, value in dates.items() if key != "from"})
        if name in self.texts:
            return table.texts(header)
        if name in self.groups:
            return table.groups(header)
        return table.labels(header) if name in self.labels else table.numbers(header, finite=name not in self.unbounded)


NUMBERS = ColumnKinds()


def is_missing(column: np.ndarray) -> np.ndarray:
    return column == "" if is_text(column) else np.isnan(column)


def joined(old: Dataset, new: Dataset) -> Dataset:
    """With the rows that `update` adds, in the columns that both have."""
    columns = {name: end_to_end([x, new.columns[name]]) for name, x in old.columns.items() if name in new.columns}
    columns.pop(old.clock, None)
    return Dataset(
        label=f"{old.label} and {new.label}",
        columns=columns,
        rows=np.append(old.rows, new.rows),
        notes=old.notes + new.notes,
        unused=old.unused,
        cautions=list(dict.fromkeys(old.cautions + new.cautions)),
        unfiltered=old.unfiltered,
        updates=[*old.updates, len(old.rows)],
    )


def end_to_end(parts: Sequence[np.ndarray]) -> np.ndarray:
    """One column, of text if any part is."""
    return np.concatenate(list(map(as_text, parts)) if any(map(is_text, parts)) else parts or [np.empty(0)])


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
    source: TableSource, problem: Problem, resolver: Resolver, names: Collection[str], kinds: ColumnKinds = NUMBERS
) -> Dataset:
    return dataset_of(open_table(source, problem, resolver, names), source, problem, resolver, names, kinds)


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
    declared = _declared(problem, resolver)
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
        kinds = ColumnKinds(texts=compared_with_text(keep))
        texts = {name: kinds.read(table, source, name) for name in kinds.texts}
        for caution in absent_labels([keep], texts):
            table.note(caution, True)
    return table


def kept_rows(
    table: Table, source: TableSource, problem: Problem, resolver: Resolver, kinds: ColumnKinds = NUMBERS
) -> np.ndarray:
    """Which rows pass the filter."""
    keep = _filter(source, problem, resolver)
    return (
        _passing(keep, _filter_columns(keep, table, source, kinds), len(table)) if keep else np.ones(len(table), bool)
    )


def _filter_columns(keep: Node, table: Table, source: TableSource, kinds: ColumnKinds) -> dict[str, np.ndarray]:
    """They may hold infinity, which is refused only in the rows that are kept."""
    kinds = replace(kinds, texts=compared_with_text(keep), unbounded=names_in(keep))
    return {name: kinds.read(table, source, name) for name in names_in(keep)}


def _passing(keep: Node, columns: Mapping[str, np.ndarray], num_rows: int) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.broadcast_to(Program([keep])(columns)[0] != 0, num_rows)


def dataset_of(
    table: Table, source: TableSource, problem: Problem, resolver: Resolver, names: Collection[str], kinds: ColumnKinds
) -> Dataset:
    """The named columns, at those rows of an open table that pass the filter."""
    keep, num_rows = _filter(source, problem, resolver), len(table)
    notes, unfiltered = [], None
    if keep:
        tested = _filter_columns(keep, table, source, kinds)
        kept = _passing(keep, tested, num_rows)
        notes.append(f"where = {source.where!r} keeps {kept.sum():,} of {num_rows:,} rows.")
        if not kept.any():
            seen = "; ".join(f"{n} holds {listing(map(label_of, np.unique(c)), 6)}" for n, c in tested.items())
            raise ProblemError(f"where = {source.where!r} keeps no row of {table.label} ({seen}). Change the filter.")
        if kinds.unfiltered and set(kinds.unfiltered) <= set(names) and not kept.all():
            with suppress(ProblemError):  # Rows that cannot be read are no part of the series.
                every = {name: kinds.read(table, source, name) for name in kinds.unfiltered}
                unfiltered = _same_series(keep, kept, tested, every)
        table = table.take(kept)
    columns = {name: kinds.read(table, source, name) for name in names}
    if unfiltered and any(is_text(x) != is_text(columns[name]) for name, x in unfiltered["columns"].items()):
        unfiltered = None
    unused = _unused(table, source, [*names, *(names_in(keep) if keep else [])])
    clock = _clock(table, set(unused) - set(_declared(problem, resolver))) if kinds.unfiltered else ""
    if clock:
        columns[clock] = table.labels(clock)
    return Dataset(
        label=table.label,
        columns=columns,
        rows=table.row_names(),
        notes=table.notes + notes,
        unused=unused,
        cautions=table.cautions,
        num_filtered=num_rows - len(table),
        unfiltered=unfiltered,
        clock=clock,
    )


def _declared(problem: Problem, resolver: Resolver) -> list[str]:
    return [*problem.parameters, *problem.define, *resolver.functions]


def _unused(table: Table, source: TableSource, names: Collection[str]) -> list[str]:
    keys = [header_of(name, source) for name in (*names, *source.columns)]
    taken = {key if isinstance(key, str) else "".join(table.all_headers[key - 1 : key]) for key in keys}
    return [header for header in table.headers if header not in taken]


def _clock(table: Table, free: Collection[str]) -> str:
    """The first header, if it is among the free ones and its column rises from row to row."""
    first = "".join(table.headers[:1])
    if first not in free or not NAME.fullmatch(first):
        return ""
    column = table.labels(first)
    return first if not is_text(column) and (np.diff(column) > 0).all() else ""


def _same_series(
    keep: Node, kept: np.ndarray, tested: Mapping[str, np.ndarray], columns: Mapping[str, np.ndarray]
) -> dict[str, Any] | None:
    """A test such as `run == 'A'` picks one series among several, unless the whole table runs along one axis."""
    series = np.ones(len(kept), bool)
    numbers = [np.diff(x) for x in columns.values() if not is_text(x)]
    if not any((steps > 0).all() or (steps < 0).all() for steps in numbers):
        for test in walk(keep, stop=lambda node: not is_call(node, "and")):
            if _picks_labels(test):
                series &= Program([test])(tested)[0] != 0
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
    if not error.headers:
        return ProblemError(
            f"{error.label} has no row of names. It needs one that holds {error.name!r}, above the data."
        )
    has_numbers = sum(map(is_value, error.headers))
    if has_numbers == len(error.headers) and not source.matrix:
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
