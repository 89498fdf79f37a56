"""Problems of the PEtab benchmark collection: their likelihoods beside AMICI's, and their fits on two seeds.

    python benchmarks/petab_problems.py amici [--python PATH] FOLDER ...
    python benchmarks/petab_problems.py fits FOLDER ...

The collection is at github.com/Benchmarking-Initiative/Benchmark-Models-PEtab, and each folder names its paper.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import measure
import numpy as np
from scipy.stats import ks_2samp

import retrodict as rd

NUM_DRAWS, SPREAD = 1024, 0.02  # Draws lie about the nominal values, by this sd of their logs.


def beside_amici(paths, python):
    """On one core. Our times include Python and the likelihood, and AMICI's leave out Python."""
    measure.header("Problem", "Likelihood, µs", "AMICI", "Ratio", "Gradient, µs", "AMICI", "Ratio", "Gap in the value")
    ratios = []
    for path in paths:
        problem, rng = rd.Problem.load(path), np.random.default_rng(1)
        nominal = {
            name: each.nominal if each.start is None else each.start for name, each in problem.parameters.items()
        }
        ours = rd.log_likelihood(problem, workers=1)
        draws = {name: value * rng.lognormal(0, SPREAD, NUM_DRAWS) for name, value in nominal.items()}
        peer = subprocess.run(
            [python, measure.HERE / "peers" / "petab_amici.py", path], capture_output=True, check=True
        )
        exact, *theirs = json.loads(peer.stdout.splitlines()[-1])
        gap, cells = abs(ours(nominal) - exact), []
        for call, seconds in zip([ours, ours.gradient], theirs, strict=True):
            own = statistics.median(_seconds(call, draws) for _ in range(3)) / NUM_DRAWS
            cells += [f"{1e6 * own:,.0f}", f"{1e6 * seconds:,.0f}", f"{seconds / own:.1f}x"]
            ratios.append(seconds / own)
        measure.row(path.stem, *cells, f"{gap:.1g}")
    means = [statistics.geometric_mean(ratios[kind::2]) for kind in (0, 1)]
    print(f"\nGeometric means: {means[0]:.0f}x for likelihoods and {means[1]:.0f}x for gradients.")


def _seconds(call, draws):
    start = time.process_time()
    call(draws)
    return time.process_time() - start


def fits(paths):
    """The seeds' gap is the largest between their distribution functions, in any parameter."""
    measure.header("Problem", "Unknowns", "Converged", "Seconds", "Gap between seeds", "Best over nominal")
    for path in paths:
        with tempfile.TemporaryDirectory() as scratch:
            folders = [Path(scratch, str(seed)) for seed in (1, 2)]
            runs = [
                measure.retrodict("fit", path, "--out", out, "--seed", out.name, "--json", "--no-report")
                for out in folders
            ]
            one, other = map(rd.load, folders)
        names, nominal = list(runs[0].json["parameters"]), rd.evaluate(path).log_likelihood
        gap = max(ks_2samp(one[name], other[name]).statistic for name in names)
        gain = min((run.json["best_log_likelihood"] or -np.inf) - nominal for run in runs)
        verdicts = ", ".join("yes" if run.json["converged"] else "no" for run in runs)
        measure.row(
            path.parent.name,
            len(names),
            verdicts,
            ", ".join(f"{run.seconds:.3g}" for run in runs),
            f"{gap:.3f}",
            f"{gain:.2f}",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["amici", "fits"])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--python", default=sys.executable, help='one with `pip install "amici[petab]"`')
    arguments = parser.parse_args()
    found = [next(folder.glob("*.yaml")) for folder in arguments.folders]
    beside_amici(found, arguments.python) if arguments.part == "amici" else fits(found)
