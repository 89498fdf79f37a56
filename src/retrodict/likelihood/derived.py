"""The `[define]` entries that are reported like parameters."""

from collections.abc import Sequence
from contextlib import suppress

from retrodict.errors import ProblemError
from retrodict.language.algebra import expand_derivatives
from retrodict.language.functions import is_text
from retrodict.language.resolver import Resolver
from retrodict.language.tree import Name, Node, Number, Text, names_in, substitute, symbols_in
from retrodict.likelihood.correlation import lags_in
from retrodict.likelihood.signature import Signature
from retrodict.numerics.rows import Columns
from retrodict.priors.builder import group_columns
from retrodict.priors.prior import Prior
from retrodict.problem.dataset import Dataset, label_of


def derived_quantities(
    resolver: Resolver, prior: Prior, signature: Signature, datasets: Sequence[Dataset]
) -> dict[str, Node]:
    """The definitions that are one number per draw, or one per draw and group or experiment."""
    tables: list[Columns] = [unknown.group_columns for unknown in prior.unknowns.values() if unknown.group_columns]
    if signature.experiments:
        with suppress(ProblemError):  # The model itself explains a column that varies within an experiment.
            constants = [name for name in signature.conditions if name not in signature.domain]
            tables.append(group_columns(datasets, signature.experiments, constants))
    derived = {}
    for name in resolver.written:
        node = expand_derivatives(resolver.definitions[name])
        free = set(names_in(node)) - set(prior.unknowns)
        if not symbols_in(node) & {*prior.unknowns, *signature.outputs} or lags_in(node):
            continue
        if not free:
            derived[name] = node
        elif columns := next((table for table in tables if free <= set(table)), None):
            for index, group in enumerate(next(iter(columns.values()))):
                derived[f"{name}[{label_of(group)}]"] = _in_row(node, columns, index)
    return derived


def _in_row(node: Node, columns: Columns, index: int) -> Node:
    cells = {name: Text(str(x[index])) if is_text(x) else Number(float(x[index])) for name, x in columns.items()}
    return substitute(node, {Name(name): cell for name, cell in cells.items()})
