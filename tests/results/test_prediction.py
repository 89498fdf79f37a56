"""Where predictions are made: conditions under either name, and groups that the data lack."""

import numpy as np
import pytest
from scipy import stats

import retrodict as rd


@pytest.fixture(scope="module")
def renamed():
    table = {"Time": [1, 2], "Amount given": [3, 3], "y": [3, 6]}
    data = rd.Data(table, columns={"t": "Time", "dose": "Amount given"}, observe="y ~ normal(a*dose*t, 0.001)")
    return rd.fit(rd.Problem(parameters={"a": "normal(0, 3)"}, data=data), ess=200)


@pytest.mark.parametrize("time", ["t", "Time"])
@pytest.mark.parametrize("dose", ["dose", "Amount given"])
def test_each_condition_may_go_by_its_name_or_its_header(renamed, time, dose, tmp_path):
    (tmp_path / "at.csv").write_text(f"Planned runs\n{dose},{time},note\n10,5,first\n")
    for table in (renamed.predict(tmp_path / "at.csv"), renamed.predict(**{time: [5], dose: 10})):
        assert table["curve_mean"][0] == pytest.approx(50, rel=1e-3)


def test_dates_go_by_their_header_and_numbers_by_the_name():
    dates = {"day": {"from": "day", "since": "2020-01-01", "unit": "day"}}
    data = rd.Data({"day": ["2020-01-02"], "y": [2]}, columns=dates, observe="y ~ normal(a*day, 0.001)")
    posterior = rd.fit(rd.Problem(parameters={"a": "normal(0, 3)"}, data=data), ess=200)
    for day in ("2020-01-11", 10):
        assert posterior.predict({"day": [day]})["curve_mean"][0] == pytest.approx(20, rel=1e-3)
    with pytest.raises(rd.ProblemError, match="given as dates"):
        posterior.predict(day=np.datetime64("2020-01-11"))


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({"Time": [1, "soon"]}, {}, "soon"),
        ({"dose": [1]}, {}, "give values of t"),
        ({"hours": [1]}, {}, "none of the conditions"),
        (None, {"t": []}, "at least one row"),
        (None, {"t": 1, "num_draws": -5}, "1 or more"),
    ],
)
def test_unusable_conditions_are_named(renamed, table, options, message):
    with pytest.raises(rd.ProblemError, match=message):
        renamed.predict(table, **options)
    with pytest.raises(rd.ProblemError, match=message):
        rd.suggest(renamed, table, **options)


def test_a_label_in_another_letter_case_is_not_taken_for_another_label():
    data = rd.Data({"state": ["control", "treated"], "y": [0, 1]}, observe="y ~ normal(a*(state == 'treated'), 0.1)")
    posterior = rd.fit(rd.Problem(parameters={"a": "normal(0, 3)"}, data=data), ess=200)
    with pytest.raises(rd.ProblemError, match="the data have 'treated'"):
        posterior.predict(state="Treated")


def sites(observe="y ~ normal(a, 0.5)", prior="normal(mu + weight, 2)", **more):
    data = rd.Data({"site": [1, 2, 4], "weight": [0, 0, 1], "t": 1, "y": [1, 2, 7]}, observe=observe)
    parameters = {"mu": "normal(0, 3)", "a": {"prior": prior, "per": "site"}}
    return rd.fit(rd.Problem(parameters=parameters, data=data, **more), engine="smc", workers=1)


RAMP = {"domain": {"t": [0, 1]}, "states": ["u"], "equations": ["d(u, t) = a", "u(0) = 0"], "experiments": "site"}


@pytest.mark.parametrize(
    "model", [{}, {"function": lambda a, t: a * t, "outputs": ["u"]}, RAMP], ids=["formula", "function", "equations"]
)
def test_a_new_group_is_drawn_given_the_hyperparameters(model):
    posterior = sites("y ~ normal(u, 0.5)" if model else "y ~ normal(a*t, 0.5)", model=model)
    variance = 1 / (1 / 9 + 3 / 4.25)
    mean = variance * (1 + 2 + 6) / 4.25
    at = {"site": [3, 3, "other", 4], "weight": [10, 10, 0, 1], "t": [1] * 4}
    curve = posterior.predict_draws(at, new_groups=True)["y"].curve
    np.testing.assert_allclose(curve.mean(0)[[0, 2]], [mean + 10, mean], atol=0.2)
    expected = [[variance + 4, variance], [variance, variance + 4]]
    np.testing.assert_allclose(np.cov(curve[:, [0, 2]].T), expected, atol=0.45)
    np.testing.assert_allclose(curve[:, 0], curve[:, 1])
    np.testing.assert_allclose(curve[:, 3], posterior.predict_draws(site=4)["y"].curve[:, 0], atol=1e-4)


def test_a_new_group_must_be_asked_for_and_described():
    posterior = sites()
    with pytest.raises(rd.ProblemError, match=r"no value for '3'.*new_groups=True"):
        posterior.predict(site=3)
    with pytest.raises(rd.ProblemError, match="needs weight for a new site"):
        posterior.predict(site=3, new_groups=True)
    ranked = rd.suggest(posterior, site=[1, 3], weight=0, on="mu", new_groups=True)
    variance = 1 / (1 / 9 + 3 / 4.25)
    assert ranked["site"][0] == 3
    assert abs(ranked["information_bits"][0] - np.log2(1 + variance / 4.25) / 2) < 4 * ranked["error_bits"][0]


def test_a_new_group_meets_the_requirements():
    posterior = sites("y ~ normal(a + mu, 0.5)", "normal(0, 2)", require=["a > 0"])
    drawn = posterior.predict_draws(site=9, what="a", new_groups=True)["a"].curve[:, 0]
    assert stats.kstest(drawn, "halfnorm", (0, 2)).pvalue > 0.01


def test_a_network_refuses_a_new_group():
    posterior = sites("y ~ normal(u, 0.5)", model=RAMP | {"method": "pinn"})
    with pytest.raises(rd.ProblemError, match="only the groups that it was fitted to"):
        posterior.predict(site=3, weight=0, new_groups=True)
