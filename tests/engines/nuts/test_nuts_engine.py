import jax
import numpy as np
import pytest
from scipy import stats

import retrodict as rd
from retrodict.errors import ProblemError

QUANTILES = ["q05", "q50", "q95"]


def assert_matches(line, quantiles, sd):
    """Within four Monte Carlo errors, taken as a normal's."""
    assert line["ess"] >= 2000
    errors = np.array([2.1, 1.25, 2.1]) * sd / np.sqrt(line["ess"])
    assert np.all(np.abs([line[key] for key in QUANTILES] - quantiles) < 4 * errors)


def not_converged(posterior):
    assert not posterior.info["converged"]
    return " ".join(f["message"] for f in posterior.info["findings"] if f["kind"] == "not_converged")


def narrow_line(seed):
    """Far from the origin, so that intercept and slope correlate at 0.99999, in a millionth of the prior."""
    x = 100 + np.linspace(0, 1, 20)
    y = 3 - 0.02 * x + 1e-5 * np.random.default_rng(seed).standard_normal(20)
    data = rd.Data({"x": x, "y": y}, observe="y ~ normal(a + b*x, 1e-5)")
    design = np.column_stack([np.ones(20), x]) / 1e-5
    covariance = np.linalg.inv(design.T @ design + np.eye(2) / 100)
    problem = rd.Problem(parameters={"a": "normal(0, 10)", "b": "normal(0, 10)"}, data=data, engine="nuts")
    return problem, np.linalg.lstsq(design, y / 1e-5)[0], np.sqrt(np.diag(covariance))


def test_a_narrow_ridge_matches_its_closed_form():
    problem, means, sds = narrow_line(0)
    info = rd.fit(problem).info
    assert info["converged"]
    for line, mean, sd in zip(info["parameters"].values(), means, sds, strict=True):
        assert_matches(line, stats.norm(mean, sd).ppf([0.05, 0.5, 0.95]), sd)


def test_the_numbers_do_not_depend_on_the_workers():
    one, four = (rd.fit(narrow_line(0)[0], ess=200, workers=count).info["parameters"] for count in (1, 4))
    assert one == four


def test_new_readings_compile_nothing_and_leave_jax_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setenv("RETRODICT_CACHE", str(tmp_path))
    before, listings = dict(jax.config.values), []
    for seed in (1, 2):
        problem, means, sds = narrow_line(seed)
        assert abs(rd.fit(problem, ess=200).info["parameters"]["a"]["mean"] - means[0]) < 0.3 * sds[0]
        listings.append({path.name: path.stat().st_mtime_ns for path in tmp_path.glob("*-cache")})
    assert len(listings[0]) == 1
    assert listings[1] == listings[0]
    assert dict(jax.config.values) == before


@pytest.mark.parametrize("noise", [0.001, 1.0, 10.0])
def test_a_dozen_groups_run_without_divergences_however_strong_their_data(noise):
    rng = np.random.default_rng(2)
    y = 3 + rng.standard_normal(12) + noise * rng.standard_normal(12)
    parameters = {"mu": "normal(0, 5)", "tau": "halfnormal(2)", "b": {"prior": "normal(mu, tau)", "per": "g"}}
    data = rd.Data({"g": np.arange(12), "y": y, "sd": np.full(12, noise)}, observe="y ~ normal(b, sd)")
    info = rd.fit(rd.Problem(parameters=parameters, data=data), engine="nuts").info
    assert (info["engine"], info["converged"], info["diagnostics"]["divergences"]) == ("nuts", True, 0)
    assert info["diagnostics"]["steps_per_draw"] < 16
    # Given tau the readings are jointly normal, so its posterior is a one-dimensional integral.
    tau = np.linspace(0.001, 10, 5000)
    variance = tau**2 + noise**2
    spread = -5.5 * np.log(variance) - 6 * y.var() / variance
    mass = np.exp(spread + stats.norm(0, np.sqrt(25 + variance / 12)).logpdf(y.mean()) - tau**2 / 8 - spread.max())
    cumulative = np.cumsum(mass) / mass.sum()
    line, levels = info["parameters"]["tau"], np.array([0.05, 0.5, 0.95])
    reached = np.interp([line[key] for key in QUANTILES], tau, cumulative)
    assert np.all(np.abs(reached - levels) < 4 * np.sqrt(levels * (1 - levels) / line["ess"]))


