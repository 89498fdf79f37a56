"""Random tables, written in random styles, must come back exactly."""

import csv
import io
import random
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from retrodict.errors import ProblemError
from retrodict.tables import Matrix, Wide, read_table, write_csv


def random_file(rng, path, damage=None):
    """Write a table. Returns its columns and the number of each row. `damage` replaces the last cell."""
    names = rng.sample(["t", "y", "x1", "Temp/°C", "µ", "sd_y"], rng.randint(2, 4))
    separator = rng.choice([",", ";", "\t", " ", "   ", "|"])
    mark = "." if separator == "," else rng.choice(".,")
    missing = rng.choice(["NA", "nan", "#N/A"] + [""] * (" " not in separator))
    values = [[rng.gauss(0, 1) * 10 ** rng.randint(-20, 20) for _ in names] for _ in range(rng.randint(3, 12))]
    for row in values:
        row[-1] = np.nan if rng.random() < 0.2 else row[-1]
    quote, end = rng.choice(["", "", '"']), rng.choice(["", separator])

    def line(cells):
        return separator.join(quote + cell + quote for cell in cells) + end

    lines = rng.sample(["Bench 4, second try", "", "# gain: 1,5", "Date;2024-01-05", " ".join(names) + " log"], 2)
    lines.append(rng.choice(["", "#", "# "]) + line(rng.choice([name, name.swapcase()]) for name in names))
    lines += [line(rng.choice(["s", "[m]", "mg/L"]) for _ in names)] * rng.randint(0, 1)
    numbers = []
    for row in values:
        lines += rng.choice([[], [], [], [""], ["# refilled"]])
        cells = [missing if np.isnan(value) else repr(value).replace(".", mark) for value in row]
        lines.append(line([*cells[:-1], damage] if damage and row is values[-1] else cells))
        numbers.append(len(lines))
    lines += rng.choice([[], [""], ["", "End"], [line(["Total"] + ["1"] * (len(names) - 1))]])
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
    path.write_bytes(rng.choice(["\n", "\r\n", "\r"]).join(lines).encode(encoding))
    return dict(zip(names, np.transpose(values), strict=True)), numbers


@pytest.mark.parametrize("seed", range(5))
def test_any_style_gives_the_same_numbers_and_rows(tmp_path, seed):
    rng = random.Random(seed)
    for _ in range(100):
        columns, numbers = random_file(rng, tmp_path / "data.txt")
        table = read_table(tmp_path / "data.txt", columns)
        assert_array_equal(table.rows, numbers)
        for name, values in columns.items():
            assert_array_equal(table.numbers(name), values)


@pytest.mark.parametrize("seed", range(3))
def test_positions_give_what_names_give(tmp_path, seed):
    rng = random.Random(seed)
    for _ in range(100):
        columns, numbers = random_file(rng, tmp_path / "data.txt")
        table = read_table(tmp_path / "data.txt", range(1, len(columns) + 1))
        assert_array_equal(table.rows, numbers)
        for position, values in enumerate(columns.values(), 1):
            assert_array_equal(table.numbers(position), values)


def random_grids(rng, path, count, header=None):
    """Write some grids of one width in one style, each under a title and the header, if there is one."""
    separator, width = rng.choice([",", ", ", ";", "\t", " ", "   "]), len(header or range(rng.randint(2, 6)))
    mark, lines, grids = "." if "," in separator else rng.choice(".,"), [], []
    for number in range(count):
        digits = rng.choice([0, 2, 5])
        grid = np.array([[round(rng.gauss(0, 50), digits) for _ in range(width)] for _ in range(rng.randint(4, 9))])
        grid[rng.randrange(len(grid)), -1] = rng.choice([np.nan, 7])
        lines += rng.choice([["", "Next plate"], ["", f"Read {number}", ""]] if number else [[], ["Bench 4, try 2"]])
        lines += [separator.join(header)] if header else []
        lines += [separator.join(f"{x:.{digits}f}".replace(".", mark) for x in row) for row in grid]
        grids.append(grid)
    path.write_bytes(rng.choice(["\n", "\r\n"]).join(lines).encode(rng.choice(["utf-8", "utf-16"])))
    return grids


