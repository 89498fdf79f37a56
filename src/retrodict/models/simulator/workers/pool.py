"""Where runs are made: in this process, by local workers, through the user's executor, or on a Dask cluster."""

import os
import queue
import sys
import uuid
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from typing import Any, Protocol, TypeAlias

import numpy as np

from retrodict.errors import ProblemError
from retrodict.models.simulator.workers import cluster, local
from retrodict.models.simulator.workers.isolation import Isolation, IsolationPolicy
from retrodict.models.simulator.workers.job import (
    QUICK_SECONDS,
    SLOW_SECONDS,
    Code,
    Job,
    Payload,
    RunResults,
    RunSpec,
    run_in_process,
)
from retrodict.runtime.context import Context

SINGLE_SECONDS, CHUNK_SECONDS = 0.002, 0.03
"""A run that takes the first is sent, and so stored, by itself. Quicker ones go in chunks that take the second."""
REMOTE_SINGLE_SECONDS, REMOTE_CHUNK_SECONDS = 0.02, 0.2
"""The same where a round trip costs more."""
CHUNK_NUMBERS = 2**22
"""The most outputs in a chunk, to bound memory."""
SEND_SECONDS = 0.002
"""The least work that repays sending it to a further worker."""
START_SECONDS = 0.25
"""About what starting workers costs. A callable stays here until runs that are not quick have taken as long."""
MAX_PRESTARTED = 8
"""The emulator's smallest batch."""
FIRST_REMOTE_WINDOW, REMOTE_WINDOW = 64, 4096
"""Chunks out at once, before and after a run has been timed. The size of a cluster is not known, and may change."""
KILLED = "its worker died each time that it was tried, perhaps for lack of memory"


class Vectorised(Protocol):
    """A function that JAX has traced for one spec."""

    def run(self, rows: np.ndarray) -> RunResults: ...

    def one(self, row: Any) -> Any: ...


Tracer: TypeAlias = Callable[[RunSpec], Vectorised | None]


