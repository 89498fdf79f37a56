"""The likelihood as machine code: from a model's answers, through the observed expressions, to the log density."""

from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from operator import or_

import numpy as np

from retrodict.compiled.kernel import Threads
from retrodict.compiled.rows import RowKernel, summed_by_name
from retrodict.language.arrays import Floats
from retrodict.language.symbolic import SYMBOLIC, Symbol
from retrodict.language.tree import ZERO, Call, Name, Node, names_in, substitute
from retrodict.likelihood.correlation import NoiseCorrelation
from retrodict.likelihood.likelihood import Likelihood
from retrodict.likelihood.observation import Observation
from retrodict.priors.distributions.correlated import Correlated, MarkovFactor
from retrodict.priors.prior import Prior, Values

# No name of a user's has a colon in it.
_READING, _GAP, _LINKED, _BEFORE = Name("observed:"), Name("gap:"), Name("linked:"), "previous:"
_WEIGHT = Name("weight:")


class CompiledLikelihood:
    """It gives what `Likelihood` does, to rounding. `answers` are the model's to the probes, for `count` draws.

    Correlated noise must be Markov.
    """

    def __init__(self, likelihood: Likelihood, threads: Threads) -> None:
        self.lines = [Line(o, threads) for o in likelihood.observations]

    def predictions(self, values: Values, answers: Sequence[Floats], count: int) -> Floats:
        """As `Likelihood.predictions`."""
        parts = [line.predictions(values, own, count) for line, own in self._with_answers(answers)]
        parts += answers[sum(len(line.observation.probes) for line in self.lines) :]
        return parts[0] if len(parts) == 1 else np.hstack([np.empty((count, 0)), *parts])

    def log_total(self, values: Values, answers: Sequence[Floats], count: int) -> tuple[Floats, np.ndarray]:
        """As `Likelihood.log_total`, and which draws predict NaN."""
        return _totals([line.sums(values, own, count) for line, own in self._with_answers(answers)], count)

    def gradient(self, values: Values, answers: Sequence[Floats], count: int) -> tuple[Floats, Values, list[Floats]]:
        """The log likelihood, its derivatives in the unknowns at fixed answers, and those in the answers."""
        found = [line.gradient(values, own, count) for line, own in self._with_answers(answers)]
        return _totals([each[0] for each in found], count)[0], *_derivatives(found, answers)

    def residual_gradient(
        self, values: Values, answers: Sequence[Floats], weights: Floats
    ) -> tuple[Values, list[Floats]]:
        """As the derivatives of `gradient`, for the sum of the residuals times `weights` (draw, reading)."""
        shares = iter(np.split(weights, np.cumsum([line.observation.size for line in self.lines])[:-1], axis=1))
        found = [line.gradient(values, own, len(weights), next(shares)) for line, own in self._with_answers(answers)]
        return _derivatives(found, answers)

    def _with_answers(self, answers: Sequence[Floats]) -> Iterator[tuple["Line", list[Floats]]]:
        each = iter(answers)
        return ((line, [next(each) for _ in line.observation.probes]) for line in self.lines)


class Line:
    """One observation. Under Markov noise each row also has the columns and answers of the reading before it."""

    def __init__(self, o: Observation, threads: Threads) -> None:
        self.observation, self._threads = o, threads
        self._columns, self._given = {**o.row_set.columns, _READING.name: o.observed}, list[Node](o.probes)
        self._noise = o.spec.bind(list(map(Symbol, o.spec.arguments.values())), SYMBOLIC)
        if o.correlation:
            self._correlate(o.correlation)

    @cached_property
    def log_density(self) -> Node:
        return self._noise.log_density(Symbol(_READING)).tree

    @cached_property
    def residual(self) -> Node:
        return self._noise.residual(Symbol(_READING)).tree

    def predictions(self, values: Values, answers: list[Floats], count: int) -> Floats:
        size = len(self.observation.terms) * self.observation.size
        return self._terms.each(values, self._widened(answers), count).reshape(count, size)

    def sums(self, values: Values, answers: list[Floats], count: int) -> Floats:
        """(draw, 2): the log density, and how many rows predict NaN."""
        return self._density.sums(values, self._widened(answers), count)

    def gradient(
        self, values: Values, answers: list[Floats], count: int, weights: Floats | None = None
    ) -> tuple[Floats, Values, list[Floats]]:
        """Of the log density or, with `weights`, of the weighted residuals."""
        kernel, more = (self._density, []) if weights is None else (self._weighted_residual, [weights])
        sums, derivatives, cotangents = kernel.gradient(values, [*self._widened(answers), *more], count)
        if correlation := self.observation.correlation:
            for own, as_previous in zip(cotangents, cotangents[len(answers) :], strict=False):
                own[:, correlation.previous] += as_previous
        return sums, derivatives, cotangents[: len(answers)]

    @cached_property
    def _terms(self) -> RowKernel:
        return self.kernel(self.observation.terms, self.observation.prior)

    @cached_property
    def _density(self) -> RowKernel:
        return self.kernel([self.log_density, _fails(self.observation)], self.observation.prior)

    @cached_property
    def _weighted_residual(self) -> RowKernel:
        o, root = self.observation, Call("*", (_WEIGHT, self.residual))
        return RowKernel([root], [*self._given, _WEIGHT], o.prior, self._columns, o.size, self._threads)

    def kernel(self, roots: Sequence[Node], prior: Prior) -> RowKernel:
        return RowKernel(roots, self._given, prior, self._columns, self.observation.size, self._threads)

    def _correlate(self, correlation: NoiseCorrelation) -> None:
        o, program = self.observation, correlation.program
        names = [name for name in (_READING.name, *names_in(*o.spec.nodes)) if name not in o.prior.unknowns]
        self._columns |= {_BEFORE + name: self._columns[name][correlation.previous] for name in names}
        self._columns |= {_GAP.name: correlation.gaps[0], _LINKED.name: correlation.linked * 1.0}
        swaps: dict[Node, Node] = {probe: Name(f"{_BEFORE}{index}") for index, probe in enumerate(o.probes)}
        self._given += swaps.values()
        swaps |= {Name(name): Name(_BEFORE + name) for name in names}
        rho = Symbol(substitute(program.roots[0], {program.given[0]: _GAP})) * Symbol(_LINKED)
        self._noise = Correlated(self._noise, MarkovFactor(SYMBOLIC, rho, swaps, correlation.order))

    def _widened(self, answers: list[Floats]) -> list[Floats]:
        correlation = self.observation.correlation
        return [*answers, *(answer[:, correlation.previous] for answer in answers)] if correlation else answers


def _derivatives(
    found: Sequence[tuple[Floats, Values, list[Floats]]], answers: Sequence[Floats]
) -> tuple[Values, list[Floats]]:
    cotangents = [cotangent for _, _, own in found for cotangent in own]
    cotangents += map(np.zeros_like, answers[len(cotangents) :])
    return summed_by_name([each[1] for each in found]), cotangents


def _fails(o: Observation) -> Node:
    return reduce(or_, [term != term for term in map(Symbol, o.terms)], Symbol(ZERO)).tree


def _totals(sums: Sequence[Floats], count: int) -> tuple[Floats, np.ndarray]:
    with np.errstate(all="ignore"):
        total, num_failed = sum(sums, np.zeros((count, 2))).T
    return np.where(total < np.inf, total, -np.inf), num_failed > 0
