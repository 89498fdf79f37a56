"""The code for a GPU, with the CPU device of JAX standing in for one."""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import retrodict as rd
from retrodict.core import devices
from retrodict.core.context import Context
from retrodict.fitting.run import set_up
from retrodict.models.equations.pinn.band import Bands, full_bands
from retrodict.models.equations.pinn.design import Design
from retrodict.models.equations.pinn.network import Channel, Network
from retrodict.models.equations.pinn.panels import Panels
from retrodict.models.equations.pinn.splines import Axis, SplineLayer
from retrodict.models.formula import CompiledTarget, FormulaTarget


@pytest.fixture
def with_gpu(monkeypatch):
    def switch_on():
        monkeypatch.setattr(devices, "find_gpu", lambda: jax.devices("cpu")[0])
        monkeypatch.setenv("RETRODICT_DEVICE", "gpu")

    monkeypatch.setenv("RETRODICT_DEVICE", "cpu")
    return switch_on


def plate(equations):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0, 1, (2, 40))
    readings = np.sin(np.pi * x) * np.sin(np.pi * y) / 1.2 + rng.normal(0, 0.01, 40)
    equations = ["-k*(d(u, x, x) + d(u, y, y)) = 2*pi^2*sin(pi*x)*sin(pi*y)", *equations]
    return rd.Problem(
        parameters={"k": "lognormal(0, 0.3)"},
        model={"domain": {"x": [0, 1], "y": [0, 1]}, "states": ["u"], "equations": equations, "method": "pinn"},
        data=rd.Data({"x": x, "y": y, "v": readings}, observe="v ~ normal(u, 0.01)"),
    )


@pytest.mark.parametrize("periodic", [False, True])
def test_panels_factor_the_same_matrices_as_dense_algebra(periodic):
    rng = np.random.default_rng(1)
    layer = SplineLayer((Axis(np.linspace(0, 1, 21), 3, periodic), Axis(np.linspace(0, 1, 8), 3, False)))
    network = Network(layer, np.zeros(2), np.ones(2), 1)
    channels = [Channel(0, (0, 0)), Channel(1, (1, 0)), Channel(0, (0, 1))]
    design = Design(network, channels, rng.random((2500, 2)), np.zeros(2500, int))
    slopes, prior = rng.standard_normal((3, 3, 2500)), np.eye(1, network.band_width).repeat(network.size, 0)[None]
    slopes[1, 0, 7] = np.nan
    jacobians = np.einsum("wcp,dcp->dpw", design.change(np.eye(network.size)), slopes)
    dense = jacobians.mT @ jacobians + 3 * np.eye(network.size)
    vectors = rng.standard_normal((3, network.size))
    for one in (Bands(prior), Panels(prior, None)):
        curvature = one.repeated(3)
        curvature.add_points(design, slopes)
        curvature.add_bands(2 * prior.repeat(3, 0))
        factor = curvature.factor()
        solved, coloured = factor.solve(vectors), factor.colour(vectors)
        assert np.isnan([factor.log_determinant[1], *solved[1], *coloured[1]]).all()
        for draw in (0, 2):
            assert factor.log_determinant[draw] == pytest.approx(np.linalg.slogdet(dense[draw])[1])
            assert solved[draw] == pytest.approx(np.linalg.solve(dense[draw], vectors[draw]))
            assert coloured[draw] == pytest.approx(np.linalg.solve(np.linalg.cholesky(dense[draw]).T, vectors[draw]))
    many = rng.standard_normal((70, network.size))
    assert Panels(full_bands(dense[:1]), None).factor().solve(many) == pytest.approx(many @ np.linalg.inv(dense[0]))


@pytest.mark.parametrize("conditions", [["u = 0 at boundary"], ["u = 0 at x = 0", "u = 0 at y = 0"]])
def test_the_default_network_gives_the_same_likelihood(with_gpu, conditions):
    setup, z = set_up(plate(conditions)), np.array([[0.5], [0.6], [0.7]])
    context = Context()
    on_cpu = setup.model.target(setup, context)
    expected = on_cpu.log_likelihood(z)
    with_gpu()
    again = set_up(setup.problem)
    on_gpu = again.model.target(again, context)
    assert (on_cpu.gpu, bool(on_gpu.gpu)) == (None, True)
    assert np.ptp(expected) > 0.1
    assert on_gpu.log_likelihood(z) == pytest.approx(expected, abs=0.01)


def test_a_network_trained_on_the_gpu_gives_the_same_posterior(with_gpu):
    problem = plate(["u = 0 at boundary"])
    on_cpu = rd.fit(problem)
    with_gpu()
    on_gpu = rd.fit(problem)
    assert (on_cpu.info["device"], on_gpu.info["device"], on_gpu.converged) == ("cpu", "gpu", True)
    first, second = (np.quantile(each["k"], [0.05, 0.5, 0.95]) for each in (on_cpu, on_gpu))
    assert second == pytest.approx(first, abs=0.1 * on_cpu["k"].std())


