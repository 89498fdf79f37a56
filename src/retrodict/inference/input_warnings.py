"""What is allowed in a problem, but is more often a slip than meant."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from retrodict.errors import Finding, did_you_mean
from retrodict.language.functions import is_text
from retrodict.language.parser import NAME
from retrodict.language.program import Program
from retrodict.language.resolver import Resolver
from retrodict.language.tree import applications, names_in, symbols_in
from retrodict.likelihood.observation import Observation
from retrodict.likelihood.signature import Signature
from retrodict.priors.prior import Prior
from retrodict.problem.dataset import Dataset, absent_labels
from retrodict.problem.problem import Problem
from retrodict.runtime.serialisation import fingerprint


def unused_parameters(problem: Problem, prior: Prior, used: set[str]) -> Iterator[Finding]:
    reached = used.union(*(prior.unknowns[name].needs for name in used & set(prior.unknowns)))
    for name in problem.parameters:
        if name not in reached and problem.data:
            message = f"Neither the model nor the noise uses {name}, so the data say nothing about it."
            yield Finding("unused", f"{message} Use it or remove it.")


def unusable_definitions(problem: Problem, resolver: Resolver, datasets: Sequence[Dataset]) -> Iterator[Finding]:
    """Those that nothing uses, which would only go unreported. In any other, such a name is an integral's variable."""
    texts = [*problem.define.values(), *(data.observe for data in problem.data), problem.model.get("equations")]
    used = set(NAME.findall(str([*texts, *(parameter.prior for parameter in problem.parameters.values())])))
    known = {*resolver.parameters, "normal", *(name for names in resolver.functions.values() for name in names)}
    known |= {name for dataset in datasets for name in (*dataset.columns, *dataset.unused)}
    for name in [name for name in problem.reported if name not in used]:
        if unknown := [word for word in names_in(resolver.definitions[name]) if word not in known]:
            hint = did_you_mean(unknown[0], [*known, *resolver.written]) or " Declare it."
            yield Finding("unused", f"{name} is not reported, as it uses {unknown[0]!r}, which nothing declares.{hint}")


def hidden_columns(problem: Problem, datasets: Sequence[Dataset]) -> Iterator[Finding]:
    for dataset, data in zip(datasets, problem.data, strict=True):
        for kind, names in (("parameter", problem.parameters), ("definition", problem.define)):
            for name in [name for name in names if name in dataset.unused or name in data.columns]:
                yield Finding(
                    "hidden_column",
                    f"{dataset.label} has a column {name}, but in expressions {name} is the {kind} of that name. "
                    f'To use the column, rename it: columns = {{ {name}_column = "{name}" }}.',
                )


def cautions(tables: Sequence[Dataset], observations: Sequence[Observation]) -> Iterator[Finding]:
    for table in tables:
        yield from cautions_about(table.label, table.cautions)
    labels: dict[str, np.ndarray] = {}
    for name, column in (each for o in observations for each in o.row_set.columns.items() if is_text(each[1])):
        labels[name] = np.append(labels.get(name, column[:0]), column)
    for o in observations:
        yield from cautions_about(o.row_set.place, absent_labels(o.spec.nodes, labels))


def cautions_about(place: str, cautions: Sequence[str]) -> list[Finding]:
    return [Finding("reading", f"{place}: {caution} Check that this is what you meant.") for caution in cautions]


def readings_used_twice(earlier: Sequence[Dataset], observations: Sequence[Observation]) -> Iterator[Finding]:
    for table, o in itertools.product(earlier, observations):
        if fingerprint(o.observed) in table.notes:
            message = f"The fit in {table.label} had these same readings, so they count twice."
            yield Finding("reading", f"{o.row_set.place}: {message} Give only the new ones.")


def inputs_overrun(prior: Prior, signature: Signature, observations: Sequence[Observation]) -> Iterator[Finding]:
    """A linear input that is needed well beyond its readings, where it is merely held level."""
    for name, series in prior.inputs.items():
        needed: list[Mapping[str, np.ndarray]] = [{key: np.array(ends) for key, ends in signature.domain.items()}]
        for o in observations:
            for use in applications(o.spec.nodes, [name]):
                if symbols_in(*use.args) <= set(o.row_set.columns):
                    arguments = prior.evaluate(Program(use.args), {}, o.row_set.columns)
                    needed.append(dict(zip(series.over, arguments, strict=True)))
        for column, knots in zip(series.over, series.knots, strict=True):
            asked = np.concatenate([knots, *(np.ravel(places[column]) for places in needed if column in places)])
            if not series.step and not is_text(asked) and np.ptp(asked) > 1.25 * np.ptp(knots) > 0:
                yield Finding(
                    "reading",
                    f"The input {name} is measured for {column} from {knots[0]:g} to {knots[-1]:g}, but needed from "
                    f"{asked.min():g} to {asked.max():g}, so it is held level beyond its ends. "
                    "Check the units, or extend it.",
                )
