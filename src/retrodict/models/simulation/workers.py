"""Starting workers and handing runs to them, on this machine or inside an executor's task on another."""

import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

import numpy as np

from retrodict.core.devices import SHARING_A_GPU
from retrodict.models.simulation.job import Outcomes, Request

IDLE_SECONDS = 120.0
ATTEMPTS = 3
# A fresh interpreter, since a fork is unsafe once JAX has started, and multiprocessing reruns the user's script.
_START = "import sys; sys.path[:] = sys.argv[1:]; from retrodict.models.simulation.keeper import main; main()"


@dataclass(frozen=True)
class Parcel:
    """A pickled `Code`. It stays sealed until it reaches the process that runs it."""

    token: str
    payload: bytes
    timeout: float | None
    search_path: tuple[str, ...]


class Worker:
    def __init__(self, parcel: Parcel) -> None:
        self.token, self.busy, self.last_used = parcel.token, True, time.monotonic()
        self.socket, other_end = socket.socketpair()
        self.socket.setblocking(True)
        with other_end:
            # In a session of its own it does not see Ctrl-C, so that is never mistaken for a failed run.
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", _START, *map(os.path.abspath, sys.path)],
                stdin=other_end.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,
                # Workers already fill the cores, and another count of threads could round differently.
                env={"OMP_NUM_THREADS": "1", **SHARING_A_GPU, **os.environ},
            )
        self.connection = Connection(os.dup(self.socket.fileno()))
        self._unsent: Parcel | None = parcel

    def run(self, request: Request, rows: np.ndarray) -> Outcomes:
        if parcel := self._unsent:
            self.connection.send((parcel.search_path, parcel.payload, parcel.timeout))
            self._unsent = None
        self.connection.send((request, rows))
        return self.connection.recv()

    def hang_up(self) -> None:
        """The worker ends its runs and itself, and a thread that waits for it gets an error."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self.connection.close()
        self.socket.close()
        self.process.wait()


class Crew:
    """The workers that one process has started. They are kept between runs, since starting one takes time."""

    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self.dismissed: set[str] = set()
        self.lock = threading.Lock()

    def run(self, parcel: Parcel, request: Request, rows: np.ndarray) -> Outcomes:
        for _ in range(ATTEMPTS):
            worker = self._engage(parcel)
            try:
                outcomes = worker.run(request, rows)
            except BaseException as error:
                with self.lock:
                    self.workers.remove(worker)
                worker.close()
                if isinstance(error, EOFError | OSError):
                    continue
                raise
            with self.lock:
                worker.busy, worker.last_used = False, time.monotonic()
            return outcomes
        raise RuntimeError(
            f"A worker process was killed {ATTEMPTS} times in a row. Check that the machine has the memory for this "
            "many workers; the same command resumes the fit."
        )

    def dismiss(self, token: str) -> None:
        """End the workers that hold this parcel, and return once their runs have stopped."""
        with self.lock:
            self.dismissed.add(token)
            leaving = [worker for worker in self.workers if worker.token == token]
            self._release(leaving)
        for worker in leaving:
            worker.process.wait()

    def _engage(self, parcel: Parcel) -> Worker:
        with self.lock:
            if parcel.token in self.dismissed:
                raise RuntimeError("The fit has stopped.")
            idle = [worker for worker in self.workers if not worker.busy]
            # An executor's process is not told when a fit ends, so the next fit clears up after it.
            self._release(
                [w for w in idle if w.token != parcel.token and time.monotonic() - w.last_used > IDLE_SECONDS]
            )
            if worker := next((worker for worker in idle if worker.token == parcel.token), None):
                worker.busy = True
                return worker
            self.workers.append(Worker(parcel))
            return self.workers[-1]

    def _release(self, leaving: list[Worker]) -> None:
        for worker in leaving:
            worker.hang_up()
        for worker in leaving:
            if not worker.busy:
                self.workers.remove(worker)
                worker.close()


_crews: dict[int, Crew] = {}


def _crew() -> Crew:
    # By process, because a forked executor inherits this module but not its children.
    return _crews.setdefault(os.getpid(), Crew())


def run_apart(parcel: Parcel, request: Request, rows: np.ndarray) -> Outcomes:
    """The task that executors are given. A run that crashes or hangs costs a worker of ours, never one of theirs."""
    return _crew().run(parcel, request, rows)


def dismiss(token: str) -> None:
    _crew().dismiss(token)
