import re

import numpy as np
import pytest

import retrodict as rd


def sensitive(parameters, observe, y, **more):
    posterior = rd.fit(rd.Problem(parameters=parameters, data=rd.Data({"y": y}, observe=observe), **more))
    return [finding.message for finding in posterior.findings if finding.kind == "prior_sensitive"]


def test_a_prior_that_matters_is_named_with_the_estimate_that_a_refit_would_give():
    (message,) = sensitive({"m": "normal(0, 1)"}, "y ~ normal(m, 0.4)", [1.2], define={"twice": "2*m"})
    assert "normal(0, 1), half as wide" in message and "twice" in message
    figures = np.array(re.findall(r"\d+\.\d+", message), float).reshape(2, 3)
    for (median, low, high), prior_sd in zip(figures / (2 if figures[0, 0] > 1.5 else 1), (1, 0.5), strict=True):
        sd = (prior_sd**-2 + 0.4**-2) ** -0.5
        np.testing.assert_allclose(
            [median, low, high], 1.2 * sd**2 / 0.16 + sd * np.array([0, -1.645, 1.645]), atol=0.04
        )


@pytest.mark.parametrize(
    ("prior", "observe"),
    [
        ("normal(0, 3)", "y ~ normal(m, 0.1)"),
        ("uniform(0, 3)", "y ~ normal(m, 1)"),
        ("normal(0, 9)", "y ~ normal(m^2, 0.1)"),
    ],
)
def test_a_prior_that_the_data_outweigh_is_not_named(prior, observe):
    assert sensitive({"m": prior}, observe, [1.2]) == []


def test_what_follows_a_prior_that_dominates_is_named():
    parameters = {"m": "uniform(-9, 9)", "bias": "normal(0, 1)", "other": "gamma(4, 4)"}
    (message,) = sensitive(parameters, "y ~ normal(m + bias + 0.001*other, 0.5)", [1.2])
    assert re.match(r"Were the prior of bias, .*, m would go", message)
