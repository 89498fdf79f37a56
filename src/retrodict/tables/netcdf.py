"""The variables of a group in an HDF5 or NetCDF-4 file, decoded by the CF conventions (cfconventions.org)."""

import re
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from retrodict.errors import ProblemError
from retrodict.tables.arrays import cell_text
from retrodict.tables.datasets import attribute, checked

# What NetCDF leaves where nothing was written. Bytes have too few values to spare one.
_DEFAULT_FILL = {"i2": 1 - 2**15, "u2": 2**16 - 1, "i4": 1 - 2**31, "u4": 2**32 - 1, "i8": 2 - 2**63, "u8": 2**64 - 2}
_DEFAULT_FLOAT_FILL = 15 * 2.0**119
_NANOSECONDS = {
    name: size
    for names, size in {
        ("nanosecond", "ns"): 1,
        ("microsecond", "us"): 10**3,
        ("millisecond", "msec", "ms"): 10**6,
        ("second", "sec", "s"): 10**9,
        ("minute", "min"): 60 * 10**9,
        ("hour", "hr", "h"): 3600 * 10**9,
        ("day", "d"): 86400 * 10**9,
    }.items()
    for name in (*names, *(name + "s" for name in names if len(name) > 2))
}


def _text(dataset: Any, name: str) -> str:
    return cell_text(attribute(dataset, name)).strip()


def _refuse(dataset: Any, label: str, fault: str) -> NoReturn:
    raise ProblemError(f"{dataset.name} in {label} {fault}.")


def is_variable(dataset: Any) -> bool:
    """A dimension with no coordinate variable is stored as a dataset of zeros."""
    return bool(dataset.shape) and not _text(dataset, "NAME").startswith("This is a netCDF dimension but not")


def is_column(dataset: Any) -> bool:
    """Text may be stored with a last dimension of characters."""
    return all(size == 1 for size in dataset.shape[1 : -1 if dataset.dtype == "S1" else None])


def dimension(dataset: Any) -> str | None:
    """The first NetCDF dimension of a variable. Plain HDF5 has none."""
    scale = dataset if dataset.is_scale else next(iter(dataset.dims[0].values()), None)
    if scale is not None and ("_Netcdf4Dimid" in scale.attrs or "_NCProperties" in dataset.file.attrs):
        return scale.name
    return None


def check_one_table(datasets: Mapping[str, Any], label: str) -> None:
    """Variables along different dimensions do not pair up, even if their lengths agree."""
    advice = "Flatten the data into a table, as with xarray's to_dataframe().to_csv(...)"
    first = next(iter(datasets), "")
    for dataset in datasets.values():
        if not is_column(dataset):
            _refuse(dataset, label, f"has the shape {dataset.shape}, but a column has one dimension. {advice}")
        if dimension(dataset) != dimension(datasets[first]):
            _refuse(dataset, label, f"lies along another dimension than {first!r}. {advice}")


def read_variable(dataset: Any, label: str) -> Any:
    stored = checked(dataset, label)[()]
    if stored.dtype == "S1" and stored.ndim > 1:
        stored = stored.view(f"S{stored.shape[-1]}")
    stored = stored.reshape(len(stored))
    if stored.dtype.kind not in "iuf":
        marks = [_text(dataset, name) for name in ("_FillValue", "missing_value")]
        return np.ma.array(stored, mask=[cell_text(value) in marks for value in stored] if any(marks) else False)
    sign = {"true": "u", "false": "i"}.get(_text(dataset, "_Unsigned").lower()) if stored.dtype.kind != "f" else None
    packed = stored.astype(f"{sign or stored.dtype.kind}{stored.dtype.itemsize}", copy=False)
    marks = [mark for name in ("_FillValue", "missing_value") for mark in _numbers(dataset, name, packed)]
    missing = np.isin(packed, marks)
    if dimension(dataset) and packed.dtype.kind == "f":
        missing |= packed == _DEFAULT_FLOAT_FILL
    values = _unpacked(dataset, packed)
    _check_valid(dataset, label, stored, packed, values, missing)
    unit, since, origin = re.sub(r"\s+", " ", _text(dataset, "units")).lower().partition(" since ")
    if since or _text(dataset, "dtype").startswith("timedelta64"):
        return _times(dataset, label, values, missing, unit, origin.upper())
    return np.ma.array(values, mask=missing)


