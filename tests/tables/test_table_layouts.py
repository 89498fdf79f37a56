"""Tables that are found by position or by number, reshaped, or joined from many files."""

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from retrodict.errors import ProblemError
from retrodict.tables import Matrix, Wide, read_table

GRID = np.array([[5, 7, 9, 4], [300, 2, 8, 1], [6, 40_000, 3, 2]])
MATRIX, WIDE = Matrix(rows="y", columns="x", values="n"), Wide(keep=["t"], names="well", values="od")


@pytest.fixture
def read(tmp_path):
    def read(content, wanted, **options):
        path = tmp_path / "data.txt"
        if isinstance(content, str):
            path.write_text(content, encoding="utf-8")
        else:
            book = openpyxl.Workbook()
            for row in content:
                book.active.append(row)
            book.save(path)
        return read_table(path, wanted, **options)

    return read


def as_grid(table):
    y, x = (table.numbers(name).astype(int) for name in "yx")
    grid = np.full((y.max() + 1, x.max() + 1), -1.0)
    grid[y, x] = table.numbers("n")
    return grid


BY_POSITION = {
    "commas": "0,1.5\n1,-2.25\n2,30\n3,4\n",
    "commas and spaces": "0, 1.5\n1, -2.25\n2, 30\n3, 4\n",
    "decimal commas between spaces": "0,0 1,5\n1,0 -2,25\n2,0 30,0\n3,0 4,0\n",
    "semicolons and labels": "0;1,5;a, b\n1;-2,25;c\n2;30;d\n3;4;e\n",
    "names that do not line up": "Time - Length / Rate\n s  mm\n0  1.5  7\n1  -2.25  7\n2  30  7\n3  4  7\n",
    "a count above": '"Export"\n4\n0\t1.5\n1\t-2.25\n2\t30\n3\t4\n',
    "settings above": "Gain,5\nDate,2024-01-05\nSlit,2\nLamp,1\nSteps,4\nXYDATA\n0,1.5\n1,-2.25\n2,30\n3,4\n",
    "settings below": "0,1.5\n1,-2.25\n2,30\n3,4\n\nSettings\nGain,5\nSlit,2\n",
    "a header and units": "t,t\ns,m\n0,1.5\n1,-2.25\n2,30\n3,4\n",
    "comments and gaps": "# t y\n0 1.5\n1 -2.25\n\n# paused\n2 30\n3 4\n",
    "a sheet": [["Bench 4"], ["Gain", 5], [], [0, 1.5], [1, -2.25], [2, 30], [3, 4]],
}


@pytest.mark.parametrize("form", BY_POSITION)
def test_columns_by_position(read, form):
    table = read(BY_POSITION[form], [1, 2])
    assert_array_equal([table.numbers(1), table.numbers(2)], [[0, 1, 2, 3], [1.5, -2.25, 30, 4]])


BY_NAME = {
    "a label before the names": "Model: y = b*t\nData:  t   y\n  0  1.5\n  1  -2.25\n",
    "a label before tabs": "Data:\tt\ty\n0\t1.5\n1\t-2.25\n",
    "names in one quote": '2\n"t    y    room temp"\n0,1.5,20\n1,-2.25,20\n',
    "names between spaces": "t y\n0;1,5\n1;-2,25\n",
    "keys in the margin": "\tt\ty\tz\n\t0\t1.5\t1\n\t1\t-2.25\t1\nEND\t7\t8\tvolts\n\tu\tv\n\t0\t9\n",
}


@pytest.mark.parametrize("form", BY_NAME)
def test_headers_and_footers_of_instruments(read, form):
    table = read(BY_NAME[form], ["t", "y"])
    assert_array_equal([table.numbers("t"), table.numbers("y")], [[0, 1], [1.5, -2.25]])


def test_a_decimal_comma_after_a_time_is_no_separator(read):
    assert read("2024-01-01 10:00 1,5\n2024-01-01 11:00 2,5\n", [1, 2]).numbers(2).tolist() == [1.5, 2.5]


def test_a_position_settles_a_repeated_name(read):
    table = read("t,y,t,z\n0,1,5,2\n1,2,6,3\n", [3, "z"])
    assert_array_equal([table.numbers(3), table.numbers("z")], [[5, 6], [2, 3]])


@pytest.mark.parametrize(
    ("text", "wanted", "message"),
    [
        ("9,81\n9,79\n", [1], "one number or two"),
        ("A 9,81\nB 9,79\n", [1, 2], "one number or two"),
        ("0,1\n1,2\n", [3], "has 2 columns"),
        ("0,1\n1,2\n", [0], "counted from 1"),
        ("0,n.d.\n1,2\n2,3\n", [1, 2], "row 1, column 2: 'n.d.'"),
        ("t,y\nl0,1\n1,2\n2,3\n", [2, 1], "row 2, column 't': 'l0'"),
        ("0,1,2\n1,2\n2,3,4\n", [1, 2], "row 2: the other rows have 3"),
        ("0,1\n1,2\nRun 2\n0,5\n1,6\n", [1, 2], "2 tables of numbers, in rows 1 to 2, 4 to 5"),
        ("a,b\nc,d\n", [1], "no rows of numbers"),
    ],
)
def test_doubtful_positions_are_refused(read, text, wanted, message):
    with pytest.raises(ProblemError, match=message):
        read(text, wanted).numbers(wanted[-1])


