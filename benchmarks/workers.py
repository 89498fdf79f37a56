"""Wall time of a whole fit, as a process, with one worker and with eight, for a simulator that sleeps 0.5 s a run.

Usage: python benchmarks/workers.py [function|command] [ENGINE]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SIMULATOR = """
import math, sys, time

def decay(t, amount, rate, floor):
    time.sleep(0.5)
    return [amount * math.exp(-rate * each) + floor for each in t]

if __name__ == "__main__":
    times = [float(word) for word in open(sys.argv[1]).read().split()[1:]]
    print("level", *decay(times, *map(float, sys.argv[2:])), sep="\\n")
"""
MODELS = {
    "function": 'function = "decay.py:decay"',
    "command": 'command = "python3 decay.py {conditions} {amount} {rate} {floor}"\nconditions = ["t"]',
}
PROBLEM = """
[parameters]
amount = "lognormal(log(3), 1)"
rate = "lognormal(0, 1)"
floor = "normal(0, 1)"

[model]
{model}
outputs = ["level"]

[[data]]
file = "readings.csv"
observe = ["y ~ normal(level, 0.05)"]
"""


def write_problem(folder: Path, kind: str) -> None:
    t = np.linspace(0, 6, 25)
    y = 5 * np.exp(-0.7 * t) + 0.3 + 0.05 * np.random.default_rng(0).standard_normal(len(t))
    np.savetxt(folder / "readings.csv", np.column_stack([t, y]), delimiter=",", header="t,y", comments="")
    (folder / "decay.py").write_text(SIMULATOR)
    (folder / "decay.toml").write_text(PROBLEM.format(model=MODELS[kind]))


def timed_fit(folder: Path, engine: str, workers: int) -> tuple[float, dict]:
    options = ["--engine", engine, "--workers", str(workers), "--out", f"fit-{workers}", "--json", "--no-report"]
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-m", "retrodict", "fit", "decay.toml", *options], cwd=folder)
    return time.perf_counter() - start, json.loads(printed)


def main(kind: str = "function", engine: str = "auto") -> None:
    with tempfile.TemporaryDirectory() as name:
        write_problem(Path(name), kind)
        (alone, first), (together, second) = (timed_fit(Path(name), engine, workers) for workers in (1, 8))
    same = first["parameters"] == second["parameters"]
    print(f"{kind}, {first['engine']}, {first['model_runs']} runs, {'the same' if same else 'DIFFERENT'} numbers")
    print(f"1 worker {alone:.1f} s, 8 workers {together:.1f} s: {alone / together:.1f}x (target 4x)")


if __name__ == "__main__":
    main(*sys.argv[1:])
