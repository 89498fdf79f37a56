"""What can be predicted, and the conditions that it needs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from retrodict.core.dataset import Dataset, compared_with_text, header_of, is_missing, read_dataset
from retrodict.core.distributions.law import Law
from retrodict.core.model import Columns
from retrodict.core.prior_builder import group_columns
from retrodict.core.problem import Source
from retrodict.core.series import find_labels
from retrodict.core.setup import Setup
from retrodict.errors import ProblemError, did_you_mean, listing, located
from retrodict.language.algebra import expand_derivatives
from retrodict.language.functions import is_text
from retrodict.language.parser import parse
from retrodict.language.tree import Node, names_in


@dataclass(frozen=True, eq=False)
class Quantity:
    """An observed column, which has noise, or any other expression, which has none."""

    name: str
    nodes: Sequence[Node]
    """The expression, or the arguments of `law`."""
    needs: Sequence[str]
    """The columns without which there is no curve."""
    defaults: Mapping[str, Any]
    """The columns that were the same in every row of the data."""
    law: Law | None = None

    def columns(self, setup: Setup) -> list[str]:
        return _columns_in(self.nodes, setup)


def quantities(setup: Setup, what: str | Sequence[str] | None = None) -> list[Quantity]:
    """By default the observed columns or, where there are none, the model's outputs."""
    observed: dict[str, Quantity] = {}
    for o in setup.likelihood.observations:
        law = replace(o.law, correlation=None)
        shaping = law.nodes[:2] if law.name == "binomial" else law.signal
        same = [other for other in setup.likelihood.observations if (other.name, other.law) == (o.name, o.law)]
        defaults = _constants([other.site.columns for other in same])
        name = o.name if o is same[0] and o.name not in observed else f"{o.name} ({o.block + 1})"
        if o is same[0]:
            observed[name] = Quantity(name, law.nodes, _columns_in(shaping, setup), defaults, law)
    if what is None:
        what = list(observed) or setup.model.outputs
    return [_named(text, observed, setup) for text in ([what] if isinstance(what, str) else what)]


def request(
    setup: Setup, what: str | Sequence[str] | None, table: Any, conditions: Mapping[str, Any]
) -> tuple[list[Quantity], dict[str, np.ndarray]]:
    """What to predict and where, from a table, from conditions given by name, or from both."""
    wanted = quantities(setup, what)
    if table is None and set(conditions) & set(_renamed_headers(setup)):
        table, conditions = conditions, {}
    from_table = {} if table is None else _read_conditions(setup, table, wanted, conditions)
    columns = _given_conditions(from_table | dict(conditions), setup, wanted)
    columns |= _of_experiments(setup, columns)
    return _possible(wanted, columns, every=what is not None), columns


def _renamed_headers(setup: Setup) -> list[str]:
    renames = [(name, header_of(name, data)) for data in setup.problem.data for name in data.columns]
    return [header for _, header in renames if header not in _conditions_of(setup)]


def _of_experiments(setup: Setup, columns: Columns) -> dict[str, np.ndarray]:
    """For experiments that are named, the conditions that they had in the data, unless others are given."""
    model = setup.model
    lacking = [name for name in model.conditions if name not in (*model.domain, *columns)]
    if not lacking or model.experiments not in columns:
        return {}
    known = group_columns(setup.datasets, name := str(model.experiments), lacking)
    index = find_labels(known[name], columns[name], f"The data, which would supply {listing(lacking)},")
    return {name: known[name][index] for name in lacking}


def _read_conditions(
    setup: Setup, table: Any, wanted: Sequence[Quantity], given: Collection[str]
) -> dict[str, np.ndarray]:
    """The columns of a table that the quantities can use, under the problem's names or the data's own headers."""
    names = list(dict.fromkeys(name for quantity in wanted for name in quantity.columns(setup)))
    least = min(([n for n in q.needs if n not in (*q.defaults, *given)] for q in wanted), key=len, default=[])
    labels = {name for dataset in setup.datasets for name, column in dataset.columns.items() if is_text(column)}
    texts = compared_with_text(*(node for quantity in wanted for node in quantity.nodes))
    problem = setup.problem.replace(folder=".")
    errors = []
    for renames in [*(data.columns for data in setup.problem.data if data.columns), {}]:
        source = Source(table, columns=renames)
        try:
            found = read_dataset(source, problem, setup.resolver, least, optional=names, texts=texts | labels)
        except ProblemError as error:
            errors.append(error)
            continue
        for name, column in found.columns.items():
            if (gaps := is_missing(column)).any():
                raise ProblemError(f"{name} is empty in row {found.rows[gaps][0]} of {found.label}. Fill it in.")
        _check_nothing_is_ignored(found, names, setup)
        if found.columns or not names:
            return dict(found.columns)
    raise errors[-1] if errors else ProblemError(f"The table has none of the conditions. Give it {listing(names)}.")


