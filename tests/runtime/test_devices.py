"""The code for a GPU, with the CPU device of JAX standing in for one."""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from target_kit import ready

import retrodict as rd
from retrodict.runtime import devices
from retrodict.runtime.context import Context


@pytest.fixture
def with_gpu(monkeypatch):
    def switch_on():
        monkeypatch.setattr(devices, "find_gpu", lambda: jax.devices("cpu")[0])
        monkeypatch.setenv("RETRODICT_DEVICE", "gpu")

    monkeypatch.setenv("RETRODICT_DEVICE", "cpu")
    return switch_on


@pytest.mark.parametrize(
    "observe",
    [
        "y ~ normal(a*sqrt(b + x), s)",
        "y ~ student_t(4, a*exp1(x + b^2), s, censored_below=0.7)",
        "y ~ normal(a*where(kind == 'p', x, b), s, correlation=exp(-lag(x)))",
    ],
)
def test_a_compiled_formula_gives_the_same_likelihood_and_counts(with_gpu, observe):
    table = {"x": np.linspace(0.1, 2, 30), "y": np.linspace(0.5, 2, 30), "kind": ["p", "q"] * 15}
    parameters = {"a": {"prior": "gamma(2, 2)", "per": "kind"}, "b": "normal(0, 1)", "s": "halfnormal(1)"}
    problem = rd.Problem(parameters=parameters, data=rd.Data(table, observe=observe), require="b < 1")
    z, contexts, found = np.random.default_rng(0).standard_normal((60, 4)), (Context(), Context()), []
    for context in contexts:
        target = ready(problem, context)
        assert bool(target.predictor.gpu) == bool(found)
        with_gpu()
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
from retrodict.runtime.compilation import Compiled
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
