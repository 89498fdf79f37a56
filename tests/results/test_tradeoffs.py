"""Ridges in draws that are made to lie on them."""

import numpy as np
import pytest

import retrodict as rd
from retrodict.results.findings.tradeoffs import check_tradeoffs


def scattered(names, seed=0, sd=0.3):
    return dict(zip(names, np.random.default_rng(seed).lognormal(0, sd, (len(names), 2000)), strict=True))


@pytest.mark.parametrize(
    ("solved", "named", "tied"),
    [
        (lambda b, c, d: 9 - b * c, "a + b*c", "abc"),
        (lambda b, c, d: 19 - 2 * b / c, "a + 2*b/c", "abc"),
        (lambda b, c, d: (9 - c * d) / b, "a*b + c*d", "abcd"),
        (lambda b, c, d: 1 / (1.05 / b.min() - 1 / b), "1/a + 1/b", "ab"),
        (lambda b, c, d: 19 - b * c * d, "a + b*c*d", "abcd"),
        (lambda b, c, d: np.sqrt(b.max() ** 2 + 0.1 - b**2), "a^2 + b^2", "ab"),
        (lambda b, c, d: b * c + c * d + b * d - 3 * b - c, "a curved combination of them", "abcd"),
    ],
)
def test_a_curved_ridge_is_named_among_idle_parameters(solved, named, tied):
    draws = scattered("bcdef", sd=0.5)
    a = solved(draws["b"], draws["c"], draws["d"])
    findings, involved = check_tradeoffs({"a": a + np.random.default_rng(1).normal(0, 0.002 * a.std(), 2000)} | draws)
    assert len(findings) == 1 and f"the data fix {named} far" in findings[0].message and involved == set(tied)


@pytest.mark.parametrize("count", [2, 5, 12])
def test_skewed_correlated_and_funnelled_draws_have_no_ridge(count):
    rng = np.random.default_rng(count)
    normal = rng.standard_normal((count, 2000))
    correlated = normal + 4 * rng.standard_normal(2000)
    funnel = np.vstack([np.exp(2 * normal[0]), np.exp(2 * normal[0]) * normal[1:]])
    few = correlated[:, rng.integers(150, size=2000)]
    for table in np.exp(3 * normal), 10 ** rng.uniform(-6, 0, normal.shape), correlated, funnel, few:
        assert check_tradeoffs({f"p{i}": x for i, x in enumerate(table)}) == ([], set())


def test_a_fit_names_the_sum_of_rates_that_a_decay_shows():
    t = np.linspace(0, 3, 20)
    data = rd.Data({"t": t, "y": np.exp(-t)}, observe="y ~ normal(exp(-k*t)*exp(-p*q*t), 0.01)")
    posterior = rd.fit(rd.Problem(parameters=dict.fromkeys("kpq", "lognormal(-0.5, 0.8)"), data=data), ess=500)
    assert any("the data fix k + p*q far" in finding.message for finding in posterior.findings)
