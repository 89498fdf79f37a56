"""One worker against eight, on simulators that sleep half a second a run."""

import measure
import numpy as np
import problems

SLEEPERS = {"function": problems.decay_function, "command": problems.decay_command}


def compare_workers(scratch, seed):
    measure.header("Simulator", "Runs", "1 worker, s", "8 workers, s", "Ratio", "Same numbers")
    for name, make in SLEEPERS.items():
        folder = scratch / f"sleeping-{name}"
        folder.mkdir()
        make(folder, np.random.default_rng(seed), 25, seconds=0.5)
        alone, together = (measure.fit(folder / "problem.toml", seed, "--workers", count) for count in (1, 8))
        same = "yes" if alone.json["parameters"] == together.json["parameters"] else "no"
        ratio = f"{alone.seconds / together.seconds:.1f}x"
        measure.row(name, alone.json["model_runs"], alone.seconds, together.seconds, ratio, same)
