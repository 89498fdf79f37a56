"""Whole fits side by side."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

from retrodict.core.context import Context
from retrodict.core.devices import SHARING_A_GPU
from retrodict.models.simulation.pool import connect

Outcome = TypeVar("Outcome")

_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")


def each(work: Callable[[Any], Outcome], items: Sequence[Any], context: Context, task: str) -> list[Outcome]:
    """`work` on every item, in order, on the context's executor, cluster or local processes."""
    outcomes: list[Outcome] = []
    with ExitStack() as stack:
        for outcome in _mapper(context, stack)(work, items):
            outcomes.append(outcome)
            context.progress(task, len(outcomes), len(items))
    return outcomes


def _mapper(context: Context, stack: ExitStack) -> Any:
    if context.executor:
        return context.executor.map
    if context.scheduler:
        return stack.enter_context(connect(context.scheduler)).get_executor(pure=False).map
    if context.workers == 1:
        return map
    # Unlike the standard library's pool, loky takes lambdas, never forks, and needs no guard in the user's script.
    from loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(context.workers, env=_ONE_THREAD | SHARING_A_GPU, timeout=30)
    stack.callback(pool.shutdown, kill_workers=True)
    return pool.map
