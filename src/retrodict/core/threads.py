"""Keeping linear algebra to one thread."""

import importlib
from contextlib import AbstractContextManager

from threadpoolctl import threadpool_limits


def one_blas_thread(with_scipy: bool = True) -> AbstractContextManager[object]:
    """On small matrices BLAS's own threads only spin, and beside chains they make a fit many times slower."""
    if with_scipy:  # SciPy's BLAS, which JAX calls too, can be limited only once it is loaded.
        importlib.import_module("scipy.linalg")
    return threadpool_limits(1, user_api="blas")
