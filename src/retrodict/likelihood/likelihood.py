"""The one likelihood that serves every model and engine, and the `[define]` entries reported like parameters."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language import complex_numbers
from retrodict.language.algebra import expand_derivatives
from retrodict.language.arrays import Array, Namespace
from retrodict.language.binders import why_it_fails
from retrodict.language.functions import is_text
from retrodict.language.indexing import element_labels, index_columns, shape_of
from retrodict.language.program import Program, refuse_text
from retrodict.language.resolver import Resolver
from retrodict.language.tree import (
    Apply,
    Name,
    Node,
    Number,
    Text,
    applications,
    names_in,
    routine_of,
    substitute,
    symbols_in,
    walk,
)
from retrodict.likelihood.correlation import lags_in
from retrodict.likelihood.observation import Observation
from retrodict.likelihood.signature import Forward, Probe, RowSet, Signature, moving_unknowns
from retrodict.numerics.rows import Columns, size_of
from retrodict.priors.builder import group_columns
from retrodict.priors.distributions.base import Distribution
from retrodict.priors.prior import Prior, Values
from retrodict.problem.dataset import Dataset, label_of


class Likelihood:
    """Scores `predictions`: every observation's terms end to end, then the outputs that derived quantities need.

    Predictions are (..., term), and their leading axes broadcast against those of `values`. So one model run can
    be scored against many values of the noise parameters.
    """

    def __init__(
        self, observations: Sequence[Observation], derived: Mapping[str, Node], signature: Signature, prior: Prior
    ) -> None:
        self.observations, self.prior = observations, prior
        self.derived_names, self.derived_nodes = list(derived), list(derived.values())
        """The `[define]` entries that are one number per draw."""
        extra: dict[Apply, Probe] = {}
        for name, node in derived.items():
            extra |= RowSet(f"[define] {name}", {}, 1).probes([node], signature, prior)
        self._derived_program = Program(list(derived.values()), given=extra)
        self.derived_needs_model = bool(applications(derived.values(), signature.outputs))
        self.probes = [probe for part in (*(o.probes for o in observations), extra) for probe in part.values()]
        """All that the model is asked for: each observation's probes in turn, then those of derived quantities."""
        signals = symbols_in(*(node for o in observations for node in o.spec.signal)) & set(prior.unknowns)
        costly = signature.parameters | moving_unknowns(self.probes) if signature.outputs else frozenset(signals)
        self.model_parameters, self.model_axes = costly, prior.axes(costly)
        """The unknowns that predictions depend on, and the axes of `z` that those do. The rest only enter the noise."""
        starts = itertools.accumulate((o.size for o in observations for _ in o.terms), initial=0)
        bounds = itertools.starmap(slice, itertools.pairwise(starts))
        self.term_slices = {o: [next(bounds) for _ in o.terms] for o in observations}
        """For each observation, where its terms lie in the predictions."""
        self._num_scored = sum(o.size * len(o.terms) for o in observations)
        self.num_terms = self._num_scored + len(extra)
        self.num_readings = sum(o.size for o in observations)
        correlations = [each for o in observations if (each := o.correlation or o.covariance)]
        self.has_dense_noise = not all(correlation.is_markov for correlation in correlations)
        self.size = self.num_terms + sum(correlation.size for correlation in correlations)
        """How many numbers it takes to score one draw."""

    @property
    def compilable_operations(self) -> int:
        """In the expressions of one draw, over all rows. Zero where matrix products do most of the work."""
        fields = {name: unknown.basis for name, unknown in self.prior.unknowns.items() if unknown.basis}
        for o in self.observations:
            for use in applications(o.spec.nodes, fields):
                if symbols_in(*use.args).isdisjoint(self.prior.unknowns) and fields[use.name].is_by_matrices(o.size):
                    return 0
        return 0 if self.has_dense_noise else sum(o.size * len(walk(*o.spec.nodes)) for o in self.observations)

    @cached_property
    def num_routines(self) -> int:
        """The integrals, sums and roots that one draw computes, over all rows."""
        each = [(o.size, node) for o in self.observations for node in walk(*o.spec.nodes) if routine_of(node)]
        return sum(size for size, node in each if not symbols_in(node).isdisjoint(self.prior.unknowns))

    @cached_property
    def numerical_doubt(self) -> str:
        """A sentence on how one of those may fail a run, if there are any."""
        reason = why_it_fails(walk(*(node for o in self.observations for node in o.spec.nodes)))
        return f" Perhaps {reason}." if reason else ""

    def run(self, forward: Forward, values: Values, xp: Namespace = np, count: int = 0) -> Array:
        """The predictions (draw, term), from a model that is bound to `probes`. With no unknowns, give a `count`."""
        with np.errstate(all="ignore"):
            return self.predictions(values, forward(values, xp), count or size_of(values), xp)

    def predictions(self, values: Values, probed: Sequence[Array], count: int, xp: Namespace = np) -> Array:
        """(draw, term), for `count` draws, from the model's answer to `probes`."""
        answers, parts = iter(probed), []
        for o in self.observations:
            terms = o.terms_at(values, [next(answers) for _ in o.probes], xp)
            refuse_text(o.terms, terms)
            parts += [xp.broadcast_to(term, (count, o.size)) for term in terms]
        parts += [xp.broadcast_to(answer, (count, 1)) for answer in answers]
        return parts[0] if len(parts) == 1 else xp.concatenate([*parts, xp.zeros((count, 0))], axis=-1)

    def noise(self, values: Values, predictions: Array, xp: Namespace = np) -> dict[Observation, Distribution]:
        """The distribution of each observation's readings."""
        return {o: o.noise(values, [predictions[..., at] for at in self.term_slices[o]], xp) for o in self.observations}

    def log_total(self, values: Values, predictions: Array, xp: Namespace = np) -> Array:
        """The log likelihood (...). Minus infinity for a failed run or an impossible noise level, never NaN."""
        total = xp.zeros(predictions.shape[:-1])
        with np.errstate(all="ignore"):
            for o, noise in self.noise(values, predictions, xp).items():
                total = total + noise.log_total(o.observed)
        return xp.where(total < np.inf, total, -np.inf)

    def each(self, quantity: str, values: Values, predictions: Array, xp: Namespace = np) -> Array:
        """(..., reading) of a `Distribution` method at the readings: "log_density", "residual" or "to_normal"."""
        with np.errstate(all="ignore"):
            parts = [getattr(noise, quantity)(o.observed) for o, noise in self.noise(values, predictions, xp).items()]
        lead = np.broadcast_shapes(predictions.shape[:-1], *(part.shape[:-1] for part in parts))
        parts = [xp.broadcast_to(part, (*lead, part.shape[-1])) for part in parts]
        return parts[0] if len(parts) == 1 else xp.concatenate([*parts, xp.zeros((*lead, 0))], axis=-1)

    def derived(self, values: Values, predictions: Array | None, count: int) -> dict[str, Array]:
        """Each derived quantity, (draw,). `predictions` may be None unless `derived_needs_model`."""
        given = [] if predictions is None else list(predictions.T[self._num_scored : self.num_terms, :, None])
        results = self.prior.evaluate(self._derived_program, values, {}, given)
        return {name: np.broadcast_to(x, (count, 1))[:, 0] for name, x in zip(self.derived_names, results, strict=True)}


