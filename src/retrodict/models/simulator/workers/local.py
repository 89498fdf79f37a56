"""Starting workers and handing runs to them, on this machine or inside an executor's task on another."""

import os
import pickle
import socket
import subprocess
import sys
import threading
import time
import uuid
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from retrodict.errors import ProblemError
from retrodict.models.simulator.workers.job import Caution, Outcomes, Request
from retrodict.models.simulator.workers.processes import MARKER, end_family
from retrodict.runtime.devices import SHARING_A_GPU

IDLE_SECONDS = 120.0
ATTEMPTS = 4
# A fresh interpreter, since a fork is unsafe once JAX has started, and multiprocessing reruns the user's script.
_START = "import sys; sys.path[:] = sys.argv[1:]; from retrodict.models.simulator.workers.{} import main; main()"


class WorkerKilled(Exception):
    """Every worker that was given a chunk died."""


def can_fork() -> bool:
    try:
        import fcntl  # noqa: F401
    except ImportError:
        return False
    return hasattr(os, "fork")


@dataclass(frozen=True)
class Parcel:
    """A pickled `Code`. It stays sealed until it reaches the process that runs it."""

    token: str
    payload: bytes
    timeout: float | None
    search_path: tuple[str, ...]


class Worker(ABC):
    def __init__(self, parcel: Parcel, module: str, **streams: Any) -> None:
        self.token, self.busy, self.last_used = parcel.token, True, time.monotonic()
        self.marker = uuid.uuid4().hex
        self.process = subprocess.Popen(
            [sys.executable, "-u", "-c", _START.format(module), *map(os.path.abspath, sys.path)],
            # Workers already fill the cores, and another count of threads could round differently.
            env={"OMP_NUM_THREADS": "1", **SHARING_A_GPU, **os.environ, MARKER: self.marker},
            **streams,
        )
        self._unsent: Parcel | None = parcel

    def run(self, request: Request, rows: np.ndarray, caution: Caution) -> Outcomes:
        if parcel := self._unsent:
            self.send((parcel.search_path, parcel.payload, parcel.timeout))
            self._unsent = None
        self.send((request, rows, caution))
        return self.receive()

    @abstractmethod
    def send(self, message: object) -> None: ...

    @abstractmethod
    def receive(self) -> Outcomes: ...

    @abstractmethod
    def hang_up(self) -> None:
        """The worker ends its runs and itself, and a thread that waits for it gets an error."""

    def close(self) -> None:
        self.hang_up()
        if self.process.wait():  # It was killed, and may have left its runs behind.
            end_family(self.marker)


class KeptWorker(Worker):
    """A keeper with its runner."""

    def __init__(self, parcel: Parcel) -> None:
        self.socket, other_end = socket.socketpair()
        self.socket.setblocking(True)
        with other_end:
            # In a session of its own it does not see Ctrl-C, so that is never mistaken for a failed run.
            super().__init__(
                parcel, "supervisor", stdin=other_end.fileno(), stdout=subprocess.DEVNULL, start_new_session=True
            )
        self.connection = Connection(os.dup(self.socket.fileno()))

    def send(self, message: object) -> None:
        self.connection.send(message)

    def receive(self) -> Outcomes:
        return self.connection.recv()

    def hang_up(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        super().close()
        self.connection.close()
        self.socket.close()


class UnforkedWorker(Worker):
    def __init__(self, parcel: Parcel) -> None:
        if parcel.timeout:
            raise ProblemError("[model] timeout needs Linux or macOS. Remove it, or fit under WSL.")
        super().__init__(parcel, "unforked", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.process.stdin and self.process.stdout
        self.requests, self.replies = self.process.stdin, self.process.stdout

    def send(self, message: object) -> None:
        self.requests.write(pickle.dumps(message))
        self.requests.flush()

    def receive(self) -> Outcomes:
        return pickle.load(self.replies)  # noqa: S301 - sent by our own worker, never read from disk

    def hang_up(self) -> None:
        if self.busy:
            end_family(self.marker)
        else:
            with suppress(OSError):
                self.requests.close()

    def close(self) -> None:
        super().close()
        with suppress(OSError), self.replies:
            self.requests.close()


class Crew:
    """The workers that one process has started. They are kept between runs, since starting one takes time."""

    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self.dismissed: set[str] = set()
        self.lock = threading.Lock()

    def run(self, parcel: Parcel, request: Request, rows: np.ndarray, caution: Caution) -> Outcomes:
        for _ in range(ATTEMPTS):
            worker = self._engage(parcel)
            try:
                outcomes = worker.run(request, rows, caution)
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
        if isinstance(worker, KeptWorker) and worker.process.returncode == 1:  # A keeper runs no user code.
            raise ChildProcessError("a worker process cannot start")
        raise WorkerKilled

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
            self.workers.append(KeptWorker(parcel) if can_fork() else UnforkedWorker(parcel))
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


def run_apart(parcel: Parcel, request: Request, rows: np.ndarray, caution: Caution) -> Outcomes:
    """The task that executors are given. A run that crashes or hangs costs a worker of ours, never one of theirs."""
    return _crew().run(parcel, request, rows, caution)


def dismiss(token: str) -> None:
    _crew().dismiss(token)
