"""The sums that a Gauss-Newton step needs, in one pass over a long table, with no Jacobian stored."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce

import numpy as np

from retrodict.compiled.likelihood import CompiledLikelihood, Line
from retrodict.compiled.rows import RowKernel
from retrodict.language.algebra import JUMPS, adjoints
from retrodict.language.arrays import Floats
from retrodict.language.symbolic import SYMBOLIC, Symbol
from retrodict.language.tree import Apply, Name, Node, is_call, substitute, symbols_in, walk
from retrodict.likelihood.likelihood import Likelihood
from retrodict.numerics.least_squares import FAR_RESIDUAL, NormalEquations
from retrodict.numerics.linalg import LARGEST_FACTOR
from retrodict.numerics.rows import size_of
from retrodict.priors.prior import Prior, Values

_MOST_UNKNOWNS = 24  # The code grows with the square of their number.
_OTHER = "other:"


class CompiledLeastSquares:
    """For a formula. Derivatives are in the unknowns' own units, in the order of the prior's axes."""

    def __init__(self, compiled: CompiledLikelihood, prior: Prior) -> None:
        self._compiled, self._prior, self._unknowns = compiled, prior, [Name(name) for name in prior.unknowns]
        self._pairs = np.triu_indices(prior.dimension)

    @staticmethod
    def serves(likelihood: Likelihood) -> bool:
        """Not where an unknown moves a jump: among many rows, differences find a slope there and derivatives none."""
        prior, steps = likelihood.prior, {name for name, series in likelihood.prior.inputs.items() if series.step}
        nodes = walk(*(node for o in likelihood.observations for node in o.spec.nodes))
        jumps = [node for node in nodes if is_call(node, *JUMPS) or (isinstance(node, Apply) and node.name in steps)]
        are_numbers = all(unknown.is_number for unknown in prior.unknowns.values()) and not prior.discrete
        return are_numbers and prior.dimension <= _MOST_UNKNOWNS and symbols_in(*jumps).isdisjoint(prior.unknowns)

    def log_total(self, values: Values) -> Floats:
        return self._compiled.log_total(values, [], size_of(values))[0]

    def normal_equations(self, values: Values) -> NormalEquations:
        size, (first, second) = self._prior.dimension, self._pairs
        scalars, gradient, pull, products = np.split(_total(self._moments, values), [3, 3 + size, 3 + 2 * size], axis=1)
        gauss_newton = np.empty((len(scalars), size, size))
        gauss_newton[:, first, second] = gauss_newton[:, second, first] = products
        return NormalEquations(scalars[:, 0], gradient, gauss_newton, pull, scalars[:, 1], scalars[:, 2])

    def pull(self, values: Values, other: Values) -> Floats:
        return _total(self._pulls, values | {_OTHER + name: x for name, x in other.items()})

    @cached_property
    def _moments(self) -> list[RowKernel]:
        kernels = []
        for line in self._compiled.lines:
            residual, slopes = _finite(line.residual), self._slopes(line)
            scalars = [residual * residual, SYMBOLIC.abs(residual) > FAR_RESIDUAL]
            products = [
                *(slope * residual for slope in slopes),
                *(slopes[i] * slopes[j] for i, j in zip(*self._pairs, strict=True)),
            ]
            gradient = adjoints(line.log_density, self._unknowns).values()
            roots = [line.log_density, *(x.tree for x in scalars), *gradient, *(x.tree for x in products)]
            kernels.append(line.kernel(roots, self._prior))
        return kernels

    @cached_property
    def _pulls(self) -> list[RowKernel]:
        copies = [replace(unknown, name=_OTHER + name) for name, unknown in self._prior.unknowns.items()]
        both, kernels = reduce(Prior.extended, copies, self._prior), []
        for line in self._compiled.lines:
            residual = _finite(substitute(line.residual, {x: Name(_OTHER + x.name) for x in self._unknowns}))
            kernels.append(line.kernel([(slope * residual).tree for slope in self._slopes(line)], both))
        return kernels

    def _slopes(self, line: Line) -> list[Symbol]:
        return list(map(_finite, adjoints(line.residual, self._unknowns).values()))


def _finite(node: Node) -> Symbol:
    return SYMBOLIC.where(SYMBOLIC.abs(Symbol(node)) < LARGEST_FACTOR, Symbol(node), 0.0)


def _total(kernels: Sequence[RowKernel], values: Values) -> Floats:
    return np.sum([kernel.sums(values, [], size_of(values)) for kernel in kernels], axis=0)