def _check_nothing_is_ignored(table: Dataset, names: Sequence[str], setup: Setup) -> None:
    """Other columns may ride along, but not one that looks meant as a condition."""
    in_data = {header for dataset in setup.datasets for header in (*dataset.columns, *dataset.unused)}
    for header in [header for header in table.unused if header not in in_data]:
        if header in (*setup.problem.parameters, *setup.problem.define):
            raise ProblemError(
                f"{table.label} has a column {header}, which the problem itself sets. Remove or rename it."
            )
        for name in [name for name in names if name not in table.columns]:
            if len(name) > 1 and (did_you_mean(header, [name]) or header.casefold().startswith(name.casefold())):
                raise ProblemError(f"{table.label} has a column {header!r}, but no {name!r}. Rename it, or add {name}.")


def _given_conditions(conditions: Mapping[str, Any], setup: Setup, wanted: Sequence[Quantity]) -> dict[str, np.ndarray]:
    """Arrays and single values, broadcast against each other."""
    used = list(dict.fromkeys(name for quantity in wanted for name in quantity.columns(setup)))
    known = {*used, *_conditions_of(setup)}
    for name in conditions:
        if name not in known:
            hint = did_you_mean(name, used) or f" It depends on {listing(used) or 'no condition'}."
            raise ProblemError(f"The prediction does not depend on {name!r}.{hint}")
    try:
        arrays = np.broadcast_arrays(*map(np.asarray, conditions.values()))
        columns = [np.ravel(array).astype(str if array.dtype.kind in "UO" else float) for array in arrays]
    except ValueError:
        raise ProblemError(f"{listing(conditions)} differ in length. Give single values or equal lengths.") from None
    return dict(zip(conditions, columns, strict=True))


def _possible(wanted: Sequence[Quantity], columns: Columns, every: bool) -> list[Quantity]:
    """The quantities that the columns suffice for. It is an error if there is none, or if `every` one was asked for."""
    lacking = {q: [name for name in q.needs if name not in columns and name not in q.defaults] for q in wanted}
    short = [quantity for quantity in wanted if lacking[quantity]]
    if short and (every or len(short) == len(wanted)):
        raise ProblemError(f"To predict {short[0].name}, give values of {listing(lacking[short[0]])}.")
    return [quantity for quantity in wanted if quantity not in short]


def _named(text: str, observed: Mapping[str, Quantity], setup: Setup) -> Quantity:
    if text in observed:
        return observed[text]
    with located(f"what={text!r}"):
        node = expand_derivatives(setup.resolver.resolve(parse(text)))
        for name in _columns_in([node], setup):
            if name not in _conditions_of(setup):
                options = [*observed, *setup.resolver.functions, *setup.problem.define, *setup.problem.parameters]
                raise ProblemError(
                    f"The problem has no {name!r}.{did_you_mean(name, options) or f' It has {listing(options)}.'}"
                )
    return Quantity(text, [node], _columns_in([node], setup), _constants([d.columns for d in setup.datasets]))


def _conditions_of(setup: Setup) -> set[str]:
    tables = [*(dataset.columns for dataset in setup.datasets), *setup.resolver.functions.values()]
    return {name for names in tables for name in names}


def _columns_in(nodes: Sequence[Node], setup: Setup) -> list[str]:
    return [name for name in names_in(*nodes) if name not in setup.prior.unknowns]


def _constants(tables: Sequence[Columns]) -> dict[str, Any]:
    firsts = {name: column[0] for table in tables for name, column in table.items() if len(column)}
    return {name: x for name, x in firsts.items() if all(np.all(t[name] == x) for t in tables if name in t)}
