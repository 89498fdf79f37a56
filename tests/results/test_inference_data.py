import warnings

import numpy as np
import pytest
from matplotlib import pyplot
from scipy import stats

import retrodict as rd

with warnings.catch_warnings(action="ignore"):
    import arviz as az

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning")
IS_ARVIZ_1 = not az.__version__.startswith("0.")


def opened(posterior, folder):
    posterior.save(folder)
    return az.from_netcdf(folder / "posterior.nc")


def elpd(data, **options):
    found = az.loo(data, **options)
    return float(found.elpd if IS_ARVIZ_1 else found.elpd_loo)


def exact_leave_one_out(y, covariance):
    """For readings that are jointly normal about zero, once the parameters are integrated out."""
    precision = np.linalg.inv(covariance)
    return stats.norm.logpdf(precision @ y / precision.diagonal(), 0, precision.diagonal() ** -0.5).sum()


@pytest.fixture(scope="module")
def line(straight_fit, tmp_path_factory):
    return opened(straight_fit, tmp_path_factory.mktemp("line"))


def test_every_group_holds_what_the_schema_says(straight, line):
    a, b = (line.posterior[name].values[..., None] for name in "ab")
    expected = stats.norm.logpdf(straight.y, a + b * straight.x, 0.3)
    np.testing.assert_allclose(line.log_likelihood["y"], expected)
    log_prior = (stats.norm.logpdf(a, 0, 2) + stats.norm.logpdf(b, 0, 2))[..., 0]
    np.testing.assert_allclose(line.sample_stats["lp"], expected.sum(-1) + log_prior)
    noise = (line.posterior_predictive["y"].values - a - b * straight.x).ravel()
    assert stats.kstest(noise, stats.norm(0, 0.3).cdf).pvalue > 0.001
    assert stats.kstest(line.prior["at_one"].values.ravel(), stats.norm(0, 8**0.5).cdf).pvalue > 0.001
    np.testing.assert_array_equal(line.constant_data["x"], straight.x)


def test_loo_is_exact_and_compare_ranks_models(straight, line, tmp_path):
    covariance = 4 * (1 + np.outer(straight.x, straight.x)) + 0.09 * np.eye(12)
    assert elpd(line) == pytest.approx(exact_leave_one_out(straight.y, covariance), abs=0.15)
    flat = rd.Problem(parameters={"a": "normal(0, 2)"}, data=rd.Data({"y": straight.y}, observe="y ~ normal(a, 0.3)"))
    assert list(az.compare({"flat": opened(rd.fit(flat), tmp_path), "line": line}).index) == ["line", "flat"]


def test_the_predictive_plots_draw(line):
    if IS_ARVIZ_1:
        az.plot_ppc_dist(line, num_samples=5, kind="ecdf", backend="matplotlib")
        az.plot_loo_pit(line, backend="matplotlib")
    else:
        az.plot_ppc(line, num_pp_samples=5)
        az.plot_loo_pit(line, y="y")
    assert [bool(pyplot.figure(number).axes[0].lines) for number in pyplot.get_fignums()[-2:]] == [True, True]
    pyplot.close("all")


@pytest.mark.parametrize(("written", "power"), [("exp(-lag(x)/0.3)", 1), ("0.8*exp(-(lag(x)/0.3)^2)", 2)])
def test_under_correlated_noise_each_reading_is_scored_given_all_the_others(straight, tmp_path, written, power):
    x, y = (column[np.random.default_rng(0).permutation(12)] for column in (straight.x, straight.y))
    data = rd.Data({"x": x, "y": y}, observe=f"y ~ normal(a + b*x, 0.5, correlation={written})")
    found = opened(rd.fit(straight.problem().replace(data=data)), tmp_path)
    correlation = (1, 0.8)[power - 1] * np.exp(-((np.abs(x[:, None] - x) / 0.3) ** power))
    np.fill_diagonal(correlation, 1)
    assert elpd(found) == pytest.approx(exact_leave_one_out(y, 4 * (1 + np.outer(x, x)) + correlation / 4), abs=0.1)


@pytest.mark.parametrize("engine", ["smc", "grid"])
def test_arviz_does_not_take_repeated_draws_for_independent_ones(straight, tmp_path, engine):
    posterior = rd.fit(straight.problem(), engine=engine)
    sizes, own = az.ess(opened(posterior, tmp_path)), posterior.summary()["ess"]
    assert all(0.5 * own[name] < float(sizes[name]) < 1.05 * own[name] for name in "ab")


