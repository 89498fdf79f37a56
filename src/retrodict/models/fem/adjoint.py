"""Derivatives of the answers by the adjoint method."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from retrodict.compiled.host import WIDTH
from retrodict.compiled.rows import summed_by_name
from retrodict.language.arrays import Floats
from retrodict.models.fem.backend import FiniteElements
from retrodict.models.fem.solution import Solution
from retrodict.models.solver.bound import BoundSolver
from retrodict.numerics.rows import joined, size_of, take
from retrodict.priors.prior import Values


class Adjoint:
    """The answers at some draws, and the derivatives of any function of them, for one more solve with each factor."""

    def __init__(self, solver: BoundSolver, refinement: float, values: Values) -> None:
        assert isinstance(solver.backend, FiniteElements)
        self._solver, self._backend, self._refinement, self._values = solver, solver.backend, refinement, values
        self._plans, self._count = solver.backend.plans(refinement), size_of(values)

    @cached_property
    def answers(self) -> list[Floats]:
        if self._count > WIDTH:
            return self._solver.answer(self._values, self._refinement)
        return self._solver.by_probe(self._backend.answers_of(self._plans, self._solutions)[: self._count])

    def near(self, values: Values) -> list[Floats]:
        """A mesh does not change between draws, so these are plain solves."""
        shape = next(x.shape for name, x in values.items() if x.ndim == self._values[name].ndim + 1)[:2]
        flat = {name: x.reshape(-1, *x.shape[2:]) for name, x in values.items()}
        return [answer.reshape(*shape, -1) for answer in self._solver.answer(flat, self._refinement)]

    def pull_back(self, cotangents: Sequence[Floats]) -> Values:
        """With one draw, they may have a row for each of several functions."""
        weights, found = np.hstack(list(cotangents)), []
        for start in range(0, len(weights), WIDTH):
            some = np.minimum(start + np.arange(WIDTH), len(weights) - 1)
            is_kept = self._count <= WIDTH
            solutions = (
                self._solutions if is_kept else self._backend.solved(self._plans, take(self._values, some), True)
            )
            with np.errstate(all="ignore"):
                parts = [
                    each.pull_back(weights[some].T[p.points]) for p, each in zip(self._plans, solutions, strict=True)
                ]
            found.append(summed_by_name(parts))
        return take(joined(found), slice(len(weights)))

    @cached_property
    def _solutions(self) -> list[Solution]:
        return self._backend.solved(self._plans, self._values, True)
