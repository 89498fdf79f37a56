"""Data made by the problem's own model and noise."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.random import Generator

from retrodict.errors import ProblemError, choices, listing, located
from retrodict.fitting.run import Options, run_fit
from retrodict.inference.model import Model
from retrodict.inference.setup import Setup, assemble
from retrodict.language.arrays import Floats
from retrodict.language.functions import is_text
from retrodict.language.indexing import element_labels
from retrodict.language.parser import parse_observation
from retrodict.language.tree import names_in
from retrodict.models.kinds import build_model
from retrodict.numerics.rows import thinned
from retrodict.posterior import Location, as_problem, frame
from retrodict.priors.prior import Prior, Values
from retrodict.problem.dataset import Dataset, header_of, kept_rows, open_table
from retrodict.problem.problem import Data, Problem
from retrodict.problem.settings import as_tuple, check_type
from retrodict.runtime.context import Context

if TYPE_CHECKING:
    from pandas import DataFrame

_ATTEMPTS, _ATTEMPTS_TO_MEET_REQUIRE = 20, 2000  # Only the first kind costs a run of the model.


@dataclass(frozen=True)
class Simulation:
    truth: Mapping[str, float]
    """The values that made the data, derived quantities included."""
    problem: Problem = field(repr=False)
    """The problem with the simulated tables in place of its own, ready to fit."""

    @property
    def tables(self) -> "list[DataFrame]":
        """One for each `[[data]]` block, under the headers that the problem expects."""
        return [frame(data.file) for data in self.problem.data]


def simulate(problem: Problem | Location, truth: Mapping[str, Any] | None = None, *, seed: int = 0) -> Simulation:
    """Make readings at the rows of the problem's tables, in which the observed columns need not exist.

    Parameters that `truth` leaves out are drawn from their priors. The same seed gives the same random numbers at
    any noise level.
    """
    problem = as_problem(problem)
    truth = by_element(problem, truth, "truth")
    design = design_of(problem)
    made, datasets = make_data(design, truth, Options(seed=seed).context())
    shared = {block: dataset for block, dataset in enumerate(datasets) if design.model.shares_table(block)}
    tables = {block: _as_in_file(design, {block: x}) for block, x in enumerate(datasets) if block not in shared}
    if shared:
        table = _as_in_file(design, shared)
        tables |= dict.fromkeys(shared, table)
        problem = design.model.with_shared_table(problem, table)
    blocks = [replace(data, file=tables[block], sheet=None, table=None) for block, data in enumerate(problem.data)]
    return Simulation(made, problem.replace(data=blocks))


def untrained_model(problem: Problem) -> Model:
    """The problem's model, but with equations given to the solver if it applies, which is exact and needs no fit."""
    model = build_model(problem)
    if model.traits.is_trained and (other := model.by_other_method(problem)):
        with suppress(ProblemError):
            return build_model(other)
    return model


def design_of(problem: Problem, datasets: Sequence[Dataset] = (), inputs: Mapping[str, Dataset] | None = None) -> Setup:
    """The problem without its readings."""
    if not problem.data:
        raise ProblemError("There is nothing to simulate. Add a [[data]] block with a table of the conditions.")
    design = assemble(problem, untrained_model(problem), datasets, inputs, with_readings=False)
    observed = {(o.block, o.name) for o in design.likelihood.observations}
    for o in design.likelihood.observations:
        if used := [name for name in names_in(*o.spec.nodes) if (o.block, name) in observed]:
            raise ProblemError(
                f"{o.row_set.place} depends on the readings of {used[0]}, which are themselves to be simulated. "
                f"Right of the ~, write the model of {used[0]} in their place."
            )
    return design


def make_data(design: Setup, truth: Mapping[str, float], context: Context) -> tuple[dict[str, float], list[Dataset]]:
    """A fit gives no probability to values at which the model fails, so such draws from the prior are made again."""
    likelihood, rng = design.likelihood, context.rng("truth")
    with closing(context.workspace):
        for _ in range(1 if set(truth) >= set(design.prior.labels) else _ATTEMPTS):
            values = _allowed_values(design.prior, truth, rng)
            predictions = _predictions(design, values, context)
            pairs = likelihood.noise(values, predictions).items()
            with np.errstate(all="ignore"):
                made = [noise.sample(context.rng("noise", i), (1, o.size))[0] for i, (o, noise) in enumerate(pairs)]
            if all(np.isfinite(readings).all() for readings in made):
                break
        else:
            shown = listing(f"{name} = {x[0]:.4g}" for name, x in design.prior.reported(values).items())
            remedy = f"Choose other values, or narrower priors.{likelihood.numerical_doubt}"
            raise ProblemError(f"The model gives no number at {shown}. {remedy}")
    columns = [dict(dataset.columns) for dataset in design.datasets]
    for o, readings in zip(likelihood.observations, made, strict=True):
        columns[o.block][o.name] = np.full(len(design.datasets[o.block].rows), np.nan)
        columns[o.block][o.name][o.row_set.index] = readings
    known = design.prior.reported(values) | likelihood.derived(values, predictions, 1)
    datasets = [replace(dataset, columns=new) for dataset, new in zip(design.datasets, columns, strict=True)]
    return {name: float(x[0]) for name, x in known.items()}, datasets