def _numbers(dataset: Any, name: str, packed: Any) -> Any:
    """An attribute in the type of the data, so that it is rounded or made unsigned as they were."""
    numbers = np.ravel(attribute(dataset, name, ()))
    if packed.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return numbers.astype(float).astype(packed.dtype)
    if numbers.dtype.kind not in "iu":
        return numbers.astype(float)
    return numbers.astype(packed.dtype) if numbers.itemsize == packed.itemsize else numbers


def _unpacked(dataset: Any, packed: Any) -> Any:
    scale, offset = attribute(dataset, "scale_factor"), attribute(dataset, "add_offset")
    if scale is None and offset is None:
        return packed
    # By way of their digits, so that a scale of 0.1 in single precision stays 0.1.
    scale, offset = (float(cell_text(value) or default) for value, default in [(scale, 1), (offset, 0)])
    return packed.astype(float) * scale + offset


def _check_valid(dataset: Any, label: str, stored: Any, packed: Any, values: Any, missing: Any) -> None:
    """Refuse the values that xarray reads as numbers and the netCDF4 library as missing."""
    doubts = {}
    if "_FillValue" not in dataset.attrs and dimension(dataset) and stored.dtype.str[1:] in _DEFAULT_FILL:
        doubts["is NetCDF's default fill value"] = stored == _DEFAULT_FILL[stored.dtype.str[1:]]
    for name in ("valid_range", "valid_min", "valid_max"):
        if len(limits := _numbers(dataset, name, packed)):
            # Limits are meant to be packed, but fractional ones on whole numbers cannot be.
            compared = values if limits.dtype.kind == "f" != packed.dtype.kind else packed
            below, above = compared < limits[0], compared > limits[-1]
            doubts[f"is outside its {name}"] = (below & (name != "valid_max")) | (above & (name != "valid_min"))
    for doubt, rows in doubts.items():
        if len(found := np.flatnonzero(rows & ~missing)):
            fault = f"holds {packed[found[0]]} in row {found[0] + 1}, which {doubt}"
            remedy = "Give the variable a _FillValue, and put that where readings are missing"
            _refuse(dataset, label, f"{fault}. {remedy}{', or widen the range' if 'outside' in doubt else ''}")


def _times(dataset: Any, label: str, values: Any, missing: Any, unit: str, origin: str) -> Any:
    """Dates, in UTC and with no zone as xarray gives them; or durations, if there is no origin."""
    import pandas as pd

    calendar = _text(dataset, "calendar").lower() or "standard"
    start = pd.to_datetime(origin, errors="coerce", utc=True) if re.match(r"\d{4}-\d", origin) else pd.NaT
    # Before the reform of 1582, the standard calendar is the Julian one.
    first_year = {"standard": 1583, "gregorian": 1583, "proleptic_gregorian": 1}.get(calendar, np.inf)
    if unit in _NANOSECONDS and (not origin or start.year >= first_year):
        missing = missing | np.isnan(values) | (values == np.iinfo(np.int64).min)  # The last is xarray's NaT.
        tick, size = ("ns", 1) if _NANOSECONDS[unit] == 1 else ("us", _NANOSECONDS[unit] // 1000)
        counts = np.where(missing, 0, values).astype(float if values.dtype.kind == "f" else np.int64)
        if np.all(np.abs(counts) < 2**63 / size):
            times = np.where(missing, np.timedelta64("NaT"), np.round(counts * size).astype(f"m8[{tick}]"))
            if not origin:
                return times
            dates = start.tz_localize(None).as_unit(tick) + pd.TimedeltaIndex(times)
            if not np.any((dates.year < first_year) | (dates.year > 9999)):
                return dates
    _refuse(
        dataset,
        label,
        f"counts {_text(dataset, 'units')!r} in the {calendar} calendar, which cannot be read as Gregorian dates. "
        "To use the counts as plain numbers, remove its `units` attribute",
    )
