"""Unknown fields: the Laplace approximation at two sizes, and the membrane against its authors' sampler."""

import sys

import measure
import numpy as np
from features import write_square

sys.path.insert(0, str(measure.HERE / "peers"))
from membrane_metropolis import NOISE, SENSORS, Membrane

AQUIFER = """
[parameters]
m = "field(x, y, sd=1, length=0.2, smoothness=1.5, terms={terms})"

[model]
mesh = {{ file = "square.vtu", refine = false }}
states = ["h"]
equations = [
  "d(exp(m)*d(h, x), x) + d(exp(m)*d(h, y), y) = 0",
  "h = 1 at x = 0", "h = 0 at x = 1", "d(h, y) = 0 at y = 0", "d(h, y) = 0 at y = 1",
]

[[data]]
file = "{file}"
observe = ["head ~ normal(h, 0.005)"]
"""
MEMBRANE = f"""
[parameters]
a = {{ prior = "lognormal(4, 2)", shape = [8, 8] }}

[define]
stiffness = "a[floor(8*x), floor(8*y)]"

[model]
mesh = {{ file = "square.vtu", refine = false }}
states = ["u"]
equations = ["-d(stiffness*d(u, x), x) - d(stiffness*d(u, y), y) = 10", "u = 0 at boundary"]

[[data]]
file = "displacements.csv"
observe = ["z ~ normal(u, {NOISE})"]
"""


def square(folder, cells):
    folder.mkdir()
    write_square(folder, cells)
    return folder / "problem.toml"


def time_large_fields(scratch, seed, sizes=(10_000, 100_000)):
    """The mesh has as many nodes as the field has terms. The time is the whole command's, with its stored draws."""
    measure.header("Field unknowns", "Nodes", "Readings", "Runs", "Rank", "Seconds", "GB")
    wells, heads = scratch / "wells.csv", scratch / "heads.csv"
    np.savetxt(wells, np.random.default_rng(seed).uniform(0.03, 0.97, (300, 2)), "%.4f", ",", header="x,y", comments="")
    for terms in sizes:
        problem = square(scratch / f"aquifer-{terms}", int(np.ceil(terms**0.5)) - 1)
        if not heads.exists():
            problem.write_text(AQUIFER.format(terms=terms, file=wells.as_posix()))
            measure.retrodict("simulate", problem, "--seed", seed, "--out", heads)
        problem.write_text(AQUIFER.format(terms=terms, file=heads.as_posix()))
        run = measure.fit(problem, seed, "--engine", "laplace")
        summary = run.json
        assert not any("stopped short" in finding["message"] for finding in summary["findings"])
        counts = f"{terms:,}", f"{summary['model']['nodes']:,}", summary["num_readings"]
        measure.row(*counts, summary["model_runs"], summary["diagnostics"]["rank"], run.seconds, run.gigabytes)


def race_membrane(scratch, seed, peer_seconds):
    """As in Aristoff and Bangerth (2023), the readings are of two inclusions, on a finer mesh and with no noise."""
    problem, truth = square(scratch / "membrane", 32), np.ones((8, 8))
    truth[1:3, 1:3], truth[5:7, 5:7] = 0.1, 10.0
    table = np.column_stack([SENSORS, Membrane(128).predict(truth)])
    np.savetxt(problem.parent / "displacements.csv", table, "%.10g", ",", header="x,y,z", comments="")
    problem.write_text(MEMBRANE)
    ours = measure.fit(problem, seed, "--workers", 1)
    assert ours.json["converged"]
    least = min(line["ess"] for line in ours.json["parameters"].values())
    script = measure.HERE / "peers" / "membrane_metropolis.py"
    peer = measure.python(script, problem.parent / "displacements.csv", seed, peer_seconds).json
    measure.header("Sampler, on one core", "Solves", "Seconds", "Least effective size", "Per second", "Ratio")
    rates = least / ours.seconds, peer["ess"] / peer["seconds"]
    measure.row(
        "retrodict", ours.json["model_runs"], ours.seconds, round(least), rates[0], f"{rates[0] / rates[1]:.0f}x"
    )
    measure.row("Metropolis", peer["runs"], peer["seconds"], peer["ess"], rates[1], "1x")
