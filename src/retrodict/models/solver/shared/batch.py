"""Solves side by side, one for each draw and experiment, and expressions that NumPy computes for them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from retrodict.language.arrays import Array
from retrodict.language.program import Program
from retrodict.language.tree import Node, largest_without
from retrodict.numerics.rows import Columns, take
from retrodict.priors.prior import Prior, Values

MAX_LANES = 1024
Bound: TypeAlias = Callable[[Sequence[Array]], list[Array]]


@dataclass(frozen=True, eq=False)
class SolveBatch:
    """Each member is a lane, as in SIMD. Lane i solves for draw `draws[i]`, in row `solves[i]` of `columns`."""

    prior: Prior
    values: Values
    columns: Columns
    draws: np.ndarray
    solves: np.ndarray
    _computed: dict[Program, list[Array]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.draws)

    def select(self, index: Array) -> "SolveBatch":
        return replace(self, draws=self.draws[index], solves=self.solves[index])

    def constants(self, program: Program) -> list[Array]:
        """The results of a program in parameters and columns alone, each (lane or 1, 1) or a plain number."""
        if program not in self._computed:
            self._computed[program] = self.prior.evaluate(program, self.values, self.columns)
        return [self._spread(result) if np.ndim(result) else result for result in self._computed[program]]

    def _spread(self, result: Array) -> Array:
        table, first = result.reshape(-1, result.shape[-1]), np.zeros(1, int)
        return table[self.draws if len(table) > 1 else first, self.solves if table.shape[1] > 1 else first][:, None]


class Staged:
    """Loop-invariant code motion: trees computed in three stages, so that the inner loop repeats only what it must.

    First come the parts in parameters and columns alone, then those that also use the `fixed` nodes, such as the
    places of a mesh, and at each call the parts that use the `varying` ones. Arrays broadcast to (lane, point).
    """

    def __init__(self, roots: Sequence[Node], varying: Sequence[Node] = (), fixed: Sequence[Node] = ()) -> None:
        self.roots = roots
        placed = largest_without(roots, varying)
        constants = largest_without(placed, fixed)
        self._constants = Program(constants)
        self._placed = Program(placed, given=[*constants, *fixed])
        self._varying = Program(roots, given=[*placed, *varying])
        self._calls_declared = self._placed.calls_declared or self._varying.calls_declared

    def bind(self, batch: SolveBatch, fixed: Sequence[Array] = ()) -> Bound:
        """A function from the arrays of the varying nodes to those of the roots."""
        declared = batch.prior.declared(take(batch.values, batch.draws)) if self._calls_declared else None
        placed = self._placed({}, [*batch.constants(self._constants), *fixed], declared)
        return lambda varying: self._varying({}, [*placed, *varying], declared)


def interleave(parts: Sequence[Array], num_lanes: int, num_points: int) -> Array:
    """(lane, point * part), with the parts of each point side by side."""
    joined = np.empty((num_lanes, num_points, len(parts)))
    for index, part in enumerate(parts):
        joined[..., index] = part
    return joined.reshape(num_lanes, -1)


def side_by_side(parts: Sequence[Array]) -> Array:
    """Join numbers and (lane or 1, any) arrays along the second axis."""
    parts = [np.empty((1, 0)), *map(np.atleast_2d, parts)]
    rows = max(len(part) for part in parts)
    return np.concatenate([np.broadcast_to(part, (rows, part.shape[1])) for part in parts], axis=1)
