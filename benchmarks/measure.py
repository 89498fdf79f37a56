"""Timing whole processes."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Run:
    seconds: float
    gigabytes: float
    printed: str

    @property
    def json(self):
        return json.loads(self.printed.splitlines()[-1])


def python(*words, cache="off"):
    """Run Python to its end. The compile cache is off unless a folder is given."""
    environment = os.environ | {"RETRODICT_CACHE": str(cache)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, words)], stdout=out, stderr=errors, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        out.seek(0), errors.seek(0)
        if process.returncode not in (0, 3):
            raise RuntimeError(f"{words} failed:\n{errors.read()}")
        return Run(seconds, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6), out.read())


def retrodict(*words, cache="off"):
    return python("-m", "retrodict", *words, cache=cache)


def fit(problem, seed, *words, cache="off"):
    """Into the folder `fit-SEED` beside the problem, reusing nothing from it."""
    out = problem.parent / f"fit-{seed}"
    return retrodict(
        "fit", problem, "--out", out, "--seed", seed, "--fresh", "--json", "--no-report", *words, cache=cache
    )


def row(*cells):
    print(f"| {' | '.join(f'{cell:.3g}' if isinstance(cell, float) else str(cell) for cell in cells)} |", flush=True)


def header(*cells):
    print()
    row(*cells)
    print("|---" * len(cells) + "|")
