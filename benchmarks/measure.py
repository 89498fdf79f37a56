"""Timing whole processes."""

import json
import os
import resource
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    gigabytes: float
    printed: str

    @property
    def json(self):
        return json.loads(self.printed.splitlines()[-1])


def python(*words):
    """Run Python to its end, with no compile cache."""
    environment = os.environ | {"RETRODICT_CACHE": "off"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    # A process starts with its parent's peak memory, so a small one stands between.
    command = [sys.executable, HERE / "measure.py", *map(str, words)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    if run.returncode not in (0, 3):
        raise RuntimeError(f"{words} failed:\n{run.stderr}")
    seconds, cpu_seconds, gigabytes = map(float, run.stderr.splitlines()[-1].split())
    return Run(seconds, cpu_seconds, gigabytes, run.stdout)


def _watch(words):
    start = time.perf_counter()
    status = subprocess.call([sys.executable, *words])
    seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    print(f"\n{seconds} {usage.ru_utime + usage.ru_stime} {peak}", file=sys.stderr)
    sys.exit(status)


def retrodict(*words):
    return python("-m", "retrodict", *words)


def fit(problem, seed, *words):
    """Into the folder `fit-SEED` beside the problem, reusing nothing from it."""
    out = problem.parent / f"fit-{seed}"
    return retrodict("fit", problem, "--out", out, "--seed", seed, "--fresh", "--json", "--no-report", *words)


def row(*cells):
    print(f"| {' | '.join(f'{cell:.3g}' if isinstance(cell, float) else str(cell) for cell in cells)} |", flush=True)


def header(*cells):
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


if __name__ == "__main__":
    _watch(sys.argv[1:])
