"""What functions and outside programs have in common as models."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from retrodict.errors import ProblemError
from retrodict.inference.model import Model, Prepared, Scope, Traits
from retrodict.language.arrays import Array, Namespace
from retrodict.likelihood.signature import Forward, Probe
from retrodict.models.simulator.arguments import Arguments
from retrodict.models.simulator.cache.evaluator import CachedEvaluator
from retrodict.models.simulator.cache.validation import check_reference_runs
from retrodict.models.simulator.fit import SimulatorFit
from retrodict.models.simulator.rows.layout import LayoutPlanner, RowPolicy
from retrodict.models.simulator.workers.job import Code
from retrodict.models.simulator.workers.pool import Tracer, WorkerPool
from retrodict.numerics.rows import in_batches
from retrodict.priors.prior import Values
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

MAX_NUMBERS = 2**24
"""Outputs held at once. A few rows may be asked for within a long table."""


@dataclass(frozen=True, kw_only=True)
class SimulatorSettings:
    """The keys of `[model]` that every kind takes."""

    conditions: str | Sequence[str] = ()
    files: str | Sequence[str | os.PathLike] = ()
    rows: RowPolicy = "auto"
    timeout: float | None = None
    version: str | float = ""

    def check(self, outputs: Sequence[str]) -> None:
        if not outputs or len(set(outputs)) < len(outputs):
            raise ProblemError('[model] outputs must name each output once, as in outputs = ["current", "voltage"].')
        if self.timeout is not None and not self.timeout > 0:
            raise ProblemError(f"[model] timeout is {self.timeout}, but it must be a positive number of seconds.")


@dataclass(frozen=True, kw_only=True, eq=False)
class SimulatorModel(Model):
    """User code that is run once for each draw, by workers, with its runs stored."""

    code: Code
    arguments: Arguments
    rows: RowPolicy
    trace: Tracer = lambda spec: None
    traits: Traits = Traits(runs_user_code=True, answers_anywhere=False)

    def identity(self) -> State:
        return {"code": self.code.digest}

    def prepare(self, scope: Scope, state: State, context: Context) -> Prepared:
        if not scope.likelihood.probes:
            output = self.signature.outputs[0]
            raise ProblemError(
                f"Nothing uses the model's output {output}. Observe it, as in 'y ~ normal({output}, sd)', or list "
                "the names that you use in [model] outputs."
            )
        return SimulatorFit(self._planner(scope.likelihood.probes, scope, state, context), scope, context).prepared()

    def bind(self, probes: Sequence[Probe], scope: Scope, state: State, context: Context) -> Forward:
        planner = self._planner(probes, scope, state, context)

        def forward(values: Values, xp: Namespace) -> list[Array]:
            layout, _ = planner.layout(values, is_posterior=bool(state))
            evaluator = CachedEvaluator(planner.plan(layout), planner.pool, context)
            return in_batches(evaluator.run, MAX_NUMBERS // evaluator.plan.needed.size, values)

        return forward

    def _planner(self, probes: Sequence[Probe], scope: Scope, state: State, context: Context) -> LayoutPlanner:
        """Raises ProblemError if the model is not the one that `state` was fitted with."""
        self.check(probes)
        place = (self, context.workers, context.executor, context.scheduler)
        pool = context.workspace.resource(place, lambda: WorkerPool(self.code, self.trace, context))
        pool.context = context
        check_reference_runs(state, pool)
        return LayoutPlanner(self.arguments, self.rows, scope, probes, pool)
