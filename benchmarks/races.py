"""retrodict against what a skilled user would write today, side by side on the same data."""

import runpy
import shutil
import statistics
import time

import measure
import numpy as np
import problems

import retrodict as rd

# The problem, the peer's script, the parameter whose effective size counts (or the least), and our options.
RACES = {
    "rod": (problems.rod, "rod_numpyro.py", "theta", ["--ess", 4000]),
    "lynx-hare": (problems.predators, "lynx_hare_numpyro.py", None, []),
    "pumping": (problems.pumping, "theis_emcee.py", None, []),
    "scratch": (problems.scratch, "scratch_numpyro.py", None, []),
    "phenobarbital": (problems.phenobarbital, "phenobarbital_numpyro.py", None, []),
    "yang": (problems.yang, "yang_numpyro.py", "k", []),
}


def race(names, scratch, seed, own_data):
    measure.header("Race", "Ours, s", "Ours, ESS", "Ours, GB", "Peer, s", "Peer, ESS", "Ratio of ESS per second")
    for name in names:
        make, script, counted, options = RACES[name]
        folder = scratch / name
        folder.mkdir()
        make(folder, np.random.default_rng(seed))
        if own_data and (own_data / name).is_dir():
            shutil.copytree(own_data / name, folder, dirs_exist_ok=True)
        problem, script, tables = folder / "problem.toml", measure.HERE / "peers" / script, sorted(folder.glob("*.csv"))
        # Short runs are repeated, and the middle one counts.
        words, repeats = (tables, 5) if name == "pumping" else ([*tables, seed], 1)
        peer = _middle(measure.python(script, *words) for _ in range(repeats))
        ours = _middle(measure.fit(problem, seed + i, *options) for i in range(1 if name == "yang" else 3))
        _line(name, ours.seconds, _ess(ours.json, counted), ours.gigabytes, peer.seconds, peer.json)
        if name == "pumping":
            seconds, posterior = _once_imported(rd.fit, problem)
            _line(
                "pumping, once imported",
                seconds,
                _ess(posterior.info, None),
                "",
                *_once_imported(runpy.run_path(script)["main"], *tables),
            )


def _middle(runs):
    ordered = sorted(runs, key=lambda run: run.seconds)
    return ordered[len(ordered) // 2]


def _ess(summary, counted):
    """Only the draws that were asked for count, and a fit that did not converge has earned nothing."""
    lines = summary["parameters"]
    reached = lines[counted]["ess"] if counted else min(line["ess"] for line in lines.values())
    return summary["converged"] * min(reached, summary["ess_target"])


def _once_imported(call, *arguments):
    seconds = []
    for _ in range(8):
        start = time.perf_counter()
        outcome = call(*arguments)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:]), outcome


def _line(name, seconds, ess, gigabytes, peer_seconds, peer_ess):
    ratio = (ess / seconds) / (peer_ess / peer_seconds)
    measure.row(name, seconds, f"{ess:,.0f}", gigabytes, peer_seconds, f"{peer_ess:,.0f}", f"{ratio:.1f}x")
