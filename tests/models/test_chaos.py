"""The solver started from a B-PINN's fit, against least squares from the truth with SciPy's integrator."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import retrodict as rd

TRUTH, START, NOISE = np.array([10.0, 28.0]), [-5.0, -6.0, 22.0], 0.4


def trajectory(sigma, rho, t):
    def rates(_, state):
        x, y, z = state
        return sigma * (y - x), x * (rho - z) - y, x * y - 8 / 3 * z

    return solve_ivp(rates, (0, t[-1]), START, "DOP853", t, rtol=1e-12, atol=1e-12).y[[0, 2]].ravel()


def lorenz(end):
    t = np.linspace(0, end, 10 * end)
    noise = NOISE * np.random.default_rng(0).standard_normal(2 * len(t))
    seen = np.split(trajectory(*TRUTH, t) + noise, 2)
    equations = ["d(x, t) = sigma*(y - x)", "d(y, t) = x*(rho - z) - y", "d(z, t) = x*y - 8/3*z"]
    equations += [f"{name}(0) = {value}" for name, value in zip("xyz", START, strict=True)]
    stated = rd.Problem(
        parameters={"sigma": "uniform(2, 20)", "rho": "uniform(10, 45)"},
        model={"domain": {"t": [0, end]}, "states": list("xyz"), "equations": equations},
        data=rd.Data(
            {"t": t, "X": seen[0], "Z": seen[1]}, observe=[f"X ~ normal(x, {NOISE})", f"Z ~ normal(z, {NOISE})"]
        ),
    )
    return rd.fit(stated), t, noise


def test_the_lorenz_system_from_wide_priors():
    posterior, t, noise = lorenz(9)
    steps = 1e-7 * np.eye(2)
    jacobian = np.column_stack([(trajectory(*TRUTH + h, t) - trajectory(*TRUTH - h, t)) / 2e-7 for h in steps])
    means = TRUTH + np.linalg.lstsq(jacobian, noise)[0]
    sds = NOISE * np.sqrt(np.diag(np.linalg.inv(jacobian.T @ jacobian)))
    assert posterior.converged and posterior.info["method"] == "solver"
    assert any("B-PINN" in finding.message for finding in posterior.findings)
    for name, mean, sd in zip(("sigma", "rho"), means, sds, strict=True):
        assert abs(posterior[name].mean() - mean) < 0.2 * sd
        assert posterior[name].std() == pytest.approx(sd, rel=0.1)


@pytest.mark.slow
def test_chaos_too_long_for_any_solver_is_not_converged_but_near():
    posterior = lorenz(40)[0]
    assert not posterior.converged
    assert "shorter stretch" in posterior.findings[0].message
    assert abs(posterior["rho"].mean() - 28) < 3 * posterior["rho"].std() < 1
