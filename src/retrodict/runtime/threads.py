"""Keeping linear algebra to one thread."""

import importlib
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import threadpool_limits

# The limit is the whole process's, so among fits in several threads only the last to end may lift it.
_lock, _limits, _num_holders = threading.Lock(), ExitStack(), 0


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
