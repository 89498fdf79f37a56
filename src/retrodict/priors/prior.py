"""The whitened prior: a map from independent standard normals `z` to `values` in the user's units."""

from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.language.binders import first_point
from retrodict.language.indexing import Shape, element, element_labels
from retrodict.language.program import Declared, Program
from retrodict.numerics.rows import Columns, size_of
from retrodict.priors.copula import Copula
from retrodict.priors.distributions.base import Distribution
from retrodict.priors.distributions.conditional import FARTHEST, Conditioned
from retrodict.priors.distributions.continuous import Logarithmic, LogUniform, Normal, Uniform
from retrodict.priors.distributions.spec import DistributionSpec
from retrodict.priors.fields.basis import FieldBasis
from retrodict.problem.dataset import label_of
from retrodict.problem.series import Series, find_labels

Values: TypeAlias = dict[str, Array]
"""Named unknowns with leading axes of draws: (...) for a number, (..., group) per group, (..., term) for a field.

An array is flat, (..., element), with its last index running fastest.
A model may add arrays of its own, such as weights, under keys with a colon in them.
"""
_DRAWS_KEPT, _NUMBERS_TRIED = 40_000, 2e7  # The estimate of the mass that `require` leaves ends at the first reached.
_BATCH = 200_000  # Bounds the memory of rejection sampling.
_LEAST_TRIED = 1000
_SMALL_BATCH = 20_000  # Numbers. With fewer, a call for each unknown costs more than its arithmetic.
_EDGE = 6.0  # The `z` of a `start` on the edge of its prior, which would be infinite.


class Lookup(NamedTuple):
    """A known function that may give text."""

    arguments: tuple[str, ...]
    function: Callable[[Sequence[Array], tuple[int, ...]], Array]


@dataclass(frozen=True, eq=False, kw_only=True)
class Unknown:
    name: str
    unit: str
    axes: slice = field(default_factory=lambda: slice(0))
    """Its place in `z`, which `Prior.extended` gives it."""
    program: Program
    """Computes the arguments of `spec`, or a field's mean, sd and length."""
    needs: frozenset[str]
    """The unknowns that its prior uses, directly or not."""
    spec: DistributionSpec | None = None
    basis: FieldBasis | None = None
    per: str | None = None
    """The column whose labels are its `groups`."""
    groups: np.ndarray | None = None
    group_columns: Columns = field(default_factory=dict)
    """What its prior may use of each group, or the indices of each element of an array."""
    shape: Shape = ()
    copula: Copula | None = None

    @property
    def is_number(self) -> bool:
        return self.basis is None and self.groups is None and not self.shape

    @property
    def is_independent_number(self) -> bool:
        return self.is_number and not (self.needs or self.copula)

    @property
    def is_count(self) -> bool:
        return self.spec is not None and self.spec.family.discrete

    @cached_property
    def labels(self) -> list[str]:
        """A name for each of its axes."""
        if self.basis:
            return [f"{self.name}:{term}" for term in range(len(self.basis))]
        if self.shape:
            return element_labels(self.name, self.shape)
        return [self.name] if self.groups is None else [f"{self.name}[{label_of(group)}]" for group in self.groups]


_FIXED: MutableMapping[Unknown, Distribution] = WeakKeyDictionary()
"""The priors that use no other unknown, since building one again costs more than a small batch of draws."""


