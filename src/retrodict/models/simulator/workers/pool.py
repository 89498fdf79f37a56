"""Where runs are made: in this process, by local workers, through the user's executor, or on a Dask cluster."""

import logging
import os
import queue
import sys
import uuid
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from retrodict.errors import ProblemError
from retrodict.models.simulator.workers import local as workers
from retrodict.models.simulator.workers.job import (
    QUICK_SECONDS,
    SLOW_SECONDS,
    Call,
    Caution,
    Code,
    Outcomes,
    Request,
    run_here,
)
from retrodict.models.simulator.workers.losses import is_killed_worker, is_lost, workers_lost
from retrodict.models.simulator.workers.sharing import Sharing
from retrodict.runtime.context import Context

Ticket = TypeVar("Ticket")


class Batch(Protocol):
    """A function that JAX has traced for one request."""

    def run(self, rows: np.ndarray) -> Outcomes: ...

    def one(self, row: Any) -> Any: ...


Batched: TypeAlias = Callable[[Request], Batch | None]

SINGLE_SECONDS = 0.002
"""A run that takes this long is sent, and so stored, by itself. Quicker ones go in chunks."""
CHUNK_SECONDS = 0.03
REMOTE_SINGLE_SECONDS = 0.02
REMOTE_CHUNK_SECONDS = 0.2
SEND_SECONDS = 0.002
"""The least work that repays sending it to a further worker."""
START_SECONDS = 0.25
"""About what starting workers costs. A callable stays here until runs that are not quick have taken as long."""
STARTED_AHEAD = 8
CHUNK_NUMBERS = 2**22
REMOTE_WINDOW = 4096
CONNECT_SECONDS = 20
KILLED = "its worker died each time that it was tried, perhaps for lack of memory"


