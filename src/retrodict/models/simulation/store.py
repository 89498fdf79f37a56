"""The run store: an SQLite file in which every finished run is kept at once."""

import json
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from retrodict.core import plain
from retrodict.errors import ProblemError
from retrodict.models.simulation.job import Outcomes, Request

FILE_NAME = "runs.sqlite"
FORMAT_VERSION = 1
SLOW_SECONDS = 0.02
"""A run that takes longer is always kept, and makes its function count as slow."""
MAX_QUICK_RUNS = 200_000
MAX_QUICK_BYTES = 100_000_000
"""Past either limit, quick runs are made again when they are needed, instead of filling the disk."""

_SCHEMA = f"""
BEGIN;
-- A version of the model with its constants (`model`), at some conditions. `columns` is JSON.
CREATE TABLE shelves (id INTEGER PRIMARY KEY, key TEXT UNIQUE, model TEXT, columns TEXT);
-- Runs that finished together. Blobs are little-endian doubles: (run, parameter) and (run, output, condition).
CREATE TABLE runs (
    id INTEGER PRIMARY KEY AUTOINCREMENT, shelf INTEGER, count INTEGER, seconds REAL, timeout REAL,
    failures TEXT, parameters BLOB, outputs BLOB
);
CREATE INDEX runs_by_shelf ON runs (shelf);
-- The unknowns from which runs were asked for, so that a later fit can start from them.
CREATE TABLE points (id INTEGER PRIMARY KEY, key TEXT, count INTEGER, unknowns BLOB);
CREATE TABLE facts (key TEXT PRIMARY KEY, value TEXT);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class Store:
    """Without a folder the runs are kept in memory. Callers take turns: it is not to be shared by threads at once."""

    def __init__(self, folder: Path | None) -> None:
        self.path = folder / FILE_NAME if folder else None
        self._database: sqlite3.Connection | None = None
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        self._prepare()

    def __del__(self) -> None:
        if self._database:
            self._database.close()

    def _connect(self) -> sqlite3.Connection:
        if self._database is None:
            self._database = sqlite3.connect(self.path or ":memory:", 60, isolation_level=None, check_same_thread=False)
            # A write-ahead log survives a killed process without waiting for the disk at each run.
            self._database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
        return self._database

    def _prepare(self) -> None:
        ((version,),) = self.execute("PRAGMA user_version")
        if version == 0 and not self.execute("SELECT 1 FROM sqlite_master"):
            for statement in _SCHEMA.split(";\n"):
                self.execute(statement)
        elif version != FORMAT_VERSION:
            raise ProblemError(
                f"{self.path} is a run store of format {version}, but this release reads format {FORMAT_VERSION}. "
                "Use the release that wrote it, or move it away."
            )
        ((self.num_quick, self.quick_bytes),) = self.execute(
            "SELECT total(count), total(length(outputs) + ifnull(length(failures), 0)) FROM runs WHERE seconds < ?",
            SLOW_SECONDS,
        )

    def execute(self, statement: str, *arguments: Any) -> list[Any]:
        try:
            with closing(self._connect().execute(statement, arguments)) as cursor:
                return cursor.fetchall()
        except sqlite3.OperationalError as error:
            raise OSError(
                f"Cannot write the run store {self.path}: {error}. Free some disk space or choose another output "
                "folder; the runs stored so far are safe."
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

    def settle(self, key: str, value: Any) -> Any:
        """Record a fact unless there is one already, and return the one that holds."""
        self.execute("INSERT OR IGNORE INTO facts VALUES (?, ?)", key, json.dumps(value))
        return self.fact(key)

    def horizon(self, fit: str) -> int:
        """The last block of runs from before this fit was first started. What a fit builds on must not grow as it runs."""
        ((last,),) = self.execute("SELECT ifnull(max(id), 0) FROM runs")
        return self.settle(f"horizon {fit}", last) if fit else last

    def add_points(self, key: str, unknowns: np.ndarray) -> None:
        self.execute("INSERT INTO points VALUES (NULL, ?, ?, ?)", key, len(unknowns), _blob(unknowns))

    def points(self, key: str, width: int) -> np.ndarray:
        blocks = self.execute("SELECT count, unknowns FROM points WHERE key = ? ORDER BY id", key)
        return np.concatenate([np.empty((0, width)), *(_array(blob, count, width) for count, blob in blocks)])

    def admits(self, outcomes: Outcomes, num_bytes: int) -> bool:
        if outcomes.seconds >= SLOW_SECONDS:
            return True
        if self.num_quick >= MAX_QUICK_RUNS or self.quick_bytes + num_bytes > MAX_QUICK_BYTES:
            return False
        self.num_quick, self.quick_bytes = self.num_quick + len(outcomes.values), self.quick_bytes + num_bytes
        return True


class Shelf:
    """The stored runs of one version of the model, with given constants, at given conditions."""

    def __init__(self, store: Store, code_digest: str, request: Request, timeout: float | None) -> None:
        self.store, self.request, self.timeout = store, request, timeout
        self.model = plain.fingerprint([code_digest, request.names, sorted(request.constants.items()), request.outputs])
        columns = json.dumps({name: request.columns[name].tolist() for name in sorted(request.columns)})
        self.key = plain.fingerprint([self.model, columns])
        store.execute("INSERT OR IGNORE INTO shelves VALUES (NULL, ?, ?, ?)", self.key, self.model, columns)
        ((self.id,),) = store.execute("SELECT id FROM shelves WHERE key = ?", self.key)
        self._places: dict[bytes, int] = {}
        """For each row of parameters, its block and its position there, packed into one number."""
        for block, count, parameters, failures, limit in store.execute(
            "SELECT id, count, parameters, failures, timeout FROM runs WHERE shelf = ? ORDER BY id", self.id
        ):
            # What ran out of time under another limit gets another chance.
            retried = [
                int(i) for i, note in json.loads(failures or "{}").items() if limit != timeout and "timeout" in note
            ]
            self._index(block, _array(parameters, count, len(request.names)), retried)

    def __len__(self) -> int:
        return len(self._places)

    def add(self, rows: np.ndarray, outcomes: Outcomes) -> None:
        failures = json.dumps(outcomes.notes) if outcomes.notes else None
        if self.store.admits(outcomes, outcomes.values.nbytes + len(failures or "")):
            self.store.execute(
                "INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)",
                *(self.id, len(rows), outcomes.seconds, self.timeout, failures, _blob(rows), _blob(outcomes.values)),
            )
            self._index(self.store.execute("SELECT last_insert_rowid()")[0][0], rows, [])

    def fetch(self, rows: np.ndarray, horizon: int | None = None) -> tuple[np.ndarray, Outcomes]:
        """Which of the rows are stored, up to block `horizon`, and their outcomes. The others are NaN."""
        places = np.array([self._places.get(key, -1) for key in row_keys(rows)], np.int64)
        blocks, positions = places >> 32, places & 0xFFFFFFFF
        found = (places >= 0) & (horizon is None or blocks <= horizon)
        values, notes, seconds = np.full((len(rows), *self.request.shape), np.nan), {}, 0.0
        hits = np.flatnonzero(found)
        hits = hits[np.argsort(blocks[hits], kind="stable")]
        for wanted in np.split(hits, np.flatnonzero(np.diff(blocks[hits])) + 1) if len(hits) else []:
            ((count, each, failures, outputs),) = self.store.execute(
                "SELECT count, seconds, failures, outputs FROM runs WHERE id = ?", int(blocks[wanted[0]])
            )
            values[wanted] = _array(outputs, count, *self.request.shape)[positions[wanted]]
            stored = json.loads(failures or "{}")
            notes |= {int(i): stored[str(positions[i])] for i in wanted if stored and str(positions[i]) in stored}
            seconds += each * len(wanted) / len(hits)
        return found, Outcomes(values, notes, seconds)

    def rows(self) -> np.ndarray:
        return _array(b"".join(self._places), len(self), len(self.request.names))

    def failures(self) -> tuple[np.ndarray, Outcomes]:
        """The rows and outcomes of the runs that have a note."""
        width = len(self.request.names)
        parts = [
            _array(parameters, count, width)[[int(index) for index in json.loads(failures)]]
            for count, parameters, failures in self.store.execute(
                "SELECT count, parameters, failures FROM runs WHERE shelf = ? AND failures IS NOT NULL", self.id
            )
        ]
        rows = np.unique(np.concatenate([np.empty((0, width)), *parts]), axis=0)
        found, outcomes = self.fetch(rows)
        return (rows, outcomes) if found.all() else (rows[found], self.fetch(rows[found])[1])

    def clear(self) -> None:
        self.store.execute("DELETE FROM runs WHERE shelf = ?", self.id)
        self._places.clear()

    def siblings(self) -> list[dict[str, np.ndarray]]:
        """The other conditions at which this model has runs, oldest first."""
        found = self.store.execute(
            "SELECT columns FROM shelves WHERE model = ? AND id < ? AND id IN (SELECT shelf FROM runs) ORDER BY id",
            *(self.model, self.id),
        )
        return [{name: np.array(cells) for name, cells in json.loads(text).items()} for (text,) in found]

    def _index(self, block: int, rows: np.ndarray, skipped: Sequence[int]) -> None:
        places = dict(zip(row_keys(rows), range(block << 32, (block << 32) + len(rows)), strict=True))
        for key in row_keys(rows[list(skipped)]):
            places.pop(key, None)
        self._places |= places


def row_keys(rows: np.ndarray) -> list[bytes]:
    if not rows.size:
        return [b""] * len(rows)
    return np.ascontiguousarray(rows, "<f8").view(f"V{8 * rows.shape[1]}").ravel().tolist()


def _blob(array: np.ndarray) -> bytes:
    return array.astype("<f8", copy=False).tobytes()


def _array(blob: bytes, *shape: int) -> np.ndarray:
    return np.frombuffer(blob, "<f8").reshape(shape)
