"""Growth curves with `--each`, against lmfit."""

import measure
import numpy as np
import problems

COUNTS, PEER_CURVES = (100, 1000), 20


def race_batches(scratch, seed):
    """Ours includes start-up, every stored fit and the report."""
    columns = ["Tool", "Curves", "Converged", "Seconds", "CPU seconds", "ESS/s", "ESS/CPU s", "In the 90% interval"]
    measure.header(*columns)
    (few, _), (many, ess) = (_ours(scratch / f"curves-{count}", count, seed) for count in COUNTS)
    problems.growth_curves(scratch, np.random.default_rng(seed), PEER_CURVES)
    peer = measure.python(measure.HERE / "peers" / "growth_lmfit.py", scratch / "data.csv", seed).json
    rates = [peer["ess"] / peer[key] for key in ("seconds", "cpu")]
    measure.row("lmfit", PEER_CURVES, "", peer["seconds"], peer["cpu"], *map(round, rates), "")
    by_time, by_cpu = ess / many.seconds / rates[0], ess / many.cpu_seconds / rates[1]
    print(f"\nESS: {by_time:.0f}x lmfit's a second, and {by_cpu:.0f}x a CPU second.")
    print(f"Ten times the curves take {many.seconds / few.seconds:.1f}x the time.")


def _ours(folder, count, seed):
    folder.mkdir()
    truths = problems.growth_curves(folder, np.random.default_rng(seed), count)
    options = ["--each", "well", "--out", folder / "out", "--seed", seed, "--json"]
    run = measure.retrodict("fit", folder / "problem.toml", *options)
    fits = {fit["labels"]["well"]: fit["parameters"] for fit in run.json["fits"] if fit.get("converged")}
    ess = sum(min(line["ess"] for line in lines.values()) for lines in fits.values())
    inside = [
        lines[name]["q05"] < truth < lines[name]["q95"]
        for well, lines in fits.items()
        for name, truth in truths[well].items()
    ]
    times = run.seconds, run.cpu_seconds
    measure.row("retrodict", count, len(fits), *times, *(round(ess / x) for x in times), f"{np.mean(inside):.1%}")
    return run, ess
