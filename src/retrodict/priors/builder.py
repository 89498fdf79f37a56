"""Checks each stated prior, and puts them together."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from retrodict.errors import ProblemError, did_you_mean, listing, located
from retrodict.language.algebra import expand_derivatives
from retrodict.language.functions import is_text
from retrodict.language.indexing import check_indices, index_columns, index_names
from retrodict.language.parser import parse
from retrodict.language.program import Program
from retrodict.language.resolver import Resolver, in_order
from retrodict.language.tree import Node, is_call, names_in, symbols_in
from retrodict.numerics.rows import Columns, distinct_rows, size_of, take
from retrodict.priors.copula import Copula, copulas, stated_pairs, used_by
from retrodict.priors.distributions.spec import PRIOR_OPTIONS, DistributionSpec
from retrodict.priors.earlier import earlier_copula, folders_named, reference, table_name
from retrodict.priors.fields.stated import StatedField
from retrodict.priors.prior import Prior, Unknown, Values
from retrodict.problem.dataset import Dataset, as_text, is_missing, label_of
from retrodict.problem.problem import MAX_UNKNOWNS, Problem
from retrodict.problem.series import Series

_MOST_TRIED = 40_000_000


class StatedPriors:
    """The priors as resolved expressions. They come before the data, which supply groups and extents."""

    def __init__(
        self, problem: Problem, resolver: Resolver, outputs: Sequence[str], tables: Mapping[str, Dataset]
    ) -> None:
        """`tables` hold what was read of each earlier fit."""
        self.problem, self.resolver, self.outputs = problem, resolver, outputs
        self.earlier = {name: tables[table_name(at)] for at, names in folders_named(problem).items() for name in names}
        self.specs: dict[str, DistributionSpec] = {}
        self.fields: dict[str, StatedField] = {}
        self.nodes: dict[str, list[Node]] = {}
        self.pairs, implied = stated_pairs(problem.correlations, resolver)
        implied |= {name: reference(table, name) for name, table in self.earlier.items()}
        if carried := [name for pair in self.pairs for name in pair if name in self.earlier]:
            raise ProblemError(f"[[correlations]]: {carried[0]} has those of an earlier fit already. Leave it out.")
        for name, parameter in problem.parameters.items():
            written, shape = problem.prior_of(name), resolver.shapes.get(name, ())
            with located(f"[parameters] {name}"):
                if is_call(written, "field"):
                    if parameter.per:
                        raise ProblemError("A field takes no `per`. Declare a field for each group.")
                    self.fields[name] = StatedField.read(written, resolver.functions[name], resolver)
                    self.nodes[name] = self.fields[name].nodes
                else:
                    own = resolver.elementwise(shape)
                    self.specs[name] = implied.get(name) or DistributionSpec.read(written, own, PRIOR_OPTIONS)
                    self.nodes[name] = self.specs[name].nodes
                self._check_symbols(self.nodes[name], allows_columns=bool(parameter.per), also=set(index_names(shape)))
        with located("[[correlations]]"):
            self._check_symbols(list(self.pairs.values()), allows_columns=False)
        self.requirements: list[Node] = []
        for text in problem.require:
            with located(f"require {text!r}"):
                self.requirements.append(expand_derivatives(resolver.resolve_test(parse(text))))
                self._check_symbols(self.requirements[-1:], allows_columns=False, also=self.group_names())

    def group_names(self) -> set[str]:
        return {parameter.per for parameter in self.problem.parameters.values() if parameter.per}

    def columns_of(self, name: str) -> list[str]:
        """The columns that a per-group prior uses, such as each subject's weight."""
        return [word for word in names_in(*self.nodes[name]) if word not in self.problem.parameters]

    def build(
        self, datasets: Sequence[Dataset], inputs: Mapping[str, Series], domain: Mapping[str, tuple[float, float]]
    ) -> Prior:
        prior, parameters = Prior(inputs, {}), self.problem.parameters
        needs = {name: sorted(symbols_in(*nodes) & set(parameters)) for name, nodes in self.nodes.items()}
        tied: dict[str, Copula] = {}
        for name, copula in copulas(self.pairs, _by_depth(needs)):
            tied[name], needs[name] = copula, sorted({*needs[name], *used_by(copula)} & set(parameters))
        for index, (name, table) in enumerate(self.earlier.items()):
            needs[name] = [other for other in list(self.earlier)[:index] if self.earlier[other] is table]
        for name in _by_depth(needs):
            with located(f"[parameters] {name}"):
                unknown = self._unknown(name, needs[name], prior, datasets, domain)
                if name in self.earlier:
                    partners = {other: prior.unknowns[other].labels for other in needs[name]}
                    unknown = replace(unknown, copula=earlier_copula(self.earlier[name], partners, unknown.labels))
                prior = prior.extended(_tied(unknown, tied[name], prior) if name in tied else unknown)
                if prior.dimension - prior.num_terms > MAX_UNKNOWNS:
                    raise ProblemError(
                        f"This makes more than the limit of {MAX_UNKNOWNS:,} unknowns. Use fewer groups."
                    )
                self._check_possible(name, prior)
        requirements = [(Program([node]), self._groups_of(node, datasets)) for node in self.requirements]
        hints = {name: parameters[name].start for name in prior.unknowns if name in self.specs}
        starts = {name: start for name, start in hints.items() if start is not None}
        prior = replace(prior, requirements=requirements, starts=starts)
        if prior.log_allowed_mass == -np.inf:
            raise ProblemError("No draw from the priors meets `require`. Loosen it, or move the priors to meet it.")
        return prior

    def _groups_of(self, requirement: Node, datasets: Sequence[Dataset]) -> Columns:
        """Those in which it must hold. With several columns, they are the combinations that the data have."""
        names = sorted(set(names_in(requirement)) - set(self.problem.parameters))
        if len(names) < 2:
            return group_columns(datasets, names[0], []) if names else {}
        if not any(set(names) <= set(dataset.columns) for dataset in datasets):
            raise ProblemError(f"`require` compares groups of {listing(names)}, but no [[data]] has all. Require less.")
        columns = _complete_rows(datasets, names)
        return distinct_rows([(columns, size_of(columns))], names)[0]

    def _check_symbols(self, nodes: Sequence[Node], allows_columns: bool, also: set[str] | None = None) -> None:
        if outputs := sorted(symbols_in(*nodes) & set(self.outputs)):
            raise ProblemError(f"{outputs[0]} comes from the model, so it cannot shape a prior. State it as [[data]].")
        for word in [] if allows_columns else names_in(*nodes):
            if word not in self.problem.parameters and word not in (also or ()):
                hint = did_you_mean(word, [*self.problem.parameters, *self.problem.define]) or " Declare it."
                raise ProblemError(f"{word!r} is not a parameter or a constant.{hint}")

    def _unknown(
        self, name: str, needs: list[str], prior: Prior, datasets: Sequence[Dataset], domain: Mapping[str, Any]
    ) -> Unknown:
        parameter, program = self.problem.parameters[name], Program(self.nodes[name])
        per, basis = parameter.per or None, None
        if name not in self.specs:
            _, sd, length = prior.evaluate(program, _trial_values(prior, 4000), {})
            if not (np.all(sd > 0) and np.all(length > 0)):
                raise ProblemError("A field's sd and length must be positive. Give them priors that are.")
            basis = self.fields[name].basis(length, datasets, domain)
        shape = self.resolver.shapes.get(name, ())
        columns = group_columns(datasets, per, self.columns_of(name)) if per else index_columns(shape)
        check_indices(self.nodes[name], self.resolver.shapes, columns)
        return Unknown(
            name=name,
            unit=parameter.unit,
            program=program,
            needs=frozenset(needs).union(*(prior.unknowns[needed].needs for needed in needs)),
            spec=self.specs.get(name),
            basis=basis,
            per=per,
            groups=columns[per] if per else None,
            group_columns=columns,
            shape=shape,
        )

    def _check_possible(self, name: str, prior: Prior) -> None:
        if name not in self.specs:
            return
        parameter, unknown = self.problem.parameters[name], prior.unknowns[name]
        values = _trial_values(prior, 200) if unknown.needs else {}
        with np.errstate(all="ignore"):
            distribution = prior.distribution(name, values)
            finite = np.all([np.isfinite(arg).all() for arg in distribution.args])
            for holds, rule in [(finite, "its arguments must be finite numbers"), *distribution.rules()]:
                if not np.all(holds):
                    remedy = "Give the parameters it uses priors that keep it so." if unknown.needs else "Correct it."
                    raise ProblemError(f"{parameter.prior} is impossible: {rule}. {remedy}")
            if parameter.start is not None and not np.any(distribution.contains(parameter.start)):
                raise ProblemError(f"start = {parameter.start} lies outside {parameter.prior}. Change one of them.")


