import json

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import retrodict as rd
from retrodict.cli.main import main

DROP = stats.chi2(1).ppf(0.95) / 2
T = np.array([0.3, 0.6, 1, 1.5, 2, 3, 4, 6])
DECAY = 2 * np.exp(-0.7 * T) + 0.15 * np.random.default_rng(2).standard_normal(8)


def profiled(parameters, observe, table, names=(), **more):
    problem = rd.Problem(parameters=parameters, data=rd.Data(table, observe=observe), **more)
    return rd.profile(rd.fit(problem, ess=300), names)


def interval(found, name):
    return found.table().loc[name, ["low_95", "high_95"]].to_numpy(float)


def kinds(found):
    return [finding.kind for finding in found.findings]


def exact_interval(log_likelihood, low, high):
    """From a profile that is known in closed form, or by a search over one other parameter."""
    top = optimize.minimize_scalar(lambda x: -log_likelihood(x), bounds=(low, high), options={"xatol": 1e-10})
    return [optimize.brentq(lambda x: log_likelihood(x) + top.fun + DROP, top.x, end) for end in (low, high)]


def decay_profile(k):
    shape = np.exp(-k * T)
    return -4 * np.log(np.sum((DECAY - shape * (shape @ DECAY) / (shape @ shape)) ** 2))


