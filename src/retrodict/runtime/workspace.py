"""What outlasts one call of a model: its stored runs and, until the work ends, its workers."""

import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

Resource = TypeVar("Resource")


class Workspace:
    """Models are immutable, so they keep their resources here. `folder` is where runs are stored, if anywhere."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder, self.lock = folder, threading.RLock()
        self._resources: dict[Hashable, Any] = {}

    def resource(self, key: Hashable, make: Callable[[], Resource]) -> Resource:
        """Made on first use. It must have a `close`, after which it can be used again."""
        with self.lock:
            if key not in self._resources:
                self._resources[key] = make()
            return self._resources[key]

    def close(self) -> None:
        for resource in self._resources.values():
            resource.close()
