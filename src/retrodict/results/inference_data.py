"""A result as the groups of ArviZ's InferenceData schema. No model is run for them, unless it is a formula."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from retrodict.inference.setup import Setup
from retrodict.language.arrays import Floats
from retrodict.language.functions import is_text
from retrodict.language.tree import ZERO, names_in
from retrodict.likelihood.likelihood import Likelihood
from retrodict.numerics.points import lattice
from retrodict.numerics.rows import in_batches, repeats, take, thinned
from retrodict.priors.distributions.correlated import Correlated
from retrodict.priors.prior import Values
from retrodict.problem.dataset import label_of
from retrodict.results.result import Result
from retrodict.results.units import unit_of
from retrodict.runtime.context import Context
from retrodict.tables.write import as_integers

MAX_NUMBERS = 2**20
"""Draws times readings, or times unknowns of the prior, in one group."""
MIN_DRAWS = 100  # Pareto smoothing needs a tail.
_MAX_WORK, _BATCH = 2**24, 2**16  # Numbers that scoring works through, correlation matrices included.
_PRIOR_DRAWS, _FIELD_NUMBERS, _FIELD_POINTS = 1000, 2**22, 101
_UNSTORABLE = re.compile(r"[\x00\ud800-\udfff]")
_SAMPLE = ("chain", "draw")


@dataclass
class Group:
    variables: dict[str, tuple[Sequence[str], np.ndarray]] = field(default_factory=dict)
    """Each with the names of its dimensions."""
    coordinates: dict[str, np.ndarray] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Dimension:
    """Variables share one if its name and its labels are the same."""

    name: str
    labels: tuple[float | str, ...]


def groups(result: Result, brief: bool = False) -> dict[str, Group]:
    """If `brief`, without those that have a value for each reading and draw, which are most of a file."""
    result = _thinned_to_effective_size(result)
    setup, context = result.setup, Context(seed=result.summary["seed"])
    shape = (result.summary["num_chains"], result.num_draws // result.summary["num_chains"])
    grids = _field_grids(setup, result.num_draws)
    count = min(_PRIOR_DRAWS, result.num_draws, max(MAX_NUMBERS // max(setup.prior.dimension, 1), MIN_DRAWS))
    drawn = setup.prior.values(setup.prior.sample(context.rng("prior group"), count)) if setup.prior.dimension else {}
    derived = {} if setup.likelihood.derived_needs_model else setup.likelihood.derived(drawn, None, count)
    found = {
        "posterior": _unknowns(setup, result.reported, result.values, grids, shape),
        "prior": _unknowns(setup, setup.prior.reported(drawn) | derived, drawn, grids, (1, count)),
        "sample_stats": _sample_stats(result, shape),
    }
    found |= {} if brief else _readings(result, shape, found["sample_stats"], context.rng("predictive group"))
    for group in [group for name, group in found.items() if name not in ("sample_stats", "log_likelihood")]:
        stated = {name: unit_of(setup.problem, name) for name in (*group.variables, *group.coordinates)}
        group.units = {name: _UNSTORABLE.sub("_", unit) for name, unit in stated.items() if unit}
    found["posterior"].attributes |= {
        "inference_library": "retrodict",
        "inference_library_version": result.summary["versions"]["retrodict"],
        "converged": int(result.summary["converged"]),
    }
    return found


def _thinned_to_effective_size(result: Result) -> Result:
    """Resampled draws outnumber their effective size, which ArviZ could not tell from their order alone."""
    ess = min((line["ess"] for line in result.summary["parameters"].values() if line["ess"]), default=result.num_draws)
    count, num_fitted = max(int(ess), MIN_DRAWS), max(len(result.fitted), 1)
    if result.summary["num_chains"] > 1 or count >= result.num_draws:
        return result
    # Either way, the stored predictions stay with their draws.
    kept = thinned(np.arange(result.num_draws), max(count - count % num_fitted, num_fitted))
    kept = thinned(kept, count)
    return replace(
        result,
        summary=result.summary | {"num_draws": len(kept)},
        values=take(result.values, kept),
        reported={name: x[:, kept] for name, x in result.reported.items()},
        fitted=thinned(result.fitted, count),
    )


def _sample_coordinates(shape: tuple[int, int]) -> dict[str, np.ndarray]:
    return dict(zip(_SAMPLE, map(np.arange, shape), strict=True))


def _unknowns(
    setup: Setup,
    reported: Mapping[str, Floats],
    values: Values,
    grids: Mapping[str, list[Dimension]],
    shape: tuple[int, int],
) -> Group:
    """Single numbers, then what has groups or indices, then fields."""
    arrays: dict[str, tuple[list[Dimension], Any]] = {name: ([], x) for name, x in reported.items() if "[" not in name}
    families: dict[str, dict[str, Floats]] = {}
    for label in [label for label in reported if label not in arrays]:
        name, _, member = label.partition("[")
        families.setdefault(name, {})[member[:-1]] = reported[label]
    for name, members in families.items():
        arrays[name] = _dimensions(setup, name, list(members)), np.stack(list(members.values()), axis=-1)
    arrays |= {name: (grid, _field_draws(setup, name, values, grid)) for name, grid in grids.items()}
    group, taken = Group(coordinates=_sample_coordinates(shape)), set(_SAMPLE)
    names = _distinct(list(arrays), taken)
    every = list(dict.fromkeys(dimension for dimensions, _ in arrays.values() for dimension in dimensions))
    axes = dict(zip(every, _distinct([dimension.name for dimension in every], taken), strict=True))
    group.coordinates |= {axis: _storable(np.array(dimension.labels)) for dimension, axis in axes.items()}
    for name, (dimensions, x) in zip(names, arrays.values(), strict=True):
        sizes = [len(dimension.labels) for dimension in dimensions]
        group.variables[name] = [*_SAMPLE, *(axes[each] for each in dimensions)], np.reshape(x, (*shape, *sizes))
    return group


def _dimensions(setup: Setup, name: str, members: list[str]) -> list[Dimension]:
    """From the labels in a name's brackets: those of a column's groups, or an array's indices in C order."""
    unknown = setup.prior.unknowns.get(name)
    if unknown and unknown.groups is not None and len(unknown.groups) == len(members):
        return [Dimension(str(unknown.per), tuple(unknown.groups.tolist()))]
    if not unknown:
        used = names_in(setup.resolver.definitions.get(name, ZERO))
        columns = [each.per for each in setup.prior.unknowns.values()] + [setup.signature.experiments]
        for column in sorted(filter(None, dict.fromkeys(columns)), key=lambda column: column not in used):
            seen = [np.unique(dataset.columns[column]) for dataset in setup.datasets if column in dataset.columns]
            labels = {label_of(x): x for part in seen for x in part.tolist()}
            if labels.keys() >= set(members):
                return [Dimension(column, tuple(labels[member] for member in members))]
    if re.fullmatch(r"\d+(,\d+)*", members[-1]):
        sizes = [int(index) + 1 for index in members[-1].split(",")]
        if np.prod(sizes) == len(members):
            return [Dimension(f"{name}_dim_{axis}", tuple(range(size))) for axis, size in enumerate(sizes)]
    return [Dimension(f"{name}_group", tuple(members))]


