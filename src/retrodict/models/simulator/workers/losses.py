"""Saying what it means when a worker, an executor or a cluster fails."""

import sys
from concurrent.futures import CancelledError
from typing import Any

from retrodict.models.simulator.workers.local import WorkerKilled


class WorkersLost(OSError):
    """Work cannot go on, through no fault of the problem."""


def is_killed_worker(error: BaseException) -> bool:
    """Dask gives up on a task after four deaths of its worker, whatever `retries` says."""
    return isinstance(error, (WorkerKilled, getattr(sys.modules.get("distributed"), "KilledWorker", WorkerKilled)))


def is_lost(client: Any) -> bool:
    """Whether there is a Dask client, and it no longer has its scheduler."""
    return client is not None and client.status != "running"


def workers_lost(error: BaseException, scheduler: str | None, client: Any, then: str) -> WorkersLost:
    cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}".removesuffix(": ")
    if is_lost(client) or (client and isinstance(error, CancelledError)):
        return WorkersLost(f"The Dask scheduler at {scheduler} was lost. Start it again, or leave it out; {then}.")
    remedy = "Check that they have enough memory, and the same Python and retrodict, and start them again"
    return WorkersLost(f"The workers failed ({cause}). {remedy}; {then}.")