def test_the_command_gives_the_least_squares_intervals_whatever_the_priors(straight, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    problem = straight.problem(define={"at_one": "a + b"})
    rd.fit(problem.replace(parameters={"a": "normal(0, 0.02)", "b": "normal(0, 2)"}), out="line", report=False)
    assert main(["profile", "line", "a", "b", "at_one", "--json"]) == 0
    found, design = json.loads(capsys.readouterr().out), np.c_[np.ones(12), straight.x]
    best, covariance = np.linalg.lstsq(design, straight.y)[0], 0.09 * np.linalg.inv(design.T @ design)
    for name, weights in {"a": [1, 0], "b": [0, 1], "at_one": [1, 1]}.items():
        line, sd = found["parameters"][name], (weights @ covariance @ weights) ** 0.5
        ends = [line[key] for key in ("low_95", "low_68", "best_fit", "high_68", "high_95")]
        np.testing.assert_allclose((ends - weights @ best) / sd, [-1.96, -0.9945, 0, 0.9945, 1.96], atol=0.01)
    assert found["best_log_likelihood"] == pytest.approx(stats.norm.logpdf(straight.y, design @ best, 0.3).sum())
    points = pd.read_csv("line-profile/profile.csv").query("parameter == 'b'")
    np.testing.assert_allclose(points.at_a, straight.y.mean() - points.value * straight.x.mean(), atol=2e-3)
    assert (tmp_path / "line-profile/profile.pdf").exists() and not found["findings"]
    assert main(["profile", "line", "c"]) == 2


@pytest.mark.parametrize(
    ("observe", "model"),
    [
        ("y ~ normal(a*exp(-k*t), sd)", None),
        (
            "y ~ normal(u, sd)",
            {"domain": {"t": [0, 6]}, "states": ["u"], "equations": ["d(u, t) = -k*u", "u = a at t = 0"]},
        ),
        ("y ~ normal(model, sd)", lambda t, a, k: a * np.exp(-k * t)),
    ],
    ids=["formula", "equations", "function"],
)
def test_a_decay_with_unknown_noise(observe, model):
    parameters = {"a": "uniform(0, 10)", "k": "lognormal(0, 1)", "sd": "halfnormal(1)"}
    more = {"model": model, "define": {"life": "1/k"}}
    found = profiled(parameters, observe, {"t": T, "y": DECAY}, ["k", "life", "sd"], **more)
    exact = np.array(exact_interval(decay_profile, 0.1, 3))
    np.testing.assert_allclose(interval(found, "k"), exact, rtol=3e-3)
    np.testing.assert_allclose(interval(found, "life"), 1 / exact[::-1], rtol=3e-3)
    squares = np.exp(optimize.minimize_scalar(lambda k: -decay_profile(k), bounds=(0.1, 3)).fun / 4)
    exact = exact_interval(lambda sd: -8 * np.log(sd) - squares / sd**2 / 2, 0.01, 3)
    np.testing.assert_allclose(interval(found, "sd"), exact, rtol=3e-3)
    assert not found.findings


def test_a_quantity_that_mixes_the_signal_and_the_noise():
    y = np.random.default_rng(0).normal(2, 1, 10)
    parameters, define = {"m": "normal(0, 10)", "sd": "halfnormal(5)"}, {"ratio": "m/sd"}
    found = profiled(parameters, "y ~ normal(m, sd)", {"y": y}, "ratio", define=define)

    def exact(ratio):
        return -optimize.minimize_scalar(lambda sd: -stats.norm.logpdf(y, ratio * sd, sd).sum(), bounds=(0.01, 10)).fun

    np.testing.assert_allclose(interval(found, "ratio"), exact_interval(exact, 0, 10), rtol=5e-3)


def test_factors_of_a_product_have_no_limits_but_the_product_has():
    table, priors = {"t": T, "y": 3 * T}, {"a": "lognormal(0, 1)", "b": "lognormal(0, 1)"}
    found = profiled(priors, "y ~ normal(a*b*t, 0.5)", table, ["a", "ab"], define={"ab": "a*b"})
    assert interval(found, "a").tolist() == [-np.inf, np.inf] and kinds(found) == ["unidentified"]
    np.testing.assert_allclose(interval(found, "ab"), 3 + np.array([-0.98, 0.98]) / np.linalg.norm(T), rtol=1e-3)
    found = profiled(priors | {"b": "uniform(1, 2)"}, "y ~ normal(a*b*t, 0.5)", table, "a")
    np.testing.assert_allclose(interval(found, "a"), (3 + np.array([-0.98, 0.98]) / np.linalg.norm(T)) / [2, 1], 3e-3)
    assert kinds(found) == ["prior_cuts"]


def test_a_bound_or_a_second_mode_is_named():
    found = profiled({"a": "uniform(0, 5)"}, "y ~ normal(a, 1)", {"y": [0.5]}, ["a", "twice"], define={"twice": "2*a"})
    np.testing.assert_allclose([interval(found, "a"), interval(found, "twice") / 2], [[-np.inf, 2.46]] * 2, rtol=2e-3)
    found = profiled({"a": "normal(0.5, 3)"}, "y ~ normal(a^2, 0.1)", {"y": [4.0]})
    assert "-2.048 to -1.95, 1.95 to 2.048" in found.findings[0].message


def test_require_is_a_wall_for_the_others():
    table, priors = {"u": [1.0], "v": [1.0]}, dict.fromkeys("ab", "normal(0, 5)")
    found = profiled(priors, ["u ~ normal(a, 1)", "v ~ normal(b, 1)"], table, "a", require="a < b")
    np.testing.assert_allclose(interval(found, "a"), [1 - 1.96, 1 + 1.96 / 2**0.5], atol=0.02)


def test_a_pooled_group_is_profiled_by_itself_and_its_population_is_refused():
    parameters = {"mu": "normal(0, 3)", "k": {"prior": "normal(mu, 1)", "per": "who"}}
    data = rd.Data({"who": ["p", "q"], "y": [1.0, 2.0]}, observe="y ~ normal(k, 0.5)")
    posterior = rd.fit(rd.Problem(parameters=parameters, data=data), ess=300)
    np.testing.assert_allclose(interval(found := rd.profile(posterior), "k[q]"), [1.02, 2.98], atol=0.005)
    assert kinds(found) == ["pooled"]
    with pytest.raises(rd.ProblemError, match="only through priors"):
        rd.profile(posterior, "mu")


def test_a_likelihood_with_no_maximum_gives_no_interval():
    with pytest.raises(rd.ProblemError, match="as sd tends to zero"):
        profiled({"m": "normal(0, 1)", "sd": "lognormal(0, 1)"}, "y ~ normal(m, sd)", {"y": [0.3]})
