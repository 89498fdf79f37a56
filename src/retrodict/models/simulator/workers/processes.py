"""Ending all that a run started, even in a process group or session of its own, or after its parent has gone."""

import ctypes
import os
import signal
import sys
import time
from contextlib import suppress

MARKER = "RETRODICT_WORKER"
"""An environment variable with a value for each worker, by which its orphans are known where nothing adopts them."""
PATIENCE_SECONDS = 5.0
"""A process may fork just before it is killed, and one that belongs to another user cannot be killed at all."""
_PR_SET_CHILD_SUBREAPER = 36


def become_subreaper() -> bool:
    """Have orphaned descendants become children of this process. Only Linux can."""
    return sys.platform == "linux" and ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0) == 0


def kill_descendants(marker: str | None = None) -> None:
    """Kill the descendants of this process or, given a marker, the processes that carry it and their descendants."""
    import psutil

    def living() -> set[psutil.Process]:
        found = set() if marker else set(psutil.Process().children(recursive=True))
        for process in psutil.process_iter() if marker else ():
            with suppress(psutil.Error, OSError):
                if process not in found and process.environ().get(MARKER) == marker:
                    found |= {process, *process.children(recursive=True)}
        alive = set()
        for process in found:
            with suppress(psutil.Error):
                if process.pid != os.getpid() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.add(process)
        return alive

    deadline = time.monotonic() + PATIENCE_SECONDS
    while (family := living()) and time.monotonic() < deadline:
        for process in family:
            with suppress(psutil.Error):
                process.send_signal(getattr(signal, "SIGKILL", signal.SIGTERM))
        time.sleep(0.002)
