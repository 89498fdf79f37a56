"""Growth curves with `--each`, against lmfit. Usage: python benchmarks/batch.py [CURVES] [SEED]"""

import csv
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
from measure import HERE, header, python, retrodict, row

PEER_CURVES = 20
PROBLEM = """
[parameters]
r = "loguniform(0.05, 3)"
K = "uniform(0, 3)"
h = "uniform(0, 24)"
s = "loguniform(0.001, 0.1)"

[[data]]
file = "curves.csv"
wide = { keep = ["t"], names = "well", values = "od" }
observe = ["od ~ normal(K/(1 + exp(-r*(t - h))), s)"]
"""


def write_curves(folder, count, seed):
    """Returns each well's true r, K and h. Fewer curves are the first of more."""
    t = np.arange(0, 24.1, 0.5)
    truths = np.random.default_rng(seed).uniform([0.3, 0.6, 8], [0.9, 1.5, 14], (count, 3))
    r, K, h = truths.T[:, :, None]
    od = K / (1 + np.exp(-r * (t - h))) + np.random.default_rng(seed + 1).normal(0, 0.01, (count, len(t)))
    wells = [f"W{i + 1}" for i in range(count)]
    folder.mkdir()
    np.savetxt(
        folder / "curves.csv", np.column_stack([t, od.T]), "%.4f", ",", header=",".join(["t", *wells]), comments=""
    )
    (folder / "growth.toml").write_text(PROBLEM)
    return dict(zip(wells, truths, strict=True))


def cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def ours(folder, count, seed):
    truths, before = write_curves(folder, count, seed), cpu_seconds()
    run = retrodict("fit", folder / "growth.toml", "--each", "well", "--out", folder / "out", "--seed", seed)
    with open(folder / "out" / "fits.csv", encoding="utf-8") as file:
        fits = [fit for fit in csv.DictReader(file) if fit["converged"] == "True"]
    ess = sum(min(float(fit[f"{name}_ess"]) for name in "rKhs") for fit in fits)
    inside = [
        float(fit[f"{name}_q05"]) < truth < float(fit[f"{name}_q95"])
        for fit in fits
        for name, truth in zip("rKh", truths[fit["well"]], strict=True)
    ]
    cpu = cpu_seconds() - before
    row(
        "retrodict",
        count,
        len(fits),
        run.seconds,
        cpu,
        round(ess / run.seconds),
        round(ess / cpu),
        f"{np.mean(inside):.1%}",
    )
    return run.seconds, cpu, ess


def main(count=1000, seed=1):
    header("Tool", "Curves", "Converged", "Seconds", "CPU seconds", "ESS/s", "ESS/CPU s", "In the 90% interval")
    with tempfile.TemporaryDirectory() as scratch:
        few = ours(Path(scratch, "few"), count // 10, seed)
        seconds, cpu, ess = ours(Path(scratch, "many"), count, seed)
        write_curves(Path(scratch, "peer"), PEER_CURVES, seed)
        peer = python(HERE / "peers" / "growth_lmfit.py", Path(scratch, "peer", "curves.csv"), seed).json
    rates = [peer["ess"] / peer[key] for key in ("seconds", "cpu")]
    row("lmfit", PEER_CURVES, "", peer["seconds"], peer["cpu"], *map(round, rates), "")
    print(f"\nESS: {ess / seconds / rates[0]:.0f}x lmfit's a second, and {ess / cpu / rates[1]:.0f}x a CPU second.")
    print(f"Ten times the curves: {seconds / few[0]:.1f}x the time, and {cpu / few[1]:.1f}x the CPU time.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
