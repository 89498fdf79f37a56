"""DataFrames and Series as pandas' HDFStore lays them out, in the fixed format (bayesim's) and the table format."""

import contextlib
import datetime as dt
import pickletools
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from retrodict.errors import ProblemError
from retrodict.tables.arrays import cell_text
from retrodict.tables.datasets import Loaders, attribute, read_part

_PLAIN = re.compile(r"|bool(ean)?|u?int(eger|\d+)|float\d*|string\d*|bytes\d+")


class _Unreadable(Exception):
    """Says how a column is stored."""


def is_frame(group: Any) -> bool:
    return "block0_items" in group or "pandas_type" in group.attrs


def _setting(node: Any, name: str, default: Any = None) -> Any:
    """PyTables stores text and numbers as they are, and pickles anything else, even None."""
    value = attribute(node, name, default)
    if not isinstance(value, bytes):
        return value
    with contextlib.suppress(ValueError):
        if re.fullmatch(rb"N\.|\(.*\.|.*\n.*\.", value, re.DOTALL):
            return _literal(value)
    return cell_text(value)


def _name(name: object) -> str:
    """The header of a column, or "" if it has none that could be typed."""
    if type(name) is tuple and all(isinstance(part, str | int | float) for part in name):
        return str(name)
    return cell_text(name) if isinstance(name, str | int | float | np.generic) else ""


def _zone(stored: Any) -> dt.tzinfo:
    match stored:
        case str(key) | _Reduce(_Reduce(_, ("zoneinfo ZoneInfo", _)) | "pytz _p", (str(key), *_)):
            return ZoneInfo(re.sub("^dateutil/(.*zoneinfo/)?", "", key))
        case _Reduce("datetime timezone", (_Reduce("datetime timedelta", (days, seconds, _)), *_)):
            return dt.timezone(dt.timedelta(days, seconds))
        case _Reduce("pytz FixedOffset", (minutes,)):
            return dt.timezone(dt.timedelta(minutes=minutes))
        case _Reduce("pytz _UTC" | "dateutil.tz.tz tzutc", _) | _Reduce(_, ("dateutil.tz.tz tzutc", *_)):
            return dt.UTC
    raise _Unreadable("times in a pickled zone, which is never opened")


