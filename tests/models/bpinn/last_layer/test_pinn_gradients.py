import numpy as np
import pytest

import retrodict as rd
from retrodict.fitting.choice import automatic
from retrodict.fitting.run import Options, set_up

RNG = np.random.default_rng(0)
X, T, NOISE = np.linspace(0.03, 0.97, 30), RNG.uniform(0, 1, 30), 0.02 * RNG.standard_normal(30)
FIELD, K = "field(x, sd=0.3, length=0.3)", "lognormal(0, 0.3)"
DARCY, SINE = "-d(exp(f(x))*d(u, x), x) = pi^2*sin(pi*x)", np.sin(np.pi * X)


def problem(parameters, equations, y, observe="y ~ normal(u, 0.02)", domain=("x",), **sections):
    model = {"domain": {name: [0, 1] for name in domain}, "states": ["u"], "equations": equations, "method": "pinn"}
    data = rd.Data({"x": X, "t": T, "y": y if y.dtype == int else y + NOISE, "z": NOISE[::-1]}, observe=observe)
    return rd.Problem(parameters=parameters, model=model, data=data, **sections)


CASES = {
    "pinned, with a field that is also read": problem(
        {"s": "halfnormal(0.5)", "f": "field(x, sd=s, length=0.3)", "noise": "lognormal(-4, 0.5)"},
        [DARCY, "u = 0 at boundary"],
        SINE,
        ["y ~ normal(u, noise)", "z ~ normal(f(x), 0.2)"],
    ),
    "pinned and nonlinear, with an ansatz": problem(
        {"k": K, "left": "normal(0, 0.1)"},
        ["-k*d(u, x, x) + u^3 = pi^2*sin(pi*x) + sin(pi*x)^3", "u = left at x = 0", "u = 0 at x = 1"],
        SINE,
        "y ~ student_t(4, u, 0.02)",
        pinn={"ansatz": {"u": "left*(1 - x) + x*(1 - x)*net"}},
    ),
    "open ends and unknown noise": problem(
        {"f": FIELD, "noise": "lognormal(-4, 0.5)"}, [DARCY], SINE + X, "y ~ normal(u, noise)"
    ),
    "open ends and correlated noise": problem(
        {"k": K, "r": "uniform(0.01, 0.05)"},
        ["-k*d(u, x, x) = pi^2*sin(pi*x)"],
        SINE + X,
        "y ~ normal(u, 0.02, correlation=exp(-lag(x)/r))",
    ),
    "open and nonlinear": problem(
        {"k": K, "c": "normal(4, 1)"}, ["-k*d(u, x, x) + c*u^3 = pi^2*sin(pi*x) + 4*sin(pi*x)^3"], SINE
    ),
    "open ends and counts": problem(
        {"k": K, "gain": "gamma(20, 1)"},
        ["-k*d(u, x, x) = pi^2*sin(pi*x)"],
        RNG.poisson(20 * (1 + SINE)),
        "y ~ poisson(gain*u)",
    ),
    "space and time, with no conditions": problem(
        {"k": "lognormal(-2.3, 0.3)"}, ["d(u, t) = k*d(u, x, x)"], SINE * np.exp(-T), domain="xt"
    ),
}


def target_of(stated):
    setup = set_up(stated)
    return setup.model.prepare(setup, {}, Options().context()).target


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_integrates_to_differences_of_the_likelihood(name):
    """Over a line two sds long, since on a short one the likelihood's own rounding would hide an error."""
    target, (nodes, weights) = target_of(CASES[name]), np.polynomial.legendre.leggauss(8)
    for normals in np.random.default_rng(1).standard_normal((3, 2, target.dimension)):
        middle = target.start.z + target.start.root @ normals[0]
        half = target.start.root @ normals[1] / np.linalg.norm(normals[1])
        z = middle + nodes[:, None] * half
        values, gradients = map(np.array, zip(*map(target.gradient.function, z), strict=True))
        assert values == pytest.approx(target.log_likelihood(z), abs=0.03)
        change = np.diff(target.log_likelihood(np.array([middle - half, middle + half]))).item()
        assert weights @ gradients @ half == pytest.approx(change, abs=0.03 if "time" in name else 0.002)


ROUGH, FINE = "field(x, mean=8, sd=30, length=0.008)", (np.arange(2000) + 0.5) / 2000
GREEN = np.minimum(X[:, None], FINE) * (1 - np.maximum(X[:, None], FINE)) / len(FINE)
BUMP = 4 * X * (1 - X) + 0.05 * np.sin(7 * X)
SOURCE = problem({"f": ROUGH}, ["-d(u, x, x) = f(x)", "u = 0 at boundary"], BUMP, define={"a": "f(0.5)", "b": "u(0.3)"})


