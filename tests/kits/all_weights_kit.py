"""Equations with solutions in closed form, so that each has an exact posterior by quadrature."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy import stats

import retrodict as rd

ROD = ["-k*d(u, x, x) = sin(pi*x)", "u = 0 at x = 0", "u = 0 at x = 1"]
SMALL = {"layers": [8], "weight_sd": 1, "ansatz": {"u": "x*(1 - x)*net"}, "points": 15, "residual_sd": 0.02}
X = np.linspace(0.1, 0.9, 9)


@dataclass
class Case:
    """One unknown, k, with a lognormal prior of sd 0.5 about `median`."""

    model: dict
    columns: dict
    solution: Callable
    sd: float
    pinn: dict = field(default_factory=dict)
    median: float = 1.0
    noise: str = "normal"
    observed: str = "u"

    def _law(self, k):
        u = self.solution(k, **self.columns)
        specs = {"normal": lambda: stats.norm(u, self.sd), "poisson": lambda: stats.poisson(u)}
        return specs.get(self.noise, lambda: stats.t(4, u, self.sd))()

    @property
    def readings(self):
        return self._law(0.8 * self.median).rvs(random_state=np.random.default_rng(0))

    def problem(self, **pinn):
        u, sd = self.observed, self.sd
        noise = {"normal": f"normal({u}, {sd})", "poisson": f"poisson({u})"}.get(self.noise, f"student_t(4, {u}, {sd})")
        return rd.Problem(
            parameters={"k": f"lognormal(log({self.median}), 0.5)"},
            model={"states": ["u"], "method": "pinn"} | self.model,
            pinn={"weights": "all"} | self.pinn | pinn,
            data=rd.Data(self.columns | {"y": self.readings}, observe=f"y ~ {noise}"),
        )

    def exact(self):
        """The 5%, 50% and 95% quantiles of k, and its sd."""
        z = np.linspace(-5, 5, 20_001)
        k = self.median * np.exp(z / 2)
        spec = self._law(k[:, None])
        log_density = (spec.logpmf if self.noise == "poisson" else spec.logpdf)(self.readings).sum(1) - z**2 / 2
        mass = np.exp(log_density - log_density.max())
        mass /= mass.sum()
        return np.interp([0.05, 0.5, 0.95], np.cumsum(mass) - mass / 2, k), np.sqrt(mass @ (k - mass @ k) ** 2)


def _rod(k, x):
    return np.sin(np.pi * x) / (k * np.pi**2)


def _scattered(*names):
    return dict(zip(names, np.random.default_rng(1).uniform(0.05, 0.95, (len(names), 16)), strict=True))


LINE, SQUARE = {"x": [0, 1]}, {"x": [0, 1], "t": [0, 1]}
CASES = {
    "noisy rod": Case({"domain": LINE, "equations": ROD}, {"x": X}, _rod, 0.06, SMALL),
    "automatic rod": Case({"domain": LINE, "equations": ROD}, {"x": X}, _rod, 0.01),
    "heavy tails": Case({"domain": LINE, "equations": ROD}, {"x": X}, _rod, 0.01, SMALL, noise="student_t"),
    "SI units": Case(
        {
            "domain": {"x": [0, 0.002]},
            "equations": ["-k*d(u, x, x) = 1e9", "u = 300 at x = 0", "d(u, normal) = 0 at x = 0.002"],
        },
        {"x": 0.002 * X},
        lambda k, x: 300 + 1e9 / k * x * (0.002 - x / 2),
        0.5,
        median=200,
    ),
    "logistic counts": Case(
        {"domain": {"t": [0, 6]}, "equations": ["d(u, t) = k*u*(1 - u/100)", "u = 10 at t = 0"]},
        {"t": 6 * X},
        lambda k, t: 100 / (1 + 9 * np.exp(-k * t)),
        0,
        noise="poisson",
    ),
    "coupled": Case(
        {
            "domain": {"t": [0, 3]},
            "states": ["u", "v"],
            "equations": ["d(v, t) = -k*v", "d(u, t) = k*v - 3*u", "v = 1 at t = 0", "u = 0 at t = 0"],
        },
        {"t": 3 * X},
        lambda k, t: k * (np.exp(-k * t) - np.exp(-3 * t)) / (3 - k),
        0.02,
    ),
    "experiments": Case(
        {"domain": {"t": [0, 2]}, "experiments": "start", "equations": ["d(u, t) = -k*u", "u = start at t = 0"]},
        {"t": np.tile(2 * X, 2), "start": np.repeat([1.0, 3.0], 9)},
        lambda k, t, start: start * np.exp(-k * t),
        0.1,
    ),
    "periodic": Case(
        {"domain": LINE, "periodic": ["x"], "equations": ["u - k*d(u, x, x)/40 = cos(2*pi*x)"]},
        {"x": X},
        lambda k, x: np.cos(2 * np.pi * x) / (1 + k * np.pi**2 / 10),
        0.05,
    ),
    "heat": Case(
        {"domain": SQUARE, "equations": ["d(u, t) = k*d(u, x, x)", "u = 0 at boundary", "u = sin(pi*x) at t = 0"]},
        _scattered("x", "t"),
        lambda k, x, t: np.sin(np.pi * x) * np.exp(-k * np.pi**2 * t),
        0.05,
        median=0.1,
    ),
}
