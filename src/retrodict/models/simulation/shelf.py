"""The stored runs of one version of the model, with given constants, at given conditions."""

import io
import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from retrodict.core import plain
from retrodict.models.simulation.job import TIMED_OUT, Outcomes, Request
from retrodict.models.simulation.store import Store, as_array, as_blob

MAX_SIBLINGS = 64
TIMED_BLOCKS = 9


class Shelf:
    """Blocks up to `floor` are left unread, as for a fresh fit."""

    def __init__(self, store: Store, digest: str, request: Request, timeout: float | None, floor: int = 0) -> None:
        self.store, self.digest, self.request, self.timeout, self.floor = store, digest, request, timeout, floor
        self.model = plain.fingerprint([digest, request.names, sorted(request.constants.items()), request.outputs])
        self.key = plain.fingerprint([self.model, request.columns])
        plain.pack(request.columns, columns := io.BytesIO())
        store.execute("INSERT OR IGNORE INTO shelves VALUES (NULL, ?, ?, ?)", self.key, self.model, columns.getvalue())
        ((self.id,),) = store.execute("SELECT id FROM shelves WHERE key = ?", self.key)
        self._places: dict[bytes, int] = {}
        """For each row of parameters, its block and its position there, packed into one number."""
        blocks = self._blocks("id, count, worked, parameters, notes, timeout")
        # If nothing ever worked, the cause may lie outside the model, such as a missing licence, so all is tried again.
        for block, count, _, parameters, notes, limit in blocks if any(block[2] for block in blocks) else []:
            # So is a run that ran out of time under another limit.
            late = [int(i) for i, note in json.loads(notes or "{}").items() if note.startswith(TIMED_OUT)]
            self._index(block, as_array(parameters, count, len(request.names)), late if limit != timeout else [])

    def __len__(self) -> int:
        return len(self._places)

    def add(self, rows: np.ndarray, outcomes: Outcomes) -> None:
        finite = np.isfinite(outcomes.values)
        notes = None if finite.all() else json.dumps(outcomes.notes)
        # Even a full store takes a model's first runs, by which it is known again later.
        if self.store.admits(outcomes, len(notes or "")) or not self._places:
            self.store.execute(
                "INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)",
                *(self.id, len(rows), int(finite.any((1, 2)).sum()), outcomes.seconds, self.timeout, notes),
                *(as_blob(rows), as_blob(outcomes.values)),
            )
            self._index(self.store.execute("SELECT last_insert_rowid()")[0][0], rows, [])

    def fetch(self, rows: np.ndarray, horizon: int | None = None) -> tuple[np.ndarray, Outcomes]:
        """Which of the rows are stored, up to block `horizon`, and their outcomes. The others are NaN."""
        places = np.array([self._places.get(key, -1) for key in row_keys(rows)], np.int64)
        blocks, positions = places >> 32, places & 0xFFFFFFFF
        found = (places >= 0) & (horizon is None or blocks <= horizon)
        values, notes, seconds = np.full((len(rows), *self.request.shape), np.nan), dict[int, str](), 0.0
        hits = np.flatnonzero(found)
        hits = hits[np.argsort(blocks[hits], kind="stable")]
        for wanted in np.split(hits, np.flatnonzero(np.diff(blocks[hits])) + 1) if len(hits) else []:
            ((count, each, written, outputs),) = self.store.execute(
                "SELECT count, seconds, notes, outputs FROM runs WHERE id = ?", int(blocks[wanted[0]])
            )
            values[wanted] = as_array(outputs, count, *self.request.shape)[positions[wanted]]
            if stored := json.loads(written or "{}"):
                notes |= {int(i): stored[str(positions[i])] for i in wanted if str(positions[i]) in stored}
            seconds += each * len(wanted) / len(hits)
        return found, Outcomes(values, notes, seconds)

    def first_rows(self, most: int) -> np.ndarray:
        keys = list(itertools.islice(self._places, most))
        return as_array(b"".join(keys), len(keys), len(self.request.names))

    def not_finite(self) -> tuple[np.ndarray, Outcomes]:
        """The rows and outcomes of the runs that gave NaN or infinity anywhere."""
        width, parts = len(self.request.names), []
        for count, parameters, outputs in self._blocks("count, parameters, outputs", "notes IS NOT NULL"):
            parts.append(as_array(parameters, count, width)[~np.isfinite(as_array(outputs, count, -1)).all(1)])
        rows = np.unique(np.concatenate([np.empty((0, width)), *parts]), axis=0)
        rows = rows[[key in self._places for key in row_keys(rows)]] if len(rows) else rows
        return rows, self.fetch(rows)[1]

    def seconds(self) -> float | None:
        """The usual time of a run. It is judged from the first runs, so that it stays the same."""
        times = self._blocks("seconds", "worked > 0", TIMED_BLOCKS)
        return float(np.quantile(times, 0.5, method="lower")) if times else None

    def siblings(self) -> list[Request]:
        """The other conditions at which this model had runs before these were first asked for, oldest first."""
        found = self.store.execute(
            "SELECT columns FROM shelves WHERE model = ? AND id < ? "
            "AND EXISTS (SELECT 1 FROM runs WHERE shelf = shelves.id) ORDER BY id DESC LIMIT ?",
            *(self.model, self.id, MAX_SIBLINGS),
        )
        return [replace(self.request, columns=plain.unpack(io.BytesIO(blob))) for (blob,) in reversed(found)]

    def sibling(self, request: Request) -> "Shelf":
        return Shelf(self.store, self.digest, request, self.timeout, self.floor)

    def _blocks(self, fields: str, condition: str = "1", most: int = -1) -> list[Any]:
        return self.store.execute(
            f"SELECT {fields} FROM runs WHERE shelf = ? AND id > ? AND {condition} ORDER BY id LIMIT ?",
            *(self.id, self.floor, most),
        )

    def _index(self, block: int, rows: np.ndarray, skipped: Sequence[int]) -> None:
        places = dict(zip(row_keys(rows), range(block << 32, (block << 32) + len(rows)), strict=True))
        for key in row_keys(rows[list(skipped)]) if skipped else ():
            del places[key]
        self._places |= places


def row_keys(rows: np.ndarray) -> list[bytes]:
    if not rows.size:
        return [b""] * len(rows)
    return np.ascontiguousarray(rows, "<f8").view(f"V{8 * rows.shape[1]}").ravel().tolist()
