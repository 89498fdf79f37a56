"""The gradients that formulas give to NUTS."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from target_kit import ready

import retrodict as rd
from retrodict.numerics.differences import central_jacobian, stencil
from retrodict.runtime.compilation import Compiled


@pytest.mark.parametrize(
    ("mean", "rows", "is_called_back"),
    [
        ("k*exp(-a*x)", 12, False),
        ("k*exp(-a*x)", 30_000, True),
        ("k*sqrt(a*x)", 12, True),
        ("k*erfc(1/sqrt(a*x))", 12, True),
        ("where(x > 1, k*log(a*(x - 1)), a)", 12, True),
        ("k*besselk(a, 1 + x) + exp1(a + x) + lambertw(a*x)", 12, True),
    ],
)
def test_the_gradient_matches_differences(mean, rows, is_called_back):
    table = {"x": np.linspace(0, 2, rows), "y": np.linspace(1, 2, rows), "g": np.arange(rows) % 2}
    parameters = {"a": "lognormal(0, 0.5)", "k": {"prior": "normal(a, 1)", "per": "g"}, "s": "lognormal(0, 1)"}
    data = rd.Data(table, observe=f"y ~ normal({mean}, s)")
    target = ready(rd.Problem(parameters=parameters, data=data, require="a < 2"))
    z = np.array([0.3, -0.5, 0.2, 0.4])
    function, around = (
        Compiled(target.gradient.function, z, gpu=None),
        target.log_likelihood(z + 1e-5 * stencil(4, False)),
    )
    total, gradient = map(np.asarray, function(z))
    assert total == pytest.approx(around[0], rel=1e-12)
    assert_allclose(gradient, central_jacobian(around[:, None], 1e-5)[:, 0], rtol=1e-6)
    assert np.asarray(function(z + 3)[0]) == -np.inf
    with jax.enable_x64(True):
        assert ("callback" in str(jax.make_jaxpr(target.gradient.function)(z))) == is_called_back


def test_nuts_samples_through_a_compiled_gradient():
    data = rd.Data({"y": [1.0]}, observe="y ~ normal(where(a > 100, sqrt(a - 100), a), 1)")
    line = rd.fit(rd.Problem(parameters={"a": "normal(0, 1)"}, data=data), engine="nuts").info["parameters"]["a"]
    assert line["ess"] >= 2000
    for key, exact in zip(("q05", "q50", "q95"), stats.norm(0.5, 0.5**0.5).ppf([0.05, 0.5, 0.95]), strict=True):
        assert line[key] == pytest.approx(exact, abs=4 * line[f"mcse_{key}"])
