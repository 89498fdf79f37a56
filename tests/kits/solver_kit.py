import numpy as np

from retrodict.inference.setup import assemble
from retrodict.likelihood.signature import Probe
from retrodict.models.kinds import build_model
from retrodict.problem.problem import Problem
from retrodict.runtime.context import Context


class Solved:
    """Equations ready for the solver: `Solved(...)("u", t=times, values={"k": [1, 2]})` is (draw, point)."""

    def __init__(self, domain, states, equations, model=None, **sections):
        stated = {"domain": domain, "states": states, "equations": equations, "method": "solver", **(model or {})}
        self.problem = Problem(model=stated, **sections)
        self.model = build_model(self.problem)
        self.setup = assemble(self.problem, self.model)

    def __call__(self, state, d="", values=None, refinement=None, extrapolated=False, workers=1, **points):
        columns = dict(zip(points, np.broadcast_arrays(*map(np.atleast_1d, points.values())), strict=True))
        orders = tuple(d.split().count(name) for name in self.model.signature.conditions)
        probe = Probe(state, orders, columns, len(next(iter(columns.values()))), "test")
        self.solver = self.model.bound([probe], self.setup, Context(workers=workers))
        self.solver.backend.extrapolated &= extrapolated
        values = {name: np.asarray(x, float) for name, x in (values or {}).items()}
        # The first mesh or, for an ODE, a relative tolerance of 1e-6.
        answer, self.gave_up = self.solver.solve(values, refinement or (1.0 if self.solver.backend.meshed else 10**0.5))
        return answer
