"""Where to predict: the conditions, from a table or given by name."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from retrodict.errors import ProblemError, did_you_mean, listing
from retrodict.inference.setup import Setup
from retrodict.language.functions import is_text
from retrodict.numerics.rows import Columns
from retrodict.priors.builder import group_columns
from retrodict.problem.dataset import ColumnKinds, Dataset, compared_with_text, header_of, is_missing, read_dataset
from retrodict.problem.problem import TableSource
from retrodict.problem.series import find_labels
from retrodict.results.quantities import Quantity, conditions_of
from retrodict.tables import MissingColumn, read_table
from retrodict.tables.headers import ColumnQuery


def conditions_for(
    setup: Setup, wanted: Sequence[Quantity], table: Any, given: Mapping[str, Any], extra: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """Columns of one length, from a table, from values given by name, or from both. `extra` ones are read too."""
    names = list(dict.fromkeys([*(name for quantity in wanted for name in quantity.columns(setup)), *extra]))
    renamed = {header_of(name, data) for data in setup.problem.data for name in data.columns} - conditions_of(setup)
    if table is None and renamed & set(given):
        table, given = given, {}
    from_table = {} if table is None else _from_table(setup, table, wanted, names)
    columns = _broadcast({**from_table, **given}, setup, names)
    if any(len(column) == 0 for column in columns.values()):
        raise ProblemError("There are no conditions to predict at. Give at least one row.")
    _check_labels(setup, columns)
    return columns | _of_experiments(setup, columns)


def _from_table(setup: Setup, table: Any, wanted: Sequence[Quantity], names: Sequence[str]) -> Columns:
    """Each column may go by the problem's name for it, or by its header in the data."""
    spellings = [(name, data) for data in reversed(setup.problem.data) for name in names if name in data.columns]
    # A position means nothing in another table.
    spellings = [(name, data) for name, data in spellings if isinstance(header_of(name, data), str)]
    sought = ColumnQuery((*names, *(header_of(name, data) for name, data in spellings)), (), "")
    try:
        headers = list(read_table(table, sought.wanted).headers)
    except MissingColumn as error:
        headers = error.headers
    renames = {name: data.columns[name] for name, data in spellings if sought.positions(header_of(name, data), headers)}
    texts = compared_with_text(*(node for quantity in wanted for node in quantity.nodes))
    texts |= {name for dataset in setup.datasets for name, column in dataset.columns.items() if is_text(column)}
    groups = {parameter.per or "" for parameter in setup.problem.parameters.values()}
    groups.add(setup.signature.experiments or "")
    kinds = ColumnKinds(texts=texts, groups=groups, unbounded=[setup.signature.time or ""])

    def read(columns: Mapping[str, Any]) -> Dataset:
        held = [name for name in names if name in columns or sought.positions(name, headers)]
        source, problem = TableSource(table, columns=columns), setup.problem.replace(folder=".")
        return read_dataset(source, problem, setup.resolver, held, kinds)

    try:
        found = read(renames)
    except ProblemError:  # A header may be both, as where numbers stand under the name that the data's dates had.
        found = read({name: entry for name, entry in renames.items() if name not in headers})
    for name, column in found.columns.items():
        if (gaps := is_missing(column)).any():
            raise ProblemError(f"{name} is empty in row {found.rows[gaps][0]} of {found.label}. Fill it in.")
    _check_nothing_is_ignored(found, names, setup)
    if names and not found.columns:
        raise ProblemError(f"{found.label} has none of the conditions. Give it {listing(names)}.")
    return found.columns


def _check_nothing_is_ignored(table: Dataset, names: Sequence[str], setup: Setup) -> None:
    """Other columns may ride along, but not one that looks meant as a condition."""
    in_data = {header for dataset in setup.datasets for header in (*dataset.columns, *dataset.unused)}
    for header in [header for header in table.unused if header not in in_data]:
        if header in (*setup.problem.parameters, *setup.problem.define):
            raise ProblemError(
                f"{table.label} has a column {header}, which the problem itself sets. Remove or rename it."
            )
        for name in [name for name in names if name not in table.columns and len(name) > 1]:
            if did_you_mean(header, [name]) or header.casefold().startswith(name.casefold()):
                raise ProblemError(f"{table.label} has a column {header!r}, but no {name!r}. Rename it, or add {name}.")


def _broadcast(conditions: Mapping[str, Any], setup: Setup, used: Sequence[str]) -> dict[str, np.ndarray]:
    """Arrays and single values, spread to one length."""
    for name in conditions:
        if name not in {*used, *conditions_of(setup)}:
            hint = did_you_mean(name, used) or f" It depends on {listing(used) or 'no condition'}."
            raise ProblemError(f"The prediction does not depend on {name!r}.{hint}")
    try:
        arrays = dict(zip(conditions, np.broadcast_arrays(*map(np.asarray, conditions.values())), strict=True))
    except ValueError:
        raise ProblemError(f"{listing(conditions)} differ in length. Give single values or equal lengths.") from None
    for name, array in arrays.items():
        if array.dtype.kind in "mM":
            raise ProblemError(
                f"{name} is given as dates or durations. Give numbers, or dates in a table like the data's."
            )
    return {name: np.ravel(array).astype(str if array.dtype.kind in "UO" else float) for name, array in arrays.items()}


def _check_labels(setup: Setup, columns: Columns) -> None:
    """A label in another letter case would pass for a new one, or fail a test such as `state == 'treated'`."""
    for name in [name for name, column in columns.items() if is_text(column)]:
        known = {str(x) for dataset in setup.datasets for x in np.unique(dataset.columns.get(name, [])).tolist()}
        folded = {label.casefold(): label for label in sorted(known)}
        for label in sorted(set(columns[name].tolist()) - known):
            if meant := folded.get(label.strip().casefold()):
                raise ProblemError(f"{name} is {label!r}, but the data have {meant!r}. Spell it as they do.")


def _of_experiments(setup: Setup, columns: Columns) -> dict[str, np.ndarray]:
    """For experiments that are named, the conditions that they had in the data, unless others are given."""
    signature = setup.signature
    lacking = [name for name in signature.conditions if name not in (*signature.domain, *columns)]
    column = signature.experiments
    if not lacking or not column or column not in columns:
        return {}
    known = group_columns(setup.datasets, column, lacking)
    index = find_labels(known[column], columns[column], f"The data, which would supply {listing(lacking)},")
    return {name: known[name][index] for name in lacking}
