"""Slopes of a traced solve, carried forward in as few directions as will do.

A solve sees one group of a per-group unknown, so one move of all its groups gives the slope in each.
"""

import itertools
from collections.abc import Callable, Mapping

import jax
import numpy as np

from retrodict.language.arrays import Array
from retrodict.priors.prior import Values


def with_forward_slopes(
    solve: Callable[[Values], list[Array]],
    values: Values,
    directions: Mapping[str, int],
    groups_at: Callable[[str, int], np.ndarray | None],
) -> list[Array]:
    """`solve` at one draw, with derivatives that work in either mode."""
    ends = itertools.pairwise(itertools.accumulate(directions.values(), initial=0))
    places = dict(zip(directions, itertools.starmap(slice, ends), strict=True))
    wrapped = jax.custom_jvp(solve)

    @wrapped.defjvp
    def slope(points: tuple[Values], moves: tuple[Values]) -> tuple[list[Array], list[Array]]:
        def shifted(shifts: Array) -> tuple[list[Array], list[Array]]:
            answers = solve({name: points[0][name] + shifts[place] for name, place in places.items()})
            return answers, answers

        slopes, answers = jax.jacfwd(shifted, has_aux=True)(np.zeros(sum(directions.values())))
        return answers, [
            sum((own[..., place] * seen(moves[0], name, probe)).sum(-1) for name, place in places.items())
            for probe, own in enumerate(slopes)
        ]

    def seen(moves: Values, name: str, probe: int) -> Array:
        """(point or 1, direction)"""
        groups = groups_at(name, probe)
        return moves[name].reshape(1, -1) if groups is None else moves[name][0, groups, None]

    return wrapped({name: values[name] for name in places}) if places else solve(values)