def _by_depth(needs: Mapping[str, Sequence[str]]) -> list[str]:
    """Each after those that it needs, and otherwise as declared."""
    depth: dict[str, int] = {}
    for name in in_order(needs, "[parameters]"):
        depth[name] = 1 + max((depth[needed] for needed in needs[name]), default=0)
    return sorted(needs, key=depth.__getitem__)


def _tied(unknown: Unknown, copula: Copula, prior: Prior) -> Unknown:
    for other in (unknown, *(prior.unknowns[name] for name in copula.partners)):
        if not other.spec or other.is_count:
            raise ProblemError(f"{other.name} is a field or a count, and cannot be correlated. Leave it out.")
        if (other.per, other.shape) != (unknown.per, unknown.shape) or not np.array_equal(other.groups, unknown.groups):  # type: ignore[arg-type]
            raise ProblemError(
                f"It is correlated with {other.name}, so both need the same groups or shape. Give them the same."
            )
    return replace(unknown, copula=copula)


def _trial_values(prior: Prior, count: int) -> Values:
    """Fewer beside a field of very many terms."""
    count = min(count, _MOST_TRIED // (1 + prior.num_terms))
    return prior.values(np.random.default_rng(0).standard_normal((count, prior.dimension)))


def _complete_rows(datasets: Sequence[Dataset], names: Sequence[str]) -> Columns:
    holders = [dataset for dataset in datasets if set(names) <= set(dataset.columns)]
    if not holders:
        raise ProblemError(f"No [[data]] uses it, so there are no groups of {names[0]!r}. Use it, or remove it.")
    columns = {}
    for name in names:
        parts = [dataset.columns[name] for dataset in holders]
        columns[name] = np.concatenate([as_text(part) for part in parts] if any(map(is_text, parts)) else parts)
    return take(columns, ~np.any([is_missing(column) for column in columns.values()], axis=0))


def group_columns(datasets: Sequence[Dataset], per: str, others: Sequence[str]) -> Columns:
    """The distinct groups, and for each the one value of the other columns."""
    columns = _complete_rows(datasets, list(dict.fromkeys([per, *others])))
    groups, first, index = np.unique(columns[per], return_index=True, return_inverse=True)
    for name, column in columns.items():
        varies = column != column[first][index]
        if varies.any():
            group = label_of(groups[index[varies][0]])
            raise ProblemError(
                f"Its prior uses {name!r}, which varies within {per} = {group}. Give each group one value."
            )
    return take(columns, first)