@pytest.mark.parametrize(
    "observe",
    [
        "y ~ normal(a*sqrt(b + x), s)",
        "y ~ student_t(4, a*exp1(x + b^2), s, censored_below=0.7)",
        "y ~ normal(a*where(kind == 'p', x, b), s, correlation=exp(-lag(x)))",
    ],
)
def test_a_compiled_formula_gives_the_same_likelihood_and_counts(observe):
    table = {"x": np.linspace(0.1, 2, 30), "y": np.linspace(0.5, 2, 30), "kind": ["p", "q"] * 15}
    parameters = {"a": {"prior": "gamma(2, 2)", "per": "kind"}, "b": "normal(0, 1)", "s": "halfnormal(1)"}
    setup = set_up(rd.Problem(parameters=parameters, data=rd.Data(table, observe=observe), require="b < 1"))
    z, contexts, found = np.random.default_rng(0).standard_normal((60, 4)), (Context(), Context()), []
    for kind, context in zip((FormulaTarget, CompiledTarget), contexts, strict=True):
        target = kind(setup, context)
        found.append(np.column_stack([target.log_likelihood(z), target.predict(z)]))
    assert 10 < np.isfinite(found[0][:, 0]).sum() < 60
    assert found[1] == pytest.approx(found[0], rel=1e-9, nan_ok=True)
    assert contexts[1].tally == contexts[0].tally


@pytest.mark.parametrize("engine", ["grid", "smc", "nuts", "emulator"])
def test_a_formula_fits_on_the_gpu(with_gpu, straight, engine):
    with_gpu()
    posterior, (mean, covariance) = rd.fit(straight.problem(), engine=engine), straight.exact()
    assert (posterior.converged, posterior.info["device"]) == (True, "gpu")
    assert posterior["b"].mean() == pytest.approx(mean[1], abs=4 * (covariance[1, 1] / 2000) ** 0.5)


def test_only_large_work_goes_to_the_gpu_unless_asked(monkeypatch):
    monkeypatch.setattr(devices, "find_gpu", lambda: "the GPU")
    chosen = {}
    for choice in ("", "CPU", "gpu"):
        monkeypatch.setenv("RETRODICT_DEVICE", choice)
        chosen[choice] = devices.gpu_for(False), devices.gpu_for(True)
    assert chosen == {"": (None, "the GPU"), "CPU": (None, None), "gpu": ("the GPU", "the GPU")}


@pytest.mark.parametrize(("choice", "message"), [("gpu", "JAX has none"), ("cuda", "auto, cpu or gpu")])
def test_a_device_that_cannot_be_had_is_refused(monkeypatch, straight, choice, message):
    monkeypatch.setattr(devices, "find_gpu", lambda: None)
    monkeypatch.setenv("RETRODICT_DEVICE", choice)
    with pytest.raises(rd.ProblemError, match=message):
        rd.fit(straight.problem())


def test_a_program_runs_on_the_device_that_it_was_compiled_for():
    script = """
import json, jax, numpy as np
from retrodict.core.compiling.compiled import Compiled
table, (first, second) = np.arange(50.0), jax.devices()
with jax.default_device(second):
    programs = [Compiled(lambda x: (x * table).sum(), np.zeros(50), gpu=gpu) for gpu in (None, second)]
results = [program(np.ones(50) / 3)[0] for program in programs]
print(json.dumps([[result.device.id, result.item()] for result in results]))
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    printed = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, check=True).stdout
    assert np.array(json.loads(printed)) == pytest.approx(np.array([[0, 1225 / 3], [1, 1225 / 3]]), rel=1e-14)


def test_a_jax_function_compiles_nothing_for_new_readings(tmp_path, monkeypatch):
    monkeypatch.setenv("RETRODICT_CACHE", str(tmp_path))
    key = jax.random.key(0)

    def u(t, k):
        return jax.numpy.exp(-k * t) + 1e-9 * jax.random.normal(key)

    listings = []
    for seed in (1, 2):
        rng = np.random.default_rng(seed)
        t = np.sort(rng.uniform(0, 2, 30))
        data = rd.Data({"t": t, "y": np.exp(-t) + rng.normal(0, 0.01, 30)}, observe="y ~ normal(u, 0.01)")
        posterior = rd.fit(rd.Problem(parameters={"k": "lognormal(0, 1)"}, model=u, data=data), engine="nuts", ess=200)
        assert abs(posterior["k"].mean() - 1) < 4 * posterior["k"].std() < 0.05
        listings.append({path.name: path.stat().st_mtime_ns for path in tmp_path.glob("*-cache")})
    assert len(listings[0]) == 3
    assert listings[1] == listings[0]


def test_a_long_table_compiles_nothing_for_new_readings(tmp_path, monkeypatch):
    monkeypatch.setenv("RETRODICT_CACHE", str(tmp_path))
    listings = []
    for seed in (1, 2):
        x, y = np.random.default_rng(seed).standard_normal((2, 100_000))
        data = rd.Data({"x": x, "y": y}, observe="y ~ normal(a*x, 1)")
        setup = set_up(rd.Problem(parameters={"a": "normal(0, 1)"}, data=data))
        found = setup.model.target(setup, Context()).log_likelihood(np.array([[0.5]]))
        assert found == pytest.approx(-np.sum((y - 0.5 * x) ** 2 + np.log(2 * np.pi)) / 2, rel=1e-12)
        listings.append({path.name: path.stat().st_mtime_ns for path in tmp_path.glob("*-cache")})
    assert len(listings[0]) == 1
    assert listings[1] == listings[0]
