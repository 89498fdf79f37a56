"""Every kind of model and engine, small and ten times as large, through the command and through Python."""

import json
import sys
import time
from functools import partial
from pathlib import Path

import measure
import numpy as np
import pandas as pd
import problems

import retrodict as rd

# The problem, its engine, what grows, and the smaller size.
STOPS = {
    "formula": (problems.peak_on_a_slope, "smc", "rows", 1000),
    "formula-long": (problems.peak_on_a_slope, "smc", "rows", 100_000),
    "formula-grid": (problems.decay, "grid", "rows", 1000),
    "formula-nuts": (problems.peak_on_a_slope, "nuts", "rows", 1000),
    "parameters": (problems.waves, "auto", "parameters", 5),
    "groups": (problems.groups, "auto", "groups", 30),
    "function": (problems.decay_function, "smc", "rows", 50),
    "jax-function": (partial(problems.decay_function, library="jax.numpy"), "nuts", "rows", 50),
    "command": (problems.decay_command, "emulator", "rows", 50),
    "table": (problems.decay_table, "emulator", "table rows", 500_000),
    "ode": (problems.predators, "auto", "rows", 21),
    "pooled-ode": (problems.oral_doses, "auto", "subjects", 10),
    "pde-solver": (problems.heat, "auto", "rows", 100),
    "pinn": (partial(problems.rod, weights="last"), "auto", "points", 200),
    "pinn-open-ends": (partial(problems.heat, method="pinn", ends=False), "auto", "rows", 1000),
    "pinn-all-weights": (problems.rod, "auto", "points", 15),
}


SHORTEST = 0.05
"""Seconds. A shorter time counts as this long, since its growth would be noise."""


def tour(names, scratch, seed):
    measure.header(
        "Problem", "Size", "Engine", "Runs", "Worst miss, sd", "Fit", "Predict", "Update", "Report", "Save", "Load",
        "Peak GB", "Fastest growth",
    )  # fmt: skip
    for name in names:
        make, engine, grows, small = STOPS[name]
        before = None
        for size in (small, 10 * small):
            folder = scratch / f"{name}-{size}"
            folder.mkdir()
            truth = make(folder, np.random.default_rng([seed, size]), size)
            runs = _run_commands(folder, engine, seed)
            seconds = {step: [run.seconds] for step, run in runs.items()}
            for step, in_python in measure.python(__file__, folder, engine, seed).json.items():
                seconds.setdefault(step, []).append(in_python)
            summary = runs["fit"].json
            measure.row(
                name, f"{size:,} {grows}", summary["engine"] + " (not converged)" * (not summary["converged"]),
                f"{summary['model_runs']:,}", _worst_miss(summary["parameters"], truth),
                *(" / ".join(f"{each:.2f}" for each in times) for times in seconds.values()),
                round(max(run.gigabytes for run in runs.values()), 2),
                _fastest_growth(before, seconds) if before else "",
            )  # fmt: skip
            before = seconds


def _run_commands(folder, engine, seed):
    problem, out, more = folder / "problem.toml", folder / f"fit-{seed}", folder / "more.csv"
    table = pd.read_csv(folder / "data.csv", nrows=5)
    table.iloc[:, :-1].join(table.iloc[:, -1] * 1.01).to_csv(more, index=False)
    return {
        "fit": measure.fit(problem, seed, "--engine", engine),
        "predict": measure.retrodict("predict", out, more, "--problem", problem),
        "update": measure.retrodict("update", out, more, "--problem", problem, "--out", folder / "new", "--no-report"),
        "report": measure.retrodict("report", out),
    }


def _worst_miss(lines, truth):
    return round(max(abs(lines[name]["mean"] - value) / lines[name]["sd"] for name, value in truth.items()), 1)


def _fastest_growth(before, after):
    growth, step = max(
        (large / max(small, SHORTEST), step)
        for step in before
        for small, large in zip(before[step], after[step], strict=True)
    )
    return f"{step} {growth:.1f}x"


def _time_in_python(folder, engine, seed):
    """In a process of its own. Each step's time includes whatever it is the first to import."""
    seconds, fit = {}, rd.fit

    def timed(step, call, *arguments, **options):
        start = time.perf_counter()
        outcome = call(*arguments, **options)
        seconds[step] = time.perf_counter() - start
        return outcome

    posterior = timed("fit", fit, folder / "problem.toml", engine=engine, seed=seed)
    timed("predict", posterior.predict, folder / "more.csv")
    timed("update", posterior.update, folder / "more.csv")
    timed("report", posterior.report, folder / "page.html")
    timed("save", posterior.save, folder / "saved")
    timed("load", rd.load, folder / "saved")
    print(json.dumps(seconds))


if __name__ == "__main__":
    _time_in_python(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