def test_the_gradient_in_a_field_of_over_200_terms_is_that_of_greens_function():
    target = target_of(SOURCE)
    assert target.dimension > 200
    z = target.start.z + target.start.root @ np.random.default_rng(2).standard_normal(target.dimension)
    sources = target.prior.declared(target.prior.values(z + np.eye(len(z) + 1, len(z), -1)))["f"]([FINE], (0,))
    here, *moved = sources @ GREEN.T
    exact = (moved - here) @ (BUMP + NOISE - here) / 0.02**2
    assert np.linalg.norm(target.gradient.function(z)[1] - exact) < 0.02 * np.linalg.norm(exact)


@pytest.mark.parametrize("engine", ["auto", pytest.param("nuts", marks=pytest.mark.slow)])
def test_a_field_of_over_200_terms_has_its_gaussian_posterior(engine):
    posterior = rd.fit(SOURCE, engine=engine, ess=400)
    kernel = 30**2 * np.exp(-(((FINE[:, None] - FINE) / 0.008) ** 2) / 2)
    asked = np.array([np.arange(len(FINE)) == 1000, np.minimum(0.3, FINE) * (1 - np.maximum(0.3, FINE)) / len(FINE)])
    shared = asked @ kernel @ GREEN.T
    gain = shared @ np.linalg.inv(GREEN @ kernel @ GREEN.T + 0.02**2 * np.eye(len(X)))
    means = 8 * asked.sum(1) + gain @ (BUMP + NOISE - 8 * GREEN.sum(1))
    sds = np.sqrt(np.diag(asked @ kernel @ asked.T - gain @ shared.T))
    assert posterior.converged and posterior.info["engine"] == engine.replace("auto", "smc")
    for name, mean, sd in zip("ab", means, sds, strict=True):
        assert abs(posterior[name].mean() - mean) < 4 * sd / 400**0.5
        assert posterior[name].std() == pytest.approx(sd, rel=4 / 800**0.5)


def test_gradients_are_used_only_for_many_unknowns_whose_posterior_is_far_from_normal():
    field = {"f": "field(x, sd=0.5, length=0.025)"}
    curved = [problem(field, [DARCY, *ends], SINE) for ends in (["u = 0 at boundary"], ["u = 0 at x = 0"])]
    firsts = [next(automatic(target_of(each))).name for each in (CASES["open and nonlinear"], *curved)]
    assert firsts == ["smc", "hmc", "nuts"]


@pytest.mark.slow
def test_a_nonlinear_field_of_over_200_terms_agrees_with_a_plain_chain_on_greens_function():
    field, asked = {"f": "field(x, mean=2, sd=0.4, length=0.008)"}, {"a": "f(0.2)", "b": "u(0.3)"}
    posterior = rd.fit(problem(field, ["-d(u, x, x) = exp(f(x))", "u = 0 at boundary"], BUMP, define=asked), ess=400)
    assert posterior.converged and posterior.info["engine"] == "hmc"
    x, rng = (np.arange(500) + 0.5) / 500, np.random.default_rng(0)
    places = np.append(X, 0.3)[:, None]
    green = np.minimum(places, x) * (1 - np.maximum(places, x)) / len(x)
    variances, vectors = np.linalg.eigh(np.exp(-(((x[:, None] - x) / 0.008) ** 2) / 2))
    root = (0.4 * vectors * np.sqrt(np.abs(variances)))[:, -220:].T
    # Preconditioned Crank-Nicolson chains, of which only the last states are kept.
    fields, levels = rng.standard_normal((200, len(root))) @ root, np.full(200, -np.inf)
    for _ in range(800):
        trial = np.sqrt(1 - 0.25**2) * fields + 0.25 * rng.standard_normal((200, len(root))) @ root
        level = -np.sum((np.exp(2 + trial) @ green[:-1].T - BUMP - NOISE) ** 2, axis=1) / (2 * 0.02**2)
        moves = level > levels - rng.standard_exponential(200)
        fields[moves], levels[moves] = trial[moves], level[moves]
    for name, exact in {"a": 2 + fields[:, 100], "b": np.exp(2 + fields) @ green[-1]}.items():
        assert abs(posterior[name].mean() - exact.mean()) < 4 * exact.std() * np.sqrt(1 / 200 + 1 / 400)
        assert posterior[name].std() == pytest.approx(exact.std(), rel=4 * np.sqrt(1 / 400 + 1 / 800))
