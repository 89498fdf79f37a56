"""A problem with its names resolved, its tables read and its input checked."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from retrodict.core import remarks
from retrodict.core.dataset import Dataset, compared_with_text, is_missing, label_of, read_dataset
from retrodict.core.derived import derived_quantities
from retrodict.core.distributions.law import NOISE_OPTIONS, Law
from retrodict.core.finding import Finding
from retrodict.core.lags import lags_in
from retrodict.core.likelihood import Likelihood
from retrodict.core.model import Model
from retrodict.core.observation import Observation
from retrodict.core.prior import Prior
from retrodict.core.prior_builder import StatedPriors
from retrodict.core.problem import Data, Problem
from retrodict.core.rows import distinct_rows
from retrodict.core.series import Series
from retrodict.core.settings import as_tuple
from retrodict.core.sites import Site
from retrodict.errors import ProblemError, listing, located
from retrodict.language.parser import parse_observation
from retrodict.language.resolver import Resolver
from retrodict.language.tree import Call, Name, names_in, symbols_in, walk


@dataclass(frozen=True, eq=False)
class Setup:
    problem: Problem
    model: Model
    resolver: Resolver
    prior: Prior
    likelihood: Likelihood
    model_parameters: frozenset[str]
    """The unknowns that predictions depend on. The others only enter the noise."""
    datasets: Sequence[Dataset]
    """One for each `[[data]]` block."""
    input_tables: Mapping[str, Dataset]
    findings: Sequence[Finding]
    """About the problem as stated: missing readings, unused parameters, hidden columns."""


def assemble(
    problem: Problem,
    model: Model,
    datasets: Sequence[Dataset | None] = (),
    input_tables: Mapping[str, Dataset] | None = None,
    *,
    with_readings: bool = True,
    prior: Prior | None = None,
) -> Setup:
    """Tables that are given, as from a stored posterior, are not read again.

    Without readings, as for simulating them, the observed columns need not exist and are NaN.
    A `prior` that is given keeps its groups and extents, though the tables may now hold fewer rows.
    """
    resolver = problem.resolver(model.outputs, model.conditions)
    priors = StatedPriors(problem, resolver, model.outputs)
    laws = [_laws(data, resolver, f"[[data]] {i + 1}") for i, data in enumerate(problem.data)]
    read = [
        (datasets[i] if i < len(datasets) else None) or _read(i, laws[i], priors, model, with_readings)
        for i in range(len(laws))
    ]
    if model.experiments and not (len(datasets) >= len(read) and all(datasets)):
        _check_constant(read, model)
    input_tables, inputs = dict(input_tables or {}), {}
    for name, stated in problem.inputs.items():
        with located(f"[inputs.{name}]"):
            over = as_tuple(stated.over)
            labels = [column for column in over if len(over) > 1]
            if name not in input_tables:
                input_tables[name] = read_dataset(stated, problem, resolver, [*over, stated.value], labels=labels)
            inputs[name] = Series(name, stated, input_tables[name])
    prior = prior or priors.build(read, inputs, model.domain)

    every_law = [law for block in laws for _, law in block]
    signals = symbols_in(*(node for law in every_law for node in law.signal))
    costly = frozenset(model.parameters if model.outputs else signals & set(problem.parameters))
    observations, findings = [], []
    for block, dataset in enumerate(read):
        for name, law in laws[block]:
            place = f"[[data]] {block + 1} ({dataset.label}), {name}"
            site, dropped = _complete_rows(place, name, law, dataset, with_readings)
            findings += dropped
            if site.size:
                observations.append(_observation(name, law, site, block, model, prior, costly, with_readings))
    if problem.data and not observations:
        raise ProblemError(f"There is nothing to fit: {findings[0].message}")
    likelihood = Likelihood(observations, derived_quantities(resolver, prior, model, read), model, prior)
    used = symbols_in(*(node for law in every_law for node in law.nodes)) | model.parameters
    findings += [
        *model.findings,
        *remarks.unused_parameters(problem, prior, used),
        *remarks.unusable_definitions(resolver, read),
        *remarks.hidden_columns(problem, read),
        *remarks.cautions([*read, *input_tables.values()], observations),
        *remarks.inputs_overrun(prior, model, observations),
    ]
    return Setup(problem, model, resolver, prior, likelihood, costly, read, input_tables, findings)


def _laws(data: Data, resolver: Resolver, place: str) -> list[tuple[str, Law]]:
    laws: list[tuple[str, Law]] = []
    for text in as_tuple(data.observe):
        with located(f"{place} observe"):
            name, noise = parse_observation(text)
            if (line := (name, Law.read(noise, resolver, NOISE_OPTIONS))) in laws:
                raise ProblemError(f"{text!r} stands twice, which would count each reading twice. Keep one.")
            laws.append(line)
    if not laws:
        raise ProblemError(f"{place} observes nothing. Add a line such as 'y ~ normal(model, sd)' to observe.")
    return laws


def _read(block: int, laws: list[tuple[str, Law]], priors: StatedPriors, model: Model, with_readings: bool) -> Dataset:
    problem = priors.problem
    nodes = [node for _, law in laws for node in law.nodes]
    names = [name for name in names_in(*nodes) if name not in problem.parameters]
    groups = priors.group_names() | {model.experiments or ""}
    for name in sorted((symbols_in(*nodes) | model.parameters) & set(problem.parameters)):
        names += priors.columns_of(name) if problem.parameters[name].per in names else []
    # A column that is only handed to the model, or only compared, may hold text.
    computed = {arg.name for n in walk(*nodes) if isinstance(n, Call) for arg in n.args if isinstance(arg, Name)}
    computed |= {node.name for node in nodes if isinstance(node, Name)}
    labels = set(names_in(*lags_in(*nodes)))
    observed = [name for name, _ in laws if with_readings]
    if model.runs_user_code:
        labels |= set(model.conditions) - computed
    labels -= set(observed)
    with located(f"[[data]] {block + 1}"):
        wanted = list(dict.fromkeys([*observed, *names]))
        texts = compared_with_text(*nodes) | model.text_conditions
        texts -= set(observed)
        return read_dataset(
            problem.data[block],
            problem,
            priors.resolver,
            wanted,
            labels=labels,
            groups=groups - set(observed),
            texts=texts,
            unfiltered=model.conditions if model.runs_user_code else (),
        )


def _check_constant(datasets: Sequence[Dataset], model: Model) -> None:
    """The columns that equations use have one value in each experiment, on rows without a reading too."""
    experiments = str(model.experiments)
    for name in [name for name in model.conditions if name not in (*model.domain, experiments)]:
        tables = [dataset.columns for dataset in datasets if {experiments, name} <= set(dataset.columns)]
        found = distinct_rows([(table, len(table[name])) for table in tables], [experiments, name])[0]
        present = ~is_missing(found[experiments]) & ~is_missing(found[name])
        labels, counts = np.unique(found[experiments][present], return_counts=True)
        if (counts > 1).any():
            raise ProblemError(
                f"The equations use the column {name!r}, which varies within {experiments} = "
                f"{label_of(labels[counts.argmax()])}. Give each experiment one value, on all its rows, or make it an "
                "input."
            )


def _complete_rows(
    place: str, name: str, law: Law, dataset: Dataset, with_readings: bool
) -> tuple[Site, list[Finding]]:
    """A missing cell drops the readings that need it, and no others."""
    needed = [
        word for word in dict.fromkeys([*[name] * with_readings, *names_in(*law.nodes)]) if word in dataset.columns
    ]
    gaps = {word: is_missing(dataset.columns[word]) for word in needed}
    dropped = np.any([np.zeros(len(dataset.rows), bool), *gaps.values()], axis=0)
    kept = ~dropped if dropped.any() else slice(None)
    columns = {word: column[kept] for word, column in dataset.columns.items()}
    rows = dataset.rows[kept]
    if not with_readings:
        columns[name] = np.full(len(rows), np.nan)
    message = (
        f"{dropped.sum():,} of {len(dropped):,} readings of {name} in {dataset.label} are left out, because "
        f"{' or '.join(word for word, gap in gaps.items() if gap.any())} is empty in "
        f"row{'s' * int(dropped.sum() > 1)} {listing(map(str, dataset.rows[dropped]), 6)}. "
        "Fill them in if they were measured."
    )
    return Site(place, columns, len(rows), rows, np.flatnonzero(~dropped)), [
        Finding("missing", message)
    ] if dropped.any() else []


def _observation(
    name: str, law: Law, site: Site, block: int, model: Model, prior: Prior, costly: Collection[str], checked: bool
) -> Observation:
    probes = site.probes(law.nodes, model, prior)
    with located(site.place):
        observation = Observation(name, law, site, block, probes, model, prior, costly)
        if checked:
            observation.check_readings(model.outputs)
    return observation
