"""Workbooks, Parquet, HDF5 and tables in memory."""

import datetime as dt
import re
import sys
import zipfile

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from openpyxl.worksheet.formula import ArrayFormula

from retrodict.errors import ProblemError
from retrodict.tables import MissingColumn, read_table


def workbook(folder, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(folder / "book.xlsx")
    return folder / "book.xlsx"


def test_workbook_with_a_cover_sheet_title_units_and_totals(tmp_path):
    rows = [["Run 7"], [], [None, "t", "y", "x"], [None, "date", "m"]]
    rows += [[None, dt.date(2024, 1, 1), 1.234, "0,5"], [None, dt.datetime(2024, 1, 2, 12)], [None, "Total", 1.234]]
    table = read_table(workbook(tmp_path, about=[["t", "y"], ["time", "height"]], data=rows), ["t", "y"])
    assert_array_equal(table.rows, [5, 6])
    assert_array_equal(table.times("t"), [0, 1.5])
    assert_array_equal(table.numbers("y"), [1.234, np.nan])
    assert_array_equal(table.numbers("x"), [0.5, np.nan])


def test_rival_sheets_need_a_choice(tmp_path):
    path = workbook(tmp_path, first=[["y"], [1]], second=[["y"], [2]], empty=[])
    with pytest.raises(ProblemError, match=r"'first', 'second' each hold.*sheet ="):
        read_table(path, ["y"])
    assert read_table(path, ["y"], sheet="second").numbers("y") == [2]
    assert read_table(path, ["y"], sheet=1).numbers("y") == [1]
    with pytest.raises(ProblemError, match="Did you mean 'second'"):
        read_table(path, ["y"], sheet="secnd")
    with pytest.raises(MissingColumn):
        read_table(path, ["y"], sheet="empty")


def with_results(path, result, settings):
    """The workbook as a program leaves it that stores this result for every formula."""
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(path.with_name("stored.xlsx"), "w") as target:
        for name in source.namelist():
            text = re.sub(r"</f><v ?/>|</f><v></v>", f"</f><v>{result}</v>", source.read(name).decode())
            target.writestr(name, re.sub("<calcPr[^>]*>", f"<calcPr {settings}/>", text))
    return path.with_name("stored.xlsx")


ON_LOAD = 'fullCalcOnLoad="1"'


@pytest.mark.parametrize(
    ("result", "settings"), [("", ON_LOAD), ("", ""), (0, ON_LOAD), (0, 'calcMode="manual" calcOnSave="0"')]
)
def test_uncomputed_formulas_are_refused_where_they_are_used(tmp_path, result, settings):
    rows = [["t", "y", "z"], ["s", "m", "m"], [0, 1, "=A3"], [1, "=1+1", "=A4"]]
    path = with_results(workbook(tmp_path, data=rows), result, settings)
    table = read_table(path, ["t", "y"])
    for convert in (table.numbers, table.labels, table.groups, table.texts, table.times):
        with pytest.raises(ProblemError, match=r"row 4, column 'y'.*formula with no stored result"):
            convert("y")
    assert table.take([0]).numbers("y") == [1]
    assert_array_equal(read_table(path, ["t"]).numbers("t"), [0, 1])
    assert not read_table(path, ["t"]).cautions


@pytest.mark.parametrize(
    ("rows", "row"),
    [
        ([["t", "y"], ["=0", "=1"], [1, 2], [2, 3]], 2),
        ([["t", "y"], [0, 1], [1, 2], ["=2", "=3"]], 4),
        ([["t", '="y"'], [0, 1]], 1),
        ([["t", "x", "y"], [0, ArrayFormula("B2:C3", "=A2:A3*{1,2}")], [1]], 2),
    ],
)
def test_uncomputed_formulas_do_not_pass_for_units_footers_or_gaps(tmp_path, rows, row):
    with pytest.raises(ProblemError, match=f"row {row}.*is a formula"):
        read_table(workbook(tmp_path, data=rows), ["t", "y"]).numbers("y")


@pytest.mark.parametrize(("result", "settings", "stale"), [(2, "", False), (0, "", True), (2, ON_LOAD, True)])
def test_formulas_give_their_stored_results(tmp_path, result, settings, stale):
    path = workbook(tmp_path, data=[["t", "y"], [0, 1], [1, "=A3"], [2, "=A4"]])
    table = read_table(with_results(path, result, settings), ["y"])
    assert_array_equal(table.numbers("y"), [1, result, result])
    assert any("stale" in caution for caution in table.cautions) == stale


def test_merged_cells_hidden_rows_and_an_unnamed_column(tmp_path):
    path = workbook(tmp_path, data=[["site", "T", "y"], ["a", 20, 1, 7], [None, None, 2, 8], [None, 30, 3, 9]])
    book = openpyxl.load_workbook(path)
    book.active.merge_cells("A2:A3")
    book.active.merge_cells("B2:B3")
    book.active.row_dimensions[4].hidden = True
    book.save(path)
    table = read_table(path, ["site", "T", "y"])
    assert table.texts("site").tolist() == ["a", "a", ""]
    assert_array_equal(table.numbers("y"), [1, 2, 3])
    assert "Column 4 has no name" in table.cautions[0] and "Hidden rows are read too: 4" in table.cautions[1]
    with pytest.raises(ProblemError, match=r"row 3, column 'T'.*merged"):
        table.numbers("T")


def test_durations_in_a_workbook(tmp_path):
    path = workbook(tmp_path, data=[["t"], [dt.timedelta(minutes=30)], [dt.timedelta(hours=50)]])
    assert_array_equal(read_table(path, ["t"]).times("t", since=dt.time(), unit="hour"), [0.5, 50])


def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch):
    path = workbook(tmp_path, data=[["y"], [1]])
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ProblemError, match=r'pip install "retrodict\[excel\]"'):
        read_table(path, ["y"])


