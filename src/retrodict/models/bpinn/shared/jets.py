"""Taylor-mode differentiation: derivatives carried forward through a network's layers by Faà di Bruno's formula.

A jet maps each derivative to its array. A derivative is the sorted coordinates that it is taken along: (0, 0, 1).
"""

import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, reduce
from typing import TypeAlias

import numpy as np

from retrodict.language.algebra import differentiate
from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.language.program import Program
from retrodict.language.tree import Name, Node

Orders: TypeAlias = tuple[int, ...]
"""How often to differentiate along each coordinate."""
Axes: TypeAlias = tuple[int, ...]
Jet: TypeAlias = dict[Axes, Array]


def axes_of(orders: Sequence[int]) -> Axes:
    return tuple(axis for axis, order in enumerate(orders) for _ in range(order))


def coordinate_jet(points: Floats, centre: Floats, half_span: Floats, wanted: Iterable[Axes]) -> Jet:
    """Of (point, coordinate), shifted and scaled, with every derivative that the wanted ones are built from."""
    needed = sorted({part for axes in wanted for part, _ in splits(axes)})
    jacobian = np.diag(1 / half_span)
    jet = {axes: np.zeros_like(points) + (jacobian[axes] if len(axes) == 1 else 0) for axes in needed}
    return jet | {(): (points - centre) / half_span}


def activate(activation: Node, inner: Jet, xp: Namespace = np) -> Jet:
    """The jet of an expression in `a`, given the jet of `a`. In `inner`, a derivative that is None is zero."""
    outer = _derivatives(activation, max(map(len, inner)))({"a": inner[()]}, xp=xp)

    def terms(axes: Axes) -> Iterator[Array]:
        for parts, count in Counter(tuple(sorted(parts)) for parts in _partitions(axes)).items():
            factors = [inner[part] for part in parts] + ([count] if count > 1 else [])
            if all(factor is not None for factor in factors):
                yield outer[len(parts)] * reduce(operator.mul, factors) if factors else outer[0]

    return {axes: reduce(operator.add, terms(axes)) for axes in inner}


def splits(axes: Axes) -> list[tuple[Axes, Axes]]:
    """Every way to share a derivative between two factors, as in Leibniz's rule."""
    return [
        (tuple(itertools.compress(axes, taken)), tuple(itertools.compress(axes, map(operator.not_, taken))))
        for taken in itertools.product((True, False), repeat=len(axes))
    ]


@cache
def _derivatives(activation: Node, order: int) -> Program:
    return Program(list(itertools.accumulate([Name("a")] * order, differentiate, initial=activation)))


def _partitions(axes: Axes) -> Iterator[list[Axes]]:
    """Every way to share the entries among unordered, non-empty parts, each of which stays sorted."""
    if not axes:
        yield []
        return
    for parts in _partitions(axes[1:]):
        yield [axes[:1], *parts]
        for i, part in enumerate(parts):
            yield [*parts[:i], (axes[0], *part), *parts[i + 1 :]]