def derived_quantities(
    names: Sequence[str], resolver: Resolver, prior: Prior, signature: Signature, datasets: Sequence[Dataset]
) -> dict[str, Node]:
    """Those of the named definitions that are one number per draw, or one per draw and element, group or experiment."""
    tables: list[Columns] = [unknown.group_columns for unknown in prior.unknowns.values() if unknown.per]
    if signature.experiments:
        with suppress(ProblemError):  # The model itself explains a column that varies within an experiment.
            constants = [name for name in signature.conditions if name not in signature.domain]
            tables.append(group_columns(datasets, signature.experiments, constants))
    derived = {}
    for name, node in real_definitions(names, resolver):
        free = set(names_in(node)) - set(prior.unknowns)
        if not symbols_in(node) & {*prior.unknowns, *signature.outputs} or lags_in(node):
            continue
        if not free:
            derived[name] = node
        elif (shape := shape_of(node)) and free == set(indices := index_columns(shape)):
            derived |= {label: _in_row(node, indices, i) for i, label in enumerate(element_labels(name, shape))}
        elif columns := next((table for table in tables if free <= set(table)), None):
            for index, group in enumerate(next(iter(columns.values()))):
                derived[f"{name}[{label_of(group)}]"] = _in_row(node, columns, index)
    return derived


def real_definitions(names: Sequence[str], resolver: Resolver) -> Iterator[tuple[str, Node]]:
    for name in names:
        node = expand_derivatives(resolver.definitions[name])
        if real := complex_numbers.real_valued(node):
            yield name, real
        else:
            yield from zip((f"real({name})", f"imag({name})"), complex_numbers.parts(node), strict=True)


def _in_row(node: Node, columns: Columns, index: int) -> Node:
    cells = {name: Text(str(x[index])) if is_text(x) else Number(float(x[index])) for name, x in columns.items()}
    return substitute(node, {Name(name): cell for name, cell in cells.items()})
