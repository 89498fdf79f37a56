"""How often 90% intervals hold the truth, for the default B-PINN, the penalty form and the solver.

    python benchmarks/coverage.py [--count 200] [--problems linear nonlinear open] [--methods default penalty solver]

Each data set has its own true diffusivity, drawn from the prior, and readings from a solution that owes nothing to
the library. A right method covers 90% of the truths, give or take 4% (two sds) at 200 data sets.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass

import measure
import numpy as np
from scipy.integrate import solve_ivp

import retrodict as rd

NOISE, PRIOR_MEDIAN, PRIOR_SD = 0.05, 0.1, 0.5
X, T = (grid.ravel() for grid in np.meshgrid([0.1, 0.3, 0.5, 0.7, 0.9], [0.25, 0.5, 1.0]))
METHODS = {
    "default": ("pinn", {}),
    "penalty": ("pinn", {"physics": "penalty"}),
    "solver": ("solver", {}),
}


def heat(diffusivity: float) -> np.ndarray:
    return np.exp(-diffusivity * np.pi**2 * T) * np.sin(np.pi * X)


def fisher(diffusivity: float) -> np.ndarray:
    """By a cosine series in x."""
    waves = np.pi * np.arange(16)
    basis = np.cos(np.outer((np.arange(16) + 0.5) / 16, waves))
    inverse = np.linalg.inv(basis)

    def rate(_: float, amplitudes: np.ndarray) -> np.ndarray:
        u = basis @ amplitudes
        return -diffusivity * waves**2 * amplitudes + inverse @ (2 * u * (1 - u))

    start = np.pad([0.35, 0.3], (0, 14))
    solution = solve_ivp(rate, (0, 1), start, method="LSODA", rtol=1e-9, atol=1e-11, dense_output=True)
    return np.sum(np.cos(np.outer(X, waves)) * solution.sol(T).T, axis=1)


@dataclass(frozen=True)
class Study:
    equations: list[str]
    exact: Callable[[float], np.ndarray]
    methods: tuple[str, ...] = tuple(METHODS)


STUDIES = {
    "linear": Study(["d(u, t) = D*d(u, x, x)", "u = sin(pi*x) at t = 0", "u = 0 at boundary"], heat),
    "nonlinear": Study(
        ["d(u, t) = D*d(u, x, x) + 2*u*(1 - u)", "u = 0.35 + 0.3*cos(pi*x) at t = 0", "d(u, x) = 0 at boundary"], fisher
    ),
    # The linear one with its boundary conditions withheld, which no solver can take.
    "open": Study(["d(u, t) = D*d(u, x, x)", "u = sin(pi*x) at t = 0"], heat, ("default", "penalty")),
}


def interval(study: Study, method: str, readings: np.ndarray, seed: int) -> tuple[float, float, bool]:
    name, pinn = METHODS[method]
    problem = rd.Problem(
        parameters={"D": f"lognormal(log({PRIOR_MEDIAN}), {PRIOR_SD})"},
        model={"domain": {"x": [0, 1], "t": [0, 1]}, "states": "u", "equations": study.equations, "method": name},
        data=rd.Data({"x": X, "t": T, "seen": readings}, observe=f"seen ~ normal(u, {NOISE})"),
        pinn=pinn,
    )
    summary = rd.fit(problem, seed=seed, workers=1).info
    return summary["parameters"]["D"]["q05"], summary["parameters"]["D"]["q95"], summary["converged"]


def report(name: str, methods: list[str], count: int) -> None:
    study, truths, readings = STUDIES[name], [], []
    for index in range(count):
        rng = np.random.default_rng(index)
        truths.append(PRIOR_MEDIAN * np.exp(PRIOR_SD * rng.standard_normal()))
        readings.append(study.exact(truths[-1]) + NOISE * rng.standard_normal(len(X)))
    solver_width = np.nan
    for method in sorted(set(methods) & set(study.methods), key=lambda method: (method != "solver", method)):
        start = time.process_time()
        low, high, converged = np.array([interval(study, method, seen, i) for i, seen in enumerate(readings)]).T
        width = np.median(high - low)
        solver_width = width if method == "solver" else solver_width
        covered, seconds = np.mean((low <= truths) & (truths <= high)), (time.process_time() - start) / count
        ratio = "" if np.isnan(solver_width) else f"{width / solver_width:.3f}"
        cells = [name, method, f"{covered:.1%}", f"{width:.4f}", ratio, f"{converged.sum():.0f}", f"{seconds:.2f}"]
        measure.row(*cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--problems", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    options = parser.parse_args()
    columns = ["Problem", "Method", "Covered", "Median width", "Of the solver's", f"Converged of {options.count}"]
    measure.header(*columns, "CPU s a fit")
    for name in options.problems:
        report(name, options.methods, options.count)


if __name__ == "__main__":
    main()
