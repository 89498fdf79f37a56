"""A function or program, and how to get runs of it."""

from collections.abc import Sequence
from dataclasses import dataclass

from retrodict.likelihood.signature import Probe
from retrodict.models.simulator.arguments import Arguments, Plan
from retrodict.models.simulator.cache.bench import Bench
from retrodict.models.simulator.cache.reuse import adopt_runs, confirm_stored_runs
from retrodict.models.simulator.cache.shelf import Shelf
from retrodict.models.simulator.cache.store import Store
from retrodict.models.simulator.rows.comparison import Comparison
from retrodict.models.simulator.rows.layout import Rows
from retrodict.models.simulator.workers.job import Call, Code
from retrodict.models.simulator.workers.pool import Batched, Pool
from retrodict.priors.prior import Prior, Values, thinned
from retrodict.runtime.context import Context

TRIAL_DRAWS = 8
"""To choose from, since the model may fail at some."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Simulator:
    code: Code
    arguments: Arguments
    rows: Rows
    digest: str
    """Of its code, its files and its version. Repeating runs shows whether anything else has changed."""
    local: Call | None = None
    """How to make a run in this process, for a callable from Python."""
    trace: Batched = lambda request: None
    is_slow: bool | None = None
    """None if that is to be measured."""

    def pool(self, context: Context) -> Pool:
        place = (self, context.workers, context.executor, context.scheduler)
        pool = context.workspace.resource(place, lambda: Pool(self.code, self.local, self.trace, context))
        pool.context = context
        return pool

    def comparison(
        self, probes: Sequence[Probe], prior: Prior, values: Values, context: Context, *, is_posterior: bool
    ) -> Comparison:
        used = sorted({self.arguments.outputs.index(probe.output) for probe in probes})
        return Comparison(self.arguments, prior, self.pool(context), thinned(values, TRIAL_DRAWS), used, is_posterior)

    def bench(self, plan: Plan, context: Context, *, is_for_fit: bool = False) -> Bench:
        """With the stored runs that still hold."""
        pool, store, fresh = self.pool(context), store_of(context), context.fresh
        with context.workspace.lock:
            shelves = {g: Shelf(store, self.digest, g.request, g.needed, fresh=fresh) for g in plan.groups}
            confirm_stored_runs(shelves.values(), pool)
            if is_for_fit and not fresh:
                adopt_runs(shelves.values(), pool, of_format_1=self.local is not None)
            return Bench(plan, shelves, pool, context.workspace.lock)


def store_of(context: Context) -> Store:
    return context.workspace.resource(Store, lambda: Store(context.workspace.folder))
