import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import retrodict as rd
from retrodict.results.summary import rounded


def assert_matches(posterior, mean, covariance):
    draws, sds = np.array([posterior["a"], posterior["b"]]), np.sqrt(np.diag(covariance))
    assert posterior.converged
    np.testing.assert_array_less(np.abs(draws.mean(1) - mean), 4 * sds / 2000**0.5)
    np.testing.assert_allclose(np.cov(draws), covariance, rtol=0.12)


def test_the_summary_has_the_exact_intervals_and_mode(straight, straight_fit):
    (mean, covariance), line = straight.exact(), straight_fit.summary().loc["at_one"]
    exact = stats.norm(mean.sum(), np.sqrt(covariance.sum()))
    for key in ("q05", "q50", "q95"):
        assert abs(line[key] - exact.ppf(int(key[1:]) / 100)) < 4 * line[f"mcse_{key}"] < 0.25 * exact.std()
    assert line["mode"] == pytest.approx(mean.sum(), abs=1e-3 * exact.std())


def test_the_same_seed_gives_the_same_numbers_whatever_the_workers(straight):
    first, again, other = (rd.fit(straight.problem(), seed=seed, workers=n) for seed, n in [(4, 1), (4, 3), (5, 1)])
    assert first.draws().equals(again.draws())
    assert not first.draws().equals(other.draws())


def test_predict_keeps_the_curve_and_a_new_reading_apart(straight, straight_fit):
    (mean, covariance), at = straight.exact(), np.array([[1, 0], [1, 5.0]])
    variance = np.einsum("ij,jk,ik->i", at, covariance, at)
    table = straight_fit.predict(x=[0, 5])
    np.testing.assert_allclose(table["curve_mean"], at @ mean, atol=0.05)
    np.testing.assert_allclose(table["curve_sd"], variance**0.5, rtol=0.06)
    np.testing.assert_allclose(table["reading_sd"], (variance + 0.09) ** 0.5, rtol=0.06)
    assert table.equals(straight_fit.predict(pd.DataFrame({"x": [0, 5], "note": ["u", "v"]})))
    slope = straight_fit.predict(x=1, what="d(a + b*x, x)")
    assert slope["curve_mean"][0] == pytest.approx(mean[1], abs=0.02)
    assert slope["reading_sd"].isna().all()
    with pytest.raises(rd.ProblemError, match="Did you mean 'x'"):
        straight_fit.predict(xx=1)


def test_a_reading_is_not_predicted_without_its_uncertainty():
    data = rd.Data({"t": [1, 2], "y": [1, 2], "error": [0.1, 0.2]}, observe="y ~ lognormal(log(a*t), error)")
    posterior = rd.fit(rd.Problem(parameters={"a": "uniform(0, 3)"}, data=data))
    assert posterior.predict(t=3)["curve_q50"][0] == pytest.approx(3 * np.median(posterior["a"]), rel=0.01)
    assert np.isnan(posterior.predict(t=3)["reading_sd"][0])
    assert posterior.predict(t=3, error=0.5)["reading_sd"][0] > 1


def test_updates_in_any_order_give_the_joint_posterior(straight):
    halves = [slice(0, 6), slice(6, 12)]
    for first, second in (halves, halves[::-1]):
        early = rd.fit(straight.problem(first))
        assert_matches(early.update({"x": straight.x[second], "y": straight.y[second]}), *straight.exact())
        assert_matches(early, *straight.exact(first))
    with pytest.raises(rd.ProblemError, match="already holds"):
        early.update({"x": straight.x[first], "y": straight.y[first]})


def test_an_update_keeps_the_noise_correlated_between_old_and_new_readings():
    data = rd.Data({"t": [0, 1], "y": [1, 1.2]}, observe="y ~ normal(a, 1, correlation=exp(-lag(t)/10))")
    joint = rd.fit(rd.Problem(parameters={"a": "normal(0, 5)"}, data=data)).update({"t": [2, 3], "y": [0.9, 1.1]})
    precision = np.linalg.inv(np.exp(-np.abs(np.subtract.outer(range(4), range(4))) / 10)).sum() + 1 / 25
    assert joint["a"].std() == pytest.approx(precision**-0.5, rel=0.06)