def square(prior, **more):
    data = rd.Data({"y": [4.0]}, observe="y ~ normal(a^2, 0.05)")
    return rd.Problem(parameters={"a": prior}, data=data, **{"engine": "nuts"} | more)


def test_chains_in_separate_modes_are_not_called_converged():
    assert "2 separate modes" in not_converged(rd.fit(square("normal(0.5, 2)"), ess=200))


def test_the_edge_of_a_requirement_is_not_a_divergence():
    info = rd.fit(square("normal(0, 100)", require="a > 2")).info
    assert info["converged"]
    assert_matches(info["parameters"]["a"], stats.halfnorm(2, 0.0125).ppf([0.05, 0.5, 0.95]), 0.0125)


def test_a_cliff_inside_the_posterior_ends_in_divergences_and_advice():
    data = rd.Data({"y": [0.0]}, observe="y ~ normal(a + 1000*(a > 0.5), 1)")
    posterior = rd.fit(rd.Problem(parameters={"a": "normal(0, 1)"}, data=data, engine="nuts"), ess=200)
    assert "diverged" in not_converged(posterior)
    assert posterior.info["diagnostics"]["attempts"] == 3


def test_differences_stand_in_for_a_gradient_that_is_not_a_number():
    import jax.numpy as jnp

    def u(a):
        return jnp.where(a > 100, jnp.sqrt(a - 100), a)

    data = rd.Data({"y": [1.0]}, observe="y ~ normal(u, 1)")
    info = rd.fit(rd.Problem(parameters={"a": "normal(0, 1)"}, model=u, data=data, engine="nuts")).info
    assert info["converged"]
    assert_matches(info["parameters"]["a"], stats.norm(0.5, 0.5**0.5).ppf([0.05, 0.5, 0.95]), 0.5**0.5)


@pytest.mark.parametrize(("key", "limit"), [("max_draws", 200), ("max_runs", 3000)])
def test_a_budget_ends_the_fit_unconverged(key, limit):
    problem = narrow_line(0)[0].replace(engine={"name": "nuts", key: limit})
    assert {"max_draws": "set max_draws above", "max_runs": "raise max_runs"}[key] in not_converged(rd.fit(problem))


def test_models_without_gradients_are_refused():
    with pytest.raises(ProblemError, match="whole-number"):
        rd.fit(square("poisson(3)"))
    with pytest.raises(ProblemError, match="num_chains"):
        rd.fit(square("normal(2, 1)", engine={"name": "nuts", "num_chains": 1}))


def test_hundreds_of_pooled_groups_match_quadrature():
    rng, count = np.random.default_rng(4), 320
    y = rng.normal(rng.normal(3, 1, count), 0.5)
    parameters = {"mu": "normal(0, 5)", "tau": "halfnormal(2)", "b": {"prior": "normal(mu, tau)", "per": "group"}}
    data = rd.Data({"group": np.arange(count), "y": y}, observe="y ~ normal(b, 0.5)")
    posterior = rd.fit(rd.Problem(parameters=parameters, data=data), engine="nuts", ess=500)
    mu, tau = np.linspace(2.5, 3.5, 301)[:, None], np.linspace(0.5, 1.5, 301)
    variance = tau**2 + 0.25
    log_density = -(count * np.log(variance) + count * (y.var() + (y.mean() - mu) ** 2) / variance) / 2
    weights = np.exp(log_density - log_density.max() - mu**2 / 50 - tau**2 / 8)
    assert posterior.converged
    for name, values in {"mu": mu, "tau": tau, "b[0]": mu + (y[0] - mu) * tau**2 / variance}.items():
        line = posterior.info["parameters"][name]
        assert line["mean"] == pytest.approx(np.sum(weights * values) / weights.sum(), abs=4 * line["sd"] / 500**0.5)


def test_mirrored_modes_are_not_missed_among_many_groups():
    rng, group = np.random.default_rng(5), np.repeat(np.arange(120), 2)
    table = {"group": group, "x": np.tile([0, 1], 120), "y": np.tile([0, 1], 120) + rng.normal(0, 0.1, 240)}
    parameters = {"a": "normal(0, 1)", "b": {"prior": "normal(0, 1)", "per": "group"}}
    problem = rd.Problem(parameters=parameters, data=rd.Data(table, observe="y ~ normal(a^2*x + b, 0.1)"))
    posterior = rd.fit(problem.replace(engine={"name": "nuts", "max_draws": 400}), ess=50)
    assert not posterior.converged
    assert 0.2 < np.mean(posterior["a"] > 0) < 0.8
