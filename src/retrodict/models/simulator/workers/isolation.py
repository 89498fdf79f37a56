"""Whether a function's runs may share their working folder, judged from the files that the first ones change."""

import fnmatch
import heapq
import os
import stat
from collections import Counter, deque
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum, auto
from typing import Any, NamedTuple

MAX_TRACKED = 3
"""Runs that change only files of their own are trusted after this many."""
MAX_LISTED = 5000
"""Once a folder's listing is this long, its remaining subfolders are left out."""
NUM_SAMPLED, SAMPLE_BYTES = 32, 4096
"""So many of the newest files are compared by their contents too, so much of each end."""
SPAWNS = frozenset({"subprocess.Popen", "os.system", "os.posix_spawn", "os.spawn", "os.fork"})
"""The audit events by which Python starts another process."""
EVENTS = SPAWNS | {"open", "os.chdir", "os.mkdir", "os.remove", "os.rename", "tempfile.mkdtemp", "tempfile.mkstemp"}
_IGNORED = ("runs.sqlite*", "*checkpoint.npz*", "*.ipynb", ".*.sw?", "__pycache__")
"""What fits, notebooks and editors rewrite all the time."""


class Isolation(Enum):
    """How a run that shares its folder is kept from the files of other runs."""

    LOCK_FILES = auto()
    """It locks only the files that Python overwrites."""
    TRACK_PROGRAMS = auto()
    """As LOCK_FILES until it starts a program, and as TRACK from then on."""
    TRACK = auto()
    """It locks the working folder, and reports the files that it changes."""
    LOCK_FOLDER = auto()

    @property
    def is_serial(self) -> bool:
        return self in (Isolation.TRACK, Isolation.LOCK_FOLDER)


class FileChanges(NamedTuple):
    """The paths that a run made, overwrote or removed. Appending does not count."""

    changed: frozenset[str]
    guarded: frozenset[str]
    """Those, left out of `changed`, that were locked as Python overwrote them."""
    spawned: bool
    """Whether it started another process."""


class IsolationPolicy:
    """Chooses the isolation of the next runs from the changes of those that were tracked."""

    def __init__(self, isolation: Isolation, *, across_machines: bool) -> None:
        self.isolation, self._across_machines = isolation, across_machines
        self.shared_path: str | None = None
        """A file that two runs have changed, or the folder in which it came and went."""
        self._changed: set[str] = set()
        self._num_tracked: Counter[bool] = Counter()

    def update(self, run: FileChanges, *, worked: bool) -> None:
        # The lock on a single file holds only within a machine.
        changed = run.changed | run.guarded if self._across_machines else run.changed
        self.shared_path = self.shared_path or min(changed & self._changed, default=None)
        self._changed |= changed
        self._num_tracked[run.spawned] += worked
        if self.shared_path:
            self.isolation = Isolation.LOCK_FOLDER
        elif changed and self._num_tracked[run.spawned] < MAX_TRACKED:
            self.isolation = Isolation.TRACK
        elif worked:  # A run that failed may not have got as far as writing.
            self.isolation = Isolation.LOCK_FILES if run.spawned else Isolation.TRACK_PROGRAMS


class Stamp(NamedTuple):
    changed_ns: int
    size: int
    is_folder: bool


