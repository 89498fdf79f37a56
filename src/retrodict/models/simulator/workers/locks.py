"""File locks, by which runs that would overwrite each other's files wait for each other, even in different fits.

A file that Python overwrites, wherever it lies, is locked as it is opened. What a program or a compiled library writes
cannot be seen in time, so there the whole working folder is locked, while a run is tracked or once that proves needed.
"""

import errno
import fcntl
import os
import sys
import tempfile
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

from retrodict.models.simulator.workers.isolation import EVENTS, SPAWNS, ChangeTracker, FileChanges, Isolation
from retrodict.models.simulator.workers.job import Stopped


class FileLocks:
    """An audit hook for the life of a process. Waiting for a lock and listing files happen inside `untimed()`."""

    def __init__(self, untimed: Callable[[], AbstractContextManager[None]]) -> None:
        self._untimed, self._folder = untimed, os.getcwd()
        self._pid, self._holds_locks = 0, False
        self._tracker: ChangeTracker | None = None
        sys.addaudithook(self._audit)

    def begin(self, isolation: Isolation) -> None:
        self._tracker = ChangeTracker() if isolation in (Isolation.TRACK, Isolation.TRACK_PROGRAMS) else None
        if isolation.is_serial:
            with self._untimed():
                self._lock_folder()
        self._pid = os.getpid()

    def end(self) -> FileChanges | None:
        """Frees what the run held, and gives its changes if it was tracked."""
        self._pid, changes = 0, None
        if self._tracker and self._tracker.roots:
            with self._untimed():
                changes = self._tracker.changes()
        if self._holds_locks:
            self._holds_locks = False
            fcntl.lockf(self._locks, fcntl.LOCK_UN)
        return changes

    def _audit(self, event: str, details: tuple[Any, ...]) -> None:
        # A child that the run forks must not wait for its own parent.
        if event not in EVENTS or os.getpid() != self._pid:
            return
        if self._tracker and event in SPAWNS:
            with self._untimed():
                self._lock_folder()
                self._tracker.notice(event, details)
            return
        is_overwrite = event == "open" and details[2] & os.O_TRUNC and not isinstance(details[0], int)
        if is_overwrite and (os.path.isfile(details[0]) or not os.path.exists(details[0])):  # Unlike /dev/null.
            with self._untimed():
                self._lock(details[0])
        if self._tracker:
            self._tracker.notice(event, details)

    def _lock_folder(self) -> None:
        self._lock(self._folder)
        if self._tracker:
            self._tracker.add(self._folder)

    def _lock(self, path: Any) -> None:
        try:
            fcntl.lockf(self._locks, fcntl.LOCK_EX, 1, zlib.crc32(os.fsencode(os.path.realpath(path))))
            self._holds_locks = True
        except OSError as error:
            if error.errno == errno.EDEADLK:
                raise Stopped("it and another run each waited for a file that the other had written") from None
            if self._tracker:  # There are no locks here, so no file is guarded.
                self._tracker.can_guard = False

    @cached_property
    def _locks(self) -> int:
        """An empty file, in which a path's lock is one byte. The system frees it if the process dies."""
        path = os.path.join(tempfile.gettempdir(), f"retrodict-{os.getuid()}.turns")
        return os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
