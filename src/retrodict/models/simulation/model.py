"""What functions and outside programs have in common as models."""

import threading
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

from retrodict.core.context import Context
from retrodict.core.model import Forward, Model, Probe
from retrodict.core.plain import State
from retrodict.core.setup import Setup
from retrodict.errors import ProblemError
from retrodict.models.simulation.arguments import Arguments, Plan
from retrodict.models.simulation.bench import Bench
from retrodict.models.simulation.job import Call, Code, Request
from retrodict.models.simulation.pool import Pool, RunMany
from retrodict.models.simulation.store import Store
from retrodict.models.simulation.witness import check_witness


class Simulator(Model):
    """User code that is run once for each draw, by workers, with its runs stored."""

    runs_user_code = True
    code: Code
    local: Call | None = None
    """How to make a run in this process, if that is allowed."""

    def __init__(self, arguments: Arguments) -> None:
        self.bind(arguments)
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
        """Of everything but the arguments that decides a run's outputs."""

    def batched(self, request: Request) -> RunMany | None:
        return None

    def identity(self) -> State:
        return {"code": self.digest()}

    def state(self) -> State:
        return {"witness": self.witness}

    def restore(self, state: State) -> None:
        self.witness = state.get("witness")

    def bench(self, plan: Plan, context: Context) -> Bench:
        with self._lock:
            if context.folder not in self._stores:
                self._stores[context.folder] = Store(context.folder)
            digest = self.digest()
            place = (digest, context.workers, context.executor, context.scheduler)
            pool = self._pools.setdefault(place, Pool(self.code, self.local, self.batched, context))
            pool.context = context
            if self.witness and self.witness["digest"] != digest:
                check_witness(self.witness, pool)
                self.witness = self.witness | {"digest": digest}
            return Bench(plan, digest, self._stores[context.folder], pool, self._lock)

    def at(self, probes: Sequence[Probe], setup: Setup, context: Context) -> Forward:
        if not probes:
            return lambda values, xp: []
        bench = self.bench(Plan(self.arguments, probes, setup.prior), context)
        return lambda values, xp: bench.run(values)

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
