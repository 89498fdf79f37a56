"""Keeping linear algebra to one thread, and waiting for other threads without missing an interrupt."""

import importlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
from threadpoolctl import threadpool_limits

# The limit is the whole process's, so among fits in several threads only the last to end may lift it.
_lock, _limits, _num_holders = threading.Lock(), ExitStack(), 0
_POOL_NAME = "retrodict-native"


@contextmanager
def one_blas_thread(with_scipy: bool = True) -> Iterator[None]:
    """On small matrices BLAS's own threads only spin, and beside chains they make a fit many times slower."""
    global _num_holders
    if with_scipy:  # SciPy's BLAS, which JAX calls too, can be limited only once it is loaded.
        importlib.import_module("scipy.linalg")
    with _lock:
        _limits.enter_context(threadpool_limits(1, user_api="blas"))
        _num_holders += 1
    try:
        yield
    finally:
        with _lock:
            _num_holders -= 1
            if not _num_holders:
                _limits.close()


@contextmanager
def interruptible_pool(num_threads: int, stop: np.ndarray | None = None) -> Iterator[ThreadPoolExecutor]:
    """For native calls, which no signal breaks. An interrupt sets `stop`, and leaves them to end in the background."""
    pool, wait = ThreadPoolExecutor(num_threads, _POOL_NAME), True
    try:
        yield pool
    except KeyboardInterrupt:
        wait = False
        if stop is not None:
            stop[0] = 1
        raise
    finally:
        pool.shutdown(wait, cancel_futures=True)


def has_abandoned_calls() -> bool:
    return any(thread.name.startswith(_POOL_NAME) for thread in threading.enumerate())
