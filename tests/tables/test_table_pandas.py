"""Indexes and time zones as pandas stores them. The HDF5 files are laid out by hand, so PyTables is not needed."""

import datetime as dt
import os
import pickle
from zoneinfo import ZoneInfo

import h5py
import numpy as np
import pandas as pd
import pyarrow
import pytest
from numpy.testing import assert_array_equal

from retrodict.errors import ProblemError
from retrodict.tables import read_table


def put(node, **attributes):
    """Set attributes as PyTables does."""
    for name, value in attributes.items():
        if value is True:
            bit = h5py.h5a.create(node.id, name.encode(), h5py.h5t.STD_B8LE, h5py.h5s.create(h5py.h5s.SCALAR))
            bit.write(np.ones((), "u1"), h5py.h5t.STD_B8LE)
        elif isinstance(value, int):
            node.attrs[name] = value
        else:
            node.attrs[name] = np.bytes_(value.encode() if isinstance(value, str) else pickle.dumps(value, 0))


def fixed(path, arrays, **attributes):
    """A frame in the fixed format with a column y, and these datasets, each with its attributes."""
    names = np.array([b"y"]), {"kind": "string", "name": None}
    arrays = {"axis0": names, "block0_items": names, "block0_values": ([[1.0], [2.0]], {})} | arrays
    with h5py.File(path, "w") as file:
        put(group := file.create_group("df"), pandas_type="frame", **attributes)
        for name, (values, settings) in arrays.items():
            put(group.create_dataset(name, data=values), transposed=True, **settings)
    return path


def table_format(file, key, fields, info, **attributes):
    """`fields` gives each field's values, column names and type."""
    index, *blocks = fields
    group = file.create_group(key)
    put(group, pandas_type="frame_table", table_type="appendable_frame", info=info, values_cols=blocks, nan_rep="nan")
    put(group, non_index_axes=[(1, [name for block in blocks for name in fields[block][1]])])
    types = [(field, np.array(values).dtype, np.shape(values)[1:]) for field, (values, *_) in fields.items()]
    group["table"] = np.array(list(zip(*(values for values, *_ in fields.values()), strict=True)), types)
    put(group["table"], index_kind=fields[index][2], **attributes)
    for block in blocks:
        put(group["table"], **{f"{block}_kind": fields[block][1], f"{block}_dtype": fields[block][2]})


def stored(form, times, folder):
    """A table with these times under the name t."""
    path, kind, zone = folder / "data", f"datetime64[{times.unit}]", times.tz
    frame, key = pd.DataFrame({"y": [1.0, 2.0]}, index=times.rename("t")), getattr(zone, "key", zone)
    match form:
        case "frame" | "frame column":
            return frame if form == "frame" else frame.reset_index()
        case "arrow":
            return {"t": pyarrow.array(times)}
        case "csv":
            frame.to_csv(path)
        case "parquet" | "parquet column":
            (frame if form == "parquet" else frame.reset_index()).to_parquet(path)
        case "fixed":
            fixed(path, {"axis1": (times.asi8, {"kind": kind, "name": "t", "tz": key})})
        case "fixed column":
            names, block = (np.array([b"t"]), {}), (times.asi8[:, None], {"value_type": kind, "tz": key})
            fixed(path, {"axis0": names, "block0_items": names, "block0_values": block})
        case "table":
            with h5py.File(path, "w") as file:
                fields = {"index": (times.asi8, None, kind), "values_block_0": ([[1.0], [2.0]], ["y"], "float64")}
                table_format(file, "df", fields, {1: {"names": [None]}, "index": {"index_name": "t", "tz": zone}})
        case "table column":
            with h5py.File(path, "w") as file:
                fields = {"index": ([0, 1], None, "integer"), "values_block_0": (times.asi8[:, None], ["t"], kind)}
                table_format(file, "df", fields, {"values_block_0": {"tz": key}})
    return path


