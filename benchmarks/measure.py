"""Timing whole processes."""

import json
import os
import resource
import subprocess
import sys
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
    # A process starts with its parent's peak memory, so a small one stands between.
    command = [sys.executable, __file__, *map(str, words)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    if run.returncode not in (0, 3):
        raise RuntimeError(f"{words} failed:\n{run.stderr}")
    seconds, gigabytes = map(float, run.stderr.splitlines()[-1].split())
    return Run(seconds, gigabytes, run.stdout)


def _watch(words):
    start = time.perf_counter()
    status = subprocess.call([sys.executable, *words])
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    print(f"\n{time.perf_counter() - start} {peak}", file=sys.stderr)
    sys.exit(status)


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


if __name__ == "__main__":
    _watch(sys.argv[1:])
