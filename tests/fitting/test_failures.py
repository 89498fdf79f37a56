"""Whether failed runs border the posterior, through each way of reaching a model."""

import time

import numpy as np
import pytest

import retrodict as rd

X = np.linspace(0, 1, 8)
SD = 0.1 / np.linalg.norm(X)


def failing_above(limit, seconds):
    def u(x, a):
        time.sleep(seconds)
        return a * x if a < limit else np.nan * x

    return u


@pytest.mark.parametrize(("engine", "seconds"), [("smc", 0), ("grid", 0), ("grid", 0.05), ("emulator", 0.05)])
@pytest.mark.parametrize(("limit", "borders"), [(1 + SD, True), (1.6, False)])
def test_a_function_that_fails_above_a_limit(engine, seconds, limit, borders):
    data = rd.Data({"x": X, "y": X}, observe="y ~ normal(u, 0.1)")
    problem = rd.Problem(parameters={"a": "uniform(0, 3)"}, model=failing_above(limit, seconds), data=data)
    posterior = rd.fit(problem, engine=engine)
    (message,) = [finding.message for finding in posterior.findings if finding.kind == "failed_runs"]
    assert (posterior.info["model"]["failures_border_posterior"], "border" in message) == (borders, borders)
