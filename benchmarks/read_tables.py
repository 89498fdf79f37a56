"""CPU time and peak memory of reading a long CSV file of runs: six columns, a few failed runs.

Usage: python benchmarks/read_tables.py [ROWS]
"""

import io
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from retrodict.tables import read_table, write_csv

NAMES = ["a", "b", "c", "V", "T", "J"]
BLOCK_ROWS = 100_000


def write_runs(path: Path, num_blocks: int) -> None:
    rng = np.random.default_rng(0)
    columns = {name: rng.random(BLOCK_ROWS) for name in NAMES}
    columns["V"], columns["T"] = columns["V"].round(2), rng.choice([280.0, 300.0, 320.0], BLOCK_ROWS)
    columns["J"][::1000] = np.nan
    block = io.StringIO()
    write_csv(block, columns)
    header, _, rows = block.getvalue().partition("\n")
    with path.open("w") as file:
        file.writelines([header + "\n"] + [rows] * num_blocks)


def main(num_rows: int = 5_000_000) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "runs.csv"
        write_runs(path, max(1, num_rows // BLOCK_ROWS))
        start = time.process_time()
        table = read_table(path, NAMES)
        split = time.process_time()
        columns = [table.numbers(name) for name in NAMES]
        end = time.process_time()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"{len(columns[0]):,} rows, {path.stat().st_size / 1e6:.0f} MB of text")
        print(f"CPU: {split - start:.1f} s to split, {end - split:.1f} s to convert; peak memory {peak:.2f} GB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
