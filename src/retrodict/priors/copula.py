"""`[[correlations]]`: a Gaussian copula, which correlates the normal scores of priors and leaves each as stated."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from retrodict.errors import ProblemError, located
from retrodict.language.algebra import call, dot, expand_derivatives
from retrodict.language.arrays import Array, Namespace
from retrodict.language.parser import parse
from retrodict.language.program import Program
from retrodict.language.resolver import Resolver
from retrodict.language.tree import ONE, ZERO, Name, Node, Number, is_call, symbols_in
from retrodict.priors.distributions.base import Distribution
from retrodict.priors.distributions.continuous import Normal
from retrodict.priors.distributions.spec import DistributionSpec, bind_arguments
from retrodict.problem.problem import MAX_CORRELATED, Correlation

Pairs: TypeAlias = Mapping[frozenset[str], Node]
Evaluate: TypeAlias = Callable[[Program, Sequence[Array]], list[Array]]
"""Runs a program at the values so far, given some of its nodes."""


class Copula(Protocol):
    """How an unknown's normal score depends on those of some unknowns before it."""

    @property
    def partners(self) -> Sequence[str]: ...

    def conditional(self, scores: Sequence[Array], evaluate: Evaluate, xp: Namespace) -> Distribution:
        """The distribution of its score, given theirs."""


@dataclass(frozen=True, eq=False)
class GaussianCopula:
    partners: Sequence[str]
    program: Program
    """From the partners' scores to the mean and sd of its own."""

    def conditional(self, scores: Sequence[Array], evaluate: Evaluate, xp: Namespace) -> Distribution:
        return Normal(xp, *evaluate(self.program, scores))


def stated_pairs(correlations: Sequence[Correlation], resolver: Resolver) -> tuple[Pairs, dict[str, DistributionSpec]]:
    """The correlation of each pair, and the priors of those that are entries of an unknown matrix."""
    pairs: dict[frozenset[str], Node] = {}
    specs: dict[str, DistributionSpec] = {}
    for number, stated in enumerate(correlations, 1):
        with located(f"[[correlations]] {number}"):
            written = parse(stated.value) if isinstance(stated.value, str) else Number(float(stated.value))
            if is_call(written, "lkj"):
                own: Pairs = {pair: Name(name) for pair, name in stated.entries().items()}
                specs |= _vine(stated.between, own, bind_arguments(written, ["eta"], [], resolver)["eta"])
            else:
                own = {frozenset(stated.between): expand_derivatives(resolver.resolve(written))}
            if repeated := [pair for pair in own if pair in pairs]:
                raise ProblemError(f"The correlation of {' and '.join(sorted(repeated[0]))} is stated twice. Keep one.")
            pairs |= own
    return pairs, specs


def copulas(pairs: Pairs, order: Sequence[str]) -> Iterator[tuple[str, GaussianCopula]]:
    """For each unknown that is correlated with one before it in `order`. A pair that is not stated has zero."""
    linked: dict[str, set[str]] = {}
    for pair in pairs:
        joined = set(pair).union(*(linked.get(name, ()) for name in pair))
        linked |= dict.fromkeys(joined, joined)
    for members in dict.fromkeys(tuple(name for name in order if name in each) for each in linked.values()):
        if len(members) > MAX_CORRELATED:
            raise ProblemError(f"[[correlations]] ties more than the limit of {MAX_CORRELATED} together. Tie fewer.")
        scores, innovations = [Name(f"score:{name}") for name in members], list[Node]()
        for index, row in enumerate(_cholesky(members, pairs)):
            mean = dot(row, innovations)
            innovations.append(call("/", call("-", scores[index], mean), row[-1]))
            if index:
                yield members[index], GaussianCopula(members[:index], Program([mean, row[-1]], given=scores[:index]))


def used_by(copula: GaussianCopula) -> set[str]:
    return {*copula.partners, *symbols_in(*copula.program.roots)} - symbols_in(*copula.program.given)


def _vine(names: Sequence[str], pairs: Pairs, eta: Node) -> dict[str, DistributionSpec]:
    if not isinstance(eta, Number) or not 0.1 <= eta.value <= 1e6:
        raise ProblemError("lkj takes a constant from 0.1 to a million. With lkj(1) all matrices are equally likely.")
    specs, rows = {}, _cholesky(names, pairs)
    for i, row in enumerate(rows):
        for j in range(i):
            arguments = {
                "shape": Number(eta.value + (len(names) - 2 - j) / 2),
                "middle": dot(row[:j], rows[j]),
                "reach": call("*", rows[j][j], _rest(row[:j])),
            }
            (name,) = symbols_in(pairs[frozenset((names[i], names[j]))])
            specs[name] = DistributionSpec("lkj", arguments)
    return specs


def _cholesky(names: Sequence[str], pairs: Pairs) -> list[list[Node]]:
    """The rows of the lower factor, each up to its diagonal."""
    rows: list[list[Node]] = []
    for name in names:
        row: list[Node] = []
        for other, above in zip(names, rows, strict=False):
            row.append(call("/", call("-", pairs.get(frozenset((name, other)), ZERO), dot(row, above)), above[-1]))
        rows.append([*row, _rest(row)])
    return rows


def _rest(row: Sequence[Node]) -> Node:
    return call("sqrt", call("-", ONE, dot(row, row)))
