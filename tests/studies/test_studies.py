import numpy as np
import pytest
from scipy import stats

import retrodict as rd
from retrodict.studies.calibration import Calibration


def test_simulated_data_have_the_stated_mean_and_noise_under_the_files_headers():
    table = {"Time": np.linspace(-1, 1, 4001), "site": ["a"] * 4001}
    data = rd.Data(table, columns={"t": "Time", "y": "Height"}, where="t > 0", observe="y ~ normal(a + b*t, 0.2)")
    problem = rd.Problem(parameters={"a": "normal(5, 1)", "b": "normal(0, 1)"}, define={"total": "a + b"}, data=data)
    made = rd.simulate(problem, {"b": 3}, seed=1)
    (frame,) = made.tables
    misses = frame["Height"] - made.truth["a"] - 3 * frame["Time"]
    assert (list(frame), len(frame)) == (["Time", "site", "Height"], 2000)
    assert stats.kstest(misses, stats.norm(0, 0.2).cdf).pvalue > 0.01
    assert made.truth["total"] == made.truth["a"] + 3
    assert rd.simulate(problem, {"b": 3}, seed=2).truth["a"] != made.truth["a"]
    assert rd.fit(made.problem)["b"].mean() == pytest.approx(3, abs=0.06)


def test_compare_gives_the_exact_evidence_and_leave_one_out_score(straight, straight_fit):
    flat = rd.Problem(
        parameters={"a": "normal(0, 2)"}, data=rd.Data({"y": straight.y[::-1]}, observe="y ~ normal(a, 0.9)")
    )
    table = rd.compare({"flat": rd.fit(flat), "line": straight_fit})
    design = np.column_stack([np.ones(12), straight.x])
    covariance = 4 * design @ design.T + 0.09 * np.eye(12)
    precision = np.linalg.inv(covariance)
    left_out = stats.norm.logpdf(precision @ straight.y / np.diag(precision), 0, np.diag(precision) ** -0.5).sum()
    assert list(table.index) == ["line", "flat"]
    assert table.loc["line", "log_evidence"] == pytest.approx(
        stats.multivariate_normal.logpdf(straight.y, cov=covariance), abs=0.05
    )
    assert table.loc["line", "loo"] == pytest.approx(left_out, abs=0.15)
    assert table.loc["flat", "loo_difference"] < -2 * table.loc["flat", "loo_difference_error"] < 0


def test_compare_refuses_fits_of_different_data(straight, straight_fit):
    with pytest.raises(rd.ProblemError, match="different data"):
        rd.compare([straight_fit, rd.fit(straight.problem(slice(11)))])


def test_suggest_matches_the_linear_gaussian_closed_form(straight, straight_fit):
    covariance, x = straight.exact()[1], np.array([-3.0, 0, 1, 2, 30])
    at = np.column_stack([np.ones(5), x])
    total = np.einsum("ij,jk,ik->i", at, covariance, at) + 0.09
    about_a = 1 - (at @ covariance[0]) ** 2 / covariance[0, 0] / total
    for on, exact in [((), np.log2(total / 0.09) / 2), ("a", -np.log2(about_a) / 2)]:
        ranked = rd.suggest(straight_fit, x=x, on=on)
        assert ranked["information_bits"].is_monotonic_decreasing
        ranked = ranked.sort_values("x")
        np.testing.assert_array_less(np.abs(ranked["information_bits"] - exact), 4 * ranked["error_bits"] + 0.002)
        assert ranked["error_bits"].max() < 0.04


def test_calibrate_passes_a_right_model_and_fails_halved_noise(straight):
    right = straight.problem()
    halved = right.replace(data=rd.Data({"x": straight.x}, observe="y ~ normal(a + b*x, 0.15)"))
    passed = rd.calibrate(right, fits=60, workers=2)
    assert passed.passed
    assert passed.table["coverage_90"].between(0.78, 0.99).all()
    failed = rd.calibrate(halved, simulate_with=right, fits=60, workers=1)
    assert failed.faults == {"a": "too confident", "b": "too confident"}
    assert len(failed.plot()) == 2


def test_calibration_has_about_one_false_alarm_in_a_hundred():
    rng = np.random.default_rng(0)
    alarms = sum(not Calibration(dict(enumerate(rng.uniform(size=(4, 100)))), 0).passed for _ in range(3000))
    assert 5 < alarms <= stats.binom.ppf(0.99, 3000, 0.01)


