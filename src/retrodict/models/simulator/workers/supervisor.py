"""A worker: a keeper process, which runs no user code, and the runner that it forks to make the runs.

Whatever happens to the runner, the keeper knows which run it was at and forks another in milliseconds. Runs finished
before that are safe in shared memory. When the fit's process is gone, for whatever reason, the keeper ends the runner
and all that it started.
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
from typing import BinaryIO

import numpy as np

from retrodict.models.simulator.workers.job import (
    MAX_CHUNK_SECONDS,
    MAX_NOTE_CHARACTERS,
    STOP_SIGNALS,
    TIMED_OUT,
    TRACEBACKS_PER_CHUNK,
    Call,
    Caution,
    Footprint,
    Outcomes,
    Request,
    Stopped,
    attempt,
    describe_exit,
    explain,
)
from retrodict.models.simulator.workers.processes import MARKER, become_subreaper, end_family
from retrodict.models.simulator.workers.turns import Turns

POLL_SECONDS = 0.05
GRACE_SECONDS = 0.3
"""How long a fit that is being stopped may outlive its runs."""
LEAVING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
SHARED_NUMBERS = 2**22
LOADING = -1


class Runner:
    """The keeper's handle on one forked process."""

    def __init__(self, payload: bytes, folder: Path, logs: Sequence[BinaryIO], size: int) -> None:
        self.logs, self.adopts = logs, become_subreaper()
        self.footprints: dict[int, Footprint] = {}
        self.scratch = tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True)
        shared = np.frombuffer(mmap.mmap(-1, 8 * (max(size, SHARED_NUMBERS) + 3)))
        self.position, self.clock, self.numbers = shared[:1], shared[1:3], shared[3:]
        self.position[0] = LOADING
        self.connection, other_end = Pipe()
        self.status: int | None = None
        self.pid = os.fork()
        if self.pid == 0:
            try:
                self.connection.close()
                self._serve(payload, other_end)
            except EOFError:
                pass
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        other_end.close()
        with contextlib.suppress(OSError):  # Whichever of the two processes comes first makes the group.
            os.setpgid(self.pid, self.pid)

    def values(self, request: Request, count: int) -> np.ndarray:
        return self.numbers[: count * int(np.prod(request.shape))].reshape(count, *request.shape)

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
            end_family(os.environ[MARKER])
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        if self.status is None:
            with contextlib.suppress(ProcessLookupError):  # The model may have moved it to another group.
                os.kill(self.pid, signal.SIGKILL)
            self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        if self._reap():
            end_family()
            self._reap()
        self.connection.close()
        self.scratch.cleanup()
        return self.status

    def _serve(self, payload: bytes, keeper: Connection) -> None:
        os.setpgid(0, 0)
        os.close(0)  # The line to the fit, which would otherwise outlive the keeper.
        os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)
        for number in LEAVING_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        for stream, log in enumerate(self.logs, 1):
            os.dup2(log.fileno(), stream)
        code = pickle.loads(payload)  # noqa: S301 - sent by the fit that started this process, never read from disk
        call = code.start(Path(self.scratch.name))
        turns = Turns(self._off_the_clock) if code.shares_folder else None
        with code.scope():
            while True:
                self._run(call, turns, keeper, *keeper.recv())

    @contextlib.contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        """This does not count as the run's time, and the timeout starts again afterwards."""
        index, self.position[0], start = self.position[0], LOADING, time.monotonic()
        try:
            yield
        finally:
            self.position[0] = index
            self.clock[0] += time.monotonic() - start

    def _run(
        self, call: Call, turns: Turns | None, keeper: Connection, request: Request, rows: np.ndarray, caution: Caution
    ) -> None:
        values, num_failed, self.clock[0] = self.values(request, len(rows)), 0, time.monotonic()
        deadline = time.monotonic() + MAX_CHUNK_SECONDS
        for index, row in enumerate(rows.tolist()):
            self.position[0] = index
            try:
                if turns:
                    turns.begin(caution)
                note = attempt(call, request, row, values[index], in_full=num_failed < TRACEBACKS_PER_CHUNK)
            except Stopped as error:
                return keeper.send(("stopped", explain(error)))
            if footprint := turns and turns.end():
                keeper.send(("watched", (index, footprint)))
            if note:
                num_failed += 1
                keeper.send(("failed", (index, note)))
            if footprint or time.monotonic() > deadline:
                break
        self.clock[1] = time.monotonic()
        return keeper.send(("done", ""))