def test_the_history_has_the_exact_information(straight, straight_fit):
    history = straight_fit.history(np.array([1, 4, 12])).query("parameter == 'a'").set_index("rows")
    assert history.loc[0, "sd"] == pytest.approx(2, rel=0.05)
    for count in (1, 4, 12):
        mean, covariance = straight.exact(slice(count))
        nats = (np.trace(covariance) / 4 + mean @ mean / 4 - 2 - np.linalg.slogdet(covariance / 4)[1]) / 2
        assert history.loc[count, "information_bits"] == pytest.approx(nats / np.log(2), abs=0.2)
        assert history.loc[count, "sd"] == pytest.approx(covariance[0, 0] ** 0.5, rel=0.06)


def test_a_saved_posterior_comes_back_whole(straight_fit, tmp_path):
    straight_fit.save(tmp_path)
    loaded = rd.load(tmp_path)
    assert loaded.info == straight_fit.info == json.loads((tmp_path / "summary.json").read_text())
    assert loaded.draws().equals(straight_fit.draws())
    assert loaded.predict(x=[3]).equals(straight_fit.predict(x=[3]))
    assert loaded.update({"x": [9], "y": [11]})["b"].std() < 0.5 * loaded["b"].std()


def test_arviz_opens_the_posterior(tmp_path):
    data = rd.Data({"y": [1, 2, 3], "who": ["é", "b", "b"]}, observe="y ~ normal(v + draw, 1)")
    posterior = rd.fit(
        rd.Problem(parameters={"v": {"prior": "normal(0, 1)", "per": "who"}, "draw": "normal(0, 1)"}, data=data)
    )
    posterior.save(tmp_path)
    with warnings.catch_warnings(action="ignore"):
        import arviz
    opened = arviz.from_netcdf(tmp_path / "posterior.nc")
    assert np.isin(opened.posterior["v"].sel(who="é"), posterior["v[é]"]).all()
    assert list(opened.observed_data["y"].values) == [1, 2, 3]
    assert len(arviz.summary(opened, kind="stats")) == 3


def test_loading_runs_no_code_until_the_model_is_passed(tmp_path, straight):
    marker = tmp_path / "ran"
    (tmp_path / "m.py").write_text(f"open({str(marker)!r}, 'w').close()\ndef f(x, a, b):\n    return a + b*x\n")
    data = rd.Data({"x": straight.x, "y": straight.y}, observe="y ~ normal(u, 0.3)")
    problem = straight.problem().replace(data=data, model={"function": f"{tmp_path / 'm.py'}:f", "outputs": ["u"]})
    rd.fit(problem, out=tmp_path / "fit", report=False, ess=200, workers=1)
    marker.unlink()
    loaded = rd.load(tmp_path / "fit")
    loaded.report(tmp_path / "page.html")
    with pytest.raises(rd.ProblemError, match="runs none by itself"):
        loaded.predict(x=1)
    assert not marker.exists()
    predicted = rd.load(tmp_path / "fit", model=lambda x, a, b: a + b * x).predict(x=1.0)
    assert predicted["curve_mean"][0] == pytest.approx(loaded["a"].mean() + loaded["b"].mean())
    with pytest.raises(rd.ProblemError, match="not the one that was fitted"):
        rd.load(tmp_path / "fit", model=lambda x, a, b: a + b * x**2).predict(x=1.0)


@pytest.mark.parametrize("path", sorted((Path(__file__).parent / "stored").glob("*.nc")), ids=lambda path: path.stem)
def test_posteriors_stored_by_releases_open_whole(path):
    """Each file has beside it the predictions that the release which wrote it gave."""
    expected, loaded = json.loads(path.with_suffix(".json").read_text()), rd.load(path)
    assert {name: loaded[name].mean() for name in expected["means"]} == pytest.approx(expected["means"])
    assert list(loaded.predict(**expected["at"])["curve_mean"]) == pytest.approx(expected["curve_mean"], rel=1e-3)


