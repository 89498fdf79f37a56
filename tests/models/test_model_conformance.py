"""Every kind of model meets one contract, on one problem whose answer is known: u = exp(-k t)."""

import dataclasses
import json
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest
from scipy import special, stats
from target_kit import ready
from umbridge_kit import serving

import retrodict as rd
from retrodict.fitting.run import Options, run_fit
from retrodict.inference.setup import assemble
from retrodict.inference.target import completed, fitted
from retrodict.models.kinds import KINDS
from retrodict.results import schema
from retrodict.runtime.context import Context, Workspace

T, LATER, SD = np.linspace(0.2, 2, 8), [0.5, 2.5], 0.02
Y = np.exp(-1.3 * T) + SD * np.random.default_rng(0).standard_normal(len(T))
K = np.linspace(0.8, 2, 4001)
EQUATIONS = {"domain": {"t": [0, 2.5]}, "states": ["u"], "equations": ["d(u, t) = -k*u", "u(0) = 1"]}
DIFFUSION = {
    "domain": {"x": [0, np.pi], "t": [0, 2.5]},
    "states": ["w"],
    "equations": ["d(w, t) = k*d(w, x, x)", "w = 0 at boundary", "w = sin(x) at t = 0"],
}
OPAQUE = ("/problem", "/summary", "/columns", "/reported", "/values", "/record")
"""Their keys are the user's names, or depend on the engine."""
STARTED, SERVERS = ExitStack(), []
PROGRAM = """import math, sys
times = map(float, open(sys.argv[2]).read().split()[1:])
open(sys.argv[3], "w").write("u\\n" + "".join(f"{math.exp(-float(sys.argv[1]) * t)!r}\\n" for t in times))
"""


def in_numpy(t, k):
    return np.exp(-k * t)


def in_jax(t, k):
    import jax.numpy as jnp

    return jnp.exp(-k * t)


def command(folder):
    (folder / "decay.py").write_text(PROGRAM)
    words = [sys.executable, "-S", "decay.py", "{k}", "{conditions}", "{output}"]
    return {"model": {"command": words, "conditions": ["t"], "outputs": ["u"]}}


def server(folder):
    if not SERVERS:
        SERVERS.append(STARTED.enter_context(serving(folder / "runs.txt"))[0])
    return {"model": {"url": SERVERS[0], "name": "decay", "conditions": ["t"], "outputs": ["u"]}, "engine": "emulator"}


@pytest.fixture(scope="module", autouse=True)
def stop_the_server():
    with STARTED:
        yield
    SERVERS.clear()


def table(folder):
    k, t = (each.ravel() for each in np.meshgrid(np.geomspace(0.15, 6, 40), [*T, *LATER]))
    np.savetxt(folder / "runs.csv", np.c_[k, t, np.exp(-k * t)], delimiter=",", header="k,t,u", comments="")
    return {"model": {"table": "runs.csv", "conditions": ["t"], "outputs": ["u"]}}


SECTIONS = {
    "formula": lambda _: {"define": {"u": "exp(-k*t)"}},
    "function": lambda _: {"model": {"function": in_numpy, "outputs": ["u"]}},
    "traced function": lambda _: {"model": {"function": in_jax, "outputs": ["u"]}},
    "command": command,
    "server": server,
    "table": table,
    "ode": lambda _: {"model": EQUATIONS},
    "finite volumes": lambda _: {"model": DIFFUSION, "define": {"u": "w(pi/2, t)"}},
    "last layer": lambda _: {"model": EQUATIONS | {"method": "pinn"}},
    "all weights": lambda _: {"model": EQUATIONS, "pinn": {"weights": "all"}},
}


def problem_of(kind, folder, y=Y):
    data = rd.Data({"t": T, "y": y}, observe=f"y ~ normal(u, {SD}*s)")
    parameters = {"k": "lognormal(0, 0.5)", "s": "uniform(0.99, 1.01)"}
    return rd.Problem(parameters=parameters, data=data, folder=folder, **SECTIONS[kind](folder))


