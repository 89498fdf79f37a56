"""What functions and outside programs have in common as models."""

import threading
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from retrodict.core.context import Context
from retrodict.core.model import Forward, Model, Probe
from retrodict.core.plain import State
from retrodict.core.prior import Prior, Values, take
from retrodict.core.setup import Setup
from retrodict.errors import ProblemError
from retrodict.language.arrays import Array, Namespace
from retrodict.models.simulation.arguments import Arguments, Plan
from retrodict.models.simulation.bench import Bench
from retrodict.models.simulation.comparison import Comparison
from retrodict.models.simulation.job import Call, Code, Request
from retrodict.models.simulation.layout import Arrangement, Rows
from retrodict.models.simulation.pool import Pool, RunMany
from retrodict.models.simulation.reuse import adopt_runs, confirm_stored_runs
from retrodict.models.simulation.shelf import Shelf
from retrodict.models.simulation.store import Store
from retrodict.models.simulation.witness import check_witness

TRIAL_DRAWS = 8
"""To choose from, since the model may fail at some."""
MAX_NUMBERS = 2**24


class Simulator(Model):
    """User code that is run once for each draw, by workers, with its runs stored."""

    runs_user_code = True
    code: Code
    local: Call | None = None
    """How to make a run in this process, if that is allowed."""

    is_callable = False
    """Whether its code is an object from Python, and not files."""

    def __init__(self, arguments: Arguments, rows: Rows) -> None:
        self.bind(arguments)
        self.rows = rows
        self._stores: dict[Path | None, Store] = {}
        self._pools: dict[tuple[object, ...], Pool] = {}
        self._lock = threading.RLock()
        self.witness: State | None = None
        """Set by the first fit."""

    def bind(self, arguments: Arguments) -> None:
        self.arguments = arguments
        self.outputs, self.conditions, self.parameters = arguments.outputs, arguments.conditions, arguments.parameters

    @abstractmethod
    def digest(self) -> str:
        """Of its code, its files and its version. Repeating runs shows whether anything else has changed."""

    def batched(self, request: Request) -> RunMany | None:
        return None

    def identity(self) -> State:
        return {"code": self.digest()}

    def state(self) -> State:
        return {"witness": self.witness}

    def restore(self, state: State) -> None:
        self.witness = state.get("witness")

    def pool(self, context: Context) -> Pool:
        """Where to make runs, once the model is seen to be the one that was fitted."""
        with self._lock:
            place = (self.digest(), context.workers, context.executor, context.scheduler)
            pool = self._pools.setdefault(place, Pool(self.code, self.local, self.batched, context))
            pool.context = context
            if self.witness:
                check_witness(self.witness, pool)
            return pool

    def store(self, context: Context) -> Store:
        with self._lock:
            if context.folder not in self._stores:
                self._stores[context.folder] = Store(context.folder)
            return self._stores[context.folder]

    def arrangement(self, probes: Sequence[Probe], setup: Setup) -> Arrangement:
        for probe in probes:
            if any(probe.orders):
                raise ProblemError(
                    f"{probe.place}: {probe.output} comes from a simulator, so d(...) cannot differentiate it. "
                    "Have the simulator give the derivative as another output."
                )
        return Arrangement(self.arguments, self.rows, setup, probes)

    def comparison(
        self, probes: Sequence[Probe], prior: Prior, pool: Pool, values: Values, *, is_posterior: bool
    ) -> Comparison:
        count, used = max(map(len, values.values()), default=1), {self.outputs.index(p.output) for p in probes}
        some = take(values, np.unique(np.linspace(0, count - 1, TRIAL_DRAWS).astype(int)))
        return Comparison(self.arguments, prior, pool, some, sorted(used), is_posterior)

    def bench(self, plan: Plan, pool: Pool, *, is_for_fit: bool = False) -> Bench:
        """With the stored runs that still hold."""
        with self._lock:
            store, digest, fresh = self.store(pool.context), self.digest(), pool.context.fresh
            shelves = {group: Shelf(store, digest, group.request, group.needed, fresh=fresh) for group in plan.groups}
            confirm_stored_runs(shelves.values(), pool)
            if is_for_fit and not fresh:
                adopt_runs(shelves.values(), pool, of_format_1=self.is_callable)
            return Bench(plan, shelves, pool, self._lock)

    def at(self, probes: Sequence[Probe], setup: Setup, context: Context) -> Forward:
        if not probes:
            return lambda values, xp: []
        arrangement, pool = self.arrangement(probes, setup), self.pool(context)

        def forward(values: Values, xp: Namespace) -> list[Array]:
            comparison = self.comparison(probes, setup.prior, pool, values, is_posterior=bool(self.witness))
            layout = arrangement.compact() if arrangement.is_plain else arrangement.settle(comparison)
            bench = self.bench(Plan(self.arguments, probes, setup.prior, layout), pool)
            # A few rows may be asked for within a long table.
            count, step = max(map(len, values.values()), default=1), max(1, MAX_NUMBERS // bench.plan.needed.size)
            parts = [bench.run(take(values, slice(start, start + step))) for start in range(0, count, step)]
            return [np.concatenate(answers) for answers in zip(*parts, strict=True)]

        return forward

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()
        for store in self._stores.values():
            store.close()


def check_settings(outputs: Sequence[str], timeout: float | None) -> None:
    if not outputs or len(set(outputs)) < len(outputs):
        raise ProblemError('[model] outputs must name each output once, as in outputs = ["current", "voltage"].')
    if timeout is not None and not timeout > 0:
        raise ProblemError(f"[model] timeout is {timeout}, but it must be a positive number of seconds.")