def test_a_sweep_over_rows_matches_the_closed_form(straight):
    swept = rd.sweep(straight.problem(), "where", ["x < 1", "x < 3"], reference="y = 0.5 + 1.2*x")
    slopes = swept.table.query("parameter == 'b'")
    exact = [straight.exact(rows) for rows in (slice(6), slice(12))]
    np.testing.assert_allclose(slopes["sd"], [covariance[1, 1] ** 0.5 for _, covariance in exact], rtol=0.06)
    truth, (a, b) = 0.5 + 1.2 * straight.x, exact[1][0]
    assert swept.errors[1] == pytest.approx(
        np.linalg.norm(a + b * straight.x - truth) / np.linalg.norm(truth), abs=0.005
    )
    assert len(swept.plot()) == 3


def test_a_sweep_over_noise_reuses_its_random_numbers(straight):
    swept = rd.sweep(straight.problem(), "noise", [0.01, 0.04], truth={"a": 1, "b": 2})
    quiet, loud = (posterior.summary().loc["b"] for posterior in swept.posteriors)
    assert loud["sd"] / quiet["sd"] == pytest.approx(4, rel=0.08)
    assert (loud["mode"] - 2) / (quiet["mode"] - 2) == pytest.approx(4, rel=0.05)


def test_a_sweep_over_a_setting_changes_that_setting(straight):
    swept = rd.sweep(straight.problem(), "parameters.b", ["normal(0, 2)", "normal(3, 0.001)"])
    assert swept.posteriors[1]["b"].mean() == pytest.approx(3, abs=0.001)
    with pytest.raises(rd.ProblemError, match=r"Did you mean 'parameters\.b'"):
        rd.sweep(straight.problem(), "parameter.b", ["normal(0, 1)"])


def grouped(labels):
    per = {"a": {"prior": "normal(0, 1)", "per": "g"}, "s": {"prior": "halfnormal(1)", "per": "g"}}
    table = {"g": labels * 30, "y": np.random.default_rng(0).normal(size=60)}
    return rd.Problem(parameters=per, data=rd.Data(table, observe="y ~ normal(a, s)"))


def test_a_sweep_over_noise_changes_the_level_of_every_group():
    swept = rd.sweep(grouped(["u", "v"]), "noise", [0.01, 0.1], ess=200)
    for level, posterior in zip(swept.values, swept.posteriors, strict=True):
        np.testing.assert_allclose(posterior["s"].mean(0), level, rtol=0.4)
    assert set(swept.truth) == {"a[u]", "a[v]"}
    with pytest.raises(rd.ProblemError, match="no values"):
        rd.sweep(grouped(["u", "v"]), "noise", [])


def test_a_sweep_over_noise_simulates_the_field_that_was_fitted():
    x = np.linspace(0, 1, 15)
    data = rd.Data({"x": x, "y": np.sin(3 * x)}, observe="y ~ normal(f(x), 0.02)")
    problem = rd.Problem(parameters={"f": "field(x, sd=1, length=0.5)"}, data=data)
    assert rd.sweep(problem, "noise", [0.02], reference="y = sin(3*x)", ess=200).errors[0] < 0.05


def test_simulating_keeps_labels_that_are_equal_as_numbers_apart():
    assert list(rd.simulate(grouped(["1.1", "1.10"])).tables[0]["g"][:2]) == ["1.1", "1.10"]


def test_true_values_meet_the_requirements_together(straight):
    problem = straight.problem(require=["a > b"])
    assert all(rd.simulate(problem, {"a": -2}, seed=seed).truth["b"] < -2 for seed in range(10))
    for truth, message in [({"a": 0, "b": 1}, "do not meet `require`"), ({"a": "one"}, "truth is")]:
        with pytest.raises(rd.ProblemError, match=message):
            rd.simulate(problem, truth)


@pytest.mark.parametrize("observe", ["y ~ normal(a + b*x, 0.05*y)", ["x ~ normal(a, 1)", "y ~ normal(b*x, 0.1)"]])
def test_readings_that_depend_on_other_readings_are_not_simulated(straight, observe):
    problem = straight.problem().replace(data=rd.Data({"x": [1, 2], "y": [1, 2]}, observe=observe))
    with pytest.raises(rd.ProblemError, match="themselves to be simulated"):
        rd.simulate(problem)
