"""One fit at a time in an output folder."""

import errno
import os
import re
import shutil
import socket
import threading
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from retrodict.errors import ProblemError

LOCK_FILE = ".lock"
HEARTBEAT_SECONDS, STALE_SECONDS = 5.0, 60.0
_LEASE = re.compile(r"\.lease-(?P<host>[0-9a-f]{8})-(?P<pid>\d+)-[0-9a-f]{32}")


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold the folder against other fits, until the block or the process ends, however it ends."""
    is_new = not os.path.lexists(folder)
    with ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # Opened to append, since a file of this name may be another program's.
            if not _lock(held.enter_context((folder / LOCK_FILE).open("ab")), held):
                held.enter_context(_lease(folder))
        except BlockingIOError:
            raise ProblemError(f"Another fit is using {folder}. Wait for it, or give this one its own --out.") from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise ProblemError(
                f"Cannot write to the folder {folder}: {error.strerror}. Choose another --out."
            ) from None
        try:
            yield
        except ProblemError:
            if is_new and all(name == LOCK_FILE or _LEASE.fullmatch(name) for name in os.listdir(folder)):
                held.close()
                shutil.rmtree(folder, ignore_errors=True)
            raise


def _lock(file: BinaryIO, held: ExitStack) -> bool:
    """False where there is no `flock`, as on Windows and some network file systems."""
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):  # SMB gives the second.
        raise BlockingIOError from None
    except (ImportError, OSError):
        return False
    held.callback(fcntl.flock, file, fcntl.LOCK_UN)  # Closing would not free it from a child forked meanwhile.
    return True


@contextmanager
def _lease(folder: Path) -> Iterator[None]:
    """A file that names this process and is touched regularly. Of two made at once, each sees the other."""
    host = f"{zlib.crc32(socket.gethostname().encode()):08x}"
    own, ended = folder / f".lease-{host}-{os.getpid()}-{uuid.uuid4().hex}", threading.Event()

    def renew() -> None:
        while not ended.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(own)

    own.touch()
    try:
        now = own.stat().st_mtime  # By the file server's clock.
        for other in folder.iterdir():
            if other != own and (holder := _LEASE.fullmatch(other.name)):
                with suppress(FileNotFoundError):
                    renewed = other.stat().st_mtime
                    if holder["host"] != host and now - renewed < STALE_SECONDS:
                        raise ProblemError(
                            f"A fit on another machine is using {folder}. Wait for it, or give this one its own --out. "
                            "If it was killed, the folder is free a minute later."
                        )
                    if holder["host"] == host and _has_run_since(int(holder["pid"]), now - renewed):
                        raise BlockingIOError
                other.unlink(missing_ok=True)
        threading.Thread(target=renew, daemon=True).start()
        yield
    finally:
        ended.set()
        own.unlink(missing_ok=True)


def _has_run_since(pid: int, seconds: float) -> bool:
    """A process that began later has only been given the same number."""
    import psutil

    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        age = time.time() - process.create_time()
        return process.status() != psutil.STATUS_ZOMBIE and age > seconds - HEARTBEAT_SECONDS
    return False
