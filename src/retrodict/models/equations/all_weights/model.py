"""The B-PINN of Yang, Meng and Karniadakis (2021), in which a sampler moves every weight."""

import dataclasses
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from retrodict.core.context import Context
from retrodict.core.dataset import label_of
from retrodict.core.model import Forward, Probe
from retrodict.core.plain import State
from retrodict.core.prior import Values, take
from retrodict.core.problem import Problem
from retrodict.core.series import find_labels
from retrodict.core.setup import Setup
from retrodict.core.sites import Site
from retrodict.core.target import Target
from retrodict.errors import ProblemError
from retrodict.language.arrays import Array, Namespace
from retrodict.language.tree import symbols_in
from retrodict.models.equations.all_weights.blocks import Builder
from retrodict.models.equations.all_weights.blueprint import choose
from retrodict.models.equations.all_weights.network import Network
from retrodict.models.equations.all_weights.rows import Rows
from retrodict.models.equations.all_weights.target import HIDDEN, OUTPUT, WeightsTarget
from retrodict.models.equations.base import EquationModel
from retrodict.models.equations.settings import PinnSettings

_NUM_WATCHED_POINTS = 3


class AllWeights(EquationModel):
    method = "pinn"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.settings = PinnSettings.of(problem)
        self.ansatz = self.settings.ansatz_trees(self.system)
        self.parameters |= symbols_in(*self.ansatz.values()) & set(problem.parameters)
        remedy = 'Use method = "solver", or give each smooth piece a state of its own.'
        for jump in self.system.jumps:
            raise ProblemError(f"{jump.line}: a network is smooth and cannot jump. {remedy}")
        for statement in (*self.system.equations, *self.system.conditions):
            if statement.hides_step:
                raise ProblemError(f"{statement.line}: a network is smooth, and a d(...) here holds a step. {remedy}")
        self.network: Network | None = None
        self.solve_columns: dict[str, np.ndarray] = {}
        """The system's columns, with a row for each solve. Each solve has outputs of its own."""

    @property
    def num_solves(self) -> int:
        return max(map(len, self.solve_columns.values()), default=1)

    def solve_of(self, probe: Probe) -> NDArray[np.intp]:
        matches = np.ones((probe.size, self.num_solves), bool)
        for name, column in self.solve_columns.items():
            known, codes = np.unique(column, return_inverse=True)
            matches &= (
                find_labels(known, probe.points[name], f"{probe.place}: the trained network, in {name},")[:, None]
                == codes
            )
        if not (found := matches.any(axis=1)).all():
            asked = ", ".join(f"{name} = {label_of(probe.points[name][found.argmin()])}" for name in self.solve_columns)
            raise ProblemError(f"{probe.place}: the network was not trained for {asked}. Ask for a fitted experiment.")
        return matches.argmax(axis=1)

    def target(self, setup: Setup, context: Context, num_skipped: int = 0) -> Target:
        self.check(setup.likelihood.probes)
        self.refuse_nonlinear_rest()
        self.solve_columns = self.solves(setup.likelihood.probes)[0]
        with np.errstate(all="ignore"):
            blueprint = choose(self, setup, context, num_skipped)
            self.network = blueprint.fit.rows.network
            larger = partial(self.target, setup, context, blueprint.next_network) if blueprint.next_network else None
            return WeightsTarget(setup, context, blueprint, self.settings, self._state_probes(), larger)

    def _state_probes(self) -> list[Probe]:
        """Each state at a few points, in the first solve."""
        inside = self.system.geometry.interior(_NUM_WATCHED_POINTS)
        points = dict(zip(self.domain, inside.T, strict=True))
        points |= {name: np.repeat(column[:1], len(inside)) for name, column in self.solve_columns.items()}
        return [Probe(state, (0,) * len(points), points, len(inside), "[model] states") for state in self.outputs]

    def at(self, probes: Sequence[Probe], setup: Setup, context: Context) -> Forward:
        self.check(probes)
        if self.network is None:
            raise ProblemError(
                'With weights = "all" the state is known only after a fit. Leave that key out of [pinn] for this.'
            )
        builder = Builder(self, setup.prior)
        blocks = [builder.of_output(p.output, p.orders, Site(p.place, p.points, p.size, p.rows)) for p in probes]
        rows = Rows(self.network, setup.prior, [], blocks, np.empty(0))

        def forward(values: Values, xp: Namespace) -> list[Array]:
            count, parts = len(values[HIDDEN]), []
            for start in range(0, count, rows.batch_size):
                some = take(values, slice(start, start + rows.batch_size))
                parts.append(rows.residuals(some, rows.raw(rows.units(some[HIDDEN], xp), some[OUTPUT], xp), xp))
            return [xp.concatenate(column) for column in zip(*parts, strict=True)]

        return forward

    def state(self) -> State:
        return {"network": self.network and dataclasses.asdict(self.network), "solves": self.solve_columns}

    def restore(self, state: State) -> None:
        self.network, self.solve_columns = state["network"] and Network(**state["network"]), dict(state["solves"])
