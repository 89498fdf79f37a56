"""A problem with its names resolved, its tables read and its input checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from retrodict.errors import Finding, ProblemError, listing, located
from retrodict.inference import input_warnings
from retrodict.inference.model import Model, Scope
from retrodict.language.parser import parse_observation
from retrodict.language.resolver import Resolver
from retrodict.language.tree import Call, Name, names_in, symbols_in, walk
from retrodict.likelihood.correlation import lags_in
from retrodict.likelihood.covariance import covariance_name, read_covariances
from retrodict.likelihood.likelihood import Likelihood, derived_quantities
from retrodict.likelihood.observation import Observation
from retrodict.likelihood.signature import RowSet, Signature
from retrodict.numerics.rows import distinct_rows, take
from retrodict.priors.builder import StatedPriors
from retrodict.priors.distributions.spec import KNOWN_VARIANCE, NOISE_OPTIONS, DistributionSpec
from retrodict.priors.earlier import folders_named, table_name, with_earlier_fits
from retrodict.priors.prior import Prior
from retrodict.problem.dataset import (
    ColumnKinds,
    Dataset,
    as_text,
    compared_with_text,
    is_missing,
    label_of,
    read_dataset,
)
from retrodict.problem.problem import Data, Problem
from retrodict.problem.series import Series
from retrodict.problem.settings import as_tuple

Read = TypeVar("Read")


@dataclass(frozen=True, eq=False)
class Setup(Scope):
    problem: Problem
    model: Model
    resolver: Resolver
    findings: Sequence[Finding]
    """About the problem as stated: missing readings, unused parameters, hidden columns."""

    @property
    def signature(self) -> Signature:
        return self.model.signature


def assemble(
    problem: Problem,
    model: Model,
    datasets: Sequence[Dataset] = (),
    input_tables: Mapping[str, Dataset] | None = None,
    *,
    with_readings: bool = True,
    prior: Prior | None = None,
) -> Setup:
    """Tables that are given, as from a stored posterior, are not read again.

    Without readings, as for simulating them, the observed columns need not exist and are NaN.
    A `prior` that is given keeps its groups and extents, though the tables may now hold fewer rows.
    """
    signature = model.signature
    lookups = {
        name: each for name, each in model.lookups().items() if name not in (*problem.parameters, *problem.define)
    }
    resolver = problem.resolver(
        signature.outputs, signature.conditions, {name: each.arguments for name, each in lookups.items()}
    )
    input_tables, inputs = with_earlier_fits(problem, input_tables or {}), {}
    priors = StatedPriors(problem, resolver, signature.outputs, input_tables)
    specs = [_specs(data, resolver, f"[[data]] {i + 1}") for i, data in enumerate(problem.data)]
    read = list(datasets)
    input_tables |= {place: table() for place, table in model.own_tables().items() if place not in input_tables}
    for block in range(len(datasets), len(specs)):
        dataset = _read(block, specs[block], priors, model, with_readings, read_dataset)
        read.append(model.readings_in(block, dataset, input_tables))
    if signature.experiments and len(read) > len(datasets):
        check_constant(read, model, input_tables)
    for name, stated in problem.inputs.items():
        with located(f"[inputs.{name}]"):
            if name not in input_tables:
                input_tables[name] = read_input(name, problem, resolver, read_dataset)
            inputs[name] = Series(name, stated, input_tables[name])
    prior = prior or replace(priors.build(read, inputs, signature.domain), lookups=lookups)

    observations, findings = [], []
    for block, dataset in enumerate(read):
        input_tables |= read_covariances(problem, resolver, block, dataset, input_tables)
        for name, spec in specs[block]:
            place = f"[[data]] {block + 1} ({dataset.label}), {name}"
            row_set, dropped = _complete_rows(place, name, spec, dataset, with_readings)
            findings += dropped
            if not row_set.size:
                continue
            matrix = input_tables[covariance_name(spec.covariance, dataset)] if spec.covariance else None
            observations.append(Observation(name, spec, row_set, block, signature, prior, matrix))
            if with_readings:
                with located(place):
                    observations[-1].check_readings(signature.outputs)
    if problem.data and not observations:
        raise ProblemError(f"There is nothing to fit: {findings[0].message}")
    derived = derived_quantities(problem.reported, resolver, prior, signature, read)
    likelihood = Likelihood(observations, derived, signature, prior)
    used = symbols_in(*(node for block in specs for _, spec in block for node in spec.nodes)) | signature.parameters
    findings += [
        *model.findings,
        *input_warnings.unused_parameters(problem, prior, used),
        *input_warnings.unusable_definitions(problem, resolver, read),
        *input_warnings.hidden_columns(problem, read),
        *input_warnings.cautions([*read, *input_tables.values()], observations),
        *input_warnings.readings_used_twice(
            [input_tables[table_name(at)] for at in folders_named(problem)], observations
        ),
        *input_warnings.inputs_overrun(prior, signature, observations),
    ]
    return Setup(prior, likelihood, read, input_tables, problem, model, resolver, findings)


def read_blocks(
    problem: Problem, model: Model, earlier: Mapping[str, Dataset], read: Callable[..., Read]
) -> list[Read]:
    """Each `[[data]]` block, by a function with the arguments of `read_dataset`."""
    resolver = problem.resolver(model.signature.outputs, model.signature.conditions)
    priors = StatedPriors(problem, resolver, model.signature.outputs, earlier)
    specs = [_specs(data, resolver, f"[[data]] {i + 1}") for i, data in enumerate(problem.data)]
    return [_read(block, lines, priors, model, True, read) for block, lines in enumerate(specs)]


def read_input(name: str, problem: Problem, resolver: Resolver, read: Callable[..., Read]) -> Read:
    stated, over = problem.inputs[name], as_tuple(problem.inputs[name].over)
    return read(stated, problem, resolver, [*over, stated.value], ColumnKinds(labels=over if len(over) > 1 else ()))


def _specs(data: Data, resolver: Resolver, place: str) -> list[tuple[str, DistributionSpec]]:
    specs: list[tuple[str, DistributionSpec]] = []
    for text in as_tuple(data.observe):
        with located(f"{place} observe"):
            name, noise = parse_observation(text)
            if (line := (name, DistributionSpec.read(noise, resolver, NOISE_OPTIONS))) in specs:
                raise ProblemError(f"{text!r} stands twice, which would count each reading twice. Keep one.")
            specs.append(line)
    if not specs:
        raise ProblemError(f"{place} observes nothing. Add a line such as 'y ~ normal(model, sd)' to observe.")
    return specs


def _read(
    block: int,
    specs: list[tuple[str, DistributionSpec]],
    priors: StatedPriors,
    model: Model,
    with_readings: bool,
    read: Callable[..., Read],
) -> Read:
    problem, signature = priors.problem, model.signature
    nodes = [node for _, spec in specs for node in spec.nodes]
    names = [name for name in names_in(*nodes) if name not in (*problem.parameters, KNOWN_VARIANCE.name)]
    groups = priors.group_names() | {signature.experiments or ""}
    for name in sorted((symbols_in(*nodes) | signature.parameters) & set(problem.parameters)):
        names += priors.columns_of(name) if problem.parameters[name].per in names else []
    # A column that is only handed to the model, or only compared, may hold text.
    computed = {arg.name for n in walk(*nodes) if isinstance(n, Call) for arg in n.args if isinstance(arg, Name)}
    computed |= {node.name for node in nodes if isinstance(node, Name)}
    labels = set(names_in(*lags_in(*nodes)))
    observed = [name for name, _ in specs if with_readings]
    if model.traits.runs_user_code:
        labels |= set(signature.conditions) - computed
    labels -= set(observed)
    with located(f"[[data]] {block + 1}"):
        kinds = ColumnKinds(
            texts=(compared_with_text(*nodes) | signature.text_conditions) - set(observed),
            groups=groups - set(observed),
            labels=labels,
            unbounded=[signature.time] if signature.time else (),
            unfiltered=signature.conditions if model.traits.runs_user_code else (),
        )
        return read(problem.data[block], problem, priors.resolver, list(dict.fromkeys([*observed, *names])), kinds)


def check_constant(datasets: Sequence[Dataset], model: Model, input_tables: Mapping[str, Dataset]) -> None:
    """The columns that equations use have one value in each experiment, at doses and rows without a reading too."""
    signature, experiments = model.signature, str(model.signature.experiments)
    read = [label for x in datasets if experiments in x.columns for label in as_text(np.unique(x.columns[experiments]))]
    datasets = [*datasets, *(input_tables[place] for place in model.own_tables())]
    for name in [name for name in signature.conditions if name not in (*signature.domain, experiments)]:
        tables = [dataset.columns for dataset in datasets if {experiments, name} <= set(dataset.columns)]
        found = distinct_rows([(table, len(table[name])) for table in tables], [experiments, name])[0]
        present = (
            ~is_missing(found[experiments]) & ~is_missing(found[name]) & np.isin(as_text(found[experiments]), read)
        )
        labels, counts = np.unique(found[experiments][present], return_counts=True)
        if (counts > 1).any():
            raise ProblemError(
                f"The equations use the column {name!r}, which varies within {experiments} = "
                f"{label_of(labels[counts.argmax()])}. Give each experiment one value, on all its rows, or make it an "
                "input."
            )


def _complete_rows(
    place: str, name: str, spec: DistributionSpec, dataset: Dataset, with_readings: bool
) -> tuple[RowSet, list[Finding]]:
    """A missing cell drops the readings that need it, and no others."""
    used = [name, *names_in(*spec.nodes)] if with_readings else names_in(*spec.nodes)
    needed = [word for word in dict.fromkeys(used) if word in dataset.columns]
    gaps = {word: is_missing(dataset.columns[word]) for word in needed}
    dropped = np.any([np.zeros(len(dataset.rows), bool), *gaps.values()], axis=0)
    kept = ~dropped if dropped.any() else slice(None)
    columns = take(dataset.columns, kept)
    rows = dataset.rows[kept]
    if not with_readings:
        columns[name] = np.full(len(rows), np.nan)
    message = (
        f"{dropped.sum():,} of {len(dropped):,} readings of {name} in {dataset.label} are left out, because "
        f"{' or '.join(word for word, gap in gaps.items() if gap.any())} is empty in "
        f"{'rows' if dropped.sum() > 1 else 'row'} {listing(map(str, dataset.rows[dropped]), 6)}. "
        "Fill them in if they were measured."
    )
    row_set = RowSet(place, columns, len(rows), rows, np.flatnonzero(~dropped))
    return row_set, [Finding("missing", message)] if dropped.any() else []
