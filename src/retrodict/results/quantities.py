"""What can be predicted, and the conditions that it needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from retrodict.errors import ProblemError, choices, listing, located
from retrodict.inference.setup import Setup
from retrodict.language.algebra import expand_derivatives
from retrodict.language.parser import parse
from retrodict.language.tree import Name, Node, names_in, symbols_in, with_children
from retrodict.likelihood.observation import Observation
from retrodict.numerics.rows import Columns
from retrodict.priors.distributions.spec import DistributionSpec


@dataclass(frozen=True, eq=False)
class Quantity:
    """An observed column, which has noise, or any other expression, which has none."""

    name: str
    nodes: Sequence[Node]
    """The expression, or the arguments of `spec`."""
    needs: Sequence[str]
    """The columns without which there is no curve."""
    defaults: Mapping[str, Any]
    """The columns that were the same in every row of the data."""
    spec: DistributionSpec | None = None
    follows: Observation | None = None
    """The readings whose noise is correlated with that of a new one."""

    def columns(self, setup: Setup) -> list[str]:
        return _columns_in(self.nodes, setup)


def quantities(setup: Setup, what: str | Sequence[str] | None = None) -> list[Quantity]:
    """By default the observed columns or, where there are none, the model's outputs."""
    observed: dict[str, Quantity] = {}
    for o in setup.likelihood.observations:
        spec = replace(o.spec, correlation=None)
        shaping = spec.nodes[:2] if spec.name == "binomial" else spec.signal
        same = [other for other in setup.likelihood.observations if (other.name, other.spec) == (o.name, o.spec)]
        same = [o] if o.correlation else same  # Blocks are independent, so each has a forecast of its own.
        defaults = _constants([other.row_set.columns for other in same])
        if o is same[0]:
            name = o.name if o.name not in observed else f"{o.name} ({o.block + 1})"
            follows = o if o.correlation else None
            observed[name] = Quantity(name, spec.nodes, _columns_in(shaping, setup), defaults, spec, follows)
    if what is None:
        what = list(observed) or setup.signature.outputs
    return [_named(text, observed, setup) for text in ([what] if isinstance(what, str) else what)]


def distributed(setup: Setup) -> list[str]:
    """The unknown functions: the fields, and the definitions that spread an array of unknowns over the domain."""
    prior, found = setup.prior, [name for name, unknown in setup.prior.unknowns.items() if unknown.basis]
    for name in setup.resolver.written:
        node = setup.resolver.definitions[name]
        columns = set(_columns_in([node], setup))
        if symbols_in(node) & set(prior.shapes) and columns and columns <= set(setup.signature.domain):
            found.append(name)
    return found


def possible(wanted: Sequence[Quantity], columns: Columns, every: bool) -> list[Quantity]:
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
        if text in setup.prior.unknowns and setup.prior.unknowns[text].basis:  # Over a state, and not at it.
            node = with_children(node, tuple(map(Name, setup.resolver.functions[text])))
        for name in _columns_in([node], setup):
            if name not in conditions_of(setup):
                options = [*observed, *setup.resolver.functions, *setup.problem.define, *setup.problem.parameters]
                raise ProblemError(f"The problem has no {name!r}.{choices(name, options)}")
    return Quantity(text, [node], _columns_in([node], setup), _constants([d.columns for d in setup.datasets]))


def conditions_of(setup: Setup) -> set[str]:
    """Every column that the data have, or that a function of the problem takes."""
    tables = [*(dataset.columns for dataset in setup.datasets), *setup.resolver.functions.values()]
    return {name for names in tables for name in names if ":" not in name}


def _columns_in(nodes: Sequence[Node], setup: Setup) -> list[str]:
    return [name for name in names_in(*nodes) if name not in setup.prior.unknowns]


def _constants(tables: Sequence[Columns]) -> dict[str, Any]:
    firsts = {name: column[0] for table in tables for name, column in table.items() if len(column)}
    return {name: x for name, x in firsts.items() if all(np.all(t[name] == x) for t in tables if name in t)}
