"""The states of a fit's stages, kept on disk so that a killed fit can resume."""

import time
from pathlib import Path

from retrodict.runtime.serialisation import State, is_packed, pack, replacing, unpack

FORMAT_VERSION = 3
SECONDS_BETWEEN_WRITES = 1.0
_WORK_PER_WRITE = 20  # However large the state, writing takes no more than a twentieth of the time.
_SHARE_AT_RISK = 0.02  # Of a long fit's time so far, which may pass between writes.


class Checkpoint:
    """`key` identifies the problem and settings; a file written under another key is ignored."""

    def __init__(self, path: Path | None = None, key: str = "", fresh: bool = False) -> None:
        if path and path.exists() and not (path.is_file() and is_packed(path)):
            path = path.with_name(f".retrodict-{path.name}")  # Other programs use the usual name too.
        self.path, self.key = path, key
        self.stages: dict[str, State] = {} if fresh else self._read()
        self.resumed = bool(self.stages)
        self._began = time.monotonic()
        self._due, self._unsaved = self._began + SECONDS_BETWEEN_WRITES, False

    def record(self, name: str, stage: State) -> None:
        self.stages[name], self._unsaved = stage, True
        if time.monotonic() >= self._due:
            self.write()

    def write(self) -> None:
        if self.path is None or not self._unsaved:
            return
        start = time.monotonic()
        with replacing(self.path) as scratch, scratch.open("wb") as file:
            pack({"format_version": FORMAT_VERSION, "key": self.key, "stages": self.stages}, file)
        now = time.monotonic()
        pause = max(SECONDS_BETWEEN_WRITES, _WORK_PER_WRITE * (now - start), _SHARE_AT_RISK * (now - self._began))
        self._due, self._unsaved = now + pause, False

    def remove(self) -> None:
        if self.path:
            self.path.unlink(missing_ok=True)

    def _read(self) -> dict[str, State]:
        if self.path is None or not self.path.exists():
            return {}
        try:
            with self.path.open("rb") as file:
                stored = unpack(file)
        except ValueError:
            return {}  # Only time is lost: the fit starts again, and simulator runs are stored apart.
        return stored["stages"] if (stored["format_version"], stored["key"]) == (FORMAT_VERSION, self.key) else {}
