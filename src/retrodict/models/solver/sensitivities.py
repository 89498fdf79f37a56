"""Forward sensitivities of a traced solve, in as few directions as will do.

A solve sees one group of a per-group unknown, so one tangent along all its groups gives the derivative in each.
"""

import itertools
from collections.abc import Callable, Mapping

import jax
import numpy as np

from retrodict.language.arrays import Array
from retrodict.priors.prior import Values


def with_forward_sensitivities(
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
    def jvp(primals: tuple[Values], tangents: tuple[Values]) -> tuple[list[Array], list[Array]]:
        def shifted(shifts: Array) -> tuple[list[Array], list[Array]]:
            answers = solve({name: primals[0][name] + shifts[place] for name, place in places.items()})
            return answers, answers

        jacobians, answers = jax.jacfwd(shifted, has_aux=True)(np.zeros(sum(directions.values())))
        return answers, [
            sum((own[..., place] * seen(tangents[0], name, probe)).sum(-1) for name, place in places.items())
            for probe, own in enumerate(jacobians)
        ]

    def seen(tangents: Values, name: str, probe: int) -> Array:
        """(point or 1, direction)"""
        groups = groups_at(name, probe)
        return tangents[name].reshape(1, -1) if groups is None else tangents[name][0, groups, None]

    return wrapped({name: values[name] for name in places}) if places else solve(values)
