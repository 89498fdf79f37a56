"""Whether a field's finite basis holds: enough terms for the readings, and a range that its arguments keep within."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from retrodict.engines.optimise.objective import Objective, affordable
from retrodict.errors import Finding
from retrodict.inference.setup import Setup, assemble
from retrodict.inference.target import Target, reported
from retrodict.language.arrays import Floats
from retrodict.language.tree import Node, applications, names_in
from retrodict.numerics.rows import Columns, distinct_rows, size_of, take, thinned
from retrodict.priors.fields.basis import MAX_TERMS
from retrodict.results.grids import domain_grid
from retrodict.results.prediction import predict_draws
from retrodict.results.quantities import Quantity
from retrodict.results.result import Result
from retrodict.runtime.context import Context

MOST_OMITTED = 0.05
"""Of the variance of the noise, or of a reported quantity. More would widen an interval by over 2.5%."""
_NUM_DRAWS, _MOST_DRAWS, _MOST_EXPERIMENTS = 8, 128, 32
_SLOWEST_FALL = 0.6  # Of the variance, from one octave of frequencies to the next.
_SLIGHT, _FAR = 0.01, 0.4  # Beyond the range: as a share of it, and of the margin in which the sines fade out.


def terms_foreseen(setup: Setup, target: Target, context: Context) -> dict[str, int]:
    """With the noise known, draws from the prior already show a basis that is far too small."""
    if not setup.prior.num_terms or setup.model.traits.is_trained or len(Objective(target).noise):
        return {}
    return terms_needed(setup, target, setup.prior.sample(context.rng("terms"), _NUM_DRAWS), context, 2 * MOST_OMITTED)


def terms_needed(
    setup: Setup, target: Target, z: Floats, context: Context, most_omitted: float = MOST_OMITTED
) -> dict[str, int]:
    """For each Matérn field whose omitted terms would matter at these draws, how many terms it should have.

    The two highest octaves of terms are each drawn afresh. How their effects fall says what the rest would do.
    """
    rng, found = context.rng("octaves"), {}
    for name, unknown in () if setup.model.traits.is_trained else setup.prior.unknowns.items():
        if not ((basis := unknown.basis) and basis.is_rough and target.likelihood.num_readings):
            continue
        octaves = np.floor(np.log2(basis.squares[-1] / basis.squares) / 2)
        lower, upper = (_effect(target, z, unknown.axes.start + np.flatnonzero(octaves == n), rng) for n in (1, 0))
        falls = np.clip(upper / np.maximum(lower, 1e-300), 1e-3, _SLOWEST_FALL)
        excess = upper * falls / (1 - falls) / most_omitted
        if (excess > 1).any():
            doublings = (np.log(2 * excess[excess > 1]) / -np.log(falls[excess > 1])).max()
            found[name] = int(len(basis) * 2 ** np.clip(len(basis.box) * doublings, 0.5, 30))
    return found


def _effect(target: Target, z: Floats, axes: np.ndarray, rng: Generator) -> Floats:
    """The variance that those axes' prior gives to each observation's residuals, and then to what is reported."""
    # From a few draws, the ratio of two such effects can miss a shortfall, or ask for fifty times too many terms.
    some = thinned(z, affordable(target, 0.5, _NUM_DRAWS, _MOST_DRAWS))
    prior, sizes = target.prior, [o.size for o in target.likelihood.observations]
    moved = some.copy()
    moved[:, axes] += rng.standard_normal((len(some), len(axes)))
    with np.errstate(all="ignore"):
        before, after = (target.residuals(x, target.predictor.function(x)) for x in (some, moved))
        squares = [part.mean(1) for part in np.split((after - before) ** 2, np.cumsum(sizes)[:-1], axis=1)]
        if len(z) > _NUM_DRAWS and target.likelihood.derived_names and not target.hidden:
            every, first, second = (reported(target, x, prior.values(x)) for x in (thinned(z, 64), some, moved))
            squares += [(second[name] - first[name]) ** 2 / x.var() for name, x in every.items()]
    # A wild draw does not sway the upper quartile, which is between 1 and 1.3 times the mean of such squares.
    return np.quantile(np.nan_to_num(squares, posinf=0), 0.75, axis=1) / 1.15


def with_terms(setup: Setup, counts: dict[str, int]) -> Setup | None:
    """The problem with those numbers of terms written into it, as it is then stored. None for none, or too many."""
    if not counts or max(counts.values()) > MAX_TERMS:
        return None
    parameters = dict(setup.problem.parameters)
    for name, count in counts.items():
        text = re.sub(r",\s*terms\s*=[^,]*(?=,|\)\s*$)", "", parameters[name].prior).rstrip()[:-1].rstrip(", ")
        parameters[name] = replace(parameters[name], prior=f"{text}, terms={count})")
    return assemble(setup.problem.replace(parameters=parameters), setup.model, setup.datasets, setup.input_tables)


def too_few_terms(counts: dict[str, int]) -> list[Finding]:
    message = (
        "The readings see finer detail of the field {} than {:,} terms could hold. Give it more smoothness or a "
        "longer length, or let the noise cover that detail."
    )
    return [Finding("not_converged", message.format(name, MAX_TERMS)) for name in counts if counts[name] > MAX_TERMS]


def range_findings(result: Result, context: Context) -> Iterator[Finding]:
    """Beyond its box a field's prior first holds, and then fades to its mean."""
    setup = result.setup
    bases = {name: unknown.basis for name, unknown in setup.prior.unknowns.items() if unknown.basis}
    reached: dict[tuple[str, int], list[float]] = {}
    for nodes, columns in _uses(setup) if bases else ():
        uses = [use for use in applications(nodes, bases) if set(names_in(use)) <= {*columns, *setup.prior.unknowns}]
        if not uses:
            continue
        wanted = {
            (use, axis): Quantity(f"{i} {axis}", [arg], (), {})
            for i, use in enumerate(uses)
            for axis, arg in enumerate(use.args)
        }
        found = predict_draws(
            result, min(_NUM_DRAWS, result.num_draws), [*wanted.values()], columns, replace(context, is_for_plot=True)
        )
        for (use, axis), quantity in wanted.items():
            if np.isfinite(x := found[quantity.name].curve).any():
                reached.setdefault((use.name, axis), []).extend([np.nanmin(x), np.nanmax(x)])
    for (name, axis), ends in reached.items():
        (low, high), coordinate = bases[name].box[axis], setup.resolver.functions[name][axis]
        if (beyond := max(low - min(ends), max(ends) - high)) > _SLIGHT * (high - low):
            is_far = beyond > _FAR * bases[name].margin
            effect = "where its prior does not hold" if is_far else "though not so far that its prior fails"
            yield Finding(
                "not_converged" if is_far else "field_range",
                f"The field {name} is taken at {coordinate} from {min(ends):.3g} to {max(ends):.3g}, outside its range "
                f"of {low:.3g} to {high:.3g}, {effect}. Give it a range=[low, high] that covers those values.",
            )


def _uses(setup: Setup) -> Iterator[tuple[list[Node], Columns]]:
    """Trees, and the rows at which they count: the readings, what is derived, and the domain up to the last reading."""
    observations, signature = setup.likelihood.observations, setup.signature
    yield from ((o.spec.nodes, o.row_set.columns) for o in observations if not setup.model.traits.runs_user_code)
    yield setup.likelihood.derived_nodes, {}
    probes = setup.likelihood.probes
    if not (probes and (terms := setup.model.terms())):
        return
    points = domain_grid(setup.model).inside
    for name in {"t", "time"} & set(points):
        points = take(points, points[name] <= max(np.max(probe.points[name]) for probe in probes))
    others = signature.conditions[len(signature.domain) :]
    experiments = thinned(distinct_rows([(p.points, p.size) for p in probes], others)[0], _MOST_EXPERIMENTS)
    columns = {name: np.tile(x, size_of(experiments)) for name, x in points.items()}
    yield terms, columns | {name: np.repeat(x, size_of(points)) for name, x in experiments.items()}
