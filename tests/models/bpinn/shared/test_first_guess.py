"""Offsets and scales of the raw outputs, against values worked out by hand."""

import numpy as np
import pytest

import retrodict as rd
from retrodict.inference.setup import assemble
from retrodict.models.bpinn.shared.scales import FirstGuess
from retrodict.models.kinds import build_model

X = np.linspace(0.5, 1.5, 5)


def guess(equations, y=X, observe=None, **pinn):
    model = {"domain": {"x": [0, 2]}, "states": ["u"], "equations": equations, "method": "pinn"}
    data = rd.Data({"x": X, "y": y}, observe=observe) if observe else []
    problem = rd.Problem(model=model, data=data, pinn=pinn)
    setup = assemble(problem, build_model(problem))
    return FirstGuess(setup.model.task(setup), np.empty(0))


def test_readings_are_traced_back_through_the_noise_and_the_ansatz():
    raw = np.array([1e-9, 2e-9, 4e-9, 3e-9, 7e-9])
    found = guess([], 5 * X * raw, "y ~ lognormal(log(5*u), 0.1)", ansatz={"u": "x*net"})
    np.testing.assert_allclose([found.offsets[0], found.spreads[0]], [raw.mean(), raw.std()], rtol=1e-6)


@pytest.mark.parametrize(
    ("equations", "observe", "offset", "scale"),
    [
        (["d(u, x, x) = 0.001", "u = 300 at boundary"], None, 300, 0.001 * 2**2),
        (["u^3 = 1e-18"], None, 0, 1e-6),
        (["d(u, x, x) = 0"], "y ~ normal(1e6*d(u, x), 0.1)", 0, 2 * X.mean() / 1e6),
        (["d(u, x) = 0", "u = -7 at x = 0"], None, -7, 7),
    ],
)
def test_a_state_with_no_spread_is_scaled_by_balancing_terms(equations, observe, offset, scale):
    found = guess(equations, observe=observe)
    np.testing.assert_allclose([found.offsets[0], found.scales(found.spreads)[0]], [offset, scale], rtol=1e-6)