class WorkerPool:
    def __init__(self, code: Code, trace: Tracer, context: Context) -> None:
        self.code, self.traced, self.context = code, cache(trace), context
        self.remote = context.executor is not None or context.scheduler is not None
        self.seconds: float | None = None
        """The time of a run, lately."""
        # Only a supervised worker can track files.
        shared = Isolation.TRACK if self.remote or local.can_fork() else Isolation.LOCK_FOLDER
        isolation = shared if code.shares_folder else Isolation.LOCK_FILES
        self.policy = IsolationPolicy(isolation, across_machines=self.remote)
        self._sendable_seconds = 0.0
        self._threads: ThreadPoolExecutor | None = None
        self._client: Any = None
        self._has_prestarted = self._has_lost_a_chunk = False

    def run(self, batches: Sequence[tuple[RunSpec, np.ndarray]]) -> Generator[tuple[int, np.ndarray, RunResults]]:
        """As each chunk finishes: the number of its batch, the indices of its rows there, and their results."""
        waiting = deque((number, np.arange(len(rows))) for number, (_, rows) in enumerate(batches) if len(rows))
        pending: dict[Any, tuple[int, np.ndarray]] = {}
        finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # A worker's death may be due to any chunk that was out at the time, so each such one is tried again alone.
        suspects: deque[tuple[int, np.ndarray]] = deque()

        def submit(number: int, index: np.ndarray) -> None:
            spec, rows = batches[number]
            future = self._submit(spec, rows[index])
            pending[future] = (number, index)
            future.add_done_callback(finished.put)

        results: RunResults | None
        try:
            while waiting or pending or suspects:
                if waiting and not suspects and len(pending) < self._window() and finished.empty():
                    number, index = waiting.popleft()
                    spec, rows = batches[number]
                    if len(index) > (size := self._chunk_size(spec, len(rows))):  # Cut late, so that it can adapt.
                        waiting.appendleft((number, index[size:]))
                    index = index[:size]
                    if not (run := self._in_process(spec)):
                        submit(number, index)
                        continue
                    results = run(rows[index])
                elif pending:
                    self._prestart_workers(pending, spec)
                    (number, index), results = self._collect(pending, finished)
                    if not results:
                        suspects.append((number, index))
                        continue
                else:
                    number, index = suspects.popleft()
                    submit(number, index[:1])
                    killed = np.full((1, *batches[number][0].shape), np.nan)
                    results = self._collect(pending, finished)[1] or RunResults(killed, {0: KILLED}, self.seconds or 0)
                if len(index) > (count := len(results.values)):
                    waiting.appendleft((number, index[count:]))
                self._learn_from(results)
                yield number, index[:count], results
        finally:
            if not cluster.is_lost(self._client):
                with suppress(OSError):
                    for future in pending:
                        future.cancel()
            if pending:
                self.close()

    def close(self) -> None:
        if payload := vars(self).pop("_payload", None):
            local.dismiss(payload.token)
            if self._client and not cluster.is_lost(self._client):
                with suppress(OSError):
                    self._client.run(local.dismiss, payload.token, on_error="ignore")
        vars(self).pop("_cluster_payload", None)
        self.traced.cache_clear()
        if self._threads:
            self._threads.shutdown(cancel_futures=True)
        if self._client:
            cluster.disconnect(self._client)
        self._threads = self._client = None

    def _chunk_size(self, spec: RunSpec, num_runs: int) -> int:
        single = REMOTE_SINGLE_SECONDS if self.remote else SINGLE_SECONDS
        if self.seconds is None or self.seconds >= single or self._has_lost_a_chunk:
            return 1
        if not self._in_process(spec):
            num_runs = max(-(-num_runs // self.context.workers), int(SEND_SECONDS / self.seconds))
        seconds = REMOTE_CHUNK_SECONDS if self.remote else CHUNK_SECONDS
        return max(1, int(min(seconds / self.seconds, num_runs, CHUNK_NUMBERS / np.prod(spec.shape))))

    def _window(self) -> int:
        """How many chunks may be out at once."""
        if self.policy.isolation.is_serial:
            return 1
        if not self.remote:
            return self.context.workers
        return REMOTE_WINDOW if self.seconds else max(FIRST_REMOTE_WINDOW, self.context.workers)

    def _in_process(self, spec: RunSpec) -> Callable[[np.ndarray], RunResults] | None:
        if self.remote or self.code.timeout:
            return None
        if traced := self.traced(spec):
            return traced.run
        if not (call := self.code.in_process()):
            return None
        is_quick = (self.seconds or 0) < QUICK_SECONDS or self._sendable_seconds < START_SECONDS
        stays = is_quick or self.context.workers == 1 or not local.can_fork() or self._payload is None
        return partial(run_in_process, self.code, call, spec) if stays else None

    def _submit(self, spec: RunSpec, rows: np.ndarray) -> Any:
        assert self._payload, "what cannot be sent is run here"
        job = Job(spec, rows, self.policy.isolation)
        with self._explaining_losses():
            if self.context.executor is not None:
                return self.context.executor.submit(local.run_in_worker, self._payload, job)
            if self.context.scheduler is not None:
                payload = self._cluster_payload
                return self._client.submit(local.run_in_worker, payload, job, pure=False, retries=2)
            self._threads = self._threads or ThreadPoolExecutor(self.context.workers, "retrodict")
            return self._threads.submit(local.run_in_worker, self._payload, job)

    def _collect(self, pending: dict[Any, Any], finished: queue.SimpleQueue[Any]) -> tuple[Any, RunResults | None]:
        """Take the next finished chunk out of `pending`. Its results are None if each worker that took it died."""
        future = results = None
        with self._explaining_losses():
            while future is None:
                with suppress(queue.Empty):
                    future = finished.get(timeout=1)
                if cluster.is_lost(self._client):
                    raise ConnectionError
            try:
                results = future.result()
                if self._client:
                    future.release()  # Dask would make a result that is still held again if its worker died.
            except Exception as error:
                if not cluster.is_killed_worker(error):
                    raise
                self._has_lost_a_chunk = True
                if self._client and self._cluster_payload.status == "error":  # It was with those workers too.
                    del self._cluster_payload
        return pending.pop(future), results

    def _learn_from(self, results: RunResults) -> None:
        if results.file_changes:
            self.policy.update(results.file_changes, worked=bool(np.isfinite(results.values[-1]).any()))
        # A failure may be far quicker than a run, so it can only raise the estimate.
        if np.isfinite(results.values).any() or results.seconds > (self.seconds or SINGLE_SECONDS):
            self.seconds = max(results.seconds, 1e-7)
        if results.seconds >= QUICK_SECONDS:
            self._sendable_seconds += results.seconds * len(results.values)

    def _prestart_workers(self, pending: Collection[Any], spec: RunSpec) -> None:
        """While a slow run is waited for, the workers that the next batch will need can start at no cost."""
        wanted = self.policy.isolation is not Isolation.LOCK_FOLDER and local.can_fork()
        if wanted and self._threads and not self._has_prestarted and (self.seconds or 0) > START_SECONDS:
            self._has_prestarted = not wait(pending, 2 * SLOW_SECONDS).done
            if self._has_prestarted:
                for _ in range(min(self.context.workers, MAX_PRESTARTED) - len(pending)):
                    self._submit(spec, np.empty((0, len(spec.names))))

    @contextmanager
    def _explaining_losses(self) -> Iterator[None]:
        """The model's errors come back as failed runs, so any other is the executor's or the cluster's."""
        try:
            yield
        except ProblemError:
            raise
        except Exception as error:
            then = "the same command resumes the fit"
            raise cluster.workers_lost(error, self.context.scheduler, self._client, then) from None

    @cached_property
    def _payload(self) -> Payload | None:
        """None for a callable that holds something which cannot leave this process, such as an open connection."""
        try:
            pickled = self.code.pickled()
        except Exception as error:
            if self.remote or self.code.timeout:
                raise ProblemError(
                    f"[model] function cannot be sent to another process ({error}), which an executor, a scheduler or "
                    "a timeout needs. Open files and connections inside the function, not outside it."
                ) from None
            return None
        return Payload(uuid.uuid4().hex, pickled, self.code.timeout, tuple(map(os.path.abspath, sys.path)))

    @cached_property
    def _cluster_payload(self) -> Any:
        """The payload as a task's result, which the cluster sends to each worker once and remakes if it is lost."""
        payload = self._payload
        self._client = self._client or cluster.connect(str(self.context.scheduler))
        if not self._client.nthreads():
            self.context.progress("Waiting for Dask workers", 0, None)
        return self._client.submit(lambda: payload, pure=False)
