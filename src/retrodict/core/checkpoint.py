"""The states of a fit's stages, kept on disk so that a killed fit can resume."""

import time
import zipfile
from pathlib import Path

import numpy as np

from retrodict.core import plain
from retrodict.core.plain import State

FORMAT_VERSION = 1
SECONDS_BETWEEN_WRITES = 1.0


class Checkpoint:
    """`key` identifies the problem and settings; a file written under another key is ignored."""

    def __init__(self, path: Path | None = None, key: str = "") -> None:
        self.path, self.key = path, key
        self.stages: dict[str, State] = self._read()
        self.resumed = bool(self.stages)
        self._due, self._unsaved = time.monotonic() + SECONDS_BETWEEN_WRITES, False

    def record(self, name: str, stage: State) -> None:
        self.stages[name], self._unsaved = stage, True
        if time.monotonic() >= self._due:
            self.write()

    def write(self) -> None:
        if self.path is None or not self._unsaved:
            return
        start = time.monotonic()
        text, arrays = plain.split({"format_version": FORMAT_VERSION, "key": self.key, "stages": self.stages})
        with plain.replacing(self.path) as scratch, scratch.open("wb") as file:
            np.savez(file, allow_pickle=False, json=np.frombuffer(text.encode(), np.uint8), **arrays)
        now = time.monotonic()
        # However large the state, writing takes no more than a twentieth of the time.
        self._due, self._unsaved = now + max(SECONDS_BETWEEN_WRITES, 20 * (now - start)), False

    def remove(self) -> None:
        if self.path:
            self.path.unlink(missing_ok=True)

    def _read(self) -> dict[str, State]:
        if self.path is None or not self.path.exists():
            return {}
        try:
            with np.load(self.path, allow_pickle=False) as file:
                stored = plain.join(file["json"].tobytes().decode(), file)
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return {}  # Only time is lost: the fit starts again, and simulator runs are stored apart.
        return stored["stages"] if (stored["format_version"], stored["key"]) == (FORMAT_VERSION, self.key) else {}