class Frame:
    """One stored DataFrame or Series. The named levels of its index count as columns."""

    def __init__(self, group: Any, label: str) -> None:
        self.group, self.label = group, label

    def loaders(self) -> Loaders:
        if "table_type" in self.group.attrs:
            index, columns = self._table()
        elif "values" in self.group:
            index = self._levels("index")
            columns = {_name(_setting(self.group, "name")) or "0": partial(self._array, self.group["values"])}
        else:
            index, columns = self._levels("axis1"), self._blocks()
        return {name: partial(self._load, name, load) for name, load in [*index, *columns.items()] if name}

    def _load(self, name: str, load: Callable[[], Any]) -> Any:
        try:
            return load()
        except _Unreadable as error:
            raise ProblemError(
                f"Column {name!r} of {self.label} is stored as {error}. Export the table as CSV or Parquet."
            ) from None

    def _decoded(self, values: Any, kind: str, zone: Any, missing: str | None) -> Any:
        """Stored values as what they stand for."""
        import pandas as pd

        if time := re.fullmatch(r"(datetime64|timedelta64)(?:\[(\w+)(,.*)?\])?", kind):
            values = values.astype(np.int64).view(f"{time[1]}[{time[2] or 'ns'}]")
            return values if zone is None else pd.DatetimeIndex(values, tz="UTC").tz_convert(_zone(zone))
        if kind == "date":
            return np.datetime64("0000-12-31") + values
        if not _PLAIN.fullmatch(kind):
            raise _Unreadable(f"pandas' type {kind!r}, which cannot be read")
        if values.dtype.kind == "S":
            values = np.char.decode(values, _setting(self.group, "encoding") or "utf-8")
            return np.where(values == missing, "", values)
        return values

    @staticmethod
    def _take(categories: Any, codes: Any) -> Any:
        """The code -1 stands for a missing value."""
        import pandas as pd

        return pd.Series(categories).reindex(codes)

    # The fixed format has a dataset for each axis, and one for each block of columns that share a type.

    def _array(self, node: Any, position: int = 0) -> Any:
        if "shape" in node.attrs:  # An empty array is stored as one element of no meaning.
            return np.zeros(0)
        if node.dtype.kind == "O" or (node.ndim == 1 and node.dtype == np.uint8 and node.name.endswith("_values")):
            raise _Unreadable("pickled Python objects, which are never opened")
        part = np.s_[:, position] if attribute(node, "transposed", True) else position
        values = read_part(node, () if node.ndim == 1 else part, self.label)
        kind = _setting(node, "kind") or _setting(node, "value_type", "")
        if kind == "category":
            return self._take(self._array(self.group[node.name + "_categories"]), values)
        kind = "period" if _setting(node, "index_class") == "period" else kind
        return self._decoded(values, kind, _setting(node, "tz"), _setting(node, "nan_rep"))

    def _levels(self, axis: str) -> list[tuple[str, Callable[[], Any]]]:
        if axis in self.group:
            return [(_name(_setting(self.group[axis], "name")), partial(self._array, self.group[axis]))]

        def load(level: Any, codes: Any) -> Any:
            return self._take(self._array(level), self._array(codes))

        num_levels = _setting(self.group, f"{axis}_nlevels", 0)
        nodes = [(self.group[f"{axis}_level{i}"], self.group[f"{axis}_label{i}"]) for i in range(num_levels)]
        return [(_name(_setting(level, "name")), partial(load, level, codes)) for level, codes in nodes]

    def _headers(self, axis: str) -> list[str]:
        levels = [np.asarray(load()).tolist() for _, load in self._levels(axis)]
        return [cell_text(names if len(names) > 1 else names[0]) for names in zip(*levels, strict=True)]

    def _blocks(self) -> Loaders:
        loaders: Loaders = {
            name: partial(self._array, self.group[key], position)
            for key in self.group
            if re.fullmatch(r"block\d+_values", key)
            for position, name in enumerate(self._headers(key.replace("values", "items")))
        }
        return {name: loaders[name] for name in self._headers("axis0")}

    # The table format has one compound dataset, with a field for the index and for each block.

    def _table(self) -> tuple[list[tuple[str, Callable[[], Any]]], Loaders]:
        table, info = self.group["table"], _setting(self.group, "info", {})
        loaders: Loaders = {
            _name(name): partial(self._field, field, position)
            for field in _setting(self.group, "values_cols")
            for position, name in enumerate(_setting(table, f"{field}_kind"))
        }
        order = map(_name, _setting(self.group, "non_index_axes")[0][1])
        index = _name(info.get("index", {}).get("index_name")), partial(self._field, "index")
        return [index], {name: loaders[name] for name in order}

    def _field(self, field: str, position: int = 0) -> Any:
        table, info = self.group["table"], _setting(self.group, "info", {}).get(field, {})
        values = read_part(table, field, self.label)
        values = values if values.ndim == 1 else values[:, position]
        if _setting(table, f"{field}_meta") == "category" or f"meta/{field}/meta" in self.group:
            return self._take(Frame(self.group[f"meta/{field}/meta"], self.label)._field("values"), values)
        kind = _setting(table, "index_kind" if field == "index" else f"{field}_dtype")
        kind = "period" if kind == "integer" and info.get("freq") else kind
        missing = _setting(table, f"{field}_nan_rep", _setting(self.group, "nan_rep"))
        return self._decoded(values, kind, info.get("tz"), missing)


class _Reduce(NamedTuple):
    """A call that the pickle asks for, as inert data."""

    function: Any
    arguments: Any


def _literal(text: bytes) -> Any:
    """The lists, tuples, dicts and scalars in a pickle of protocol 0, or ValueError. Nothing is imported or called."""
    stacks: list[list[Any]] = [[]]  # Each MARK starts a new one.
    memo = {}
    try:
        for opcode, argument, _ in pickletools.genops(text):
            stack = stacks[-1]
            match opcode.name:
                case "NONE" | "INT" | "LONG" | "FLOAT" | "STRING" | "UNICODE" | "GLOBAL":
                    stack.append(argument)
                case "MARK":
                    stacks.append([])
                case "LIST" | "TUPLE" | "DICT":
                    items = {"LIST": list, "TUPLE": tuple, "DICT": dict}[opcode.name](stacks.pop())
                    stacks[-1].append(items)
                case "APPEND":
                    stack[-2].append(stack.pop())
                case "SETITEM":
                    value, key = stack.pop(), stack.pop()
                    if isinstance(key, str):  # Hashing nested tuples could take for ever.
                        stack[-1][key] = value
                case "PUT":
                    memo[argument] = stack[-1]
                case "GET":
                    stack.append(memo[argument])
                case "REDUCE":
                    stack[-2:] = [_Reduce(*stack[-2:])]
                case "BUILD":
                    stack.pop()
                case "STOP":
                    break
                case _:
                    raise ValueError(opcode.name)
        return stacks[0][-1]
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(error) from None
