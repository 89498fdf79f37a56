import os
import signal
import subprocess
import sys

import matplotlib
import numpy as np
import pytest

import retrodict as rd

matplotlib.use("agg")
# In a background job Ctrl-C is ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def own_compile_cache(tmp_path_factory):
    os.environ["RETRODICT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def command(tmp_path):
    """Runs `retrodict` as a user would, in the test's folder."""

    def run(*arguments):
        words = [sys.executable, "-m", "retrodict", *map(str, arguments)]
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=300)

    return run


class StraightLine:
    """y = a + b x with normal priors and known noise: everything about it has a closed form."""

    prior_sd, noise = 2.0, 0.3
    observe = "y ~ normal(a + b*x, 0.3)"

    def __init__(self):
        self.x = np.linspace(0, 2, 12)
        self.y = 0.5 + 1.2 * self.x + self.noise * np.random.default_rng(1).standard_normal(12)

    def problem(self, rows=slice(None), **more):
        data = rd.Data({"x": self.x[rows], "y": self.y[rows]}, observe=self.observe)
        return rd.Problem(parameters={"a": "normal(0, 2)", "b": "normal(0, 2)"}, data=data, **more)

    def exact(self, rows=slice(None)):
        design = np.column_stack([np.ones(12), self.x])[rows]
        covariance = np.linalg.inv(design.T @ design / self.noise**2 + np.eye(2) / self.prior_sd**2)
        return covariance @ design.T @ self.y[rows] / self.noise**2, covariance

    def write(self, folder):
        np.savetxt(folder / "line.csv", np.c_[self.x, self.y], delimiter=",", header="x,y", comments="")
        (folder / "line.toml").write_text(
            'title = "A line"\n[parameters]\na = "normal(0, 2)"\nb = "normal(0, 2)"\n'
            f'[[data]]\nfile = "line.csv"\nobserve = ["{self.observe}"]\n'
        )
        return folder / "line.toml"


@pytest.fixture(scope="session")
def straight():
    return StraightLine()


@pytest.fixture(scope="session")
def straight_fit(straight):
    return rd.fit(straight.problem(define={"at_one": "a + b"}))
