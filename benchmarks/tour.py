"""Every kind of model, engine and feature, small and ten times as large, through the command and through Python."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import bridge
import features
import measure
import numpy as np
import pandas as pd
import problems
import steps

EVERYDAY = "fit predict update report save load"
SHORTEST = 0.05
"""Seconds. A shorter time counts as this long, since its growth would be noise."""


class Stop(NamedTuple):
    make: Callable
    size: int
    """The smaller one."""
    grows: str = "rows"
    engine: str = "auto"
    steps: str = EVERYDAY
    service: Callable = contextlib.nullcontext
    """A context in the problem's folder that lasts through the steps."""


MODELS = {
    "formula": Stop(problems.peak_on_a_slope, 1000, engine="smc"),
    "formula-long": Stop(problems.peak_on_a_slope, 100_000, engine="smc"),
    "formula-grid": Stop(problems.decay, 1000, engine="grid"),
    "formula-nuts": Stop(problems.peak_on_a_slope, 1000, engine="nuts"),
    "parameters": Stop(problems.waves, 5, "parameters"),
    "groups": Stop(problems.groups, 30, "groups"),
    "function": Stop(problems.decay_function, 50, engine="smc"),
    "jax-function": Stop(partial(problems.decay_function, library="jax.numpy"), 50, engine="nuts"),
    "command": Stop(problems.decay_command, 50, engine="emulator"),
    "table": Stop(problems.decay_table, 500_000, "table rows", "emulator"),
    "ode": Stop(problems.predators, 21),
    "pooled-ode": Stop(problems.oral_doses, 10, "subjects"),
    "pde-solver": Stop(problems.heat, 100),
    "pinn": Stop(partial(problems.rod, weights="last"), 200, "points"),
    "pinn-open-ends": Stop(partial(problems.heat, method="pinn", ends=False), 1000),
    "pinn-all-weights": Stop(problems.rod, 15, "points"),
}
_Feature = partial(Stop, steps="fit predict")
FEATURES = {
    "delay": _Feature(features.delayed_feedback, 30),
    "trigger": _Feature(features.bouncing_ball, 30),
    "rest": _Feature(features.rest_before_drug, 4, "experiments"),
    "dosing": _Feature(problems.phenobarbital, 15, "subjects", steps="fit"),
    "petab": _Feature(features.petab_chain, 4, "conditions", steps="import fit"),
    "shapes": _Feature(features.heated_disc, 20),
    "mesh": _Feature(features.heated_square, 400, "nodes", steps="fit predict export"),
    "field": _Feature(features.hidden_source, 30, engine="laplace", steps="fit export"),
    "field-sampled": _Feature(features.rough_curve, 30),
    "complex": _Feature(features.impedance, 100),
    "integral-root": _Feature(features.integral_and_root, 20),
    "convolution": _Feature(features.lifetime, 100),
    "array": _Feature(features.staircase, 4, "elements"),
    "whole-number": _Feature(features.whole_power, 100),
    "correlated": _Feature(features.correlated_lines, 12, "groups"),
    "earlier-fit": _Feature(features.calibrated, 2, "unknowns"),
    "sensitivity": _Feature(partial(features.staircase, prior="normal(0, 0.03)"), 4, "elements", steps="fit"),
    "each": _Feature(problems.growth_curves, 5, "wells", steps="each"),
    "profile": _Feature(problems.predators, 21, steps="fit profile"),
    "figures": _Feature(problems.groups, 12, "groups", steps="fit figures"),
    "um-bridge": _Feature(problems.decay, 50, service=bridge.serving),
}
STOPS = MODELS | FEATURES


def tour(names, scratch, seed):
    """A pair of times is through the command, start-up included, and through Python."""
    columns = ["Problem", "Size", "Engine", "Runs", "Worst miss, sd", "Findings", "Seconds"]
    measure.header(*columns, "CPU s in all", "Peak GB", "Fastest growth")
    for name in names:
        stop, before = STOPS[name], None
        for size in (stop.size, 10 * stop.size):
            folder = scratch / f"{name}-{size}"
            folder.mkdir()
            truth = stop.make(folder, np.random.default_rng([seed, size]), size)
            with contextlib.chdir(folder), stop.service(folder):
                runs, called = _visit(stop, folder, seed)
            seconds = {step: [runs[step].seconds, x] if step in runs else [x] for step, x in called.json.items()}
            measure.row(
                name,
                f"{size:,} {stop.grows}",
                *_outcome((runs.get("fit") or runs["each"]).json, truth),
                ", ".join(f"{step} {' / '.join(f'{x:.2f}' for x in times)}" for step, times in seconds.items()),
                sum(run.cpu_seconds for run in (*runs.values(), called)),
                round(max(run.gigabytes for run in runs.values()), 2),
                _fastest_growth(before, seconds) if before else "",
            )
            before = seconds


def _visit(stop, folder, seed):
    """The run of each command, and that of all the calls."""
    problem, wanted = next(folder.glob("problem.*")), stop.steps.split()
    if "predict" in wanted:
        table = pd.read_csv(folder / "data.csv", nrows=5)
        table.iloc[:, :-1].join(table.iloc[:, -1] * 1.01).to_csv(folder / "more.csv", index=False)
    commands = steps.commands(problem, stop.engine, seed)
    runs = {step: measure.retrodict(*commands[step]) for step in wanted if step in commands}
    return runs, measure.python(measure.HERE / "steps.py", problem, stop.engine, seed, *wanted)


def _outcome(summary, truth):
    """The engine, the runs, the worst miss and the kinds of finding. A batch has a truth for each well."""
    pairs = (
        [(fit, truth[fit["labels"]["well"]]) for fit in summary["fits"]] if "fits" in summary else [(summary, truth)]
    )
    lines = [(fit["parameters"][name], value) for fit, own in pairs for name, value in own.items()]
    misses = [abs(line["mean"] - value) / max(line["sd"], 1e-12) for line, value in lines]
    kinds = sorted({finding["kind"] for fit, _ in pairs for finding in fit["findings"]})
    runs = sum(fit["model_runs"] for fit, _ in pairs)
    return pairs[0][0]["engine"], f"{runs:,}", f"{max(misses):.1f}", ", ".join(kinds)


def _fastest_growth(before, after):
    growth, step = max(
        (large / max(small, SHORTEST), step)
        for step in before
        for small, large in zip(before[step], after[step], strict=True)
    )
    return f"{step} {growth:.1f}x"