@pytest.mark.parametrize(
    "form",
    ["csv", "arrow", *(form + part for form in ("frame", "parquet", "fixed", "table") for part in ("", " column"))],
)
@pytest.mark.parametrize(
    ("zone", "unit", "hours"),
    [
        (ZoneInfo("Europe/Oslo"), "s", [9, 32]),  # The clocks go forward in between.
        (dt.timezone(dt.timedelta(hours=-3.5)), "ns", [9, 33]),
        (dt.UTC, "ms", [9, 33]),
        (None, "us", [9, 33]),
    ],
)
def test_a_time_is_the_same_in_every_format(tmp_path, form, zone, unit, hours):
    times = pd.DatetimeIndex(["2023-03-25 09:00", "2023-03-26 09:00"], tz=zone).as_unit(unit)
    table = read_table(stored(form, times, tmp_path), ["t"])
    assert_array_equal(table.times("t", since=dt.date(2023, 3, 25), unit="hour"), hours)


def test_levels_of_a_fixed_index(tmp_path):
    arrays = {
        "axis1_level0": ([0.5, 1.5], {"kind": "float", "name": "No."}),
        "axis1_label0": (np.int8([1, 0]), {}),
        "axis1_level1": (np.array(["é".encode()]), {"kind": "string", "name": "site"}),
        "axis1_label1": (np.int8([-1, 0]), {}),
    }
    table = read_table(fixed(tmp_path / "data.h5", arrays, axis1_nlevels=2), ["No.", "site", "y"])
    assert_array_equal([table.numbers("No."), table.numbers("y")], [[1.5, 0.5], [1, 2]])
    assert table.texts("site").tolist() == ["", "é"]


def test_blocks_text_and_categories_in_the_table_format(tmp_path):
    index = [0, 1], None, "integer"
    fields = {
        "index": index,
        "values_block_0": ([[1.0, 3.0], [2.0, 4.0]], ["y", "°C"], "float64"),
        "values_block_1": ([[b"a"], [b"nan"]], ["site"], "bytes24"),
        "dose": (np.int8([1, -1]), ["dose"], "int8"),
    }
    with h5py.File(tmp_path / "data.h5", "w") as file:
        table_format(file, "df", fields, {}, dose_meta="category")
        table_format(file, "df/meta/dose/meta", {"index": index, "values": ([10, 30], ["values"], "int64")}, {})
    table = read_table(tmp_path / "data.h5", [])
    assert table.headers == ["y", "°C", "site", "dose"]
    assert_array_equal([table.numbers("°C"), table.numbers("dose")], [[3, 4], [30, np.nan]])
    assert table.texts("site").tolist() == ["a", ""]


def test_truth_values_stored_as_bit_fields(tmp_path):
    with h5py.File(fixed(tmp_path / "data.h5", {}), "a") as file:
        del file["df/block0_values"]
        bits = h5py.h5d.create(file["df"].id, b"block0_values", h5py.h5t.STD_B8BE, h5py.h5s.create_simple((2, 1)))
        bits.write(h5py.h5s.ALL, h5py.h5s.ALL, np.uint8([[1], [0]]), h5py.h5t.STD_B8BE)
    assert_array_equal(read_table(tmp_path / "data.h5", ["y"]).numbers("y"), [1, 0])


def test_a_pickle_is_never_run(tmp_path):
    class Zone:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = fixed(tmp_path / "data.h5", {"axis1": ([0, 1], {"kind": "datetime64", "name": "t", "tz": Zone()})})
    with pytest.raises(ProblemError, match=r"Column 't'.*pickled zone"):
        read_table(path, ["t"])
    assert not (tmp_path / "ran").exists()


def test_periods_are_not_read_as_numbers(tmp_path):
    path = fixed(tmp_path / "data.h5", {"axis1": ([0, 1], {"kind": "integer", "name": "t", "index_class": "period"})})
    with pytest.raises(ProblemError, match="period"):
        read_table(path, ["t"])


@pytest.mark.parametrize(
    "index", [pd.RangeIndex(9, 0, -4, name="t"), pd.MultiIndex.from_arrays([list("aab"), [9, 5, 1]], names=["g", "t"])]
)
def test_indexes_in_parquet(tmp_path, index):
    pd.DataFrame({"y": [1.0, 2.0, 3.0]}, index=index).to_parquet(tmp_path / "data.parquet")
    table = read_table(tmp_path / "data.parquet", ["t", "y"])
    assert_array_equal([table.numbers("t"), table.numbers("y")], [[9, 5, 1], [1, 2, 3]])
