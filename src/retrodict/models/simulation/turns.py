"""Runs that overwrite the same file, such as an input deck, take turns. All others stay side by side."""

import errno
import fcntl
import os
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

from retrodict.models.simulation.job import Stopped


class Turns:
    """For the life of a process. Any wait for a turn happens inside `waiting()`."""

    def __init__(self, waiting: Callable[[], AbstractContextManager[None]]) -> None:
        self._waiting, self._runner = waiting, 0
        sys.addaudithook(self._before)

    @contextmanager
    def one_run(self) -> Iterator[None]:
        """The files that the run overwrites are its own until it ends."""
        self._runner = os.getpid()
        try:
            yield
        finally:
            self._runner = 0
            if "_locks" in vars(self):
                fcntl.lockf(self._locks, fcntl.LOCK_UN)

    def _before(self, event: str, details: tuple[Any, ...]) -> None:
        # A child that the run forks must not wait for its own parent.
        if event != "open" or not details[2] & os.O_TRUNC or isinstance(details[0], int) or os.getpid() != self._runner:
            return
        if os.path.exists(details[0]) and not os.path.isfile(details[0]):  # Such as /dev/null.
            return
        try:
            with self._waiting():
                fcntl.lockf(self._locks, fcntl.LOCK_EX, 1, zlib.crc32(os.fsencode(os.path.realpath(details[0]))))
        except OSError as error:
            if error.errno == errno.EDEADLK:
                raise Stopped("it and another run each waited for a file that the other had written") from None
            raise

    @cached_property
    def _locks(self) -> int:
        """An empty file, in which a path's lock is one byte. The system frees it if the process dies."""
        path = os.path.join(tempfile.gettempdir(), f"retrodict-{os.getuid()}.turns")
        return os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
