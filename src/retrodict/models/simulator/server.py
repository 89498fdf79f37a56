"""A client of the UM-Bridge protocol, and one run through it.

The `umbridge` package's client has no timeout, connects anew for each run, and cannot read its own server's NaN.
"""

import http.client
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from retrodict.errors import printable
from retrodict.models.simulator.workers.job import Call, Code, RunFailure, RunSpec

ENTRY = "umbridge:entry"
"""The column that says which entry of its output vector each row wants, if the server takes no conditions."""
_PATIENCE = 30.0  # In seconds, for anything but a run, whose worker keeps its time.
_NOT_JSON = {"nan": "NaN", "inf": "Infinity"}  # As Python servers write them, outside any string.
_BARE = re.compile(r'"(?:[^"\\]|\\.)*"|nan|inf')


class Client:
    """One connection, kept open. It goes straight to the address: no proxy is used and no redirect followed."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._connection, self._path = kind(str(parts.hostname), parts.port, timeout=_PATIENCE), parts.path.rstrip("/")

    def close(self) -> None:
        self._connection.close()

    def ask(self, endpoint: str, key: str, request: Mapping[str, Any] | None = None) -> Any:
        """The answer's entry under `key`. Raises RunFailure with a clause that says why there is none."""
        status, text = self._exchange(endpoint, None if request is None else json.dumps(request).encode())
        try:
            answer = json.loads(_BARE.sub(lambda word: _NOT_JSON.get(word[0], word[0]), text))
            error = answer.get("error") and f"{answer['error']['type']}: {answer['error']['message']}"
            if not error:
                return answer[key]
        except (ValueError, KeyError, TypeError, AttributeError):
            error = f"status {status}, {' '.join(text.split())[:100]!r}"
        raise RunFailure(f"the server answered {endpoint} with {printable(error)[:300]}")

    def _exchange(self, endpoint: str, body: bytes | None) -> tuple[int, str]:
        connection = self._connection
        is_reused = connection.sock is not None
        try:
            connection.request(
                "POST" if body else "GET", f"{self._path}/{endpoint}", body, {"Content-Type": "application/json"}
            )
            connection.sock.settimeout(None if endpoint == "Evaluate" else _PATIENCE)
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            if is_reused and isinstance(error, ConnectionError):  # Servers close connections that lie idle.
                return self._exchange(endpoint, body)
            reason = getattr(error, "strerror", None) or printable(str(error))[:100]
            raise RunFailure(f"the server gave no answer ({reason})") from None


@dataclass(frozen=True)
class ServedModel(Code):
    url: str
    name: str
    config: Mapping[str, Any]
    inputs: tuple[str, ...]
    """Their numbers, end to end, fill the input vectors."""
    input_sizes: tuple[int, ...]
    output_sizes: tuple[int, ...] | None
    """Of each named output; None if each has an entry for each row of the conditions, which go in the config."""
    shares_folder = False

    def start(self, scratch: Path) -> Call:
        return partial(self._call, Client(self.url))

    def _call(self, client: Client, numbers: dict[str, Any], spec: RunSpec, out: np.ndarray) -> None:
        given = {**spec.constants, **numbers}
        flat = np.concatenate([np.empty(0), *(np.ravel(given[name]) for name in self.inputs)])
        vectors = [part.tolist() for part in np.split(flat, np.cumsum(self.input_sizes, dtype=int))[:-1]]
        conditions = {name: column.tolist() for name, column in spec.columns.items() if name != ENTRY}
        request = {"name": self.name, "input": vectors, "config": {**self.config, **conditions}}
        returned, sizes = client.ask("Evaluate", "output", request), self.output_sizes or out.shape[1:] * len(out)
        lengths = [len(vector) for vector in returned]
        if lengths != list(sizes) and (set(sizes) != {1} or sum(lengths) != len(sizes)):
            raise RunFailure(f"the server gave vectors of lengths {lengths}, where {list(sizes)} were expected")
        parts = np.split(np.array([x for vector in returned for x in vector], float), np.cumsum(sizes)[:-1])
        for row, part in zip(out, parts, strict=True):
            # A row may want an entry that only a longer output has.
            row[:] = (
                np.append(part, np.nan).take(spec.columns[ENTRY].astype(int), mode="clip")
                if self.output_sizes
                else part
            )