@dataclass(frozen=True, eq=False)
class Prior:
    """Every method takes any number of leading axes of draws."""

    inputs: Mapping[str, Series]
    unknowns: Mapping[str, Unknown]
    """Each after those that its prior uses."""
    requirements: Sequence[tuple[Program, Columns]] = ()
    starts: Mapping[str, float] = field(default_factory=dict)
    lookups: Mapping[str, Lookup] = field(default_factory=dict)

    @cached_property
    def dimension(self) -> int:
        return max((unknown.axes.stop for unknown in self.unknowns.values()), default=0)

    @cached_property
    def num_terms(self) -> int:
        """The axes that belong to fields."""
        return sum(len(unknown.basis) for unknown in self.unknowns.values() if unknown.basis)

    @cached_property
    def axes_without_fields(self) -> np.ndarray:
        every = np.arange(self.dimension)
        return np.concatenate([every[:0], *(every[u.axes] for u in self.unknowns.values() if not u.basis)])

    def extended(self, unknown: Unknown) -> "Prior":
        """With one more unknown, on the next axes of `z`."""
        axes = slice(self.dimension, self.dimension + len(unknown.labels))
        return replace(self, unknowns={**self.unknowns, unknown.name: replace(unknown, axes=axes)})

    @cached_property
    def labels(self) -> list[str]:
        """A name for each axis of `z`."""
        return [label for unknown in self.unknowns.values() for label in unknown.labels]

    @property
    def discrete(self) -> bool:
        return any(unknown.is_count for unknown in self.unknowns.values())

    @property
    def is_pooled(self) -> bool:
        """Whether the prior of some groups, or of an array, has unknowns of its own or ties them together."""
        return any(unknown.group_columns and (unknown.needs or unknown.copula) for unknown in self.unknowns.values())

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """Those of the arrays."""
        return {name: unknown.shape for name, unknown in self.unknowns.items() if unknown.shape}

    def axes(self, names: Collection[str]) -> np.ndarray:
        """The axes of `z` that the named unknowns depend on, in order. Other names are ignored."""
        chosen = np.zeros(self.dimension, bool)
        for name in set(names) & set(self.unknowns):
            for needed in (name, *self.unknowns[name].needs):
                chosen[self.unknowns[needed].axes] = True
        return np.flatnonzero(chosen)

    def values(self, z: Array, xp: Namespace = np) -> Values:
        """Axes of `z` past `dimension` are ignored."""
        values: Values = {}
        with np.errstate(all="ignore"):
            for names, axes, distribution in self._alike if xp is np and z.size < _SMALL_BATCH else ():
                together = np.moveaxis(distribution.from_normal(z[..., axes]), -1, 0).copy()
                values |= {name: together[index, ...] for index, name in enumerate(names)}
            for name, unknown in self.unknowns.items():
                if name not in values:
                    value = self.distribution(name, values, xp).from_normal(z[..., unknown.axes])
                    values[name] = value[..., 0] if unknown.is_number else value
        return {name: values[name] for name in self.unknowns}

    @cached_property
    def _alike(self) -> list[tuple[list[str], list[int], Distribution]]:
        """The numbers whose priors are flat between fixed ends, by family: their names, axes and joint prior."""
        found: list[tuple[list[str], list[int], Distribution]] = []
        plain = {name: self.marginal(name, {}) for name, u in self.unknowns.items() if u.is_independent_number}
        for family in (Uniform, LogUniform):
            if len(own := {name: each.args for name, each in plain.items() if type(each) is family}) > 2:
                ends = np.array([np.ravel(np.broadcast_arrays(*args)) for args in own.values()]).T
                found.append((list(own), [self.unknowns[name].axes.start for name in own], family(np, *ends)))
        return found

    def distribution(self, name: str, values: Values, xp: Namespace = np) -> Distribution:
        """The prior of one unknown given those before it, with arguments that broadcast to (..., group or 1)."""
        own = self.marginal(name, values, xp)
        if not (copula := self.unknowns[name].copula):
            return own
        scores = [self.score(partner, values, xp) for partner in copula.partners]
        return Conditioned(own, copula.conditional(scores, lambda f, x: self.evaluate(f, values, {}, x, xp), xp))

    def score(self, name: str, values: Values, xp: Namespace = np) -> Array:
        """(..., axis): the normal score of its value under `marginal`."""
        x = values[name][..., None] if self.unknowns[name].is_number else values[name]
        return xp.clip(self.marginal(name, values, xp).to_normal(x), -FARTHEST, FARTHEST)

    def marginal(self, name: str, values: Values, xp: Namespace = np) -> Distribution:
        """As `distribution`, but without regard to any copula."""
        unknown = self.unknowns[name]
        if not unknown.spec:  # A field's terms are scaled only when it is evaluated.
            return Normal(xp, 0.0, 1.0)
        known = _FIXED if xp is np and not unknown.needs else {}
        if unknown not in known:
            arguments = self.evaluate(unknown.program, values, unknown.group_columns, xp=xp)
            known[unknown] = unknown.spec.bind(arguments, xp)
        return known[unknown]

    def to_z(self, values: Values) -> Floats:
        """The inverse of `values`; infinite at or beyond the edge of a prior."""
        with np.errstate(all="ignore"):
            parts = [self.distribution(name, values).to_normal(x) for name, x in self._with_last_axis(values).items()]
        return np.concatenate(parts, axis=-1)

    def log_density(self, values: Values) -> Floats:
        """The prior density in the user's units, before `require`."""
        total: Array = 0.0
        with np.errstate(all="ignore"):
            for name, x in self._with_last_axis(values).items():
                total = total + (self.distribution(name, values).log_density(x) + np.zeros_like(x)).sum(-1)
        return total

    def log_stated_density(self, values: Values) -> Floats:
        """As `log_density`, but on the scale that each prior is stated on: logs for loguniform and lognormal."""
        total = self.log_density(values)
        with np.errstate(all="ignore"):
            for name, x in self._with_last_axis(values).items():
                if (spec := self.unknowns[name].spec) and issubclass(spec.family, Logarithmic):
                    total = total + np.log(x).sum(-1)
        return total

    def _with_last_axis(self, values: Values) -> Values:
        return {
            name: np.asarray(values[name], float)[..., None] if unknown.is_number else values[name]
            for name, unknown in self.unknowns.items()
        }

    def as_table(self, values: Values, xp: Namespace = np) -> Array:
        """(draw, axis): the values side by side, each where it lies in `z`."""
        return xp.column_stack([np.empty((size_of(values), 0)), *(values[name] for name in self.unknowns)])

    def from_table(self, table: Floats) -> Values:
        return {name: table[:, u.axes.start if u.is_number else u.axes] for name, u in self.unknowns.items()}

    def reported(self, values: Values) -> dict[str, Array]:
        """One array (...) for each number that the summary lists; fields are left out."""
        return {
            label: values[name] if unknown.is_number else values[name][..., index]
            for name, unknown in self.unknowns.items()
            if unknown.spec
            for index, label in enumerate(unknown.labels)
        }

    def start(self) -> Floats:
        """The user's `start` hints as a point in `z`, with the prior's median where none is given."""
        z = np.zeros(self.dimension)
        for name, start in self.starts.items():
            with np.errstate(all="ignore"):
                hinted = self.distribution(name, self.values(z)).to_normal(np.array([start], float))
            z[self.unknowns[name].axes] = np.nan_to_num(hinted, posinf=_EDGE, neginf=-_EDGE)
        return z

    def allowed(self, values: Values, xp: Namespace = np) -> Array:
        """Where every `require` holds. A plain True if there are none."""
        holds: Array = True
        for program, columns in self.requirements:
            holds = holds & xp.all(xp.atleast_1d(self.evaluate(program, values, columns, xp=xp)[0]) != 0, axis=-1)
        return holds

    @cached_property
    def log_allowed_mass(self) -> float:
        """How much of the prior `require` leaves, by Monte Carlo, so that the evidence is of the cut prior."""
        if not self.requirements:
            return 0.0
        rng, kept, tried = np.random.default_rng(0), 0, 0
        size = min(max(_LEAST_TRIED, _BATCH // self.dimension), self._largest_batch)
        while kept < _DRAWS_KEPT and tried < self._most_tried:
            z = rng.standard_normal((size, self.dimension))
            kept, tried = kept + int(np.broadcast_to(self.allowed(self.values(z)), len(z)).sum()), tried + len(z)
        return float(np.log(kept / tried)) if kept else -np.inf

    @property
    def log_allowed_mass_error(self) -> float:
        share = np.exp(self.log_allowed_mass)
        return float(np.sqrt((1 - share) / min(_DRAWS_KEPT, share * self._most_tried)))

    @property
    def _most_tried(self) -> float:
        return max(_NUMBERS_TRIED / max(self.dimension, 1), _LEAST_TRIED)

    @property
    def _largest_batch(self) -> int:
        return min(_BATCH, int(_NUMBERS_TRIED / max(self.dimension, 1)))

    def sample(self, rng: np.random.Generator, count: int) -> Floats:
        """Rejection sampling: draws of `z` that meet `require`."""
        z = np.empty((0, self.dimension))
        while len(z) < count:
            size = min(int(count / np.exp(self.log_allowed_mass)), self._largest_batch)
            batch = rng.standard_normal((size, self.dimension))
            z = np.concatenate([z, batch[np.broadcast_to(self.allowed(self.values(batch)), len(batch))]])
        return z[:count]

    def declared(self, values: Values, xp: Namespace = np) -> Declared:
        """The inputs, fields, arrays and per-group parameters as functions, for a `Program`."""
        functions: dict[str, Any] = {name: partial(series, xp=xp) for name, series in self.inputs.items()}
        functions |= {name: lookup.function for name, lookup in self.lookups.items()}
        for name, series in self.inputs.items():
            functions |= {first_point(name, i): lambda *_, x=knots[0]: x for i, knots in enumerate(series.knots)}
        for name, unknown in self.unknowns.items():
            if unknown.shape:
                functions[name] = partial(self._element, unknown, values, xp)
            elif not unknown.is_number:
                functions[name] = partial(self._field if unknown.basis else self._group, unknown, values, xp)
        return functions

    def evaluate(
        self, program: Program, values: Values, columns: Columns, given: Sequence[Array] = (), xp: Namespace = np
    ) -> list[Array]:
        """Run a program over draws and rows. Each result broadcasts to (..., row), but may have fewer axes."""
        scope = {name: values[name][..., None] if name in values else columns[name] for name in program.names}
        with np.errstate(all="ignore"):
            return program(scope, given, self.declared(values, xp) if program.calls_declared else None, xp)

    def _element(self, unknown: Unknown, values: Values, xp: Namespace, args: Sequence[Array], orders: Any) -> Array:
        return element(values[unknown.name], unknown.shape, args, xp) * float(not any(orders))

    def _group(self, unknown: Unknown, values: Values, xp: Namespace, args: Sequence[Array], orders: Any) -> Array:
        assert unknown.groups is not None
        return values[unknown.name][..., find_labels(unknown.groups, np.ravel(args[0]), unknown.name)]

    def _field(self, unknown: Unknown, values: Values, xp: Namespace, args: Sequence[Array], orders: Any) -> Array:
        assert unknown.basis
        mean, sd, length = self.evaluate(unknown.program, values, {}, xp=xp)
        coefficients = values[unknown.name] * unknown.basis.amplitudes(sd, length, xp)
        return unknown.basis.evaluate(coefficients, args, orders, xp) + (0.0 if any(orders) else mean)
