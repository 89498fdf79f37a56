"""Filters and joins of the tables in a problem."""

import numpy as np
import pytest

import retrodict as rd

REST = {"domain": {"t": [0, 2]}, "states": ["u"], "equations": ["d(u, t) = level - u", "u(0) = 0"]}


def test_a_filter_on_time_serves_readings_at_rest_in_a_simulation_and_a_batch():
    table = {"well": [1, 1, 1], "t": [0, 1, np.inf], "y": [99, 2 * (1 - np.exp(-1)), 2]}
    data = rd.Data(table, where="t > 0", observe="y ~ normal(u, 0.001)")
    problem = rd.Problem(parameters={"level": "uniform(0, 5)"}, model=REST, data=data)
    assert rd.simulate(problem, {"level": 2}).problem.data[0].file["y"] == pytest.approx(table["y"][1:], abs=0.005)
    assert rd.fit_each(problem, "well", workers=1)[1]["level"].mean() == pytest.approx(2, abs=0.001)


def test_infinity_is_refused_only_in_the_rows_that_are_kept():
    def fitted(where):
        data = rd.Data({"y": [1, np.inf, 3]}, where=where, observe="y ~ normal(m, 0.01)")
        return rd.fit(rd.Problem(parameters={"m": "uniform(0, 5)"}, data=data))

    assert fitted("y < 1e30")["m"].mean() == pytest.approx(2, abs=0.001)
    with pytest.raises(rd.ProblemError, match=r"row 2.*infinite"):
        fitted("y > 0")


def test_an_update_with_correlated_noise_still_says_what_was_skipped(tmp_path):
    (tmp_path / "old.csv").write_text("t,y\n0,1.0\n1,1.1\n2,0.9\n")
    (tmp_path / "new.csv").write_text("t,y\n3,1.2\n4,0.8\nMean,1.0\n")
    data = rd.Data(tmp_path / "old.csv", observe="y ~ normal(m, 0.1, correlation=exp(-lag(t)))")
    updated = rd.fit(rd.Problem(parameters={"m": "uniform(0, 5)"}, data=data)).update(tmp_path / "new.csv")
    assert any("Totals in row 4: skipped" in finding.message for finding in updated.findings)


def test_a_pattern_names_tables_of_runs_even_before_there_is_one(tmp_path):
    model = {"table": "runs*.csv", "conditions": ["x"], "outputs": ["f"]}
    data = rd.Data({"x": [1, 2], "y": [3, 6]}, observe="y ~ normal(f, 0.1)")
    problem = rd.Problem(parameters={"a": "uniform(0, 6)"}, model=model, data=data, folder=tmp_path)
    assert len(rd.fit(problem).next_runs)
    for x in (1, 2):
        (tmp_path / f"runs{x}.csv").write_text("a,x,f\n" + "".join(f"{a / 4},{x},{a * x / 4}\n" for a in range(25)))
    posterior = rd.fit(problem)
    assert posterior.converged
    assert posterior["a"].std() == pytest.approx(0.1 / 5**0.5, rel=0.1)
