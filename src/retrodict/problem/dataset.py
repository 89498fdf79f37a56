"""From a table as stated in the problem to the columns that its expressions need."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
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
from retrodict.problem.settings import check_keys
from retrodict.tables import MissingColumn, Table, read_table

_HINTS = {"true": " Write 1 for true.", "false": " Write 0 for false.", "e": " For a power of e, write exp(...)."}


@dataclass(frozen=True, eq=False)
class Dataset:
    """Renamed and filtered columns. A missing cell is NaN, or "" in a column of text."""

    label: str
    columns: Mapping[str, np.ndarray]
    rows: np.ndarray
    """Row numbers as the user sees them."""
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
    unfiltered: Collection[str] = (),
) -> Dataset:
    """Read the named columns as numbers, but `texts` as text, and `labels` and `groups` as whichever they hold.

    The `unfiltered` ones are also read at the rows of the same series that `where` leaves out.
    """
    keep = _filter(source, problem, resolver)
    filtering = names_in(keep) if keep else []
    headers = {name: header_of(name, source) for name in (*names, *filtering)}
    declared = [*problem.parameters, *problem.define, *resolver.functions]
    wanted = list(dict.fromkeys(headers.values()))
    try:
        table = read_table(_location(source, problem), wanted, sheet=source.sheet, reserved=declared)
    except MissingColumn as error:
        raise _undeclared(error, source, declared) from None

    def column(table: Table, name: str, texts: Collection[str]) -> np.ndarray:
        if isinstance(dates := source.columns.get(name), Mapping):
            return table.times(headers[name], **{key: value for key, value in dates.items() if key != "from"})
        kinds = [(texts, table.texts), (groups, table.groups), (labels, table.labels)]
        return next((read for names, read in kinds if name in names), table.numbers)(headers[name])

    if not len(table):
        raise ProblemError(f"{table.label} has a header but no rows. Add the readings below it.")
    notes, cautions, num_rows, wide = [], [], len(table), None
    if keep:
        deciding = {name: column(table, name, compared_with_text(keep)) for name in filtering}
        with np.errstate(all="ignore"):
            kept = np.broadcast_to(Program([keep])(deciding)[0] != 0, len(table))
        notes.append(f"where = {source.where!r} keeps {kept.sum():,} of {len(table):,} rows.")
        if not kept.any():
            seen = "; ".join(f"{n} holds {listing(map(label_of, np.unique(c)), 6)}" for n, c in deciding.items())
            raise ProblemError(f"where = {source.where!r} keeps no row of {table.label} ({seen}). Change the filter.")
        cautions = absent_labels([keep], deciding)
        if unfiltered and set(unfiltered) <= set(names) and not kept.all():
            with suppress(ProblemError):  # Rows that cannot be read are no part of the series.
                every = {name: column(table, name, texts) for name in unfiltered}
                wide = _same_series(keep, kept, deciding, every)
        table = table.take(kept)
    taken = {*headers.values(), *(header_of(name, source) for name in source.columns)}
    columns = {name: column(table, name, texts) for name in names}
    unused = [header for header in table.headers if header not in taken]
    clock = table.headers[0] if unfiltered and table.headers[0] in unused and NAME.fullmatch(table.headers[0]) else ""
    places = table.labels(clock) if clock and clock not in declared else np.zeros(2)
    clock = clock if not is_text(places) and (np.diff(places) > 0).all() and len(places) == len(table) else ""
    columns |= {clock: places} if clock else {}
    if wide and any(is_text(x) != is_text(columns[name]) for name, x in wide["columns"].items()):
        wide = None
    notes, cautions = table.notes + notes, table.cautions + cautions
    return Dataset(table.label, columns, table.rows, notes, unused, cautions, num_rows - len(table), wide, clock=clock)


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


def _location(source: TableSource, problem: Problem) -> Any:
    """The shorter way to write the path, for messages."""
    path = problem.path(source.file)
    return path.relative_to(Path.cwd()) if isinstance(path, Path) and path.is_relative_to(Path.cwd()) else path


def _filter(source: TableSource, problem: Problem, resolver: Resolver) -> Node | None:
    if source.where is None:
        return None
    with located("where"):
        keep = resolver.resolve_test(parse(source.where))
        if unknown := sorted(symbols_in(keep) & {*problem.parameters, *resolver.functions}):
            raise ProblemError(f"{unknown[0]} is not a column. A filter can use only columns and constants.")
    return expand_derivatives(keep)


def header_of(name: str, source: TableSource) -> str:
    entry = source.columns.get(name)
    if isinstance(entry, Mapping):
        check_keys(entry, ("from", "since", "unit", "format"), f"columns {name}", required=["from", "since", "unit"])
        return str(entry["from"])
    if entry is None and (renamed := [new for new, old in source.columns.items() if old == name]):
        raise ProblemError(f"Column {name!r} is renamed to {renamed[0]!r}, which hides the old name. Use the new one.")
    return entry or name


def _undeclared(error: MissingColumn, source: TableSource, declared: list[str]) -> ProblemError:
    """Any name that nothing declares is looked for among the columns, so a misspelt parameter ends up here."""
    if error.name in [header_of(name, source) for name in source.columns]:
        return error
    hint = _HINTS.get(error.name.casefold()) or did_you_mean(error.name, [*declared, *source.columns, *error.headers])
    if not hint and not NAME.fullmatch(error.name):
        hint = " The left of ~ must be a column as it is. For noise that acts on logs, write y ~ lognormal(log(f), sd)."
    return ProblemError(
        f"{error.name!r} is not a parameter, a definition or a column of {error.label} ({listing(error.headers)})."
        + (hint or f' Declare it, or name its column with columns = {{ {error.name} = "..." }}.')
    )
