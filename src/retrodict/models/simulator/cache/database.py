"""Opening and copying an SQLite file, also on a network file system with no shared memory maps or no locks."""

import shutil
import sqlite3
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from retrodict.runtime.serialisation import replacing

# A write-ahead log survives a killed process without waiting for the disk at each run, but needs shared memory.
_WITH_LOG = "PRAGMA journal_mode = WAL"
# Held exclusively, a log that is already there is read without shared memory, and so can be folded into the file.
_WITH_JOURNAL = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = TRUNCATE; PRAGMA locking_mode = NORMAL"


def connect(path: Path | None) -> sqlite3.Connection:
    if path is None:
        return _open(":memory:", "")
    uri = path.absolute().as_uri()
    if not _has_locks(path.parent):
        return _open(f"{uri}?vfs=unix-none", _WITH_JOURNAL)
    with suppress(sqlite3.OperationalError):
        # A file is never moved to a log later, since a fit may be using it with a journal.
        return _open(uri, "" if path.exists() and path.stat().st_size else _WITH_LOG)
    return _open(uri, _WITH_JOURNAL)


def copy_database(source: Path, destination: Path) -> None:
    """After a killed fit, the last runs are in a file beside it. The main file comes last, and marks a whole copy."""
    for suffix in ("-wal", "-journal", ""):
        part, copy = Path(f"{source}{suffix}"), Path(f"{destination}{suffix}")
        if part.exists():
            with replacing(copy) as scratch:
                shutil.copyfile(part, scratch)


def _open(uri: str, pragmas: str) -> sqlite3.Connection:
    with ExitStack() as on_failure:
        database = sqlite3.connect(uri, timeout=60, isolation_level=None, check_same_thread=False, uri=True)
        on_failure.callback(database.close)
        # Only reading shows whether the mode works here.
        database.executescript(f"{pragmas}; PRAGMA synchronous = NORMAL; SELECT count(*) FROM sqlite_master")
        on_failure.pop_all()
    return database


def _has_locks(folder: Path) -> bool:
    """SQLite cannot say: it takes ENOLCK for a lock that another process holds, and waits."""
    try:
        import fcntl
    except ImportError:
        return True  # Windows has locks of its own.
    with tempfile.TemporaryFile(dir=folder) as file, suppress(OSError):
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