def test_a_first_row_that_is_left_out_is_reported(read):
    table = read("Gain,1\n1,2\n2,3\n", [1, 2])
    assert table.rows.tolist() == [2, 3] and "row 1" in table.cautions[0]


SEVERAL = {
    "titles": "OD\n\nt,y\n0,1\n1,2\n\nGlow\n\nt,y\n0,5\n1,6\n",
    "a number for a title": "600\n\nt\ty\n0\t1\n1\t2\n\n450\n\nt\ty\n0\t5\n1\t6\n",
    "nothing between": "t,y\n0,1\n1,2\nt,y\n0,5\n1,6\n",
    "another order": "t,y\n0,1\n1,2\n\ny,t\n5,0\n6,1\n",
    "settings between": "t,y\n0,1\n1,2\n\nGain,7\nt,y\n0,5\n1,6\n",
    "commented names": "# t y\n0 1\n1 2\n\n\n# t y\n0 5\n1 6\n",
    "a sheet": [["t", "y"], [0, 1], [1, 2], [], [450], [None, "t", "y"], [None, 0, 5], [None, 1, 6]],
}


@pytest.mark.parametrize("form", SEVERAL)
def test_one_table_among_several(read, form):
    for number, expected in ((1, [1, 2]), (2, [5, 6])):
        assert read(SEVERAL[form], ["t", "y"], table=number).numbers("y").tolist() == expected
    with pytest.raises(ProblemError, match="has no table 3"):
        read(SEVERAL[form], ["t", "y"], table=3)


@pytest.mark.parametrize(
    "content", [[[None, "t", "y"], [None, 0, 1], [], [None, "t", "y"], [None, 0, 5]], "t,y,z\n0,1,2\n\nt,y\n0,5\n"]
)
def test_several_tables_are_refused_until_one_is_chosen(read, content):
    with pytest.raises(ProblemError, match="second table"):
        read(content, ["t", "y"])


def test_tables_of_other_columns_may_be_counted_where_that_leaves_no_doubt(read):
    text = "u,v\n7,8\n8,9\n\nt,y\n0,1\n1,2\n"
    assert [read(text, ["t", "y"], table=n).numbers("y").tolist() for n in (1, 2)] == [[1, 2]] * 2
    doubtful = read(text + "\nt,y\n0,5\n1,6\n", ["t", "y"], table=2)
    assert doubtful.numbers("y").tolist() == [5, 6] and "Other tables are not counted" in doubtful.cautions[0]


@pytest.mark.parametrize(
    ("content", "keep"),
    [
        ("t,400,450.5\n0,1,3\n1,2,4\n", "t"),
        ("Scan\nt;400;450,5\ns;V;V\n0;1;3\n1;2;4\n", "t"),
        ("t,400,450.5,Remarks\n0,1,3,cloudy\n1,2,4,\n", "t"),
        ("t 400 450.5\n0 1 3\n1 2 4\n", "t"),
        ("t,400,450.5\n0,1,3\n1,2,4\n", 1),
        (",400,450.5\n0,1,3\n1,2,4\n", 1),
        ([["t", 400, 450.5], [0, 1, 3], [1, 2, 4]], "t"),
        ([[None, 400, 450.5], [0, 1, 3], [1, 2, 4]], 1),
    ],
)
def test_wide_tables_with_numbers_for_names(read, content, keep):
    table = read(content, [keep, "nm", "y"], shape=Wide(names="nm", values="y"))
    assert [table.numbers(n).tolist() for n in (keep, "nm", "y")] == [
        [0, 1, 0, 1],
        [400, 400, 450.5, 450.5],
        [1, 2, 3, 4],
    ]
    assert not table.cautions


def test_faults_in_a_wide_table_are_named_as_in_the_file(read):
    table = read("t,Temp (C),A1,A2,B1\n0,30,1,2,3\n1,30,2,OVER,4\n", ["t", "well", "od"], shape=WIDE)
    assert "'Temp (C)', unlike the rest" in table.cautions[0]
    with pytest.raises(ProblemError, match="row 3, column 'A2': 'OVER'"):
        table.numbers("od")
    with pytest.raises(ProblemError, match="add it to `keep`"):
        table.numbers("well")
    assert table.take(table.texts("well") == "B1").row_names().tolist() == ["2 under B1", "3 under B1"]
    with pytest.raises(ProblemError, match="column 3 is another 't'"):
        read("t,A1,t,A2\n0,1,5,2\n", [1, "od"], shape=Wide(names="well", values="od"))


