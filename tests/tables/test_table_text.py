"""Text files as people, spreadsheets and instruments write them."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from retrodict.errors import ProblemError
from retrodict.tables import MissingColumn, read_table, read_text

NAN = np.nan


@pytest.fixture
def read(tmp_path):
    def read(text, wanted=("t", "y"), encoding="utf-8", **options):
        path = tmp_path / "data.csv"
        path.write_bytes(text.encode(encoding))
        return read_table(path, wanted, **options)

    return read


SAME_TABLE = {
    "clean": "t,y\n0,1.5\n1,-2.25\n2,30\n",
    "semicolons": "t;y\r\n0;1,5\r\n1;-2,25\r\n2;30",
    "carriage returns": "t\ty\r0\t1,5\r1\t\u22122,25\r2\t30\r",
    "doubled returns": "t,y\r\r\n0,1.5\r\r\n1,-2.25\r\r\n2,30\r\r\n",
    "quoted commas": '"t","y"\n"0","1,5"\n"1","-2,25"\n"2","30"\n',
    "aligned": "  t      y\n  0    1.5\n  1  -2.25\n  2     30\n",
    "aligned with gaps": "t   room temp   y\n0   20          1.5\n1               -2.25\n2   21          30\n",
    "savetxt": "# t, y\n0.0e+00 1.5e+00\n1.0e+00 -2.25e+00\n2.0e+00 3.0e+01\n",
    "gnuplot": "#\tt\ty\n0\t1.5\n1\t-2.25\n2\t30\n",
    "fortran": " t y\n 0.0D+00 1.5D+00\n 1.0D+00 -2.25D+00\n 2.0D+00 0.3000+002\n",
    "row names": '"t" "y"\n"1" 0 1.5\n"2" 1 -2.25\n"3" 2 30\n',
    "row names and a blank line": '"t" "y" "g"\n"p" 0 1.5 "a"\n"q" 1 -2.25 "b"\n"r" 2 30 "a"\n\n',
    "row names and gaps": '"t","y","z"\n"1",0,1.5,\n"2",1,-2.25,4\n"3",2,30,\n',
    "row names and an empty column": '"t","y","z"\n"1",0,1.5,\n"2",1,-2.25,\n"3",2,30,\n',
    "row numbers, all quoted": '"t","y"\n"1","0","1.5"\n"2","1","-2.25"\n"3","2","30"\n',
    "quoted labels and trailing separators": '"g","t","y"\n"a",0,1.5,\n"b",1,-2.25,\n"c",2,30,\n',
    "index and an empty column": ",t,y,z\n0,0,1.5,\n1,1,-2.25,\n2,2,30,\n",
    "separator after the header": "t,y,\n0,1.5\n1,-2.25\n2,30\n",
    "leading separators": "\tt\ty\n\t0\t1.5\n\t1\t-2.25\n\t2\t30\n",
    "remarks with no name": "t,y,\n0,1.5,ok\n1,-2.25,ok\n2,30,warm\n",
    "a jotting beside the table": "t,y,\n0,1.5,\n1,-2.25,9.75\n2,30,\n",
    "no notes at all": "t,y,note\n0,1.5\n1,-2.25\n2,30\n",
    "index column": ",t,y\n0,0,1.5\n1,1,-2.25\n2,2,30\n",
    "markdown": "| t | y |\n|---|---|\n| 0 | 1.5 |\n| 1 | -2.25 |\n| 2 | 30 |\n",
    "title with the names": "y against t\nRun,7\n\nt,y\n0,1.5\n1,-2.25\n2,30\n",
    "comment with the names": "# t y\nt,y\n0,1.5\n1,-2.25\n2,30\n",
    "units": "t,y\ns,1/m\n0,1.5\n1,-2.25\n2,30\n",
    "units of pure numbers": "t,y\n-,-\n0,1.5\n1,-2.25\n2,30\n",
    "blank rows and comments": 't,y\n\n0,1.5\n,\n#9,9\n# 5" pipe\n1,-2.25\n \n2,30\n\n',
    "trailing separators": "t,y\n0,1.5,\n1,-2.25,,\n2,30,\n",
    "notes left off": "t,y,note\n0,1.5\n1,-2.25,cloudy, cold\n2,30\n",
    "note over two lines": 't,y,note\n0,1.5,"one,\ntwo"\n1,-2.25,\n2,30,\n',
    "case and space": " T , Y \n0, 1.5\n1, -2.25\n2, 30\n",
    "totals": "t,y\n0,1.5\n1,-2.25\n2,30\nTotal,29.25\nMean,9.75\n",
    "footer": "t,y\n0,1.5\n1,-2.25\n2,30\nEnd of data\n\nOperator:,Ann\n",
    "files joined": "t,y\n0,1.5\n1,-2.25\nt,y\n2,30\n",
    "numbered samples": "id,t,y\n#1,0,1.5\n#2,1,-2.25\n#3,2,30\n",
    "damage elsewhere": "z,t,y,z\n1.2.3,0,1.5,\n1,1,-2.25,inf\n2,2,30,x\n",
}


@pytest.mark.parametrize("form", SAME_TABLE)
def test_forms_of_one_table(read, form):
    table = read(SAME_TABLE[form])
    assert_array_equal(table.numbers("t"), [0, 1, 2])
    assert_array_equal(table.numbers("y"), [1.5, -2.25, 30])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t,y\n0,1\n1,2..5\n", "row 3, column 'y': '2..5' is not a number"),
        ("t,y\n0,1\n1,1_000\n", "row 3, column 'y'"),
        ("t,y\n0,n.d.\n1,2\n2,3\n", "row 2, column 'y'"),
        ("t,y\n0,1\n1,2\nl0,3\n", "row 4, column 't'"),
        ("t,y,z\n,n.d.,n.d.\n1,2,3\n", "row 2, column 'y'"),
        ("t,y\n0,1\n1,<0.05\n", "censored_below"),
        ("t,y\n0,1\n1,1e999\n", "row 3, column 'y'.*infinite"),
        ("t,y\n0,1\n1,12%\n", "percentage"),
        ("t,y\n0,1\n#DIV/0!,2\n", "row 3, column 't'"),
        ("t;y\n0,5;41.022.917\n", "row 2, column 'y'.*lost its decimal mark"),
        ("t;y\n0,5;1.234\n1;2.500\n", "could mean 1.234 or 1234"),
        ("t;y\n0;987\n1;1.234\n", "could mean 1.234 or 1234"),
        ("t\ty\n0\t1,234\n1\t2,500\n", "could mean 1.234 or 1234"),
        ('t,y\n0,1.5\n1,"1,234"\n', "row 3.*could mean"),
        ("t;y\n0;1,5\n1;2.5\n2;3,5\n", "row 3.*another decimal mark"),
        ("t,y\n0,1,5\n1,2,5\n", "row 2: .* this row has 3"),
        ("t,x,y\n0,1,2\n1,3\n2,1,4\n", "row 3: .* this row has 2"),
        ("t,y,z\n0,1,2\n1,3\n2,1,4\n", "row 3: .* this row has 2"),
        ("t y\n0,1\n1,2\n", "do not line up"),
        ("t y\n7 0 1\n8 1 2\n", "do not line up"),
        ("t  /  y\n1  2  3\n", "row 1: the names do not line up"),
        ("t;y;\n7;0;1\n8;1;2\n", "row 1: column 3 has no name"),
        ("t,y,z,\n7,0,1,5\n8,1,2,\n9,2,3,\n6,3,4,5\n", "column 4 has no name"),
        ("t,y,\n,0,1\n,1,2\n", "column 3 has no name"),
        ("t,y,g\n7,0,1,a\n8,1,2,b\n", "column 4 has no name"),
        ("t y g\n7 0 1 a\n8 1 2 b\n", "column 4 has no name"),
        ("t,y,g\n7,0,1,\n8,1,2,b\n9,2,3,\n", "column 4 has no name"),
        ('"t","y"\n"0","1","5"\n"2","3","5"\n', "do not line up"),
        (",t,y,z\n1,2,3\n2,3,4\n", "row 1: no row has a cell under 'z'"),
        (",t,y,z\n0.5,2,3,\n1.5,3,4,\n", "no row has a cell under 'z'"),
        ("Fields:,t,y,z\n1,2,3\n2,3,4\n", "no row has a cell under 'z'"),
        ("run no t y z\n1 0 2 3\n2 1 3 4\n", "no row has a cell under 'z'"),
        ("t,y,y\n0,1,2\n", "columns 2 .* and 3 .* could each be 'y'"),
        ("t,y\n0,1\n1,2\n\nt,y\n0,5\n", "row 5.*second table"),
        ("t,y\n0,1\n1,2\n\nRun 2\n0,5\n", "row 5.*second table"),
        ("t,y\n0,1\n1,2\n\na,b\n0,5\n", "row 5.*second table"),
        ("site,t,y\na,0,1\nb,1,2\nTotal,1,3\n", "row 4.*totals"),
        ("t,y\n0,1\n1,2\n2,4\n,7\n", "row 5.*totals"),
        ('t,y,note\n0,1,"\n1,2,\n2,3,"\n', "row 2: a quote"),
        ("", "no column 't'. It is empty"),
    ],
)
def test_doubtful_files_are_refused(read, text, message):
    with pytest.raises(ProblemError, match=message):
        table = read(text)
        table.numbers("t"), table.numbers("y")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("t;y\n0;1,234\n1;2,500\n", [1.234, 2.5]),
        ("t;y\n0;1.234\n1;2.500\n", [1.234, 2.5]),
        ("t\ty\n0,5\t1,234\n1\t2,500\n", [1.234, 2.5]),
        ('t,y\n0.5,"1,234"\n1,12\n', [1234, 12]),
        ('t,y\n0,"1,234.5"\n1,"2,500"\n', [1234.5, 2500]),
        ("t;y\n0;1.234,5\n1;2.500\n", [1234.5, 2500]),
        ("t;y\n0;1\u00a0234,5\n1;2 500\n", [1234.5, 2500]),
        ("y\n1,5\n2,25\n", [1.5, 2.25]),
        ("t,y\n0,\n1,NA\n2,#N/A\n3,-\n4,n/a\n5\n#N/A,1\n", [NAN] * 6 + [1]),
        ("dose,y\nmin,1\n\nmax,2\n\nlost,\n\nmax,3\n\nMean,2\nSD,1\n", [1, 2, NAN, 3]),
        ("t,y,z\n0,1,1\n1,2,1\n,1.5,mean\n", [1, 2]),
        ('"time\n(s)",y\n0,1\n', [1]),
        ("kind,y\ntotal,1\nfree,2\ntotal,3\n", [1, 2, 3]),
        ("y,12:30\nPlate,7\n\nt,y\n0,1\n1,2\n", [1, 2]),
        ("t,y\n0,1\n1,2\n\nResults\nslope,0.5,0.1,ok\n", [1, 2]),
    ],
)
def test_numbers_that_the_file_settles(read, text, expected):
    assert_array_equal(read(text, ["y"]).numbers("y"), expected)


def test_numbers_beside_unnamed_words_do_not_serve_as_labels(read):
    table = read("t,g\n7,0,a\n8,1,b\n", ["t", "g"])
    assert "Column 3 has no name" in table.cautions[0]
    with pytest.raises(ProblemError, match="column 3 has no name in the header"):
        table.groups("g")


@pytest.mark.parametrize(("last", "doubtful"), [("1.234", True), ("1.23", False)])
def test_points_that_could_separate_thousands_are_reported(read, last, doubtful):
    table = read(f"t\ty\n0\t987\n1\t{last}\n")
    assert_array_equal(table.numbers("y"), [987, float(last)])
    assert bool(table.cautions) == doubtful


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encodings(read, encoding):
    table = read("#°C;µg\n1;2\n", ["°C", "\u03bcg"], encoding)
    assert table.headers == ["°C", "µg"]
    assert table.numbers("\u03bcg") == [2]


def test_rows_and_notes_say_what_was_read(read):
    table = read("Title\nT;y\ns;m\n0;1,5\n# paused\n\n1;2\nSum;3,5\n")
    assert_array_equal(table.rows, [4, 7])
    notes = " ".join(table.notes)
    for fact in ("semicolons", "decimal commas", "header is row 2", "Units in row 3", "Comments in row 5"):
        assert fact in notes
    assert "Totals in row 8" in notes and "'T' serves as 't'" in notes


def test_case_match_yields_to_the_problems_own_spellings(read):
    assert_array_equal(read("T,t,y\n300,1,2\n").numbers("t"), [1])
    with pytest.raises(MissingColumn):
        read("T,y\n300,2\n", reserved=["T"])
    with pytest.raises(MissingColumn):
        read("T,y\n300,2\n", ["t", "T"])
    with pytest.raises(ProblemError, match="could each be"):
        read("AB,Ab\n1,2\n", ["ab"])


def test_missing_column_offers_the_closest_header(read):
    with pytest.raises(MissingColumn, match="Did you mean 'heigth'") as caught:
        read("The height against t\n\nt,heigth\n0,1\n", ["t", "height"], label="ball")
    assert (caught.value.name, caught.value.headers, caught.value.label) == ("height", ["t", "heigth"], "ball")


def test_only_rows_still_in_the_table_can_fail(read):
    table = read("t,y\n0,1\n1,oops\n2,inf\n3,4\n")
    assert_array_equal(table.take([True, False, False, True]).numbers("y"), [1, 4])
    assert_array_equal(table.take([3, 2]).numbers("y", finite=False), [4, np.inf])
    assert len(table.take([])) == 0
    with pytest.raises(ProblemError, match="row 3, column 'y': 'oops'"):
        table.take([3, 1, 0]).take([1]).numbers("y")


def test_labels(read):
    table = read("ion,dose,y\nCl,1,0\nN/A,2,0\ne\u0301,,0\né,1,0\nna+,1,0\nNa+,1,0\n", ["ion", "dose"])
    assert table.labels("ion").tolist() == ["Cl", "", "é", "é", "na+", "Na+"]
    assert_array_equal(table.labels("dose"), [1, 2, NAN, 1, 1, 1])
    assert "both 'na+' and 'Na+'" in table.notes[-1]


@pytest.mark.parametrize("row", ["{0},{1},a", '"{0}",{1},"a,b"', "{0};{1};a", "{0}   {1} a"])
def test_a_long_file_keeps_values_and_row_numbers(read, row):
    lines = [row.format("t", "y")] + [row.format(i, f"{i}.25") for i in range(21_199)] + [row.format("Sum", 1)]
    lines[15_000] = "# paused"
    lines[10_000] = row.format(9999, "oops")
    table = read("\n".join(lines))
    expected = np.delete(np.arange(21_199), 14_999)
    assert_array_equal(table.numbers("t"), expected)
    assert_array_equal(table.rows, expected + 2)
    assert_array_equal(table.take(expected != 9999).numbers("y"), expected[expected != 9999] + 0.25)
    with pytest.raises(ProblemError, match="row 10001, column 'y'"):
        table.numbers("y")


def test_row_limit(read, monkeypatch):
    monkeypatch.setattr("retrodict.tables.table.MAX_ROWS", 3)
    assert len(read("t,y\n" + "1,2\n" * 3)) == 3
    with pytest.raises(ProblemError, match="over the limit"):
        read("t,y\n" + "1,2\n" * 4)


def test_unreadable_paths(tmp_path):
    (tmp_path / "data.csv").write_bytes(bytes(range(256)))
    for name, message in [("dta.csv", "Did you mean 'data.csv'"), ("", "is a folder"), ("data.csv", "is not text")]:
        with pytest.raises(ProblemError, match=message):
            read_text(tmp_path / name)


def test_a_csv_needs_no_heavy_library(tmp_path):
    (tmp_path / "data.csv").write_text("t,y\n1,2\n")
    script = (
        "import sys; from retrodict.tables import read_table; read_table('data.csv', ['y']).numbers('y');"
        "print(sorted({'pandas', 'pyarrow', 'openpyxl', 'h5py'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "[]"


@pytest.mark.parametrize("label", ["NA", "Na", "Nan", "NULL", "None", "--"])
def test_a_label_that_could_mean_missing_is_kept_and_reported(read, label):
    table = read(f"group,y\n{label},1\nEU,2\nnan,3\nn/a,4\n", ["group"])
    assert table.groups("group").tolist() == [label, "EU", "", ""]
    assert f"holds {label!r}, which counts as a label" in table.cautions[0]
    assert read(f"group,y\n{label},1\n{label},2\n", ["group"]).groups("group").tolist() == [label, label]
    assert_array_equal(read(f"group,y\n{label},1\n7,2\n", ["group"]).groups("group"), [NAN, 7])


def test_counts_and_ratios_below_the_totals_are_no_readings(tmp_path):
    (tmp_path / "t.csv").write_text("id,t,y\nA,1,2\nB,2,4\nC,3,6\n,,\nAverage,2,4\nStDev,1,2\nn,3,3\nCV%,50,50\n")
    assert read_table(tmp_path / "t.csv", ["t", "y"]).numbers("y").tolist() == [2, 4, 6]
