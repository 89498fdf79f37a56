"""What the tour does to a problem, as commands and as calls. Each runs in the problem's folder.

As a script, `steps.py PROBLEM ENGINE SEED STEP ...` times the calls. A time includes whatever that step is the first to
import.
"""

import json
import sys
import time


def commands(problem, engine, seed):
    options = ["--out", "fit", "--engine", engine, "--seed", seed, "--json"]
    return {
        "import": ["import", problem, "--out", "imported.toml"],
        "fit": ["fit", problem, *options, "--no-report"],
        "each": ["fit", problem, *options, "--each", "well"],
        "predict": ["predict", "fit", "more.csv", "--problem", problem],
        "update": ["update", "fit", "more.csv", "--problem", problem, "--out", "new", "--no-report"],
        "report": ["report", "fit"],
        "figures": ["figures", "fit"],
        "profile": ["profile", "fit"],
        "export": ["export", "fit", "--out", "maps.nc"],
    }


def time_calls(problem, engine, seed, *steps):
    import retrodict as rd

    made, seconds = {}, {}
    calls = {
        "import": lambda: rd.Problem.load(problem),
        "fit": lambda: rd.fit(problem, engine=engine, seed=int(seed)),
        "each": lambda: rd.fit_each(problem, "well", engine=engine, seed=int(seed)),
        "predict": lambda: made["fit"].predict("more.csv"),
        "update": lambda: made["fit"].update("more.csv"),
        "report": lambda: made["fit"].report("page.html"),
        "figures": lambda: made["fit"].save_figures("paper"),
        "profile": lambda: rd.profile(made["fit"]),
        "export": lambda: made["fit"].export("called.nc"),
        "save": lambda: made["fit"].save("saved"),
        "load": lambda: rd.load("saved"),
    }
    for step in steps:
        start = time.perf_counter()
        made[step] = calls[step]()
        seconds[step] = time.perf_counter() - start
    return seconds


if __name__ == "__main__":
    print(json.dumps(time_calls(*sys.argv[1:])))
