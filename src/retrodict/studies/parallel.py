"""Whole fits side by side."""

import os
import pickle
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Executor, Future, as_completed, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import cloudpickle

from retrodict.errors import ProblemError
from retrodict.models.simulator.workers.cluster import connect, disconnect, is_killed_worker, is_lost, workers_lost
from retrodict.runtime.context import Context
from retrodict.runtime.devices import SHARING_A_GPU

Outcome = TypeVar("Outcome")

_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
LOADING = threading.Lock()
"""Loading a function from a file borrows the process's working folder, module search path and standard output."""


def each(work: Callable[[Any], Outcome], items: Sequence[Any], context: Context, task: str) -> list[Outcome]:
    """`work` on every item, in order. A worker that is lost ends it all."""
    outcomes: dict[int, Outcome] = {}
    with closing(as_finished(work, items, context, goes_on=False)) as finished:
        for index, outcome in finished:
            outcomes[index] = cast(Outcome, outcome)
            context.progress(task, len(outcomes), len(items))
    return [outcomes[index] for index in range(len(items))]


def as_finished(
    work: Callable[[Any], Outcome], items: Sequence[Any], context: Context, goes_on: bool = True
) -> Generator[tuple[int, Outcome | None], None, None]:
    """Each item's index and outcome as it ends, from the context's executor, cluster or local processes.

    If the work `goes_on`, an item that kills the worker that takes it has the outcome None.
    """
    with _workers(context) as (client, stack):
        if executor := context.executor or (client and client.get_executor(pure=False)):
            futures = {executor.submit(_Portable(work), item): index for index, item in enumerate(items)}
            if context.executor:  # A client's tasks end with it.
                stack.callback(_settle, futures)
            for future in as_completed(futures):
                error = None if future.cancelled() else future.exception()
                is_fatal = goes_on and error and is_killed_worker(error)
                yield futures.pop(future), None if is_fatal else future.result()
        elif context.workers > 1 and len(items) > 1 and _can_be_sent(work):
            waiting = deque(range(len(items)))
            while waiting:
                suspects = yield from _until_broken(work, items, waiting, min(context.workers, len(items)))
                for suspect in suspects:  # One death ends the whole pool, so each is tried again by itself.
                    if (yield from _until_broken(work, items, deque([suspect]), 1)):
                        if not goes_on:
                            raise BrokenExecutor("a process died twice on the same fit")
                        yield suspect, None
        else:
            yield from enumerate(map(work, items))


def _until_broken(
    work: Callable[[Any], Outcome], items: Sequence[Any], waiting: deque[int], size: int
) -> Generator[tuple[int, Outcome], None, list[int]]:
    """Take items from `waiting` for a new pool. Returns those that it held if a process died."""
    with ExitStack() as stack, suppress(BrokenExecutor):
        running: dict[Future[Outcome], int] = {}
        pool = _local_pool(size, stack)
        while waiting or running:
            while waiting and len(running) <= size:
                future = pool.submit(work, items[waiting[0]])
                running[future] = waiting.popleft()
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running[future], future.result()
                del running[future]
    return list(running.values())


@contextmanager
def _workers(context: Context) -> Iterator[tuple[Any, ExitStack]]:
    """Any Dask client, and a stack for what must end with the work."""
    # Threads that each set the warnings filters aside and put them back can leave the wrong ones.
    with warnings.catch_warnings(), ExitStack() as stack:
        client = connect(context.scheduler) if context.scheduler and not context.executor else None
        if client:
            stack.callback(disconnect, client)
        try:
            yield client, stack
        except Exception as error:
            if is_killed_worker(error) or isinstance(error, BrokenExecutor | CancelledError) or is_lost(client):
                raise workers_lost(error, context.scheduler, client, "then repeat the command") from None
            raise


def _can_be_sent(work: Callable[[Any], Any]) -> bool:
    with suppress(ProblemError):
        return bool(_pickled(work))
    return False


def _settle(futures: Collection[Future[Any]]) -> None:
    """After an error, what has begun is waited for, since it may hold settings of this process."""
    wait([future for future in futures if not future.cancel()])


@dataclass(frozen=True)
class _Portable:
    """Work that any executor can send, though the standard library's pickle takes no lambda."""

    work: Callable[[Any], Any]

    def __call__(self, item: Any) -> Any:
        return self.work(item)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (_pickled(self.work),)


def _pickled(work: Callable[[Any], Any]) -> bytes:
    try:
        return cloudpickle.dumps(work)
    except Exception as error:
        raise ProblemError(
            f"[model] function cannot be sent to another process ({error}). Open files and connections inside the "
            "function, not outside it, or give no executor."
        ) from None


def _local_pool(size: int, stack: ExitStack) -> Executor:
    # Unlike the standard library's pool, loky takes lambdas, never forks, and needs no guard in the user's script.
    from loky import ProcessPoolExecutor

    environment = _ONE_THREAD | SHARING_A_GPU
    pool = ProcessPoolExecutor(size, env=environment, timeout=30, initializer=_end_with, initargs=(os.getpid(),))
    stack.callback(pool.shutdown, kill_workers=True)
    return pool


def _end_with(parent: int) -> None:
    """If the study is killed, its fits end too, and so do their simulators."""
    import psutil

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            study = psutil.Process(parent)
            while study.is_running() and study.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
