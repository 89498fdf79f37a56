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
    "formula": (problems.peak_on_a_slope, "smc", "rows", 100_000),
    "formula-grid": (problems.decay, "grid", "rows", 1000),
    "formula-nuts": (problems.peak_on_a_slope, "nuts", "rows", 1000),
    "parameters": (problems.waves, "auto", "parameters", 5),
    "function": (problems.decay_function, "smc", "rows", 50),
    "jax-function": (partial(problems.decay_function, library="jax.numpy"), "nuts", "rows", 50),
    "command": (problems.decay_command, "emulator", "rows", 50),
    "table": (problems.decay_table, "emulator", "table rows", 500_000),
    "ode": (problems.predators, "auto", "rows", 21),
    "pde-solver": (problems.heat, "auto", "rows", 100),
    "pinn": (partial(problems.rod, weights="last"), "auto", "points", 200),
    "pinn-all-weights": (problems.rod, "auto", "points", 15),
}


def tour(names, scratch, seed):
    measure.header(
        "Problem", "Size", "Engine", "Fit: command / Python, s", "Growth", "Peak GB", "Runs", "Worst miss, sd",
        "Predict: command / Python, s", "Update, s", "Report, s", "Page MB", "Save, s", "Load, s",
    )  # fmt: skip
    for name in names:
        make, engine, grows, small = STOPS[name]
        before = None
        for size in (small, 10 * small):
            folder = scratch / f"{name}-{size}"
            folder.mkdir()
            truth = make(folder, np.random.default_rng([seed, size]), size)
            before = _visit(name, f"{size:,} {grows}", folder, engine, truth, seed, before)


def _visit(name, size, folder, engine, truth, seed, before):
    problem, out, more = folder / "problem.toml", folder / f"fit-{seed}", folder / "more.csv"
    table = pd.read_csv(folder / "data.csv", nrows=5)
    table.iloc[:, :-1].join(table.iloc[:, -1] * 1.01).to_csv(more, index=False)
    fit = measure.fit(problem, seed, "--engine", engine)
    summary = fit.json
    miss = max(
        abs(summary["parameters"][key]["mean"] - x) / summary["parameters"][key]["sd"] for key, x in truth.items()
    )
    by_command = {
        "fit": fit.seconds,
        "predict": measure.retrodict("predict", out, more, "--problem", problem).seconds,
        "update": measure.retrodict(
            "update", out, more, "--problem", problem, "--out", folder / "new", "--no-report"
        ).seconds,
        "report": measure.retrodict("report", out).seconds,
    }
    in_python = measure.python(__file__, folder, engine, seed).json
    both = {step: f"{seconds:.2f} / {in_python[step]:.2f}" for step, seconds in by_command.items()}
    measure.row(
        name, size, summary["engine"] + " (not converged)" * (not summary["converged"]), both["fit"],
        f"{fit.seconds / before:.1f}x" if before else "", round(fit.gigabytes, 2), f"{summary['model_runs']:,}",
        round(miss, 1), both["predict"], both["update"], both["report"],
        round((out / "report.html").stat().st_size / 1e6, 2),
        round(in_python["save"], 2), round(in_python["load"], 2),
    )  # fmt: skip
    return fit.seconds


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
