"""The likelihood as machine code: from a model's answers, through the observed expressions, to the log density."""

from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from operator import or_

import numpy as np

from retrodict.compiled.kernel import Threads
from retrodict.compiled.rows import RowKernel, summed_by_name
from retrodict.language.arrays import Floats
from retrodict.language.symbolic import SYMBOLIC, Symbol
from retrodict.language.tree import ZERO, Name, Node
from retrodict.likelihood.likelihood import Likelihood
from retrodict.likelihood.observation import Observation
from retrodict.priors.distributions.base import Distribution
from retrodict.priors.prior import Values

_READING = "observed:"  # A parameter may have the name of the observed column.


class CompiledLikelihood:
    """It gives what `Likelihood` does, to rounding. `answers` are the model's to the probes, for `count` draws."""

    def __init__(self, likelihood: Likelihood, threads: Threads) -> None:
        self._observations, self._threads = likelihood.observations, threads

    def predictions(self, values: Values, answers: Sequence[Floats], count: int) -> Floats:
        """As `Likelihood.predictions`."""
        parts = [
            kernel.each(values, own, count).reshape(count, len(o.terms) * o.size)
            for kernel, o, own in zip(self._terms, self._observations, self._shared_out(answers), strict=True)
        ]
        parts += answers[sum(len(o.probes) for o in self._observations) :]
        return parts[0] if len(parts) == 1 else np.hstack([np.empty((count, 0)), *parts])

    def log_total(self, values: Values, answers: Sequence[Floats], count: int) -> tuple[Floats, np.ndarray]:
        """As `Likelihood.log_total`, and which draws predict NaN. The noise must be independent."""
        pairs = zip(self._densities, self._shared_out(answers), strict=True)
        return _totals([kernel.sums(values, own, count) for kernel, own in pairs], count)

    def gradient(self, values: Values, answers: Sequence[Floats], count: int) -> tuple[Floats, Values, list[Floats]]:
        """The log likelihood, its derivatives in the unknowns at fixed answers, and those in the answers."""
        pairs = zip(self._densities, self._shared_out(answers), strict=True)
        found = [kernel.gradient(values, own, count) for kernel, own in pairs]
        cotangents = [cotangent for _, _, own in found for cotangent in own]
        cotangents += map(np.zeros_like, answers[len(cotangents) :])
        return _totals([each[0] for each in found], count)[0], summed_by_name([each[1] for each in found]), cotangents

    @cached_property
    def _terms(self) -> list[RowKernel]:
        return [self._kernel(o, o.terms) for o in self._observations]

    @cached_property
    def _densities(self) -> list[RowKernel]:
        return [self._kernel(o, [_noise(o).log_density(_reading()).tree, _fails(o)]) for o in self._observations]

    def _kernel(self, o: Observation, roots: Sequence[Node]) -> RowKernel:
        columns = {**o.row_set.columns, _READING: o.observed}
        return RowKernel(roots, list(o.probes), o.prior, columns, o.size, self._threads)

    def _shared_out(self, answers: Sequence[Floats]) -> Iterator[list[Floats]]:
        each = iter(answers)
        return ([next(each) for _ in o.probes] for o in self._observations)


def _reading() -> Symbol:
    return Symbol(Name(_READING))


def _noise(o: Observation) -> Distribution:
    assert not o.correlation
    return o.spec.bind(list(map(Symbol, o.spec.arguments.values())), SYMBOLIC)


def _fails(o: Observation) -> Node:
    return reduce(or_, [term != term for term in map(Symbol, o.terms)], Symbol(ZERO)).tree


def _totals(sums: Sequence[Floats], count: int) -> tuple[Floats, np.ndarray]:
    with np.errstate(all="ignore"):
        total, num_failed = sum(sums, np.zeros((count, 2))).T
    return np.where(total < np.inf, total, -np.inf), num_failed > 0