class ChangeTracker:
    """Finds the files that one run changes, from audit events and from listings made before and after it."""

    def __init__(self) -> None:
        self.roots: list[str] = []
        self.can_guard = True
        self._private, self._spawned = list[str](), False
        self._before: dict[str, Stamp] = {}
        self._samples: dict[str, bytes] = {}
        self._named: set[str] = set()
        self._guarded: set[str] = set()

    def add(self, root: Any) -> None:
        """Track a file or a folder from now on."""
        root = _absolute(root)
        if root not in self.roots and not self._is_private(root):
            self.roots.append(root)
            new = {path: stamp for path, stamp in _listing(root) if path not in self._before}
            self._before |= new
            # Contents tell a log from a deck, and show a change within one tick of the file system's clock.
            for path in heapq.nlargest(NUM_SAMPLED, (p for p in new if not new[p].is_folder), new.__getitem__):
                self._samples[path] = _sample(path, new[path].size)

    def notice(self, event: str, details: tuple[Any, ...]) -> None:
        if event in SPAWNS:
            self._spawned = True
            words, folder = details[1:3] if event == "subprocess.Popen" else ((), None)
            self.add(folder or ".")
            for word in words:
                if os.path.isabs(word) and not os.path.isdir(word):
                    self.add(word)
        elif isinstance(details[0], int):
            return
        elif event == "os.chdir":
            if self.roots:
                self.add(details[0])
        elif event.startswith("tempfile."):
            self._private.append(_absolute(details[0]))
        elif event == "open":
            if details[2] & os.O_CREAT:
                self._named.add(path := _absolute(details[0]))
                # Python's lock on a file does not cover what a program has written there before it.
                if details[2] & os.O_TRUNC and (not self.roots or self._before.get(path) == _stamp(path)):
                    self._guarded.add(path)
        elif details[-1] == -1:  # Otherwise the name is relative to a descriptor, as in `shutil.rmtree`.
            self._named.add(_absolute(details[0]))

    def changes(self) -> FileChanges:
        before, after = self._before, dict(entry for root in self.roots for entry in _listing(root))
        # A long listing may end elsewhere the second time.
        after |= {path: stamp for path in before.keys() - after.keys() if (stamp := _stamp(path))}
        kept = before.keys() & after.keys()
        folders = {path for path in kept if before[path].is_folder}
        touched = {path for path in folders if before[path] != after[path]}
        changed = {path for path in kept - folders if self._is_rewritten(path, after[path])} | (before.keys() ^ after)
        changed |= {path for path in self._named - kept if os.path.dirname(path) in touched}
        # A file that came and went unnamed shows only in its folder's time.
        changed |= touched - {os.path.dirname(path) for path in changed}
        changed = {path for path in changed if not self._is_private(path) and not _is_ignored(path)}
        guarded = changed & self._guarded & kept if self.can_guard else set()
        return FileChanges(frozenset(changed - guarded), frozenset(guarded), self._spawned)

    def _is_rewritten(self, path: str, now: Stamp) -> bool:
        """Rather than left alone or appended to."""
        old = self._before[path]
        if path not in self._samples:
            return old != now
        return self._samples[path] != _sample(path, old.size) or (old != now and now.size <= old.size)

    def _is_private(self, path: str) -> bool:
        """Whether `tempfile` made it for this run, or the folder that it is in."""
        return any(f"{path}{os.sep}".startswith(own + os.sep) for own in self._private)


def _is_ignored(path: str) -> bool:
    return any(fnmatch.fnmatch(os.path.basename(path), pattern) for pattern in _IGNORED)


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


def _stamp(path: str) -> Stamp | None:
    """None for what is neither a file nor a folder, such as /dev/null."""
    with suppress(OSError, ValueError):
        found = os.stat(path)
        if (is_folder := stat.S_ISDIR(found.st_mode)) or stat.S_ISREG(found.st_mode):
            return Stamp(found.st_mtime_ns, found.st_size, is_folder)
    return None


def _listing(root: str) -> Iterable[tuple[str, Stamp]]:
    """Breadth first, so that what lies nearest is never left out."""
    found, waiting = list[tuple[str, Stamp]](), deque([root])
    while waiting:
        if stamp := _stamp(path := waiting.popleft()):
            name = os.path.basename(path)
            if stamp.is_folder and path != root and (name.startswith(".") or len(found) + len(waiting) > MAX_LISTED):
                continue
            found.append((path, stamp))
            if stamp.is_folder and name != "__pycache__":
                with suppress(OSError):
                    waiting += [os.path.join(path, entry) for entry in sorted(os.listdir(path))]
    return found


def _sample(path: str, size: int) -> bytes:
    """Both ends of the file's first `size` bytes."""
    if not size:  # The file of locks is empty, and closing it would free them.
        return b""
    with suppress(OSError), open(path, "rb") as file:
        start = file.read(min(size, SAMPLE_BYTES))
        file.seek(max(size - SAMPLE_BYTES, 0))
        return start + file.read(min(size, SAMPLE_BYTES))
    return b""
