"""CPU time and model runs of the grid engine alone, on simulated problems. Usage: python benchmarks/grid.py"""

import time

import numpy as np
from scipy.special import exp1

from retrodict.core.context import Context
from retrodict.core.problem import Data, Problem
from retrodict.core.setup import assemble
from retrodict.engines.grid.engine import Grid
from retrodict.models.kinds import build_model


def problems() -> dict[str, Problem]:
    rng = np.random.default_rng(0)
    t, r = np.tile(np.geomspace(1e-4, 0.6, 35), 2), np.repeat([30.0, 90.0], 35)
    drawdown = 800 / (4 * np.pi * 450) * exp1(r**2 * 2e-4 / (4 * 450 * t)) + 0.05 * rng.standard_normal(len(t))
    x = rng.uniform(0, 10, 40)
    return {
        "pumping test": Problem(
            parameters={"T": "loguniform(10, 1e4)", "S": "loguniform(1e-6, 0.1)", "sd": "loguniform(0.001, 1)"},
            data=Data({"t": t, "r": r, "s": drawdown}, observe="s ~ normal(800/(4*pi*T)*exp1(r^2*S/(4*T*t)), sd)"),
        ),
        "unknown frequency": Problem(
            parameters={"a": "uniform(0, 5)", "w": "uniform(1, 60)"},
            data=Data(
                {"x": x, "y": np.sin(41 * x) + 0.3 * rng.standard_normal(40)}, observe="y ~ normal(a*sin(w*x), 0.3)"
            ),
        ),
        "two decays": Problem(
            parameters={
                "a": "uniform(0, 5)",
                "b": "uniform(0, 5)",
                "k": "loguniform(1, 10)",
                "m": "loguniform(0.01, 1)",
            },
            data=Data(
                {"x": x, "y": 2 * np.exp(-2 * x) + np.exp(-0.3 * x) + 0.02 * rng.standard_normal(40)},
                observe="y ~ normal(a*exp(-k*x) + b*exp(-m*x), 0.02)",
            ),
        ),
    }


def main() -> None:
    for name, problem in problems().items():
        seconds = []
        for seed in range(3):
            model, context = build_model(problem), Context(seed=seed, workers=1)
            target, start = model.target(assemble(problem, model), context), time.process_time()
            draws = Grid().run(target, context)
            seconds.append(time.process_time() - start)
        print(
            f"{name:18} {np.median(seconds):6.3f} s  {context.tally['runs']:8,} runs  {draws.details['cells']:6,} cells"
            f"  effective size {draws.ess:.0f}  converged {draws.converged}"
        )


if __name__ == "__main__":
    main()