def _field_grids(setup: Setup, num_draws: int) -> dict[str, list[Dimension]]:
    """Evenly spaced over each field's box, as finely as keeps every draw within the limit."""
    grids = {}
    for name, unknown in setup.prior.unknowns.items():
        if unknown.basis:
            count = int(np.clip((_FIELD_NUMBERS / num_draws) ** (1 / len(unknown.basis.box)), 2, _FIELD_POINTS))
            sides = zip(setup.resolver.functions[name], unknown.basis.box, strict=True)
            grids[name] = [Dimension(axis, tuple(np.linspace(*ends, count).tolist())) for axis, ends in sides]
    return grids


def _field_draws(setup: Setup, name: str, values: Values, grid: list[Dimension]) -> np.ndarray:
    points = list(lattice([np.array(dimension.labels) for dimension in grid]).T)

    def at_points(some: Values) -> np.ndarray:
        return np.asarray(setup.prior.declared(some)[name](points, (0,) * len(grid)), np.float32)

    return in_batches(at_points, MAX_NUMBERS // max(setup.prior.dimension, len(points[0])), values)


def _sample_stats(result: Result, shape: tuple[int, int]) -> Group:
    prior, summary = result.setup.prior, result.summary
    log_prior = prior.log_density(result.values) - prior.log_allowed_mass + np.zeros(result.num_draws)
    stats = {"log_prior": log_prior, **result.record.get("sample_stats", {})}
    figures = {key: summary[key] for key in ("log_evidence", "log_evidence_error")} | summary["diagnostics"]
    return Group(
        {name: (_SAMPLE, np.reshape(x, shape)) for name, x in stats.items()},
        _sample_coordinates(shape),
        {key: x for key, x in figures.items() if type(x) in (int, float)},
    )


def _readings(result: Result, shape: tuple[int, int], stats: Group, rng: Generator) -> dict[str, Group]:
    """What has an entry for each reading. `stats` gains `lp`, the log of prior times likelihood."""
    likelihood, wanted, taken = result.setup.likelihood, list[str](), set(_SAMPLE)
    for o in likelihood.observations:
        name = o.name.replace("/", " per ")
        wanted.append(f"{name}_{len(wanted)}" if name in wanted else name)
    names = _distinct(wanted, taken)
    axes = _distinct([f"{name}_reading" for name in names], taken)
    places = list(zip(likelihood.observations, names, axes, strict=True))
    observed = Group({name: ([axis], o.observed) for o, name, axis in places})
    if not places:
        return {"observed_data": observed}
    index, predictions = _predictions(result, shape)
    size = index.shape[1]
    if not size:
        observed.attributes["note"] = (
            f"There is no log_likelihood or posterior_predictive, since fewer than {MIN_DRAWS} draws were predicted at "
            f"the readings, or so many would pass the limit of {MAX_NUMBERS:,} numbers."
        )
        return {"observed_data": observed}
    observed.coordinates = {axis: np.arange(o.size) for o, _, axis in places}
    sample = {"chain": np.arange(shape[0]), "draw": index[0]} | observed.coordinates
    note = {"note": f"At {size:,} of each chain's {shape[1]:,} draws, as `draw` says."} if size < shape[1] else {}
    pointwise, predictive = (Group({}, dict(sample), dict(note)) for _ in range(2))
    constant, batch_size = Group({}, observed.coordinates), _BATCH // likelihood.size
    values, lp = take(result.values, index.ravel()), np.full(result.num_draws, np.nan)
    found = in_batches(partial(_at_readings, likelihood, rng), batch_size, predictions, values)
    lp[index.ravel()] = stats.variables["log_prior"][1].ravel()[index.ravel()] + found.pop()
    stats.variables["lp"] = _SAMPLE, lp.reshape(shape)
    for (o, name, axis), log_density, reading in zip(places, found[::2], found[1::2], strict=True):
        pointwise.variables[name] = [*_SAMPLE, axis], log_density.reshape(*index.shape, -1)
        predictive.variables[name] = [*_SAMPLE, axis], reading.reshape(*index.shape, -1)
        if o.spec.family.discrete and (counts := as_integers(reading)).dtype.kind == "i":  # ArviZ's sign of counts.
            predictive.variables[name] = [*_SAMPLE, axis], counts.reshape(*index.shape, -1)
            observed.variables[name] = [axis], as_integers(o.observed)
        used = [column for column in names_in(*o.spec.nodes) if column in o.row_set.columns]
        labels = _distinct([f"{name}_{column}" if len(places) > 1 else column for column in used], taken)
        for label, column in zip(labels, used, strict=True):
            constant.variables[label] = [axis], _storable(o.row_set.columns[column])
    if len(places) > 1:
        name, axis = _distinct(["all_readings", "reading"], taken)
        pointwise.coordinates[axis] = np.arange(likelihood.num_readings)
        pointwise.variables[name] = [*_SAMPLE, axis], np.hstack(found[::2]).reshape(*index.shape, -1)
    return {
        "observed_data": observed,
        "constant_data": constant,
        "log_likelihood": pointwise,
        "posterior_predictive": predictive,
    }


def _predictions(result: Result, shape: tuple[int, int]) -> tuple[np.ndarray, Floats]:
    """The same draws of every chain, as indices (chain, draw), and the likelihood's predictions at them."""
    likelihood, num_stored = result.setup.likelihood, len(result.fitted)
    most = min(MAX_NUMBERS // likelihood.num_terms, _MAX_WORK // likelihood.size)
    if not result.setup.signature.outputs and result.num_draws <= most:
        every = np.arange(result.num_draws).reshape(shape)
        if not result.values:
            return every, np.repeat(result.fitted[:1], result.num_draws, axis=0)
        first, inverse = repeats(result.setup.prior.as_table(result.values))
        formula = partial(likelihood.run, result.setup.model.bind([], result.setup, result.state, Context()))
        return every, in_batches(formula, _BATCH // likelihood.num_terms, take(result.values, first))[inverse]
    if min(most, num_stored) < MIN_DRAWS or num_stored % shape[0]:
        return np.empty((shape[0], 0), int), result.fitted[:0]
    kept = thinned(np.arange(num_stored).reshape(shape[0], -1).T, most // shape[0]).T
    return thinned(np.arange(result.num_draws), num_stored)[kept], result.fitted[kept.ravel()]


def _at_readings(likelihood: Likelihood, rng: Generator, predictions: Floats, values: Values) -> list[Floats]:
    """For each observation, each reading's log density given all the others, and a new reading. Then the total."""
    found, total = [], np.zeros(len(predictions))
    for o, noise in likelihood.noise(values, predictions).items():
        shape = (len(predictions), o.size)
        with np.errstate(all="ignore"):
            log_density = np.broadcast_to(noise.log_density(o.observed), shape)
            total += log_density.sum(1)
            if isinstance(noise, Correlated):
                log_density = np.broadcast_to(noise.log_density_given_others(o.observed), shape)
            found += [log_density, noise.sample(rng, shape)]
    return [*found, total]


def _storable(column: np.ndarray) -> np.ndarray:
    if is_text(column):
        return np.array([_UNSTORABLE.sub("_", cell) for cell in column.tolist()], object)
    return as_integers(column)


def _distinct(wanted: Sequence[str], taken: set[str]) -> list[str]:
    """Names that NetCDF allows, which join `taken`. Variables and dimensions share them, so a clash adds a `_`."""
    names, asked = [], set(wanted)
    for original in wanted:
        name = _UNSTORABLE.sub("_", original).replace("/", " per ").replace("_nc4_non_coord_", "_nc4_")
        while name in taken or name in ("", ".") or (name != original and name in asked):
            name += "_"
        taken.add(name)
        names.append(name)
    return names
