"""Slopes of a traced solve, carried forward in as few directions as will do.

A solve sees one group of a per-group unknown, so one move of all its groups gives the slope in each.
"""

import itertools
from collections.abc import Callable

import jax
import numpy as np

from retrodict.core.prior import Values
from retrodict.language.arrays import Array
from retrodict.models.equations.solver.request import Request


def with_forward_slopes(solve: Callable[[Values], list[Array]], request: Request, values: Values) -> list[Array]:
    """`solve` at one draw, with derivatives that work in either mode."""
    ends = itertools.pairwise(itertools.accumulate(request.directions.values(), initial=0))
    places = dict(zip(request.directions, itertools.starmap(slice, ends), strict=True))
    wrapped = jax.custom_jvp(solve)

    @wrapped.defjvp
    def slope(points: tuple[Values], moves: tuple[Values]) -> tuple[list[Array], list[Array]]:
        def shifted(shifts: Array) -> tuple[list[Array], list[Array]]:
            answers = solve({name: points[0][name] + shifts[place] for name, place in places.items()})
            return answers, answers

        slopes, answers = jax.jacfwd(shifted, has_aux=True)(np.zeros(sum(request.directions.values())))
        return answers, [
            sum((own[..., place] * seen(moves[0], name, probe)).sum(-1) for name, place in places.items())
            for probe, own in enumerate(slopes)
        ]

    def seen(moves: Values, name: str, probe: int) -> Array:
        """(point or 1, direction)"""
        groups = request.groups_at(name, probe)
        return moves[name].reshape(1, -1) if groups is None else moves[name][0, groups, None]

    return wrapped({name: values[name] for name in places}) if places else solve(values)
