"""Plain data, which is stored without pickle: dicts with text keys, lists, numbers, text, None and NumPy arrays."""

import hashlib
import json
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Generic, TypeAlias, TypeVar

import numpy as np

State: TypeAlias = dict[str, Any]
"""A dict of plain data. Tuples come back from disk as lists."""

_ARRAY = "\0array"
Kind = TypeVar("Kind")


class Schema(Generic[Kind]):
    """The keys under which objects are stored. They are file format, so a renamed field is given as `key="field"`."""

    def __init__(self, kind: Callable[..., Kind], *keys: str, **renamed: str) -> None:
        self._kind, self._fields = kind, {key: key for key in keys} | renamed

    def dump(self, item: Kind) -> State:
        return {key: getattr(item, field) for key, field in self._fields.items()}

    def load(self, stored: State, **others: Any) -> Kind:
        """A key that an older format lacks leaves its field at the default."""
        return self._kind(**{field: stored[key] for key, field in self._fields.items() if key in stored}, **others)


def _split(plain: Any) -> tuple[str, dict[str, np.ndarray]]:
    """JSON text, and the arrays that it refers to."""
    arrays: dict[str, np.ndarray] = {}

    def stand_in(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Mapping):
            return dict(value)
        if not isinstance(value, np.ndarray) or value.dtype == object:
            raise TypeError(f"{type(value).__name__} is not plain data")
        name = f"a{len(arrays)}"
        arrays[name] = value
        return {_ARRAY: name}

    return json.dumps(plain, default=stand_in), arrays


def pack(plain: Any, file: BinaryIO) -> None:
    """Write a NumPy .npz archive whose member "json" refers to the others."""
    text, arrays = _split(plain)
    np.savez(file, allow_pickle=False, json=np.frombuffer(text.encode(), np.uint8), **arrays)


def is_packed(path: Path) -> bool:
    """Whether `pack` wrote the file, even if it has been cut short: a ZIP archive names its first member at byte 30."""
    with path.open("rb") as file:
        return file.read(38)[30:] == b"json.npy"


def unpack(file: BinaryIO) -> Any:
    """Raises ValueError for a damaged archive."""
    try:
        with np.load(file, allow_pickle=False) as arrays:
            text = arrays["json"].tobytes()
            return json.loads(text, object_hook=lambda table: arrays[table[_ARRAY]] if _ARRAY in table else table)
    except (KeyError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(error) from None


def fingerprint(plain: Any) -> str:
    text, arrays = _split(plain)
    digest = hashlib.sha256(text.encode())
    for array in arrays.values():
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write. Only when it is complete does it take the place of `path`."""
    scratch = path.with_name(f".{path.name}.part")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