def test_a_damaged_or_later_file_is_refused(straight_fit, tmp_path):
    import h5py

    straight_fit.save(tmp_path)
    with h5py.File(tmp_path / "posterior.nc", "r+") as file:
        file.attrs["retrodict_format_version"] = 99
    with pytest.raises(rd.ProblemError, match="later retrodict"):
        rd.load(tmp_path)
    (tmp_path / "posterior.nc").write_bytes(b"cut short")
    with pytest.raises(rd.ProblemError, match="damaged"):
        rd.load(tmp_path)


@pytest.mark.parametrize(
    ("value", "sd", "shown"),
    [
        (9.8123, 0.234, "9.81"),
        (1234.5, 250, "1230"),
        (2.5412e-5, 2.4e-6, "2.54e-5"),
        (-0.0001, 0.5, "0.00"),
        (3.1e7, 8e5, "3.100e7"),
    ],
)
def test_values_are_rounded_to_their_uncertainty(value, sd, shown):
    assert rounded(value, sd) == shown


def test_an_update_never_counts_old_rows_again_unnoticed(straight, straight_fit):
    with pytest.raises(rd.ProblemError, match="already holds 12 rows"):
        straight_fit.update({"x": [3, *straight.x[::-1]], "y": [4, *straight.y[::-1]]})
    partly = straight_fit.update({"x": [3, 4, *straight.x[:2]], "y": [4, 5, *straight.y[:2]]})
    assert "2 of its rows equal earlier ones" in partly.findings[0].message


def test_changing_the_draws_that_were_handed_out_changes_nothing(straight_fit):
    straight_fit["a"][:] = 0
    assert straight_fit["a"].std() > 0


def test_a_prediction_shows_what_it_assumed_and_ignores_no_condition():
    data = rd.Data({"x": [1, 2], "Temp": 300, "y": [1, 2]}, observe="y ~ normal(a*x*Temp/K, 0.1)")
    posterior = rd.fit(rd.Problem(parameters={"a": "normal(0, 3)"}, define={"K": 300}, data=data))
    assert posterior.predict({"x": [1]})["Temp"][0] == 300
    for header in ("Temperature", "K"):
        with pytest.raises(rd.ProblemError, match=f"has a column '?{header}"):
            posterior.predict({"x": [1], header: [600]})


def test_each_experiment_has_its_derived_quantities_and_its_own_conditions():
    table = {"run": ["p", "q"], "dose": [1, 3], "t": [1, 1], "y": [0.37, 1.1]}
    model = {"domain": {"t": np.array([0, 2])}, "states": ["A"], "experiments": "run"}
    problem = rd.Problem(
        parameters={"k": "lognormal(0, 0.5)"},
        define={"end": "A(2)"},
        model=model | {"equations": ["d(A, t) = -k*A", "A = dose at t = 0"]},
        data=rd.Data(table, observe="y ~ normal(A, 0.02)"),
    )
    posterior = rd.fit(problem, ess=200)
    np.testing.assert_allclose(posterior["end"], np.outer(np.exp(-2 * posterior["k"]), [1, 3]), rtol=1e-3)
    assert posterior.predict(t=2, run="q")["curve_mean"][0] == pytest.approx(posterior["end[q]"].mean(), rel=0.01)
    from_table = posterior.predict({"t": [2, 2], "run": ["q", "p"]})
    assert list(from_table["curve_mean"]) == pytest.approx(posterior["end"].mean(0)[::-1], rel=0.01)


def test_a_history_starts_at_the_first_reading():
    data = rd.Data({"x": [1, 2, 3], "y": [np.nan, 2.1, 2.9]}, observe="y ~ normal(a*x, 0.1)")
    posterior = rd.fit(rd.Problem(parameters={"a": "normal(0, 2)"}, data=data))
    assert list(posterior.history(ess=100)["rows"]) == [0, 2, 3]
