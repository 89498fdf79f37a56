"""A partition of the run cache: the runs of one version of the model, with given constants, at given conditions."""

import copy
import io
import itertools
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from retrodict.models.simulator.arguments import RunGroup
from retrodict.models.simulator.cache.failures import FailureLog
from retrodict.models.simulator.cache.store import RunStore, as_array, as_blob
from retrodict.models.simulator.sequence import first_matches, is_same
from retrodict.models.simulator.workers.job import RunResults
from retrodict.models.simulator.workers.repeats import ReferenceRun
from retrodict.numerics.points import spread_out
from retrodict.numerics.rows import members
from retrodict.runtime.serialisation import fingerprint, pack, unpack

MAX_DONORS, MAX_SAMPLED = 64, 2000
"""The partitions searched for a donor, and the runs for samples, so that a large store stays quick."""
TIMED_BLOCKS = 9
"""The time of a run is judged from the first blocks, so that it stays the same."""


class Partition:
    """Of earlier fits it serves only the runs that worked, since a failure's cause may have gone."""

    def __init__(self, store: RunStore, digest: str, group: RunGroup, *, fresh: bool = False) -> None:
        self.store, self.group, spec = store, group, group.spec
        self.model = fingerprint([digest, spec.names, sorted(spec.constants.items()), spec.outputs])
        self.key = fingerprint([self.model, spec.columns])
        columns = io.BytesIO()
        pack(spec.columns, columns)
        store.execute("INSERT OR IGNORE INTO shelves VALUES (NULL, ?, ?, ?)", self.key, self.model, columns.getvalue())
        ((self.id,),) = store.execute("SELECT id FROM shelves WHERE key = ?", self.key)
        self._last_old = store.last_block()
        self.reused: set[int] = set()
        """The places of the earlier runs that were served."""
        if fresh:
            store.set_fact(f"fresh {self.key}", self._last_old)
        self._read(self._last_old if fresh else store.setdefault_fact(f"retired {self.key}", 0))

    def _read(self, floor: int) -> None:
        """Blocks up to `floor` are left unread."""
        self.floor = floor
        self._places: dict[bytes, int] = {}
        """For each row of parameters that has worked, its block and its position there, packed into one number."""
        self.forget_failures()
        fields = "id, count, parameters, CASE WHEN notes IS NOT NULL THEN outputs END"
        for block, count, parameters, outputs in self._blocks(fields, "worked > 0"):
            failed = self.group.failed(self._outputs(outputs)) if outputs else np.zeros(count, bool)
            self._index(block, self._rows(parameters, count), failed)

    def _index(self, block: int, rows: np.ndarray, failed: np.ndarray) -> None:
        self._places |= itertools.compress(zip(row_keys(rows), itertools.count(block << 32)), ~failed)

    def __len__(self) -> int:
        """How many runs have worked."""
        return len(self._places)

    def add(self, rows: np.ndarray, results: RunResults) -> None:
        finite, failed = np.isfinite(results.values), self.group.failed(results.values)
        notes = None if finite.all() else json.dumps(results.notes)
        self.failures.record(rows, results, failed)
        # Even a full store takes a model's first runs, by which it is known again later.
        if self.store.admits(results, len(notes or "")) or not self:
            self.store.execute(
                "INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, NULL, ?, ?, ?)",
                *(self.id, len(rows), int(finite.any((1, 2)).sum()), results.seconds, notes),
                *(as_blob(rows), as_blob(results.values)),
            )
            self._index(self.store.execute("SELECT last_insert_rowid()")[0][0], rows, failed)
            self._failed.update(row_keys(rows[failed]))

    def fetch(self, rows: np.ndarray, snapshot_id: int | None = None) -> tuple[np.ndarray, np.ndarray, float]:
        """Which of the rows are known, up to block `snapshot_id`; their outputs, or else NaN; and what they took."""
        keys = row_keys(rows)
        places = np.array([self._places.get(key, -1) for key in keys], np.int64)
        if snapshot_id is not None:
            places[places >> 32 > snapshot_id] = -1
        found = places >= 0
        self.reused.update(places[found & (places >> 32 <= self._last_old)].tolist())
        if self._failed and snapshot_id is None:
            found |= np.array([key in self._failed for key in keys], bool)
        return found, *self._load(places)

    def _load(self, places: np.ndarray) -> tuple[np.ndarray, float]:
        blocks, positions = places >> 32, places & 0xFFFFFFFF
        values, seconds = np.full((len(places), *self.group.spec.shape), np.nan), 0.0
        hits = np.flatnonzero(places >= 0)
        for block, own in members(blocks[hits]).items():
            ((each, outputs),) = self.store.execute("SELECT seconds, outputs FROM runs WHERE id = ?", block)
            values[hits[own]] = self._outputs(outputs)[positions[hits[own]]]
            seconds += each * len(own)
        return values, seconds

    def samples(self, count: int) -> list[ReferenceRun]:
        """Runs that worked: one amid the later runs, and so in the posterior; the first; the last; then far ones."""
        if not (keys := list(self._places)):
            return []
        keys = [*keys[: -1 : len(keys) // MAX_SAMPLED + 1], keys[-1]]
        rows = self._rows(b"".join(keys), len(keys))
        ranks = rows.argsort(0).argsort(0)
        central = int(np.abs(ranks - np.median(ranks[len(keys) // 2 :], axis=0)).sum(1).argmin())
        chosen = spread_out(ranks.astype(float), list(dict.fromkeys([central, 0, len(keys) - 1]))[:count], count)
        outputs, _ = self._load(np.array([self._places[keys[index]] for index in chosen]))
        return [ReferenceRun(self.group.spec, row, each) for row, each in zip(rows[chosen], outputs, strict=True)]

    def recall_failures(self, snapshot_id: int) -> None:
        """Log those since that block, from before an interruption. They are still made again if asked for."""
        blocks = self._blocks("count, seconds, notes, parameters, outputs", f"notes IS NOT NULL AND id > {snapshot_id}")
        for count, seconds, notes, parameters, outputs in blocks:
            rows, notes = self._rows(parameters, count), {int(at): note for at, note in json.loads(notes).items()}
            failed = np.array([key not in self._places for key in row_keys(rows)])
            self.failures.record(rows, RunResults(self._outputs(outputs), notes, seconds), failed)

    def forget_failures(self) -> None:
        self.failures, self._failed = FailureLog(self.group), set[bytes]()

    def retire(self) -> None:
        """Never serve these runs again: at first only those from before the last fresh fit."""
        since_fresh = self.store.fact(f"fresh {self.key}") or 0
        floor = since_fresh if since_fresh > self.floor else self._last_old
        self.store.set_fact(f"retired {self.key}", floor)
        self._read(floor)

    def seconds(self) -> float:
        """The median time of a run, or 0 if none has worked."""
        times = self._blocks("seconds", "worked > 0", TIMED_BLOCKS)
        return float(np.quantile(times, 0.5, method="lower")) if times else 0.0

    def donors(self, *, of_format_1: bool) -> Iterator[tuple["Partition", np.ndarray]]:
        """Partitions whose conditions include ours, newest first, and where ours lie among them.

        Format 1 filed a callable's runs under a digest of its bytecode, so they are known only by what they give.
        """
        spec = self.group.spec
        found = self.store.execute(
            "SELECT id, key, columns, (SELECT length(outputs) / count FROM runs WHERE shelf = shelves.id) "
            "FROM shelves WHERE id != ? AND (model = ? OR (? AND NOT EXISTS "
            "(SELECT 1 FROM facts WHERE key IN ('retired ' || shelves.key, 'fresh ' || shelves.key)))) "
            "AND EXISTS (SELECT 1 FROM runs WHERE shelf = shelves.id AND length(parameters) = count * ?) "
            "ORDER BY id DESC LIMIT ?",
            *(self.id, self.model, of_format_1, 8 * len(spec.names), MAX_DONORS),
        )
        for number, key, blob, size in found:
            ours, theirs = spec.columns, replace(spec, columns=unpack(io.BytesIO(blob)))
            kinds = [{name: x.dtype.kind for name, x in columns.items()} for columns in (ours, theirs.columns)]
            if kinds[0] != kinds[1] or size != 8 * np.prod(theirs.shape):
                continue
            if (index := first_matches(theirs.columns, ours)).min() >= 0:
                donor, needed = copy.copy(self), np.zeros(theirs.shape, bool)
                needed[:, index] = self.group.needed
                donor.id, donor.group = number, replace(self.group, spec=theirs, needed=needed)
                donor._read(self.store.fact(f"retired {key}") or 0)
                yield donor, np.arange(len(index)) if is_same(ours, theirs.columns) else index

    def copy_from(self, donor: "Partition", index: np.ndarray) -> None:
        for count, seconds, parameters, outputs in donor._blocks("count, seconds, parameters, outputs", "worked > 0"):
            self.add(self._rows(parameters, count), RunResults(donor._outputs(outputs)[..., index], {}, seconds))
        self._last_old = self.store.last_block()
        self.forget_failures()

    def _blocks(self, fields: str, condition: str, most: int = -1) -> list[Any]:
        return self.store.execute(
            f"SELECT {fields} FROM runs WHERE shelf = ? AND id > ? AND {condition} ORDER BY id LIMIT ?",
            *(self.id, self.floor, most),
        )

    def _rows(self, blob: bytes, count: int) -> np.ndarray:
        return as_array(blob, count, len(self.group.spec.names))

    def _outputs(self, blob: bytes) -> np.ndarray:
        return as_array(blob, -1, *self.group.spec.shape)


def row_keys(rows: np.ndarray) -> list[bytes]:
    if not rows.size:
        return [b""] * len(rows)
    return np.ascontiguousarray(rows, "<f8").view(f"V{8 * rows.shape[1]}").ravel().tolist()
