"""Feed the table reader damaged files for a while. Anything but a ProblemError fails.

Usage: python tests/fuzz/fuzz_tables.py SECONDS [SEED]
"""

import contextlib
import datetime as dt
import faulthandler
import io
import random
import shutil
import sys
import tempfile
import time
import warnings
import zipfile
from pathlib import Path

import h5py
import numpy as np
import openpyxl
import pandas as pd
from PIL import Image

from retrodict.errors import ProblemError
from retrodict.tables import Matrix, Wide, read_table

TEXTS = [
    "t,y,g\n0,1.5,a\n1,,b\n2,3e-4,a\nTotal,1.5,\n",
    "Title\n#T;y;g\ns;m;\n0,5;1.234,5;x\n\n1;2,25;y\n# note\n2;3;z\n",
    "  t    y  g\n  0  1.5  a\n  1       b\n  2  2.5  c\n",
    '"t"\t"y"\n13/01/2024 10:00\t1\n14/01/2024 11:30 PM\t"2\n"\n',
    "t,y\n2024-01-01T00:00+01:00,0:00:22\n9999-12-31T23:59:59Z,26:00:00.5\n",
    '"t" "y" "g"\n"1" 0 1.5 "a;\'=1"\n"2" 1 2.5 "b"\n',
    ",t,y,g,\n0,0,1.5,,\n1,1,2.5,,late\n",
    "t|y\n5 Jan 2024|23:59\n6 Jan 2024|0:01\n",
    "1,2.5,3\n4,,6\n7,8,9\n\n1,2,3\n4,5,nan\n",
    "Gain 5\n 1,5  2,5  3\n 2,5  3,5  4\n 3,5       5\n 4,5  1,5  6\n",
    "OD\n\nt\tA1\tA2\ty\n0:01\t1\t2\t3\n0:02\t2\t3\t4\n\n600\n\nt\tA1\tA2\ty\n0:01\t5\t6\t7\n",
    ";400;450,5;500\n0;1;2;3\n1;2;3;4\n",
    "Data:  t  y\n  0  1.5\n  1  2.5\n",
    '"t  y  g"\n0,1.5,2\n1,2.5,3\n',
    "A\tTABLE\n\tt\ty\tg\n\t0\t1\t2\n\t1\t2\t3\nB\tQ\t1\tend\n\tu\tv\n\t0\t1\n",
]
PIECES = [
    *",;\t|\"'\n\r #%-+.:/eE019²٣\0\x1c\u00a0\u2212\ufeff",
    *["  ", "\n\n", "t", "y", "NA", "inf", "1e999", "1,234", "Total", "mean", "9" * 400, "0001-01-01", "24:00", "true"],
]


def mutate(rng, text):
    for _ in range(rng.randint(1, 6)):
        start, other = rng.randint(0, len(text)), rng.randint(0, len(text))
        insert = rng.choice(["", rng.choice(PIECES), rng.choice(PIECES), text[other : other + 20]])
        text = text[:start] + insert + text[start + rng.choice([0, 0, 1, 3, 10]) :]
    return text


def flip(rng, content):
    content = bytearray(content)
    for _ in range(rng.randint(1, 4)):
        content[rng.randrange(len(content))] = rng.randrange(256)
    return bytes(content)


def binary_samples():
    book, parquet, hdf5 = io.BytesIO(), io.BytesIO(), io.BytesIO()
    workbook = openpyxl.Workbook()
    for row in [["Title"], ["t", "y", "g"], [dt.date(2024, 1, 1), 1.5, "a"], [dt.time(9), "=1+1", True]]:
        workbook.active.append(row)
    workbook.save(book)
    pd.DataFrame({"t": pd.date_range("2024", periods=2), "y": [1.5, None], "g": ["a", "b"]}).to_parquet(parquet)
    with h5py.File(hdf5, "w") as file:
        file["t"], file["y"] = [0, 1], [1.5, 2.5]
        file["t"].attrs.update(units="days since 2024-01-01", valid_min=0)
        file["y"].attrs.update(scale_factor=0.1, _FillValue=2.5)
    array, png, tiff, grid = io.BytesIO(), io.BytesIO(), io.BytesIO(), np.arange(12, dtype=np.uint16).reshape(3, 4)
    np.save(array, grid)
    Image.fromarray(grid.astype(np.uint8)).convert("RGB").save(png, "png")
    Image.fromarray(grid).save(tiff, "tiff", save_all=True, append_images=[Image.fromarray(grid)])
    return [file.getvalue() for file in (book, parquet, hdf5, array, png, tiff)]


def mutate_sheet(rng, book):
    changed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(book)) as source, zipfile.ZipFile(changed, "w") as target:
        for name in source.namelist():
            parts = source.read(name).decode().split(">")
            for i, part in enumerate(parts):
                if part.endswith(("</v", "</t")) and "xl/" in name and rng.random() < 0.2:
                    parts[i] = mutate(rng, part[:-3]) + part[-3:]
            target.writestr(name, ">".join(parts))
    return changed.getvalue()


def random_input(rng, binaries):
    kind = rng.random()
    if kind < 0.03:
        return mutate_sheet(rng, binaries[0])
    if kind < 0.12:
        return flip(rng, rng.choice(binaries))
    content = mutate(rng, rng.choice(TEXTS)).encode(rng.choice(["utf-8", "utf-8", "utf-16", "cp1252"]), "replace")
    return flip(rng, content) if content and kind < 0.18 else content


def exercise(rng, path):
    wanted = rng.choice([["t", "y"], ["y"], ["t", "y", "g"], [], [1], [1, 2], [3, "t"], ["t", "file"]])
    wide = Wide(keep=rng.choice([[], ["t"], [1]]), names="g", values="y")
    shape = rng.choice([None, None, None, wide, Matrix(rows="t", columns="g", values="y")])
    source = rng.choice([path, path, path.with_name("*")])  # An earlier input lies beside it.
    table = read_table(source, wanted, shape=shape, table=rng.choice([None, None, 1, 2]))
    table = table.take([i for i in range(len(table)) if rng.random() < 0.8])
    options = {
        "since": rng.choice([None, None, dt.date(2024, 1, 1), dt.time(9), mutate(rng, "2024-01-01 10:00")]),
        "format": rng.choice([None, None, None, mutate(rng, "%d/%m/%Y %H:%M")]),
    }
    assert len(table.row_names()) == len(table)
    for name in (*table.headers, *wanted):
        for convert in (table.numbers, table.labels, lambda name: table.times(name, **options)):
            with contextlib.suppress(ProblemError):
                assert len(convert(name)) == len(table)


def main(seconds, seed=0):
    warnings.simplefilter("error", RuntimeWarning)
    rng, binaries, end, count = random.Random(seed), binary_samples(), time.monotonic() + seconds, 0
    path = Path(tempfile.mkdtemp()) / "input"
    print(f"An input that fails is left in {path}")
    while time.monotonic() < end:
        path.write_bytes(random_input(rng, binaries))
        faulthandler.dump_traceback_later(120, exit=True)  # A hang fails too.
        with contextlib.suppress(ProblemError):
            exercise(rng, path)
            shutil.copy(path, path.with_name("earlier"))
        count += 1
    shutil.rmtree(path.parent)
    print(f"{count} inputs gave a table or a clear error")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