@pytest.mark.parametrize("stored", [False, True])
def test_dataframe_and_parquet(tmp_path, stored):
    frame = pd.DataFrame(
        {
            "y": pd.array([1, None, 3], dtype="Int64"),
            "site": pd.Categorical(["a", None, "b"]),
            "when": pd.to_datetime(["2024-01-01 06:00", None, "2024-01-02 06:00"]).tz_localize("Etc/GMT-2"),
            "unused": [[1], [2, 3], []],
        },
        index=pd.Index([0.1, 0.2, 0.3], name="t"),
    )
    frame.to_parquet(tmp_path / "data.parquet")
    table = read_table(tmp_path / "data.parquet" if stored else frame, ["t", "Y"])
    assert_array_equal(table.numbers("t"), [0.1, 0.2, 0.3])
    assert_array_equal(table.numbers("Y"), [1, np.nan, 3])
    assert table.labels("site").tolist() == ["a", "", "b"]
    assert_array_equal(table.times("when", since=dt.date(2024, 1, 1)), [0.25, np.nan, 1.25])
    with pytest.raises(ProblemError, match="date or time"):
        table.numbers("when")


def test_mappings_and_structured_arrays():
    table = read_table({"y": np.ma.array([1, 2], mask=[0, 1]), "x": [0.1, None], "sd": 0.5, "odd": [1]}, ["y", "x"])
    assert_array_equal(table.numbers("y"), [1, np.nan])
    assert_array_equal(table.numbers("x"), [0.1, np.nan])
    assert_array_equal(table.numbers("sd"), [0.5, 0.5])
    records = np.array([(1.5, b"a")], dtype=[("y", float), ("site", "S1")])
    assert read_table(records, ["y"]).labels("site").tolist() == ["a"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"t": [1, 2], "y": [1]}, "same length"),
        ({"t": [1, 2], "y": np.ones((2, 2))}, "one real number"),
        ({"t": [1], "y": [1j]}, "one real number"),
        (np.ones((2, 2)), "cannot be read from this ndarray"),
    ],
)
def test_unusable_arrays(source, message):
    with pytest.raises(ProblemError, match=message):
        read_table(source, ["t", "y"]).numbers("y")


def test_hdf5_in_the_layout_of_bayesim(tmp_path):
    with h5py.File(tmp_path / "runs.h5", "w") as file:
        file["data/axis0"] = np.array([b"V", b"T", b"note", b"J"])
        file["data/axis1"] = np.arange(2)
        blocks = [([b"J", b"V"], [[1.5, 0.1], [2.5, 0.2]]), ([b"T"], [[280], [300]]), ([b"note"], np.zeros(9, "u1"))]
        for i, (names, values) in enumerate(blocks):
            file[f"data/block{i}_items"], file[f"data/block{i}_values"] = np.array(names), values
    table = read_table(tmp_path / "runs.h5", ["V", "J"])
    assert table.headers == ["V", "T", "note", "J"]
    assert_array_equal([table.numbers(name) for name in "VTJ"], [[0.1, 0.2], [280, 300], [1.5, 2.5]])
    with pytest.raises(ProblemError, match="pickled"):
        table.labels("note")


def test_plain_hdf5(tmp_path):
    path = tmp_path / "data.h5"
    with h5py.File(path, "w") as file:
        file["t"], file["y"], file["site"], file["other"], file["count"] = [0, 1], [2, 3], ["a", "b"], [1, 2, 3], 2
        file["runs/second"] = np.array([(4.0, 5.0)], dtype=[("x", float), ("y", float)])
    assert read_table(path, ["t", "y"]).labels("site").tolist() == ["a", "b"]
    assert read_table(path, ["x", "y"]).numbers("y") == [5]
    assert read_table(path, ["y"], sheet="/runs/second").numbers("y") == [5]
    with pytest.raises(ProblemError, match="Choose one"):
        read_table(path, ["y"])
    with pytest.raises(ProblemError, match="same length"):
        read_table(path, ["t", "other"]).numbers("other")


def test_a_huge_dataset_is_refused_before_it_is_read(tmp_path):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("y", shape=(10**12,), dtype=float, chunks=(1000,))
    with pytest.raises(ProblemError, match="over the limit"):
        read_table(tmp_path / "huge.h5", ["y"])


@pytest.mark.parametrize("start", [b"PK\x03\x04", b"\x89HDF\r\n\x1a\n", b"PAR1\x15", b"\xd0\xcf\x11\xe0", b"CDF\x01"])
def test_damaged_binary_files(tmp_path, start):
    (tmp_path / "data").write_bytes(start + bytes(100))
    with pytest.raises(ProblemError, match="Save it"):
        read_table(tmp_path / "data", ["y"])