def test_groups_share_a_dimension_of_numbers_and_chains_have_their_statistics(tmp_path):
    table = {"subject": np.repeat([10, 2, 7], 4), "t": [1, 2, 3, 4] * 3, "n": [3, 5, 9, 11] * 3, "v": [1.0] * 12}
    each = {"prior": "lognormal(0, 1)", "per": "subject", "unit": "1/h"}
    data = rd.Data(table, observe=["n ~ poisson(a + b*t)", "v ~ normal(a, 1)"])
    problem = rd.Problem(parameters={"a": each, "b": each}, define={"ratio": "a/b"}, data=data)
    posterior = rd.fit(problem, engine="nuts", ess=200)
    found = opened(posterior, tmp_path)
    assert {found.posterior[name].dims for name in ("a", "b", "ratio")} == {("chain", "draw", "subject")}
    np.testing.assert_array_equal(found.posterior["ratio"].sel(subject=10).values.ravel(), posterior["ratio[10]"])
    assert (found.posterior["subject"].values.tolist(), found.posterior["a"].attrs["unit"]) == ([2, 7, 10], "1/h")
    assert found.posterior_predictive["n"].dtype.kind == found.observed_data["n"].dtype.kind == "i"
    assert found.sample_stats["diverging"].dtype == bool
    assert found.sample_stats["n_steps"].mean() == pytest.approx(posterior.info["diagnostics"]["steps_per_draw"])
    assert elpd(found, var_name="all_readings") == pytest.approx(sum(elpd(found, var_name=name) for name in "nv"))


def test_a_field_has_its_coordinates(tmp_path):
    data = rd.Data({"x": [0, 0.5, 1], "y": [0, 1, 0]}, observe="y ~ normal(f(x), 0.2)")
    posterior = rd.fit(rd.Problem(parameters={"f": "field(x, sd=1, length=1)"}, data=data), ess=100)
    found = opened(posterior, tmp_path)
    predicted = posterior.predict_draws(x=found.posterior["x"].values, num_draws=10**6)["y"].curve
    np.testing.assert_allclose(found.posterior["f"].values.reshape(predicted.shape), predicted, atol=1e-5)
    assert float(found.prior["f"].std()) == pytest.approx(1, abs=0.15)


def test_a_function_is_not_run_and_its_thinned_draws_line_up(straight, tmp_path):
    calls = []

    def model(x, a, b):
        calls.append(a)
        return a + b * x

    data = rd.Data({"x": straight.x, "y": straight.y}, observe="y ~ normal(model, 0.3)")
    posterior = rd.fit(straight.problem().replace(model=model, data=data), workers=1, ess=2500)
    num_calls, found = len(calls), opened(posterior, tmp_path)
    kept = found.posterior.to_dataset() if IS_ARVIZ_1 else found.posterior
    a, b = (kept[name].sel(draw=found.log_likelihood["draw"]).values[..., None] for name in "ab")
    assert len(calls) == num_calls and a.size == 1000 and "1,000 of" in found.log_likelihood.attrs["note"]
    np.testing.assert_allclose(found.log_likelihood["y"], stats.norm.logpdf(straight.y, a + b * straight.x, 0.3))
    covariance = 4 * (1 + np.outer(straight.x, straight.x)) + 0.09 * np.eye(12)
    assert elpd(found) == pytest.approx(exact_leave_one_out(straight.y, covariance), abs=0.3)


def test_a_long_table_gets_no_pointwise_groups_and_the_file_says_so(tmp_path):
    data = rd.Data({"y": np.random.default_rng(0).standard_normal(20_000)}, observe="y ~ normal(m, 1)")
    found = opened(rd.fit(rd.Problem(parameters={"m": "normal(0, 1)"}, data=data), ess=100), tmp_path)
    assert not hasattr(found, "log_likelihood") and "no log_likelihood" in found.observed_data.attrs["note"]


def test_a_problem_with_no_readings_stores_its_prior_as_the_posterior(tmp_path):
    model = {"domain": {"t": [0, 1]}, "states": ["u"], "equations": ["d(u, t) = -k*u", "u = 1 at t = 0"]}
    found = opened(rd.fit(rd.Problem(parameters={"k": "uniform(1, 2)"}, model=model), ess=200), tmp_path)
    assert float(found.posterior["k"].std()) == pytest.approx(12**-0.5, rel=0.1)
