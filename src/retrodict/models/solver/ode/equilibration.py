"""`equilibrate`: the run to rest before each experiment. Experiments that share its conditions share one solve."""

from collections.abc import Callable

import numpy as np

from retrodict.compiled.kernel import Threads
from retrodict.language.arrays import Floats
from retrodict.language.program import Program
from retrodict.models.solver.shared.backend import Backend, Request
from retrodict.models.solver.shared.form import Form
from retrodict.numerics.rows import distinct_rows, size_of, take
from retrodict.priors.prior import Values


class Equilibration:
    def __init__(self, form: Form, request: Request, make_backend: Callable[[Request], Backend]) -> None:
        rest = form.system.rest
        assert rest
        test = request.scope.prior.evaluate(Program([form.system.rests_where]), {}, request.columns)[0]
        self.applies = np.broadcast_to(test != 0, request.num_solves)
        """For each solve."""
        # With none, one is made all the same, so that nothing is empty.
        rows = np.flatnonzero(self.applies) if self.applies.any() else np.zeros(1, int)
        columns, (own,) = distinct_rows([(take(request.columns, rows), len(rows))], rest.solve_columns)
        self._solve_of, self._size, count = np.zeros(request.num_solves, int), len(form.components), own.max() + 1
        self._solve_of[rows], self._share = own, count / request.num_solves
        solve_at, use_at = np.divmod(np.arange(count * self._size), self._size)
        points = np.full((len(use_at), 1), np.inf)
        self.backend = make_backend(Request(request.scope, columns, count, form.components, points, use_at, solve_at))

    def states(self, values: Values, refinement: float, threads: Threads, tied: int) -> tuple[Floats, np.ndarray]:
        """(draw, solve, component), and the draws that were given up."""
        answers, gave_up = self.backend.solve(values, refinement, threads, tied)
        return answers.reshape(size_of(values), -1, self._size)[:, self._solve_of], gave_up & self.applies.any()

    def seconds(self, refinement: float) -> float:
        """For each of the experiments."""
        return self.backend.seconds(refinement) * self._share