class Pool:
    """`local` makes a run in this process, and is given only where the code may run here.

    `batched` gives, for a request that allows it, a way to make many runs here in one call.
    """

    def __init__(self, code: Code, local: Call | None, batched: Batched, context: Context) -> None:
        self.code, self.local, self.batched, self.context = code, local, cache(batched), context
        self.remote = context.executor is not None or context.scheduler is not None
        self.seconds: float | None = None
        """The time of a run, lately."""
        first = Caution.WATCH if self.remote or workers.can_fork() else Caution.LOCK  # Only a keeper can watch.
        self.sharing = Sharing(first if code.shares_folder else Caution.NONE, across_machines=self.remote)
        self._sendable_seconds = 0.0
        self._threads: ThreadPoolExecutor | None = None
        self._client: Any = None
        self._started = self._has_lost_a_chunk = False

    def chunk_size(self, request: Request, num_runs: int) -> int:
        single, chunk = (
            (REMOTE_SINGLE_SECONDS, REMOTE_CHUNK_SECONDS) if self.remote else (SINGLE_SECONDS, CHUNK_SECONDS)
        )
        if self.seconds is None or self.seconds >= single or self._has_lost_a_chunk:
            return 1
        if self.sharing.caution is Caution.WATCH and not self._here(request):
            return 1
        share = (
            num_runs if self._here(request) else max(-(-num_runs // self.context.workers), SEND_SECONDS / self.seconds)
        )
        return max(1, int(min(chunk / self.seconds, share, CHUNK_NUMBERS / np.prod(request.shape))))

    def run(self, chunks: Iterator[tuple[Ticket, Request, np.ndarray]]) -> Generator[tuple[Ticket, Outcomes]]:
        """Each chunk's outcomes, or those of its first rows. Chunks are drawn late, so that their size can adapt."""
        finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        pending: dict[Any, tuple[Ticket, Request, np.ndarray]] = {}
        # A worker's death may be due to any chunk that was out at the time, so each such one is tried again alone.
        suspects: deque[tuple[Ticket, Request, np.ndarray]] = deque()
        retrial = lone = None
        try:
            while True:
                has_room = not suspects and retrial not in pending and len(pending) < self._window()
                chunk = next(chunks, None) if has_room and finished.empty() else None
                if is_retrial := bool(suspects and not pending):
                    chunk = suspects.popleft()
                if chunk:
                    ticket, request, rows = chunk
                    if not is_retrial and (run := self._here(request)):
                        yield ticket, self._timed(run(rows))
                        continue
                    future = self._submit(request, rows)
                    retrial, lone = future if is_retrial else None, None if pending else future
                    pending[future] = chunk
                    future.add_done_callback(finished.put)
                elif pending:
                    self._start_workers_meanwhile(pending, request)
                    future, outcomes = self._next_finished(finished)
                    ticket, request, rows = pending.pop(future)
                    if outcomes:
                        yield ticket, self._timed(outcomes)
                    elif future is lone and len(rows) == 1:
                        yield ticket, Outcomes(np.full((1, *request.shape), np.nan), {0: KILLED}, self.seconds or 0.0)
                    else:
                        suspects.append((ticket, request, rows[:1]))
                else:
                    return
        finally:
            with suppress(OSError):
                for future in pending if not is_lost(self._client) else ():
                    future.cancel()
            if pending:
                self.close()

    def _next_finished(self, finished: queue.SimpleQueue[Any]) -> tuple[Any, Outcomes | None]:
        """A future and its outcomes, or None if each worker that took it died."""
        future = None
        with self._explaining_losses():
            while future is None:
                with suppress(queue.Empty):
                    future = finished.get(timeout=1)
                if is_lost(self._client):
                    raise ConnectionError
            try:
                outcomes = future.result()
            except Exception as error:
                if not is_killed_worker(error):
                    raise
                self._has_lost_a_chunk = True
                if self._client and self._cluster_parcel.status == "error":  # It was with those workers too.
                    del self._cluster_parcel
                return future, None
            if self._client:
                future.release()  # Dask would make a result that is still held again if its worker died.
        for index, footprint in outcomes.footprints.items():
            self.sharing.learn(footprint, worked=bool(np.isfinite(outcomes.values[index]).any()))
        return future, outcomes

    @contextmanager
    def _explaining_losses(self) -> Iterator[None]:
        """The model's errors come back as failed runs, so any other is the executor's or the cluster's."""
        try:
            yield
        except ProblemError:
            raise
        except Exception as error:
            raise workers_lost(
                error, self.context.scheduler, self._client, "the same command resumes the fit"
            ) from None

    def close(self) -> None:
        if parcel := vars(self).pop("_parcel", None):
            workers.dismiss(parcel.token)
            if self._client and self._client.status == "running":
                with suppress(OSError):
                    self._client.run(workers.dismiss, parcel.token, on_error="ignore")
        vars(self).pop("_cluster_parcel", None)
        self.batched.cache_clear()
        if self._threads:
            self._threads.shutdown(cancel_futures=True)
        if self._client:
            disconnect(self._client)
        self._threads = self._client = None

    def _start_workers_meanwhile(self, pending: Collection[Any], request: Request) -> None:
        """While a slow run is waited for, the workers that the next batch will need can start at no cost."""
        wanted = self.sharing.caution is not Caution.LOCK and workers.can_fork()
        if wanted and self._threads and not self._started and (self.seconds or 0) > START_SECONDS:
            self._started = not wait(pending, 2 * SLOW_SECONDS).done
            for _ in range(min(self.context.workers, STARTED_AHEAD) - len(pending) if self._started else 0):
                self._submit(request, np.empty((0, len(request.names))))

    def _here(self, request: Request) -> Callable[[np.ndarray], Outcomes] | None:
        if self.remote or self.code.timeout:
            return None
        if (batch := self.batched(request)) or self.local is None:
            return batch.run if batch else None
        is_quick = (self.seconds or 0) < QUICK_SECONDS or self._sendable_seconds < START_SECONDS
        stays = is_quick or self.context.workers == 1 or not workers.can_fork() or self._parcel is None
        return partial(run_here, self.code, self.local, request) if stays else None

    def _window(self) -> int:
        """How many chunks may be out at once. The size of a cluster is not known, and may change."""
        if self.sharing.one_at_a_time:
            return 1
        if not self.remote:
            return self.context.workers
        return REMOTE_WINDOW if self.seconds else max(64, self.context.workers)

    def _timed(self, outcomes: Outcomes) -> Outcomes:
        # A failure may be far quicker than a run, so it can only raise the estimate.
        if np.isfinite(outcomes.values).any() or outcomes.seconds > (self.seconds or SINGLE_SECONDS):
            self.seconds = max(outcomes.seconds, 1e-7)
        if outcomes.seconds >= QUICK_SECONDS:
            self._sendable_seconds += outcomes.seconds * len(outcomes.values)
        return outcomes

    @cached_property
    def _parcel(self) -> workers.Parcel | None:
        """None for a callable that holds something which cannot leave this process, such as an open connection."""
        try:
            payload = self.code.pickled()
        except Exception as error:
            if self.remote or self.code.timeout:
                raise ProblemError(
                    f"[model] function cannot be sent to another process ({error}), which an executor, a scheduler or "
                    "a timeout needs. Open files and connections inside the function, not outside it."
                ) from None
            return None
        return workers.Parcel(uuid.uuid4().hex, payload, self.code.timeout, tuple(map(os.path.abspath, sys.path)))

    @cached_property
    def _cluster_parcel(self) -> Any:
        """The parcel as a task's result, which the cluster sends to each worker once and remakes if it is lost."""
        parcel = self._parcel
        self._client = self._client or connect(str(self.context.scheduler))
        if not self._client.nthreads():
            self.context.progress("Waiting for Dask workers", 0, None)
        return self._client.submit(lambda: parcel, pure=False)

    def _submit(self, request: Request, rows: np.ndarray) -> Any:
        assert self._parcel, "what cannot be sent is run here"
        task = (request, rows, self.sharing.caution)
        with self._explaining_losses():
            if self.context.executor is not None:
                return self.context.executor.submit(workers.run_apart, self._parcel, *task)
            if self.context.scheduler is not None:
                parcel = self._cluster_parcel
                return self._client.submit(workers.run_apart, parcel, *task, pure=False, retries=2)
            self._threads = self._threads or ThreadPoolExecutor(self.context.workers, "retrodict")
            return self._threads.submit(workers.run_apart, self._parcel, *task)


def connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise ProblemError('A scheduler needs Dask. Install it with: pip install "retrodict[dask]"') from None
    try:
        return Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ProblemError(
            f"No Dask scheduler answers at {address} ({error}). Give the address that `dask scheduler` printed."
        ) from None


def disconnect(client: Any) -> None:
    """A client that is closed while it seeks its lost scheduler would log a traceback."""
    logger = logging.getLogger("distributed.client")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        client.close()
    finally:
        logger.setLevel(level)