@pytest.mark.parametrize("seed", range(3))
def test_any_one_of_several_matrices_comes_back(tmp_path, seed):
    rng, shape = random.Random(seed), Matrix(rows="y", columns="x", values="n")
    for _ in range(60):
        grids = random_grids(rng, tmp_path / "data.txt", rng.randint(1, 3))
        for number, grid in enumerate(grids, 1):
            table = read_table(tmp_path / "data.txt", ["n"], shape=shape, table=number if grids[1:] else None)
            assert len(table) == grid.size
            assert_array_equal(table.numbers("n"), grid[table.numbers("y").astype(int), table.numbers("x").astype(int)])
        if grids[1:]:
            with pytest.raises(ProblemError, match="tables"):
                read_table(tmp_path / "data.txt", ["n"], shape=shape)


@pytest.mark.parametrize("seed", range(3))
def test_wide_tables_in_many_files_of_different_styles_come_back(tmp_path, seed):
    rng, shape = random.Random(seed), Wide(keep=["t"], names="well", values="od")
    for _ in range(30):
        wells, number = rng.choice([["A1", "A2", "B1"], ["400", "450"], ["left"]]), rng.randint(1, 2)
        grids = [random_grids(rng, tmp_path / f"run{i}.txt", 2, ["t", *wells])[number - 1] for i in (9, 10, 11)]
        table = read_table(tmp_path / "run*.txt", ["file", "well", "t", "od"], shape=shape, table=number)
        assert len(table) == sum(grid[:, 1:].size for grid in grids)
        for i, grid in zip((9, 10, 11), grids, strict=True):
            for j, well in enumerate(wells, 1):
                series = table.take((table.texts("file") == f"run{i}") & (table.texts("well") == well))
                assert_array_equal([series.numbers("t"), series.numbers("od")], grid[:, [0, j]].T)


@pytest.mark.parametrize("damage", ["1.2.3", "12x", "1e", "--4", "inf", "#REF!"])
def test_damage_is_found_by_row_in_any_style(tmp_path, damage):
    rng = random.Random(damage)
    for _ in range(40):
        columns, numbers = random_file(rng, tmp_path / "data.txt", damage)
        with pytest.raises(ProblemError, match=f"row {numbers[-1]}, column"):
            read_table(tmp_path / "data.txt", columns).numbers(list(columns)[-1])


@pytest.mark.parametrize("seed", range(5))
def test_what_is_written_is_read_back(tmp_path, seed):
    rng = random.Random(seed)
    texts = [
        "=1+1",
        "-x",
        "+a",
        "@b",
        "'=c",
        "'d",
        "#e",
        "a,b",
        "a;b",
        'say "hi"',
        "<script>",
        "$x$",
        "two\nlines",
    ]
    for _ in range(60):
        names = rng.sample(texts[:-1], rng.randint(1, 4))
        columns = {
            name: [rng.choice(texts) for _ in range(5)]
            if rng.random() < 0.4
            else [rng.choice([np.nan, -np.inf, 1.234, rng.gauss(0, 1) * 1e-300, rng.random()]) for _ in range(5)]
            for name in names
        }
        write_csv(tmp_path / "out.csv", columns)
        table = read_table(tmp_path / "out.csv", names)
        for name, values in columns.items():
            assert_array_equal(table.labels(name), values)


def test_text_is_not_written_as_a_formula():
    stream = io.StringIO()
    write_csv(stream, {"=name": ["=1+1", "@a"], "y": [-0.1, np.nan]})
    assert list(csv.reader(stream.getvalue().splitlines())) == [["'=name", "y"], ["'=1+1", "-0.1"], ["'@a", ""]]


@pytest.mark.parametrize("before", ["", "a", "a;", "a,", "a|", "a\t", "a\r", "a\n", "a\r\n", "\t", 'a;"', "a; ", "a;'"])
def test_no_separator_uncovers_a_formula(tmp_path, before):
    labels = [before + formula for formula in ("=1+1", "+f(1)", "-f(1)", "@f(1)")]
    columns = {"x": [1, 2, 3, 4], "site" + labels[0]: labels}
    write_csv(tmp_path / "out.csv", columns)
    pieces = re.split(r"[,;|\t\r\n]", (tmp_path / "out.csv").read_bytes().decode())
    assert not [piece for piece in pieces if piece.lstrip(' "').startswith(tuple("=+-@"))]
    assert read_table(tmp_path / "out.csv", columns).texts("site" + labels[0]).tolist() == labels


def test_a_label_cannot_continue_a_negative_number():
    write_csv(stream := io.StringIO(), {"x": [-1], "site": ["2+f(1)"]})
    assert stream.getvalue() == 'x,site\n-1,"2+f(1)"\n'