@pytest.fixture(
    scope="module", params=[pytest.param(kind, marks=[pytest.mark.slow] * (kind == "all weights")) for kind in SECTIONS]
)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def problem(kind, tmp_path_factory):
    return problem_of(kind, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def posterior(problem):
    return rd.fit(problem, seed=1)


@pytest.fixture(scope="module")
def target(problem):
    with closing(Workspace()) as workspace:
        yield ready(problem, Context(workspace=workspace, workers=1))


def log_likelihood(k):
    return stats.norm(np.exp(-np.multiply.outer(k, T)), SD).logpdf(Y).sum(-1)


def exact_moments(of_k):
    weights = special.softmax(log_likelihood(K) + stats.lognorm(0.5).logpdf(K))
    mean = weights @ of_k
    return mean, np.sqrt(weights @ (of_k - mean) ** 2)


def near_the_mode(target):
    """At k of 1.22, 1.28 and 1.35, and s of 1."""
    z = np.zeros((3, target.dimension))
    if target.latent:
        z[:] = target.latent.starts(1, np.random.default_rng(0))[0]
    z[:, :2] = np.c_[[0.4, 0.5, 0.6], np.zeros(3)]
    return z


def layout(plain, path=""):
    """The keys of stored data, as paths."""
    if isinstance(plain, list | tuple):
        return {path}.union(*(layout(item, path) for item in plain))
    if not isinstance(plain, dict) or path.endswith(OPAQUE):
        return {path}
    return {path}.union(*(layout(value, f"{path}/{key}") for key, value in plain.items()))


def test_every_kind_is_covered(tmp_path):
    assert {key for make in SECTIONS.values() for key in make(tmp_path).get("model", {})} >= set(KINDS)


def test_the_posterior_and_the_predictions_match_quadrature(posterior):
    assert posterior.converged, posterior.findings
    count = 200 if posterior.info["slow_model"] else 2000
    table = posterior.predict(t=LATER, num_draws=count)
    mean, sd = exact_moments(np.column_stack([K, np.exp(-np.outer(K, LATER))]))
    # The 0.1 sd that `converged` promises, and four Monte Carlo errors.
    allowed = 0.1 + 4 / np.sqrt([2000, count, count])
    assert (np.abs([posterior["k"].mean(), *table["curve_mean"]] - mean) < allowed * sd).all()
    assert (np.abs([posterior["k"].std(), *table["curve_sd"]] / sd - 1) < allowed).all()


def test_the_evidence_is_right_or_withheld(posterior, target):
    assert (posterior.log_evidence is not None) == target.prepared.has_evidence
    exact = special.logsumexp(log_likelihood(K) + stats.lognorm(0.5).logpdf(K)) + np.log(K[1] - K[0])
    if target.prepared.has_evidence:
        assert abs(posterior.log_evidence - exact) < 4.5 * posterior.info["log_evidence_error"] + 0.01


def test_a_model_is_not_changed_by_a_fit(kind, problem, posterior):
    model, before = posterior.result.setup.model, posterior.predict(t=LATER, num_draws=30)
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.traits = None
    other = run_fit(assemble(problem_of(kind, problem.folder, Y**2), model), Options(ess=100))
    assert other.summary["parameters"]["k"]["q05"] > posterior["k"].max()
    assert posterior.predict(t=LATER, num_draws=30).equals(before)


def test_its_state_is_stored_whole_and_under_the_same_keys(kind, problem, posterior, tmp_path):
    """The keys are file format. To change one, raise FORMAT_VERSION and migrate."""
    posterior.save(tmp_path)
    loaded = rd.load(tmp_path, model=problem if posterior.result.setup.model.traits.runs_user_code else None)
    found, expected = (each.predict_draws(t=LATER, num_draws=30)["y"].curve for each in (loaded, posterior))
    np.testing.assert_array_equal(found, expected)
    known = json.loads((Path(__file__).parent / "stored_keys.json").read_text())
    assert layout(schema.dump(loaded.result)) == {*known["every kind"], *known[kind]}


def test_the_target_predicts_from_the_model_axes_alone(target):
    z = near_the_mode(target)
    predictions, values = target.predict(z), completed(target, z, np.random.default_rng(0))
    assert predictions.shape == (len(z), target.likelihood.num_terms + target.predictor.has_correction)
    assert list(target.model_axes) == [0]
    if not target.latent:  # Given its hidden weights, a network only approaches the solution.
        exact = np.exp(-np.outer(values["k"], T))
        np.testing.assert_allclose(predictions, exact, atol=SD / 20)
        np.testing.assert_allclose(fitted(target, z, values), exact, atol=SD / 20)
        np.testing.assert_allclose(target.predict(z + np.array([0, 2])), predictions, rtol=1e-12)
        np.testing.assert_allclose(target.log_likelihood(z), log_likelihood(values["k"]), atol=0.05)


def test_a_failed_run_scores_minus_infinity(target):
    z = near_the_mode(target)
    predictions = target.predict(z) * np.array([[1], [np.nan], [1]])
    assert np.isneginf(target.score(z, predictions)).tolist() == [False, True, False]


def test_a_gradient_matches_differences(kind, target):
    import jax

    differentiable = ("formula", "traced function", "ode", "finite volumes", "last layer", "all weights")
    assert bool(target.gradient) == (kind in differentiable)
    if target.gradient:
        z = near_the_mode(target)[0]
        with jax.enable_x64(True):
            value, gradient = (
                jax.jit(target.gradient.function) if target.gradient.is_traceable else target.gradient.function
            )(z)
        here, ahead, behind = target.log_likelihood(z + 1e-4 * np.outer([0, 1, -1], np.arange(len(z)) == 0))
        assert float(value) == pytest.approx(here, abs=1e-2)
        assert float(gradient[0]) == pytest.approx((ahead - behind) / 2e-4, rel=1e-2)
