"""What a fit hands to its engines and models: settings, random numbers, checkpoints and a way to show progress."""

import hashlib
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.random import Generator

from retrodict.errors import encodable
from retrodict.runtime.best_point import BestPoint
from retrodict.runtime.checkpoint import Checkpoint
from retrodict.runtime.forecast import Bound, Forecast
from retrodict.runtime.serialisation import State

Progress: TypeAlias = Callable[[str, float, float | None], None]
"""Called with what is being done, how much is done, and the total if it is known."""
Resource = TypeVar("Resource")


def num_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def silent(task: str, done: float, total: float | None) -> None:
    """Show no progress."""


class Workspace:
    """What outlasts one call of an immutable model: its workers, and its runs, which are stored in any `folder`."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder, self.lock, self._turn = folder, threading.RLock(), threading.RLock()
        self._resources: dict[Hashable, Any] = {}

    def resource(self, key: Hashable, make: Callable[[], Resource]) -> Resource:
        """Made on first use. It must have a `close`, after which it can be used again."""
        with self.lock:
            if key not in self._resources:
                self._resources[key] = make()
            return self._resources[key]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Threads take turns, since one that closed the workers and the store would do so under the others' feet."""
        with self._turn, closing(self):
            yield

    def close(self) -> None:
        for resource in self._resources.values():
            resource.close()


@dataclass(frozen=True, kw_only=True)
class Context:
    seed: int = 0
    ess: int = 2000
    """The effective size that everything reported must reach."""
    max_runs: int | None = None
    workers: int = field(default_factory=num_cores)
    executor: Executor | None = None
    scheduler: str | None = None
    workspace: Workspace = field(default_factory=Workspace)
    fresh: bool = False
    """Whether to make every run again. The runs stored earlier are not served, but are not deleted either."""
    progress: Progress = silent
    forecast: Forecast = field(default_factory=Forecast)
    best: BestPoint = field(default_factory=BestPoint)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    tally: Counter[str] = field(default_factory=Counter)
    """Counts that survive a resume: "runs" and "failed_runs"."""
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Held while the tally is changed."""
    stop: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))
    """Set to 1 on an interrupt, for compiled code in other threads to poll. Only the main thread gets signals."""
    is_for_plot: bool = False
    """Whether predictions are only to be looked at, so that they need not be refined."""
    path: str = ""

    @property
    def runs_left(self) -> int:
        """How many more model runs `max_runs` allows."""
        return sys.maxsize if self.max_runs is None else max(self.max_runs - self.tally["runs"], 0)

    def count_runs(self, failed: np.ndarray) -> None:
        with self.lock:
            self.tally.update(runs=len(failed), failed_runs=int(failed.sum()))
        self.forecast.reach(self.tally["runs"])

    def expect_runs(self, count: float, bound: Bound = "about") -> None:
        """Say how many more model runs the engine needs in all, for the time left that is shown."""
        self.forecast.expect(self.tally["runs"], min(count, self.runs_left), bound)

    def start_again(self) -> None:
        """Forget what was resumed from the checkpoint."""
        self.checkpoint.stages.clear()
        self.tally.clear()

    def within(self, name: str) -> "Context":
        """The context for a named part of the work, with its own random numbers and checkpoints."""
        return replace(self, path=f"{self.path}{name}/")

    def rng(self, name: str, index: int = 0) -> Generator:
        """Random numbers that depend on the seed and on this name alone, not on what was drawn before."""
        words = np.frombuffer(hashlib.sha256(encodable(self.path + name).encode()).digest()[:16], "<u4")
        return np.random.default_rng([*words.tolist(), index, self.seed])

    def iterate(
        self, name: str, start: Callable[[Generator], State], step: Callable[[State, Generator], State]
    ) -> State:
        """Run `step` until the state's "done" is true, resuming from the checkpoint if there is one.

        A state is plain data. `step` returns a new one and leaves the old one as it is. It must depend on nothing but
        its two arguments and the problem, so that a resumed fit equals an uninterrupted one.
        A stage run inside a step needs a name, or a `within`, that differs from step to step.
        """
        key = f"{self.path}{name}"
        if stage := self.checkpoint.stages.get(key):
            for counted, count in stage["tally"].items():
                self.tally[counted] = max(self.tally[counted], count)
        while not stage or not stage["state"].get("done"):
            index = stage["index"] + 1 if stage else 0
            rng = self.rng(name, index)
            state = step(stage["state"], rng) if stage else start(rng)
            stage = {"index": index, "state": state, "tally": dict(self.tally)}
            self.checkpoint.record(key, stage)
        return stage["state"]

    def once(self, name: str, compute: Callable[[Generator], State]) -> State:
        """A checkpointed stage of one step. Asked for again under the same name, it is not computed again."""
        return self.iterate(name, lambda rng: {"done": True, "result": compute(rng)}, lambda state, _: state)["result"]