def by_element(problem: Problem, given: Mapping[str, Any] | None, place: str) -> dict[str, float]:
    """The values, checked, with any whole array among them taken apart."""
    check_type(given, Mapping[str, Any] | None, place)
    numbers = dict(given or {})
    for name, shape in problem.shapes().items():
        if isinstance(numbers.get(name), list | tuple | np.ndarray):
            array = np.array(numbers.pop(name), object)
            if array.shape != shape:
                raise ProblemError(f"{place}: {name} has the shape {list(array.shape)}. Give it {list(shape)}.")
            numbers = dict(zip(element_labels(name, shape), array.ravel(), strict=True)) | numbers
    check_type(numbers, Mapping[str, float], place)
    return numbers


def check_settable(prior: Prior, given: Mapping[str, float]) -> None:
    settable = {*prior.labels, *(name for name, unknown in prior.unknowns.items() if unknown.spec)}
    for name in given:
        if name not in settable:
            hint = choices(name, sorted(settable))
            raise ProblemError(f"A value is given for {name!r}, which is not a parameter.{hint}")


def _allowed_values(prior: Prior, truth: Mapping[str, float], rng: Generator) -> Values:
    """One draw of the unknowns that are not given, such that all together meet `require`."""
    check_settable(prior, truth)
    for _ in range(1 if set(truth) >= set(prior.labels) else _ATTEMPTS_TO_MEET_REQUIRE):
        values = values_given(prior, truth, prior.sample(rng, 1))
        if np.all(prior.allowed(values)):
            return values
    raise ProblemError(f"The values given for {listing(truth)} do not meet `require`. Choose others, or loosen it.")


def values_given(prior: Prior, truth: Mapping[str, float], z: Floats) -> Values:
    """Each unknown in turn, so that those taken from `z` (1, axis) follow those given."""
    values: Values = {}
    for name, unknown in prior.unknowns.items():
        with np.errstate(all="ignore"):
            (drawn,) = prior.distribution(name, values).from_normal(z[:, unknown.axes])
        given = [truth.get(label, truth.get(name, x)) for label, x in zip(unknown.labels, drawn, strict=True)]
        values[name] = np.array(given if unknown.is_number else [given], float)
    return values


def _predictions(design: Setup, values: Values, context: Context) -> Floats:
    probes = design.likelihood.probes
    if not design.model.traits.is_trained:
        return design.likelihood.run(design.model.bind(probes, design, {}, context), values)
    # A trained model predicts only after a fit, so it is fitted to its equations alone, with the unknowns fixed.
    problem = design.problem
    if not all(unknown.is_number for unknown in design.prior.unknowns.values()):
        raise ProblemError(
            "Data with fields or groups can be simulated only where the solver applies. Use a box with every condition."
        )
    fixed = {name: float(x[0]) for name, x in values.items()}
    forward = problem.replace(parameters={}, define={**problem.define, **fixed}, data=(), require=(), engine={})
    with located("Solving the equations to simulate"):
        setup = assemble(forward, build_model(forward), (), design.input_tables)
        solved = run_fit(setup, Options(seed=context.seed, ess=100))
    if not solved.summary["converged"] or not design.model.residuals():
        raise ProblemError(
            "The equations could not be solved without data, so nothing can be simulated. Give every condition."
        )
    # One draw: where the equations leave the state open, it comes from the network's prior.
    answers = solved.setup.model.bind(probes, solved.setup, solved.state, context)(thinned(solved.values, 1), np)
    return design.likelihood.predictions(values, answers, 1)


def _observed(data: Data) -> list[str]:
    return [parse_observation(text)[0] for text in as_tuple(data.observe)]


def _as_in_file(design: Setup, datasets: Mapping[int, Dataset]) -> dict[str, np.ndarray]:
    """The table that these blocks read, with the simulated readings filled in. A wide one becomes long.

    It is cut to the rows in use, unless the model reads it too.
    """
    block, dataset = next(iter(datasets.items()))
    problem, data = design.problem, design.problem.data[block]
    observed = _observed(data)
    table = open_table(data, problem, design.resolver, [name for name in dataset.columns if name not in observed])
    is_shared = design.model.shares_table(block)
    if not is_shared:
        table = table.take(kept_rows(table, data, problem, design.resolver))
    keys = {name: header_of(name, data) for name in (*dataset.columns, *data.columns)}
    texts = {table.position(keys[n]) for n, column in dataset.columns.items() if is_text(column) and n not in observed}
    # Columns that are given by position keep their places, and those before them too.
    placed = {key - 1: name for name, key in keys.items() if isinstance(key, int)}
    width, headers = max(placed, default=-1) + 1, table.all_headers
    simulated: dict[str | int, Floats] = {}
    for index, own in datasets.items():
        rows = np.isin(table.row_names(), own.rows) if is_shared else slice(None)
        for name in (name for name in own.columns if name in _observed(problem.data[index])):
            column = simulated.setdefault(header_of(name, problem.data[index]), np.full(len(table), np.nan))
            column[rows] = own.columns[name]
    replaced = {key.casefold() for key in simulated if isinstance(key, str) and key not in headers}
    columns = {}
    for i, header in enumerate(headers + [""] * (width - len(headers))):
        is_named = header and headers.count(header) == 1 and header.casefold() not in replaced
        name = header if is_named else placed.get(i, f"column {i + 1}")
        if i + 1 in simulated:
            columns[name] = simulated.pop(i + 1)
        elif is_named or (i in placed and i < len(headers)):  # As numbers, the labels 1.1 and 1.10 would become one.
            columns[name] = (table.texts if i in texts else table.labels)(i + 1)
        elif i < width:
            columns[name] = np.full(len(table), np.nan)
    return columns | {str(key): readings for key, readings in simulated.items()}
