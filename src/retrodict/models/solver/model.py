"""Equations as a model, solved for each draw and experiment."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from retrodict.compiled.kernel import Threads
from retrodict.errors import ProblemError
from retrodict.inference.model import Prepared, Scope, Traits
from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.likelihood.signature import Forward, Probe
from retrodict.models.equations.dosing import DOSES
from retrodict.models.equations.model import EquationModel
from retrodict.models.equations.prediction_error import range_probes
from retrodict.models.equations.system import System
from retrodict.models.solver.accuracy import refine_for_prediction, refine_for_values
from retrodict.models.solver.bound import BoundSolver
from retrodict.models.solver.choice import BackendFactory, choose_backend, is_stepped
from retrodict.models.solver.fit import SolverFit
from retrodict.models.solver.precision import refine_for_log_likelihood
from retrodict.models.solver.shared.branch import BRANCH, Branch
from retrodict.models.solver.surrogate import answer_many
from retrodict.numerics.rows import take
from retrodict.priors.prior import Values
from retrodict.problem.dataset import Dataset
from retrodict.problem.problem import Problem, TableSource
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

_TRAITS = Traits(
    method="solver",
    description="The equations were solved numerically, with the solver's error checked against the noise.",
)


@dataclass(frozen=True, kw_only=True, eq=False)
class Solver(EquationModel):
    """Its state is the refinement level that a fit settled on, from which predictions start, and any branch."""

    make_backend: BackendFactory

    @classmethod
    def of(cls, system: System) -> "Solver":
        """Raises Unsolvable where no solver applies."""
        make_backend = choose_backend(system)
        signature = system.signature(is_stepped=is_stepped(make_backend))
        return cls(signature=signature, traits=_TRAITS, system=system, make_backend=make_backend)

    def check(self, probes: Sequence[Probe]) -> None:
        """Times at rest, and those that a delay shifts, are the backend's to judge."""
        if time := self.signature.time:
            start = self.signature.domain[time][0]
            times = [np.where(np.isposinf(p.points[time]) | bool(p.timing), start, p.points[time]) for p in probes]
            probes = [replace(p, points={**p.points, time: own}) for p, own in zip(probes, times, strict=True)]
        super().check(probes)

    def own_tables(self) -> Mapping[str, Callable[[], Dataset]]:
        return {DOSES: partial(self.system.dosing.read, self.signature.conditions)} if self.system.dosing else {}

    def readings_in(self, block: int, dataset: Dataset, tables: Mapping[str, Dataset]) -> Dataset:
        return self.system.dosing.readings_in(block, dataset, tables[DOSES]) if self.system.dosing else dataset

    def with_more(self, tables: Mapping[str, Dataset], more: TableSource) -> Mapping[str, Dataset]:
        dosing = self.system.dosing
        return {**tables, DOSES: dosing.with_more(tables[DOSES], more, self.signature.conditions)} if dosing else tables

    def shares_table(self, block: int) -> bool:
        return bool(self.system.dosing and self.system.dosing.shares_file(block))

    def with_shared_table(self, problem: Problem, table: Mapping[str, np.ndarray]) -> Problem:
        doses = {key: x for key, x in problem.model["doses"].items() if key not in ("sheet", "table")}
        return problem.replace(model={**problem.model, "doses": doses | {"file": table}})

    def bound(self, probes: Sequence[Probe], scope: Scope, context: Context) -> BoundSolver:
        self.check(probes)
        return BoundSolver(self.system, probes, scope, self.make_backend, Threads(context.workers, context.stop))

    def bind(self, probes: Sequence[Probe], scope: Scope, state: State, context: Context) -> Forward:
        branch = BRANCH.load(state["branch"]) if "branch" in state else None
        solver = self.bound(probes, scope, context).on_branch(branch)

        def forward(values: Values, xp: Namespace) -> list[Array]:
            refinement = state.get("fineness") or refine_for_values(solver, take(values, slice(2)))[0]
            if not context.is_for_plot:
                refinement = self.refined(probes, scope, values, refinement, context, branch)[0]
            return answer_many(solver, values, refinement)

        return forward

    def predict_precisely(self, scope: Scope, values: Values, context: Context) -> tuple[Floats, float]:
        solver = self.bound(scope.likelihood.probes, scope, context)
        predictions, error = refine_for_log_likelihood(solver, scope.likelihood, values, context)
        if np.isnan(predictions).any() and (causes := solver.causes(values, 1.0)):
            raise ProblemError(f"The equations cannot be solved at these values. {causes} Choose other values.")
        return predictions, error

    def refined(
        self,
        probes: Sequence[Probe],
        scope: Scope,
        values: Values,
        least: float,
        context: Context,
        branch: Branch | None = None,
    ) -> tuple[float, list[Floats], list[Floats]]:
        """The refinement that the probes need, their answers at a few draws, and the error that each point can bear."""
        solver = self.bound([*probes, *range_probes(probes, self.system.geometry)], scope, context)
        with np.errstate(all="ignore"):
            return refine_for_prediction(solver.on_branch(branch), probes, values, least)

    def prepare(self, scope: Scope, state: State, context: Context) -> Prepared:
        bind = partial(self.bound, scope=scope, context=context)
        return (
            SolverFit(bind, bind(scope.likelihood.probes), scope, context)
            .for_readings()
            .for_noise()
            .for_prior()
            .prepared()
        )

    def by_other_method(self, problem: Problem) -> Problem:
        return problem.replace(model={**problem.model, "method": "pinn"}, engine={})