class Keeper:
    def __init__(self, fit: Connection, folder: Path, logs: Sequence[BinaryIO]) -> None:
        self.fit, self.folder, self.logs, self.parent = fit, folder, logs, os.getppid()
        self.runner: Runner | None = None
        search_path, self.payload, self.timeout = fit.recv()
        sys.path += [folder for folder in search_path if folder not in sys.path]

    def serve(self) -> None:
        try:
            while True:
                if self.fit.poll(1.0):
                    self.fit.send(self._chunk(*self.fit.recv()))
                self._check_fit([])
        finally:
            self._dismiss()

    def _chunk(self, request: Request, rows: np.ndarray, caution: Caution) -> Outcomes:
        values, notes = np.full((len(rows), *request.shape), np.nan), dict[int, str]()
        done, seconds, retried, footprints = 0, 0.0, -1, dict[int, Footprint]()
        if not len(rows):  # A request to get ready.
            self._ready_runner(0)
        while done < len(rows) and (seconds < MAX_CHUNK_SECONDS or retried == done):
            runner = self._ready_runner(values.size)
            ending, detail, failed = self._watch(runner, request, rows[done:], caution)
            count = max(int(runner.position[0]), 0) + (ending == "done")
            values[done : done + count] = runner.values(request, count)
            not_finite = np.flatnonzero(~np.isfinite(values[done : done + count]).all((1, 2))).tolist()
            printed = self._printed() if not_finite or ending != "done" else ""
            for index in not_finite[:TRACEBACKS_PER_CHUNK] if printed else ():
                failed[index] = failed.get(index, "") + printed
            notes |= {done + index: note for index, note in failed.items()}
            footprints |= {done + index: each for index, each in runner.footprints.items() if index < count}
            done, seconds = done + count, seconds + runner.seconds()
            if ending == "done":
                # Files that are named after the process, or made as it loads, must not be taken for shared ones.
                if any(each.changed or each.guarded for each in runner.footprints.values()):
                    self._dismiss()
                continue
            self._dismiss()
            if ending == "stopped" and retried != done:
                # A scheduler signals every process of a job. If that is what happened, we do not live to try again.
                retried = done
                self._check_fit(wait([self.fit], GRACE_SECONDS))
            else:
                notes[done], done = detail + printed, done + 1
        return Outcomes(values[:done], notes, seconds / max(done, 1), footprints)

    def _ready_runner(self, size: int) -> Runner:
        if self.runner and (self.runner.has_exited() or self.runner.numbers.size < size):
            self._dismiss()
        for log in self.logs:
            log.truncate(0)
        self.runner = self.runner or Runner(self.payload, self.folder, self.logs, size)
        return self.runner

    def _watch(
        self, runner: Runner, request: Request, rows: np.ndarray, caution: Caution
    ) -> tuple[str, str, dict[int, str]]:
        """How the runner's work ended, why, and the notes of the runs that failed before that."""
        runner.position[0], runner.clock[:], runner.footprints = LOADING, np.nan, {}
        failed: dict[int, str] = {}
        position, since = LOADING, time.monotonic()
        with contextlib.suppress(EOFError, OSError):
            runner.connection.send((request, rows, caution))
            while (ready := wait([self.fit, runner.connection], POLL_SECONDS)) or not runner.has_exited():
                self._check_fit(ready)
                if ready:
                    kind, content = runner.connection.recv()
                    if kind not in ("failed", "watched"):
                        return kind, content, failed
                    (failed if kind == "failed" else runner.footprints)[content[0]] = content[1]
                elif runner.position[0] != position:
                    position, since = int(runner.position[0]), time.monotonic()
                elif self.timeout and position != LOADING and time.monotonic() - since > self.timeout:
                    return "crashed", f"{TIMED_OUT} of {self.timeout:g} s", failed
        # The line closes a moment before the process ends, and its own status says more than that of our kill.
        deadline = time.monotonic() + 1
        while not runner.has_exited() and time.monotonic() < deadline:
            time.sleep(0.001)
        status = runner.end()
        return "stopped" if -status in STOP_SIGNALS else "crashed", describe_exit(status), failed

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

    def _dismiss(self) -> None:
        if self.runner:
            self.runner.end()
        self.runner = None


def main() -> None:
    """Serve the fit at the other end of standard input, which is a socket."""
    for number in LEAVING_SIGNALS:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with (
        tempfile.TemporaryDirectory(prefix="retrodict-", ignore_cleanup_errors=True) as folder,
        open(Path(folder, "stdout"), "a+b", buffering=0) as stdout,
        open(Path(folder, "stderr"), "a+b", buffering=0) as stderr,
        contextlib.suppress(EOFError, ConnectionError),
    ):
        Keeper(Connection(0), Path(folder), [stdout, stderr]).serve()
