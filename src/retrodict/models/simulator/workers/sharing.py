"""Whether a function's runs may share their working folder, judged from the first, which are made one at a time."""

from collections import Counter

from retrodict.models.simulator.workers.job import Caution, Footprint

MAX_WATCHED = 3
"""Runs that change only files of their own are believed after this many."""


class Sharing:
    def __init__(self, caution: Caution, *, across_machines: bool) -> None:
        self.caution, self._across_machines = caution, across_machines
        self.shared_path: str | None = None
        """A file that two runs have changed, or the folder in which it came and went."""
        self._changed: set[str] = set()
        self._num_watched: Counter[bool] = Counter()

    @property
    def one_at_a_time(self) -> bool:
        return self.caution in (Caution.WATCH, Caution.LOCK)

    def learn(self, run: Footprint, *, worked: bool) -> None:
        # Turns at a single file hold only within a machine.
        changed = run.changed | run.guarded if self._across_machines else run.changed
        self.shared_path = self.shared_path or min(changed & self._changed, default=None)
        self._changed |= changed
        self._num_watched[run.spawned] += worked
        if self.shared_path:
            self.caution = Caution.LOCK
        elif changed and self._num_watched[run.spawned] < MAX_WATCHED:
            self.caution = Caution.WATCH
        elif worked:  # A run that failed may not have got as far as writing.
            self.caution = Caution.TRUST if run.spawned else Caution.WATCH_PROGRAMS
