"""Connecting to a Dask cluster, and saying what it means when a worker, an executor or a cluster fails."""

import logging
import sys
from concurrent.futures import CancelledError
from typing import Any

from retrodict.errors import ProblemError
from retrodict.extras import require
from retrodict.models.simulator.workers.local import WorkerKilled

CONNECT_SECONDS = 20


def connect(address: str) -> Any:
    require("A scheduler", "distributed")
    from distributed import Client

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


def is_killed_worker(error: BaseException) -> bool:
    """Dask gives up on a task after four deaths of its worker, whatever `retries` says."""
    return isinstance(error, (WorkerKilled, getattr(sys.modules.get("distributed"), "KilledWorker", WorkerKilled)))


def is_lost(client: Any) -> bool:
    """Whether there is a Dask client, and it no longer has its scheduler."""
    return client is not None and client.status != "running"


def workers_lost(error: BaseException, scheduler: str | None, client: Any, then: str) -> OSError:
    """Work cannot go on, through no fault of the problem."""
    cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}".removesuffix(": ")
    if is_lost(client) or (client and isinstance(error, CancelledError)):
        return OSError(f"The Dask scheduler at {scheduler} was lost. Start it again, or leave it out; {then}.")
    remedy = "Check that they have enough memory, and the same Python and retrodict, and start them again"
    return OSError(f"The workers failed ({cause}). {remedy}; {then}.")
