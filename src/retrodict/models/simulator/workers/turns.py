"""Runs that would overwrite each other's files take turns, even those of different fits. All others stay side by side.

A file that Python overwrites, wherever it lies, is locked as it is opened. What a program or a compiled library writes
cannot be seen in time, so there the whole working folder is locked, while a run is watched or once that proves needed.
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

from retrodict.models.simulator.workers.footprint import EVENTS, SPAWNS, Watch
from retrodict.models.simulator.workers.job import Caution, Footprint, Stopped


class Turns:
    """For the life of a process. Waiting for a turn and listing files happen inside `untimed()`."""

    def __init__(self, untimed: Callable[[], AbstractContextManager[None]]) -> None:
        self._untimed, self._folder = untimed, os.getcwd()
        self._runner, self._holds_locks = 0, False
        self._watch: Watch | None = None
        sys.addaudithook(self._before)

    def begin(self, caution: Caution) -> None:
        self._watch = Watch() if caution in (Caution.WATCH, Caution.WATCH_PROGRAMS) else None
        if caution in (Caution.WATCH, Caution.LOCK):
            with self._untimed():
                self._take_folder()
        self._runner = os.getpid()

    def end(self) -> Footprint | None:
        """Frees what the run held, and gives its footprint if it was watched."""
        self._runner, footprint = 0, None
        if self._watch and self._watch.roots:
            with self._untimed():
                footprint = self._watch.footprint()
        if self._holds_locks:
            self._holds_locks = False
            fcntl.lockf(self._locks, fcntl.LOCK_UN)
        return footprint

    def _before(self, event: str, details: tuple[Any, ...]) -> None:
        # A child that the run forks must not wait for its own parent.
        if event not in EVENTS or os.getpid() != self._runner:
            return
        if self._watch and event in SPAWNS:
            with self._untimed():
                self._take_folder()
                self._watch.notice(event, details)
            return
        is_overwrite = event == "open" and details[2] & os.O_TRUNC and not isinstance(details[0], int)
        if is_overwrite and (os.path.isfile(details[0]) or not os.path.exists(details[0])):  # Unlike /dev/null.
            with self._untimed():
                self._lock(details[0])
        if self._watch:
            self._watch.notice(event, details)

    def _take_folder(self) -> None:
        self._lock(self._folder)
        if self._watch:
            self._watch.add(self._folder)

    def _lock(self, path: Any) -> None:
        try:
            fcntl.lockf(self._locks, fcntl.LOCK_EX, 1, zlib.crc32(os.fsencode(os.path.realpath(path))))
            self._holds_locks = True
        except OSError as error:
            if error.errno == errno.EDEADLK:
                raise Stopped("it and another run each waited for a file that the other had written") from None
            if self._watch:  # There are no locks here, so no file is guarded.
                self._watch.can_guard = False

    @cached_property
    def _locks(self) -> int:
        """An empty file, in which a path's lock is one byte. The system frees it if the process dies."""
        path = os.path.join(tempfile.gettempdir(), f"retrodict-{os.getuid()}.turns")
        return os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
