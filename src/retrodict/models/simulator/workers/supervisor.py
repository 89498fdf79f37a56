"""A worker: a supervisor process, which runs no user code, and the runner that it forks to make the runs.

Whatever happens to the runner, the supervisor knows which run it was at and forks another in milliseconds. Runs
finished before that are safe in shared memory. When the fit's process is gone, for whatever reason, the supervisor ends
the runner and all that it started.
"""

import contextlib
import mmap
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from retrodict.models.simulator.workers.job import (
    MAX_CHUNK_SECONDS,
    MAX_NOTE_CHARACTERS,
    STOP_SIGNALS,
    TRACEBACKS_PER_CHUNK,
    Call,
    Job,
    Payload,
    RunResults,
    Stopped,
    attempt,
    describe_exit,
)
from retrodict.models.simulator.workers.locks import FileLocks
from retrodict.models.simulator.workers.processes import MARKER, become_subreaper, kill_descendants

POLL_SECONDS = 0.05
"""How often the runner is checked, and so about how late a timeout may strike."""
GRACE_SECONDS = 0.3
"""How long a fit that is being stopped may outlive its runs."""
SHARED_NUMBERS = 2**22
"""The least room for outputs, so that a larger chunk seldom needs a new runner."""
EXIT_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
UNTIMED = -1
"""The runner's position while it loads the model or waits for a lock."""


class Runner:
    """The supervisor's handle on one forked process."""

    def __init__(self, pickled: bytes, folder: Path, logs: Sequence[BinaryIO], size: int) -> None:
        self.logs, self.adopts = logs, become_subreaper()
        self.scratch = tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True)
        shared = np.frombuffer(mmap.mmap(-1, 8 * (max(size, SHARED_NUMBERS) + 3)))
        self.position, self.clock, self.numbers = shared[:1], shared[1:3], shared[3:]
        self.position[0] = UNTIMED
        self.connection, other_end = Pipe()
        self.status: int | None = None
        self.pid = os.fork()
        if self.pid == 0:
            try:
                self.connection.close()
                self._serve(pickled, other_end)
            except EOFError:
                pass
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        other_end.close()
        with contextlib.suppress(OSError):  # Whichever of the two processes comes first makes the group.
            os.setpgid(self.pid, self.pid)

    def values(self, job: Job) -> np.ndarray:
        return self.numbers[: _size(job)].reshape(len(job.rows), *job.spec.shape)

    def seconds(self) -> float:
        """How long it has worked on its last chunk, apart from loading the model."""
        start, end = np.nan_to_num(self.clock, nan=time.monotonic()).tolist()
        return end - start

    def has_exited(self) -> bool:
        self._reap()
        return self.status is not None

    def _reap(self) -> bool:
        """Collects adopted children too, and says whether any child is still running."""
        try:
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if found[0] == self.pid:
                    self.status = os.waitstatus_to_exitcode(found[1])
        except ChildProcessError:
            return False
        return True

    def end(self) -> int:
        if not self.adopts:
            kill_descendants(os.environ[MARKER])
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        if self.status is None:
            with contextlib.suppress(ProcessLookupError):  # The model may have moved it to another group.
                os.kill(self.pid, signal.SIGKILL)
            self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        if self._reap():
            kill_descendants()
            self._reap()
        self.connection.close()
        self.scratch.cleanup()
        return self.status

    def _serve(self, pickled: bytes, supervisor: Connection) -> None:
        os.setpgid(0, 0)
        os.close(0)  # The line to the fit, which would otherwise outlive the supervisor.
        os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)
        for number in EXIT_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        for stream, log in enumerate(self.logs, 1):
            os.dup2(log.fileno(), stream)
        code = pickle.loads(pickled)  # noqa: S301 - sent by the fit that started this process, never read from disk
        call = code.start(Path(self.scratch.name))
        locks = FileLocks(self._untimed) if code.shares_folder else None
        with code.scope():
            while True:
                self._run(call, locks, supervisor, supervisor.recv())

    @contextlib.contextmanager
    def _untimed(self) -> Iterator[None]:
        """This does not count as the run's time, and the timeout starts again afterwards."""
        index, self.position[0], start = self.position[0], UNTIMED, time.monotonic()
        try:
            yield
        finally:
            self.position[0] = index
            self.clock[0] += time.monotonic() - start

    def _run(self, call: Call, locks: FileLocks | None, supervisor: Connection, job: Job) -> None:
        values, num_failed, self.clock[0] = self.values(job), 0, time.monotonic()
        deadline = time.monotonic() + MAX_CHUNK_SECONDS
        for index, row in enumerate(job.rows.tolist()):
            self.position[0] = index
            try:
                if locks:
                    locks.begin(job.isolation)
                note = attempt(call, job.spec, row, values[index], in_full=num_failed < TRACEBACKS_PER_CHUNK)
            except Stopped as error:
                return supervisor.send(("stopped", str(error)))
            changes = locks.end() if locks else None
            if note:
                num_failed += 1
                supervisor.send(("failed", {index: note}))
            if changes or time.monotonic() > deadline:
                break
        self.clock[1] = time.monotonic()
        return supervisor.send(("done", changes))


