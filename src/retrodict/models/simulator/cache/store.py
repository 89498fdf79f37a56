"""The run store: an SQLite file in which every finished run is kept at once, also on a network file system."""

import json
import os
import shutil
import sqlite3
import tempfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from retrodict.errors import ProblemError
from retrodict.models.simulator.workers.job import QUICK_SECONDS, SLOW_SECONDS, RunResults
from retrodict.runtime.serialisation import replacing

FILE_NAME = "runs.sqlite"
FORMAT_VERSION = 1
MAX_QUICK_BYTES, MAX_BYTES = 32_000_000, 500_000_000
"""Once the store is this large, runs quicker than QUICK_SECONDS, or else SLOW_SECONDS, are no longer added."""
MIN_RUN_BYTES = 160
"""What a run costs in the index in memory, and so the least that it is charged."""

# A partition is a row of `shelves`, and a block is a row of `runs`.
_SCHEMA = f"""
BEGIN;
-- A version of the model with its constants (`model`), at some conditions. `columns` is a NumPy archive.
CREATE TABLE shelves (id INTEGER PRIMARY KEY, key TEXT UNIQUE, model TEXT, columns BLOB);
-- Runs that finished together. `notes` is JSON on those that failed, and NULL if all gave finite numbers.
-- Blobs are little-endian doubles: (run, parameter) and (run, output, condition).
CREATE TABLE runs (
    id INTEGER PRIMARY KEY, shelf INTEGER, count INTEGER, worked INTEGER, seconds REAL, timeout REAL,
    notes TEXT, parameters BLOB, outputs BLOB
);
CREATE INDEX runs_by_shelf ON runs (shelf);
-- The unknowns from which runs were asked for, so that a later fit can start from them.
CREATE TABLE points (id INTEGER PRIMARY KEY, key TEXT, count INTEGER, unknowns BLOB);
CREATE TABLE facts (key TEXT PRIMARY KEY, value TEXT);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
# A write-ahead log survives a killed process without waiting for the disk at each run, but needs shared memory.
_WITH_LOG = "PRAGMA journal_mode = WAL"
# Held exclusively, a log that is already there is read without shared memory, and so can be folded into the file.
_WITH_JOURNAL = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = TRUNCATE; PRAGMA locking_mode = NORMAL"


class RunStore:
    """Without a folder to write in, the runs are kept in memory. Threads must take turns to use it."""

    def __init__(self, folder: Path | None) -> None:
        self._database: sqlite3.Connection | None = None
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / FILE_NAME if folder and os.access(folder, os.W_OK) else None
        tables = {name for (name,) in self.execute("SELECT name FROM sqlite_master")}
        if tables and not {"shelves", "runs"} <= tables:
            raise ProblemError(f"{self.path} is not a run store. Move it, or choose another --out.")
        ((version,),) = self.execute("PRAGMA user_version")
        if version == 0 and not tables:
            for statement in _SCHEMA.split(";\n"):
                self.execute(statement)
        elif version != FORMAT_VERSION:
            raise ProblemError(
                f"{self.path} is a run store of format {version}, but this release reads format {FORMAT_VERSION}. "
                "Use the release that wrote it, or move it away."
            )
        ((self._num_bytes,),) = self.execute(
            "SELECT total(max(length(outputs), ? * count)) FROM runs WHERE seconds < ?", MIN_RUN_BYTES, SLOW_SECONDS
        )

    def __del__(self) -> None:
        if self._database:
            self._database.close()

    def execute(self, statement: str, *arguments: Any) -> list[Any]:
        try:
            self._database = self._database or _connect(self.path)
            with closing(self._database.execute(statement, arguments)) as cursor:
                return cursor.fetchall()
        except sqlite3.OperationalError as error:
            remedy = "Close whatever else has it open" if "locked" in str(error) else "Free some disk space"
            raise OSError(
                f"Cannot write the run store {self.path}: {error}. {remedy} or choose another output folder; the runs "
                "stored so far are safe."
            ) from None
        except sqlite3.DatabaseError as error:
            raise ProblemError(
                f"The run store {self.path} is damaged ({error}). Move it away to start afresh."
            ) from None

    def close(self) -> None:
        """A file is opened again when it is next needed. A store in memory stays as it is."""
        if self.path and self._database:
            self._database.close()
            self._database = None

    def fact(self, key: str) -> Any:
        found = self.execute("SELECT value FROM facts WHERE key = ?", key)
        return json.loads(found[0][0]) if found else None

    def setdefault_fact(self, key: str, value: Any) -> Any:
        """Record a fact unless there is one already, and return the one that holds."""
        self.execute("INSERT OR IGNORE INTO facts VALUES (?, ?)", key, json.dumps(value))
        return self.fact(key)

    def set_fact(self, key: str, value: Any) -> None:
        self.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", key, json.dumps(value))

    def last_block(self) -> int:
        return self.execute("SELECT ifnull(max(id), 0) FROM runs")[0][0]

    def snapshot_id(self, fit: str, *, fresh: bool) -> int:
        """The last block from before this fit was first started. What a fit builds on must not grow as it runs."""
        if fresh:
            self.execute("DELETE FROM facts WHERE key = ?", f"horizon {fit}")
        last = 0 if fresh else self.last_block()
        return self.setdefault_fact(f"horizon {fit}", last) if fit else last

    def add_points(self, unknowns: np.ndarray) -> None:
        self.execute("INSERT INTO points VALUES (NULL, NULL, ?, ?)", len(unknowns), as_blob(unknowns))

    def points(self, width: int) -> np.ndarray:
        """Of any version of the model. They only say where to look for runs."""
        blocks = self.execute("SELECT count, unknowns FROM points WHERE length(unknowns) = 8 * count * ?", width)
        return np.concatenate([np.empty((0, width)), *(as_array(blob, count, width) for count, blob in blocks)])

    def admits(self, results: RunResults, extra_bytes: int) -> bool:
        if results.seconds >= SLOW_SECONDS:
            return True
        total = self._num_bytes + max(results.values.nbytes + extra_bytes, MIN_RUN_BYTES * len(results.values))
        if fits := total <= (MAX_QUICK_BYTES if results.seconds < QUICK_SECONDS else MAX_BYTES):
            self._num_bytes = total
        return fits


def as_blob(array: np.ndarray) -> bytes:
    return array.astype("<f8", copy=False).tobytes()


def as_array(blob: bytes, *shape: int) -> np.ndarray:
    return np.frombuffer(blob, "<f8").reshape(shape)


def _connect(path: Path | None) -> sqlite3.Connection:
    """A network file system may have no shared memory maps, or no locks."""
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
