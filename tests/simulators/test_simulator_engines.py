import numpy as np
import pytest
from simulator_kit import SD, X, Y, assert_exact, calls, function_file, problem, program_file

import retrodict as rd

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("make", "engine"),
    [
        (function_file, "grid"),
        (function_file, "smc"),
        (function_file, "emulator"),
        (program_file, "auto"),
        pytest.param(program_file, "grid", marks=slow),
        pytest.param(program_file, "smc", marks=slow),
    ],
)
def test_each_engine_finds_the_exact_posterior(tmp_path, make, engine):
    posterior = rd.fit(problem(make(tmp_path), tmp_path), engine=engine)
    assert_exact(posterior)
    if engine == "auto":
        assert (posterior.info["engine"], posterior.info["model_runs"]) == ("emulator", len(calls(tmp_path)))


@slow
def test_a_function_in_jax_works_with_nuts():
    import jax.numpy as jnp

    assert_exact(rd.fit(problem(lambda x, a, b: jnp.polyval(jnp.array([a, b]), x)), engine="nuts"))


@pytest.mark.parametrize("engine", ["grid", "smc", "emulator"])
@pytest.mark.parametrize("scale", [1e15, pytest.param(1e-15, marks=slow)])
def test_the_unit_of_the_output_changes_no_posterior(engine, scale):
    data = rd.Data({"x": X, "y": scale * Y}, observe=f"y ~ normal(u, {scale * SD})")
    assert_exact(rd.fit(problem(lambda x, a, b: scale * (a * x + b), data=data), engine=engine))


def test_a_column_that_replaced_a_default_is_remembered(tmp_path):
    def line(x, a, b, gain=5):
        return gain * (a * x + b)

    data = rd.Data({"x": X, "gain": np.ones(6), "y": Y}, observe=f"y ~ normal(u, {SD})")
    posterior = rd.fit(problem(line, data=data), engine="grid", out=tmp_path, report=False)
    predicted = rd.load(tmp_path, model=line).predict(x=[0.0], gain=[2.0])
    np.testing.assert_allclose(predicted["curve_mean"], 2 * posterior["b"].mean(), rtol=0.01)


def test_a_changed_prior_starts_from_the_runs_of_the_last_fit(tmp_path):
    counts = []
    for prior in ("normal(0.5, 0.5)", "normal(0, 1)"):
        stated = problem(program_file(tmp_path), tmp_path, parameters={"a": prior, "b": "normal(0, 2)"})
        posterior = rd.fit(stated, out=tmp_path / "out", report=False)
        counts.append(len(calls(tmp_path)) - sum(counts))
    assert_exact(posterior)
    assert counts[1] < counts[0] == posterior.info["diagnostics"]["num_reused_runs"]


def test_update_and_predict_after_loading(tmp_path):
    def line(x, a, b):
        return a * x + b

    rd.fit(problem(line, x=X[:4]), engine="grid", out=tmp_path, report=False)
    posterior = rd.load(tmp_path, model=line).update({"x": X[4:], "y": Y[4:]})
    assert_exact(posterior)
    expected = (10 * posterior["a"] + posterior["b"]).mean()
    np.testing.assert_allclose(posterior.predict(x=[10.0])["curve_mean"], expected, rtol=0.01)