class Supervisor:
    def __init__(self, fit: Connection, folder: Path, logs: Sequence[BinaryIO]) -> None:
        self.fit, self.folder, self.logs, self.parent = fit, folder, logs, os.getppid()
        self.runner: Runner | None = None
        self.payload: Payload = fit.recv()

    def serve(self) -> None:
        try:
            while True:
                if self.fit.poll(1.0):
                    self.fit.send(self._run(self.fit.recv()))
                self._check_fit([])
        finally:
            self._end_runner()

    def _run(self, job: Job, may_retry: bool = True) -> RunResults:
        """The results of the job's first runs. A run that crashes, or is tracked, is the last of them."""
        runner = self._ready_runner(_size(job))
        if not len(job.rows):  # A request to get ready.
            return RunResults(runner.values(job), {}, 0.0)
        ending, detail, notes = self._watch(runner, job)
        last, seconds, printed = max(int(runner.position[0]), 0), runner.seconds(), self._printed()
        values, is_done = runner.values(job)[: last + 1], ending == "done"
        changes = detail if is_done else None
        # Files that are named after the process, or made as it loads, must not be taken for shared ones.
        if not is_done or (changes and (changes.changed or changes.guarded)):
            self._end_runner()
        if ending == "stopped" and may_retry:
            # A scheduler signals every process of a job. If that is what happened, we do not live to try again.
            self._check_fit(wait([self.fit], GRACE_SECONDS))
            return self._run(job, may_retry=False)
        not_finite = np.flatnonzero(~np.isfinite(values).all((1, 2))).tolist()
        for index in not_finite[:TRACEBACKS_PER_CHUNK] if printed else ():
            notes[index] = notes.get(index, "") + printed
        if not is_done:
            values[last], notes[last] = np.nan, detail + printed
        return RunResults(values, notes, seconds / len(values), changes)

    def _ready_runner(self, size: int) -> Runner:
        if self.runner and (self.runner.has_exited() or self.runner.numbers.size < size):
            self._end_runner()
        for log in self.logs:
            log.truncate(0)
        self.runner = self.runner or Runner(self.payload.pickled, self.folder, self.logs, size)
        return self.runner

    def _watch(self, runner: Runner, job: Job) -> tuple[str, Any, dict[int, str]]:
        """How the job ended; its file changes if that is "done", or else why; and the notes of earlier failed runs."""
        runner.position[0], runner.clock[:] = UNTIMED, np.nan
        notes: dict[int, str] = {}
        position, since, timeout = UNTIMED, time.monotonic(), self.payload.timeout
        with contextlib.suppress(EOFError, OSError):
            runner.connection.send(job)
            while (ready := wait([self.fit, runner.connection], POLL_SECONDS)) or not runner.has_exited():
                self._check_fit(ready)
                if ready:
                    kind, content = runner.connection.recv()
                    if kind != "failed":
                        return kind, content, notes
                    notes |= content
                elif runner.position[0] != position:
                    position, since = int(runner.position[0]), time.monotonic()
                elif timeout and position != UNTIMED and time.monotonic() - since > timeout:
                    return "crashed", f"it ran past the timeout of {timeout:g} s", notes
        # The line closes a moment before the process ends, and its own status says more than that of our kill.
        deadline = time.monotonic() + 1
        while not runner.has_exited() and time.monotonic() < deadline:
            time.sleep(0.001)
        status = runner.end()
        return "stopped" if -status in STOP_SIGNALS else "crashed", describe_exit(status), notes

    def _check_fit(self, ready: list) -> None:
        """The fit sends nothing while it waits for runs, so a line with something to read has been closed."""
        if self.fit in ready or os.getppid() != self.parent:
            sys.exit()

    def _printed(self) -> str:
        """The end of its standard output, where some programs explain themselves, then of its standard error."""
        tails = [
            os.pread(log.fileno(), most, max(0, os.fstat(log.fileno()).st_size - most)).decode(errors="replace").strip()
            for log, most in zip(self.logs, (MAX_NOTE_CHARACTERS // 4, MAX_NOTE_CHARACTERS), strict=True)
        ]
        return "".join(f"\n{tail}" for tail in tails if tail)

    def _end_runner(self) -> None:
        if self.runner:
            self.runner.end()
        self.runner = None


def _size(job: Job) -> int:
    return len(job.rows) * int(np.prod(job.spec.shape))


def main() -> None:
    """Serve the fit at the other end of standard input, which is a socket."""
    for number in EXIT_SIGNALS:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with (
        tempfile.TemporaryDirectory(prefix="retrodict-", ignore_cleanup_errors=True) as folder,
        open(Path(folder, "stdout"), "a+b", buffering=0) as stdout,
        open(Path(folder, "stderr"), "a+b", buffering=0) as stderr,
        contextlib.suppress(EOFError, ConnectionError),
    ):
        Supervisor(Connection(0), Path(folder), [stdout, stderr]).serve()
