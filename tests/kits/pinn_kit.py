"""Problems with one unknown, `k`, whose posterior can be had by quadrature."""

import numpy as np

import retrodict as rd

PRIOR_SD = 0.3
GRID = np.exp(np.linspace(-1.5, 1.5, 3001))
"""Even in log k, on which the prior is normal."""


def problem(model, table, observe, **sections):
    parameters = {"k": f"lognormal(0, {PRIOR_SD})"} | sections.pop("parameters", {})
    model = {"states": ["u"], "method": "pinn"} | model
    return rd.Problem(parameters=parameters, model=model, data=rd.Data(table, observe=observe), **sections)


def scattered(domain, count, rng, keep=None):
    points = {name: rng.uniform(*ends, 8 * count) for name, ends in domain.items()}
    kept = keep(**points) if keep else slice(None)
    return {name: column[kept][:count] for name, column in points.items()}


def distance(draws, log_likelihoods):
    """The largest gap between the draws' quantiles and those of the exact posterior on GRID, in its sds."""
    log_density = log_likelihoods - (np.log(GRID) / PRIOR_SD) ** 2 / 2
    shares = np.exp(log_density - log_density.max())
    shares /= shares.sum()
    sd = np.sqrt(shares @ GRID**2 - (shares @ GRID) ** 2)
    levels = [0.05, 0.5, 0.95]
    exact = np.interp(levels, np.cumsum(shares) - shares / 2, GRID)
    return np.abs(np.quantile(draws, levels) - exact).max() / sd


def assert_matches(posterior, log_likelihoods):
    """0.1 sd for the network, and three Monte Carlo errors of an outer quantile."""
    assert posterior.converged, posterior.findings
    ess = posterior.info["parameters"]["k"]["ess"]
    assert ess >= 2000
    assert distance(posterior["k"], log_likelihoods) < 0.1 + 3 * 2.1 / np.sqrt(ess)


def normal_log_likelihoods(curves, readings, sd):
    return -np.sum((curves - readings) ** 2, axis=1) / (2 * sd**2)


def free_log_likelihoods(curves, readings, covariance):
    """With the part of the state that the equations leave free integrated out, into `covariance`."""
    misses = curves - readings
    return -np.sum(misses * np.linalg.solve(covariance, misses.T).T, axis=1) / 2
