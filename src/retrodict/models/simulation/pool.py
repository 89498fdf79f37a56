"""Where runs are made: in this process, by local workers, through the user's executor, or on a Dask cluster."""

import os
import queue
import sys
import uuid
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cached_property, partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from retrodict.core.context import Context
from retrodict.errors import ProblemError
from retrodict.models.simulation import workers
from retrodict.models.simulation.job import Call, Code, Outcomes, Request, run_here
from retrodict.models.simulation.store import QUICK_SECONDS, SLOW_SECONDS

Ticket = TypeVar("Ticket")
RunMany: TypeAlias = Callable[[np.ndarray], Outcomes]
Batched: TypeAlias = Callable[[Request], RunMany | None]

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


class Pool:
    """`local` makes a run in this process, and is given only where the code may run here.

    `batched` gives, for a request that allows it, a way to make many runs here in one call.
    """

    def __init__(self, code: Code, local: Call | None, batched: Batched, context: Context) -> None:
        self.code, self.local, self.batched, self.context = code, local, batched, context
        self.remote = context.executor is not None or context.scheduler is not None
        self.seconds: float | None = None
        """The time of a run, lately."""
        self._sendable_seconds = 0.0
        self._threads: ThreadPoolExecutor | None = None
        self._client: Any = None
        self._started = False

    def chunk_size(self, request: Request, num_runs: int) -> int:
        single, chunk = (
            (REMOTE_SINGLE_SECONDS, REMOTE_CHUNK_SECONDS) if self.remote else (SINGLE_SECONDS, CHUNK_SECONDS)
        )
        if self.seconds is None or self.seconds >= single:
            return 1
        share = (
            num_runs if self._here(request) else max(-(-num_runs // self.context.workers), SEND_SECONDS / self.seconds)
        )
        return max(1, int(min(chunk / self.seconds, share, CHUNK_NUMBERS / np.prod(request.shape))))

    def run(self, chunks: Iterator[tuple[Ticket, Request, np.ndarray]]) -> Generator[tuple[Ticket, Outcomes]]:
        """Each chunk's outcomes, or those of its first rows. Chunks are drawn late, so that their size can adapt."""
        finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        pending: dict[Any, Ticket] = {}
        try:
            while True:
                if len(pending) < self._window() and finished.empty() and (chunk := next(chunks, None)):
                    ticket, request, rows = chunk
                    if run := self._here(request):
                        yield ticket, self._timed(run(rows))
                        continue
                    pending[future := self._submit(request, rows)] = ticket
                    future.add_done_callback(finished.put)
                elif pending:
                    self._start_workers_meanwhile(pending, request)
                    future = finished.get()
                    outcomes = future.result()
                    if self._client:
                        future.release()  # Dask would make a result that is still held again if its worker died.
                    yield pending.pop(future), self._timed(outcomes)
                else:
                    return
        finally:
            for future in pending:
                future.cancel()
            if pending:
                self.close()

    def close(self) -> None:
        if parcel := vars(self).pop("_parcel", None):
            workers.dismiss(parcel.token)
            if self._client and self._client.status == "running":
                self._client.run(workers.dismiss, parcel.token, on_error="ignore")
        vars(self).pop("_cluster_parcel", None)
        if self._threads:
            self._threads.shutdown(cancel_futures=True)
        if self._client:
            self._client.close()
        self._threads = self._client = None

    def _start_workers_meanwhile(self, pending: Collection[Any], request: Request) -> None:
        """While a slow run is waited for, the workers that the next batch will need can start at no cost."""
        if self._threads and not self._started and (self.seconds or 0) > START_SECONDS:
            self._started = not wait(pending, 2 * SLOW_SECONDS).done
            for _ in range(min(self.context.workers, STARTED_AHEAD) - len(pending) if self._started else 0):
                self._submit(request, np.empty((0, len(request.names))))

    def _here(self, request: Request) -> RunMany | None:
        if self.remote or self.code.timeout:
            return None
        if (run := self.batched(request)) or self.local is None:
            return run
        is_quick = (self.seconds or 0) < QUICK_SECONDS or self._sendable_seconds < START_SECONDS
        stays = is_quick or self.context.workers == 1 or self._parcel is None
        return partial(run_here, self.code, self.local, request) if stays else None

    def _window(self) -> int:
        """How many chunks may be out at once. The size of a cluster is not known, and may change."""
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
        self._client = connect(str(self.context.scheduler))
        if not self._client.nthreads():
            self.context.progress("Waiting for Dask workers", 0, None)
        return self._client.submit(lambda: parcel, pure=False)

    def _submit(self, request: Request, rows: np.ndarray) -> Any:
        assert self._parcel, "what cannot be sent is run here"
        if self.context.executor is not None:
            return self.context.executor.submit(workers.run_apart, self._parcel, request, rows)
        if self.context.scheduler is not None:
            parcel = self._cluster_parcel
            return self._client.submit(workers.run_apart, parcel, request, rows, pure=False, retries=2)
        self._threads = self._threads or ThreadPoolExecutor(self.context.workers, "retrodict")
        return self._threads.submit(workers.run_apart, self._parcel, request, rows)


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
