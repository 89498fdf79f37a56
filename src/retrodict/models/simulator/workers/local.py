"""Starting workers and handing jobs to them, on this machine or inside an executor's task on another."""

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
from multiprocessing.connection import Connection
from typing import Any

from retrodict.errors import ProblemError
from retrodict.models.simulator.workers.job import Job, Payload, RunResults
from retrodict.models.simulator.workers.processes import MARKER, kill_descendants
from retrodict.runtime.devices import SHARING_A_GPU

IDLE_SECONDS = 120.0
"""Another fit's worker that has been idle for so long is taken to be abandoned."""
MAX_DEATHS = 4
"""Of the workers that are given one job, as Dask has it."""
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


class Worker(ABC):
    def __init__(self, payload: Payload, module: str, **streams: Any) -> None:
        self.token, self.busy, self.last_used = payload.token, True, time.monotonic()
        self.marker = uuid.uuid4().hex
        search_path = dict.fromkeys([*map(os.path.abspath, sys.path), *payload.search_path])
        self.process = subprocess.Popen(
            [sys.executable, "-u", "-c", _START.format(module), *search_path],
            # Workers already fill the cores, and another count of threads could round differently.
            env={"OMP_NUM_THREADS": "1", **SHARING_A_GPU, **os.environ, MARKER: self.marker},
            **streams,
        )
        self._unsent = [payload]

    def run(self, job: Job) -> RunResults:
        unsent, self._unsent = self._unsent, []
        return self._exchange(*unsent, job)

    @abstractmethod
    def _exchange(self, *messages: object) -> RunResults:
        """Send the messages, and wait for the reply."""

    @abstractmethod
    def hang_up(self) -> None:
        """The worker ends its runs and itself, and a thread that waits for it gets an error."""

    def close(self) -> None:
        self.hang_up()
        if self.process.wait():  # It was killed, and may have left its runs behind.
            kill_descendants(self.marker)


class SupervisedWorker(Worker):
    def __init__(self, payload: Payload) -> None:
        self.socket, other_end = socket.socketpair()
        self.socket.setblocking(True)
        with other_end:
            # In a session of its own it does not see Ctrl-C, so that is never mistaken for a failed run.
            super().__init__(
                payload, "supervisor", stdin=other_end.fileno(), stdout=subprocess.DEVNULL, start_new_session=True
            )
        self.connection = Connection(os.dup(self.socket.fileno()))

    def _exchange(self, *messages: object) -> RunResults:
        for message in messages:
            self.connection.send(message)
        return self.connection.recv()

    def hang_up(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        super().close()
        self.connection.close()
        self.socket.close()


class UnforkedWorker(Worker):
    def __init__(self, payload: Payload) -> None:
        if payload.timeout:
            raise ProblemError("[model] timeout needs Linux or macOS. Remove it, or fit under WSL.")
        super().__init__(payload, "unforked", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.process.stdin and self.process.stdout
        self.requests, self.replies = self.process.stdin, self.process.stdout

    def _exchange(self, *messages: object) -> RunResults:
        self.requests.writelines(map(pickle.dumps, messages))
        self.requests.flush()
        return pickle.load(self.replies)  # noqa: S301 - sent by our own worker, never read from disk

    def hang_up(self) -> None:
        if self.busy:
            kill_descendants(self.marker)
        else:
            with suppress(OSError):
                self.requests.close()

    def close(self) -> None:
        super().close()
        with suppress(OSError), self.replies:
            self.requests.close()


class WorkerRegistry:
    """The workers that one process has started. They are kept between runs, since starting one takes time."""

    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self.dismissed: set[str] = set()
        self.lock = threading.Lock()

    def run(self, payload: Payload, job: Job) -> RunResults:
        for _ in range(MAX_DEATHS):
            worker = self._acquire(payload)
            try:
                results = worker.run(job)
            except BaseException as error:
                with self.lock:
                    self.workers.remove(worker)
                worker.close()
                if isinstance(error, EOFError | OSError):
                    continue
                raise
            with self.lock:
                worker.busy, worker.last_used = False, time.monotonic()
            return results
        if isinstance(worker, SupervisedWorker) and worker.process.returncode == 1:  # It runs no user code.
            raise ChildProcessError("a worker process cannot start")
        raise WorkerKilled

    def dismiss(self, token: str) -> None:
        """End the workers that hold this payload, and return once their runs have stopped."""
        with self.lock:
            self.dismissed.add(token)
            leaving = [worker for worker in self.workers if worker.token == token]
            self._release(leaving)
        for worker in leaving:
            worker.process.wait()

    def _acquire(self, payload: Payload) -> Worker:
        with self.lock:
            if payload.token in self.dismissed:
                raise RuntimeError("The fit has stopped.")
            idle = [worker for worker in self.workers if not worker.busy]
            # An executor's process is not told when a fit ends, so the next fit clears up after it.
            others = [worker for worker in idle if worker.token != payload.token]
            self._release([worker for worker in others if time.monotonic() - worker.last_used > IDLE_SECONDS])
            if worker := next((worker for worker in idle if worker.token == payload.token), None):
                worker.busy = True
                return worker
            self.workers.append(SupervisedWorker(payload) if can_fork() else UnforkedWorker(payload))
            return self.workers[-1]

    def _release(self, leaving: list[Worker]) -> None:
        for worker in leaving:
            worker.hang_up()
        for worker in leaving:
            if not worker.busy:
                self.workers.remove(worker)
                worker.close()


_registries: dict[int, WorkerRegistry] = {}


def _registry() -> WorkerRegistry:
    # By process, because a forked executor inherits this module but not its children.
    return _registries.setdefault(os.getpid(), WorkerRegistry())


def run_in_worker(payload: Payload, job: Job) -> RunResults:
    """The task that executors are given. A run that crashes or hangs costs a worker of ours, never one of theirs."""
    return _registry().run(payload, job)


def dismiss(token: str) -> None:
    _registry().dismiss(token)
