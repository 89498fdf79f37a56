"""The B-PINN against DeepXDE: CPU seconds on one core, to the same error in the parameters."""

import json
import subprocess

import measure
import numpy as np
import problems

NETWORKS = {"kdv": problems.solitons, "vortex": problems.vortex}
PATIENCE = 10.5  # The peer may take so many times our CPU time.


def compare_networks(names, scratch, seed, peer_python):
    """An error is the larger of the two parameters' distances from the truth, in our posterior sds."""
    columns = ["Ours, CPU s", "Our error, sd", "Peer's CPU s in all", "Its last error, sd", "Its CPU s to our error"]
    measure.header("Problem", *columns, "Ratio")
    for name in names:
        folder = scratch / name
        folder.mkdir()
        truth = NETWORKS[name](folder, np.random.default_rng(seed))
        run = measure.fit(folder / "problem.toml", seed, "--workers", 1)
        summary, ours = run.json, run.cpu_seconds
        if not summary["converged"]:
            raise RuntimeError(f"{name} did not converge: {summary['findings']}")
        means, sds = (np.array([summary["parameters"][each][key] for each in truth]) for key in ("mean", "sd"))
        words = [measure.HERE / "peers" / "inverse_deepxde.py", name, folder / "data.csv", seed, PATIENCE * ours]
        printed = subprocess.check_output([peer_python, *map(str, words)], text=True)
        history = np.array([json.loads(line) for line in printed.splitlines() if line.startswith("[")])
        own, *errors = np.max(np.abs(np.vstack([means, history[:, 1:]]) - list(truth.values())) / sds, axis=1)
        # No method can count on less than one sd, and an estimate that only passes through has not arrived.
        stays = np.maximum.accumulate(errors[::-1])[::-1] <= max(own, 1)
        seconds = history[stays.argmax() if stays.any() else -1, 0]
        outcome = (seconds, f"{seconds / ours:.1f}x") if stays.any() else ("never", f"over {seconds / ours:.1f}x")
        measure.row(name, ours, own, history[-1, 0], errors[-1], *outcome)