def test_a_table_that_is_long_already_is_left_as_it_is(read):
    assert read("t,od,well\n0,1,A1\n0,2,A2\n", ["t", "od", "well"], shape=WIDE).numbers("od").tolist() == [1, 2]
    assert read("y,x,n\n0,0,7\n3,1,8\n", ["y", "x", "n"], shape=MATRIX).numbers("y").tolist() == [0, 3]


@pytest.mark.parametrize("form", ["png", "tiff", "npy", "array", "list", "frame", "text", "counted", "sheet"])
def test_a_matrix_in_any_format(tmp_path, read, form):
    source = {"array": GRID, "list": GRID.tolist(), "frame": pd.DataFrame(GRID)}.get(form, tmp_path / f"grid.{form}")
    if form in ("png", "tiff"):
        Image.fromarray(GRID.astype(np.uint16)).save(source)
    elif form == "npy":
        np.save(source, GRID)
    elif form == "text":
        np.savetxt(source, GRID, header="Exposure 2 s")
    elif form == "counted":
        pd.DataFrame(GRID).to_csv(source, index=False)
    if form == "sheet":
        table = read([["Spot"], *([None, *row] for row in GRID.tolist())], "yxn", shape=MATRIX)
    else:
        table = read_table(source, "yxn", shape=MATRIX)
    assert_array_equal(as_grid(table), GRID)


def test_rows_of_missing_values_keep_their_place_in_a_matrix(read):
    assert_array_equal(as_grid(read("nan,nan\n1,2\nnan,nan\n3,4\n", "yxn", shape=MATRIX))[[1, 3]], [[1, 2], [3, 4]])


@pytest.mark.parametrize("text", [",1,2\nA,5,6\nB,7,8\n", ",0,1\n0,5,6\n1,7,8\n", "y/x,2,4\n1,5,6\n3,7,8\n"])
def test_a_matrix_with_named_rows_is_sent_to_wide(read, text):
    with pytest.raises(ProblemError, match=r"seems to name the rows.*wide"):
        read(text, "yxn", shape=MATRIX)


def test_frames_and_colours_must_be_chosen(tmp_path):
    frames = [Image.fromarray((GRID * n).astype(np.float32)) for n in (1, 2)]
    frames[0].save(stack := tmp_path / "stack.tif", save_all=True, append_images=frames[1:])
    assert_array_equal(as_grid(read_table(stack, "yxn", shape=MATRIX, table=2)), 2 * GRID)
    pixels = np.stack([GRID % 7, GRID % 11, GRID % 13], axis=-1).astype(np.uint8)
    Image.fromarray(pixels).save(colour := tmp_path / "colour.png")
    green = Matrix(rows="y", columns="x", values="n", channel="green")
    assert_array_equal(as_grid(read_table(colour, "yxn", shape=green)), GRID % 11)
    for path, shape, message in [
        (stack, MATRIX, "2 frames"),
        (colour, MATRIX, "in colour"),
        (colour, None, "an image"),
    ]:
        with pytest.raises(ProblemError, match=message):
            read_table(path, "yxn", shape=shape)


def test_many_files_keep_their_own_styles_and_faults(tmp_path):
    (folder := tmp_path / "day [1]").mkdir()
    texts = {"run2": "t,y\n0,1.5\n", "run10": "Y;t\n2,5;1\n3,5;2\nSum;3\n", "run11": "t,y\n3,oops\n", "~$run": "x"}
    for stem, text in texts.items():
        (folder / f"{stem}.csv").write_text(text)
    table = read_table(folder / "*run*.csv", ["file", "t", "y"])
    assert table.texts("file").tolist() == ["run2", "run10", "run10", "run11"]
    assert table.take([0, 1, 2]).numbers("y").tolist() == [1.5, 2.5, 3.5]
    assert all("run10.csv" in caution for caution in table.cautions) and len(table.cautions) == 2
    assert not table.take([0]).cautions
    with pytest.raises(ProblemError, match=r"run11.csv, row 2, column 'y': 'oops'"):
        table.numbers("y")
    with pytest.raises(ProblemError, match="given twice"):
        read_table([folder / "run2.csv", folder / "run?.csv"], ["y"])
    with pytest.raises(ProblemError, match=r"No file matches.*run10.csv"):
        read_table(folder / "*.txt", ["y"])


def test_files_of_one_name_are_told_apart(tmp_path):
    for name in ("a/scan.001", "a/scan.002", "b/scan.001"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("y\n1\n")
    assert read_table(tmp_path / "*/scan.001", ["file", "y"]).texts("file").tolist() == ["a/scan", "b/scan"]
    assert read_table(tmp_path / "a/*", ["file", "y"]).texts("file").tolist() == ["scan.001", "scan.002"]
