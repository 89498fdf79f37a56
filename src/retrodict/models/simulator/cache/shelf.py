"""The stored runs of one version of the model, with given constants, at given conditions."""

import copy
import io
import itertools
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from retrodict.models.simulator.cache.store import Store, as_array, as_blob
from retrodict.models.simulator.sequence import first_matches, is_same
from retrodict.models.simulator.workers.job import Outcomes, Request
from retrodict.models.simulator.workers.repeats import KnownRun
from retrodict.numerics.points import spread_out
from retrodict.runtime.serialisation import fingerprint, pack, unpack

MAX_DONORS = 64
TIMED_BLOCKS = 9
MAX_SAMPLED = 2000


class Shelf:
    """Of earlier fits it serves only the runs that worked, since a failure's cause may have gone.

    A run has worked if it gave a number wherever `needed` (output, condition) asks for one.
    """

    def __init__(self, store: Store, digest: str, request: Request, needed: np.ndarray, *, fresh: bool = False) -> None:
        self.store, self.digest, self.request, self.needed = store, digest, request, needed
        self.model = fingerprint([digest, request.names, sorted(request.constants.items()), request.outputs])
        self.key = fingerprint([self.model, request.columns])
        pack(request.columns, columns := io.BytesIO())
        store.execute("INSERT OR IGNORE INTO shelves VALUES (NULL, ?, ?, ?)", self.key, self.model, columns.getvalue())
        ((self.id,),) = store.execute("SELECT id FROM shelves WHERE key = ?", self.key)
        self._last_old = store.last_block()
        self.reused: set[int] = set()
        """The places of the earlier runs that were served."""
        if fresh:
            store.record(f"fresh {self.key}", self._last_old)
        self._read(self._last_old if fresh else store.settle(f"retired {self.key}", 0))

    def _read(self, floor: int) -> None:
        """Blocks up to `floor` are left unread."""
        self.floor = floor
        self._places: dict[bytes, int] = {}
        """For each row of parameters, its block and its position there, packed into one number."""
        self._failed: set[bytes] = set()
        fields = "id, count, parameters, CASE WHEN notes IS NOT NULL THEN outputs END"
        for block, count, parameters, outputs in self._blocks(fields, "worked > 0"):
            failed = self.failed(as_array(outputs, count, *self.request.shape)) if outputs else np.zeros(count, bool)
            keys = row_keys(as_array(parameters, count, len(self.request.names)))
            self._places |= itertools.compress(zip(keys, itertools.count(block << 32)), ~failed)

    def __len__(self) -> int:
        """How many runs have worked."""
        return len(self._places) - len(self._failed)

    def failed(self, outputs: np.ndarray) -> np.ndarray:
        """(run,), from (run, output, condition)."""
        return ~(np.isfinite(outputs) | ~self.needed).all((1, 2))

    def add(self, rows: np.ndarray, outcomes: Outcomes) -> None:
        finite = np.isfinite(outcomes.values)
        notes = None if finite.all() else json.dumps(outcomes.notes)
        # Even a full store takes a model's first runs, by which it is known again later.
        if self.store.admits(outcomes, len(notes or "")) or not self:
            self.store.execute(
                "INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, NULL, ?, ?, ?)",
                *(self.id, len(rows), int(finite.any((1, 2)).sum()), outcomes.seconds, notes),
                *(as_blob(rows), as_blob(outcomes.values)),
            )
            block, keys = self.store.execute("SELECT last_insert_rowid()")[0][0], row_keys(rows)
            self._places |= zip(keys, itertools.count(block << 32))
            self._failed.difference_update(keys)
            self._failed.update(itertools.compress(keys, self.failed(outcomes.values)) if notes else ())

    def fetch(self, rows: np.ndarray, horizon: int | None = None) -> tuple[np.ndarray, Outcomes]:
        """Which of the rows are stored, up to block `horizon`, and their outcomes. The others are NaN."""
        places = np.array([self._places.get(key, -1) for key in row_keys(rows)], np.int64)
        found = (places >= 0) & (horizon is None or places >> 32 <= horizon)
        self.reused.update(places[found & (places >> 32 <= self._last_old)].tolist())
        return found, self._outcomes(np.where(found, places, -1))

    def _outcomes(self, places: np.ndarray) -> Outcomes:
        blocks, positions = places >> 32, places & 0xFFFFFFFF
        values, notes, seconds = np.full((len(places), *self.request.shape), np.nan), dict[int, str](), 0.0
        hits = np.flatnonzero(places >= 0)
        hits = hits[np.argsort(blocks[hits], kind="stable")]
        for wanted in np.split(hits, np.flatnonzero(np.diff(blocks[hits])) + 1) if len(hits) else []:
            ((count, each, written, outputs),) = self.store.execute(
                "SELECT count, seconds, notes, outputs FROM runs WHERE id = ?", int(blocks[wanted[0]])
            )
            values[wanted] = as_array(outputs, count, *self.request.shape)[positions[wanted]]
            if stored := json.loads(written or "{}"):
                notes |= {int(i): stored[str(positions[i])] for i in wanted if str(positions[i]) in stored}
            seconds += each * len(wanted) / len(hits)
        return Outcomes(values, notes, seconds)

    def samples(self, count: int) -> list[KnownRun]:
        """Runs that worked: one amid the later runs, and so in the posterior; the first; the last; then far ones."""
        keys = [key for key in self._places if key not in self._failed]
        if not keys:
            return []
        keys = [*keys[: -1 : len(keys) // MAX_SAMPLED + 1], keys[-1]]
        rows = as_array(b"".join(keys), len(keys), len(self.request.names))
        ranks = rows.argsort(0).argsort(0)
        central = int(np.abs(ranks - np.median(ranks[len(keys) // 2 :], axis=0)).sum(1).argmin())
        chosen = spread_out(ranks.astype(float), list(dict.fromkeys([central, 0, len(keys) - 1]))[:count], count)
        outputs = self._outcomes(np.array([self._places[keys[index]] for index in chosen])).values
        return [KnownRun(self.request, row, each) for row, each in zip(rows[chosen], outputs, strict=True)]

    def failures_since(self, block: int) -> Iterator[tuple[np.ndarray, Outcomes]]:
        """The rows and outcomes of stored runs that failed, and have not been made again."""
        for first, count, parameters in self._blocks("id, count, parameters", f"notes IS NOT NULL AND id > {block}"):
            rows = as_array(parameters, count, len(self.request.names))
            if (lost := np.flatnonzero([key not in self._places for key in row_keys(rows)])).size:
                yield rows[lost], self._outcomes((first << 32) + lost)

    def forget_failures(self) -> None:
        for key in self._failed:
            del self._places[key]
        self._failed = set()

    def retire(self) -> None:
        """Never serve these runs again: at first only those from before the last fresh fit."""
        since_fresh = self.store.fact(f"fresh {self.key}") or 0
        floor = since_fresh if since_fresh > self.floor else self._last_old
        self.store.record(f"retired {self.key}", floor)
        self._read(floor)

    def seconds(self) -> float | None:
        """The usual time of a run. It is judged from the first runs, so that it stays the same."""
        times = self._blocks("seconds", "worked > 0", TIMED_BLOCKS)
        return float(np.quantile(times, 0.5, method="lower")) if times else None

    def donors(self, *, of_format_1: bool) -> Iterator[tuple["Shelf", np.ndarray]]:
        """Shelves whose conditions include ours, newest first, and where ours lie among them.

        Format 1 filed a callable's runs under a digest of its bytecode, so they are known only by what they give.
        """
        found = self.store.execute(
            "SELECT id, key, columns, (SELECT length(outputs) / count FROM runs WHERE shelf = shelves.id) "
            "FROM shelves WHERE id != ? AND (model = ? OR (? AND NOT EXISTS "
            "(SELECT 1 FROM facts WHERE key IN ('retired ' || shelves.key, 'fresh ' || shelves.key)))) "
            "AND EXISTS (SELECT 1 FROM runs WHERE shelf = shelves.id AND length(parameters) = count * ?) "
            "ORDER BY id DESC LIMIT ?",
            *(self.id, self.model, of_format_1, 8 * len(self.request.names), MAX_DONORS),
        )
        for number, key, blob, size in found:
            donor, ours, theirs = copy.copy(self), self.request.columns, unpack(io.BytesIO(blob))
            kinds = [{name: x.dtype.kind for name, x in columns.items()} for columns in (ours, theirs)]
            if kinds[0] == kinds[1] and (index := first_matches(theirs, ours)).min() >= 0:
                donor.id, donor.request = number, replace(self.request, columns=theirs)
                donor.needed = np.zeros(donor.request.shape, bool)
                donor.needed[:, index] = self.needed
                if size == 8 * donor.needed.size:
                    donor._read(self.store.fact(f"retired {key}") or 0)
                    yield donor, np.arange(len(index)) if is_same(ours, theirs) else index

    def copy_from(self, donor: "Shelf", index: np.ndarray) -> None:
        for count, seconds, parameters, outputs in donor._blocks("count, seconds, parameters, outputs", "worked > 0"):
            values = as_array(outputs, count, *donor.request.shape)[..., index]
            self.add(as_array(parameters, count, len(self.request.names)), Outcomes(values, {}, seconds))
        self._last_old = self.store.last_block()
        self.forget_failures()

    def _blocks(self, fields: str, condition: str = "1", most: int = -1) -> list[Any]:
        return self.store.execute(
            f"SELECT {fields} FROM runs WHERE shelf = ? AND id > ? AND {condition} ORDER BY id LIMIT ?",
            *(self.id, self.floor, most),
        )


def row_keys(rows: np.ndarray) -> list[bytes]:
    if not rows.size:
        return [b""] * len(rows)
    return np.ascontiguousarray(rows, "<f8").view(f"V{8 * rows.shape[1]}").ravel().tolist()
