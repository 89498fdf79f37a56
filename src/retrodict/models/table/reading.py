"""From the files that `[model] table` names to their rows."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from retrodict.errors import Finding, ProblemError, listing, located
from retrodict.inference.input_warnings import cautions_about
from retrodict.models.table.rows import LongTable, uncertainty_of
from retrodict.numerics.rows import number_rows, take
from retrodict.problem.dataset import end_to_end, is_missing
from retrodict.problem.problem import Problem
from retrodict.problem.settings import as_tuple
from retrodict.tables import MAX_ROWS, Table, read_table
from retrodict.tables.many import is_pattern, matching

REPEAT_TOLERANCE = 1e-4
"""By which a repeated row may differ, as when it is written with fewer digits."""


@dataclass(frozen=True, kw_only=True)
class TableSettings:
    """The keys of `[model]`."""

    table: Any
    outputs: str | Sequence[str]
    conditions: str | Sequence[str] = ()
    parameters: str | Sequence[str] = ()
    """Needed only before the first run, for a parameter of the table that `observe` or a prior uses too."""
    columns: Mapping[str, str] = field(default_factory=dict)
    sheet: str | int | None = None

    def header(self, name: str) -> str:
        return self.columns.get(name, name)


@dataclass(frozen=True, eq=False)
class TableContents:
    rows: LongTable
    headers: list[str]
    """Of the last table, to which the user is likely to append."""
    labels: list[str]
    unwritten: list[str]
    """The files that do not exist yet, or are empty."""
    findings: list[Finding]
    """Doubts about how the tables were read."""


def read_runs(problem: Problem, settings: TableSettings, needed: Collection[str]) -> TableContents:
    """The tables must have a column for each of the `needed` parameters, and may have one for others."""
    outputs, conditions = as_tuple(settings.outputs), as_tuple(settings.conditions)
    sources = [each for source in as_tuple(settings.table) for each in _matches(problem.path(source))]
    unwritten = [source for source in sources if isinstance(source, os.PathLike) and _is_unwritten(Path(source))]
    wanted = [settings.header(name) for name in (*needed, *conditions, *outputs)]
    with located("[model] table"):
        tables = [
            read_table(source, wanted, sheet=settings.sheet, reserved=problem.parameters)
            for source in sources
            if not any(source is other for other in unwritten)
        ]
        if sum(map(len, tables)) > MAX_ROWS:
            raise ProblemError(f"The tables hold more than the limit of {MAX_ROWS:,} rows. Leave out distant runs.")
        parameters = [
            name
            for name in problem.parameters
            if name in needed or (tables and all(settings.header(name) in table.headers for table in tables))
        ]
        rows = _sorted_into_runs(tables, settings, parameters)
    headers = tables[-1].headers if tables else []
    labels = [table.label for table in tables]
    findings = [finding for table in tables for finding in cautions_about(table.label, table.cautions)]
    return TableContents(rows, headers, labels, [Path(path).name for path in unwritten], findings)


def _matches(source: Any) -> list[Any]:
    """The files of a pattern. One that has none yet counts as a file that is not written."""
    if isinstance(source, Path) and is_pattern(source):
        with suppress(ProblemError):
            return matching(source)
    return [source]


def _is_unwritten(path: Path) -> bool:
    return not path.exists() or (path.is_file() and not path.stat().st_size)


def _sorted_into_runs(tables: list[Table], settings: TableSettings, parameters: list[str]) -> LongTable:
    size, names = sum(map(len, tables)), as_tuple(settings.outputs)
    values = {name: _key_column(tables, settings.header(name), labels=False) for name in parameters}
    run, first_of_run = number_rows([_without_jitter(column) for column in values.values()], size)
    conditions = {
        name: _key_column(tables, settings.header(name), labels=True) for name in as_tuple(settings.conditions)
    }
    setting, first_of_setting = number_rows(list(conditions.values()), size)
    outputs = {}
    for name in names:
        outputs[name] = end_to_end([table.numbers(settings.header(name), finite=False) for table in tables])
        for spelling in [uncertainty_of(name), "uncertainty"] if len(names) == 1 else [uncertainty_of(name)]:
            if tables and all(table.has(settings.header(spelling)) for table in tables):
                stated = [table.numbers(settings.header(spelling), finite=False) for table in tables]
                outputs.setdefault(uncertainty_of(name), end_to_end(stated))
    rows = LongTable(take(values, first_of_run), take(conditions, first_of_setting), run, setting, outputs)
    _check_repeats(rows, tables, settings)
    return rows


def _key_column(tables: list[Table], header: str, labels: bool) -> np.ndarray:
    parts = [table.labels(header) if labels else table.numbers(header) for table in tables]
    for table, part in zip(tables, parts, strict=True):
        if (gaps := is_missing(part)).any():
            raise ProblemError(
                f"{table.label}, row {table.rows[gaps.argmax()]}: {header} is empty. Fill it in; only outputs may be "
                "empty, for a failed run."
            )
    return end_to_end(parts)


def _without_jitter(column: np.ndarray) -> np.ndarray:
    """Codes that are equal for values which differ only in their last bits."""
    levels = np.unique(column)
    steps = np.diff(levels, prepend=-np.inf) > 1e-13 * np.abs(levels)
    return np.cumsum(steps, dtype=np.int32)[np.searchsorted(levels, column)]


def _check_repeats(rows: LongTable, tables: list[Table], settings: TableSettings) -> None:
    """A row may be given twice, or fill in an empty one, but not contradict another."""
    cells = rows.run.astype(np.int64) * (int(rows.setting.max(initial=0)) + 1) + rows.setting
    for name in as_tuple(settings.outputs):
        filled = np.flatnonzero(np.isfinite(rows.outputs[name]))
        filled = filled[np.argsort(cells[filled], kind="stable")]
        repeats = np.flatnonzero(np.diff(cells[filled]) == 0)
        first, second = (rows.outputs[name][filled[repeats + step]] for step in (0, 1))
        if (clash := np.abs(first - second) > REPEAT_TOLERANCE * np.abs(first)).any():
            places = [_place(tables, filled[repeats[clash.argmax()] + step]) for step in (0, 1)]
            known = {settings.header(word).casefold() for word in (*rows.values, *rows.conditions, *rows.outputs)}
            others = [header for header in tables[0].headers if header.casefold() not in known]
            hint = (
                f", or declare the column that tells them apart ({listing(others)}) as a parameter or in `conditions`"
            )
            raise ProblemError(
                f"{places[0]} and {places[1]} give different {name} for the same parameters and conditions. "
                f"Remove one{hint if others else ''}."
            )


def _place(tables: list[Table], index: int) -> str:
    for table in tables:
        if index < len(table):
            break
        index -= len(table)
    return f"row {table.rows[index]} of {table.label}"
