from concurrent.futures import ThreadPoolExecutor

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
def test_a_function_in_jax_works_with_nuts(tmp_path):
    import jax.numpy as jnp

    posterior = rd.fit(problem(lambda x, a, b: jnp.polyval(jnp.array([a, b]), x)), engine="nuts")
    assert_exact(posterior)
    posterior.save(tmp_path)
    with pytest.raises(rd.ProblemError, match="not the one that was fitted"):
        rd.load(tmp_path, model=lambda x, a, b: a * x - b).predict(x=[1.0])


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
    assert counts[1] < counts[0] == posterior.info["reused_runs"] + 2  # The last two were repeats.


def test_update_and_predict_after_loading(tmp_path):
    def line(x, a, b):
        return a * x + b

    rd.fit(problem(line, x=X[:4]), engine="grid", out=tmp_path, report=False)
    posterior = rd.load(tmp_path, model=line).update({"x": X[4:], "y": Y[4:]})
    assert_exact(posterior)
    expected = (10 * posterior["a"] + posterior["b"]).mean()
    np.testing.assert_allclose(posterior.predict(x=[10.0])["curve_mean"], expected, rtol=0.01)


def test_threads_may_predict_from_one_posterior(tmp_path):
    posterior = rd.fit(problem(function_file(tmp_path), tmp_path), engine="grid", out=tmp_path / "out", report=False)
    with ThreadPoolExecutor(3) as pool:
        found = pool.map(lambda x: posterior.predict(x=[x], num_draws=200)["curve_mean"][0], np.arange(9.0))
    np.testing.assert_allclose(list(found), posterior["a"].mean() * np.arange(9) + posterior["b"].mean(), atol=0.1)


def test_another_model_than_the_one_fitted_is_refused(tmp_path):
    out = tmp_path / "out"
    posterior = rd.fit(problem(function_file(tmp_path), tmp_path), engine="grid", out=out, report=False, workers=1)
    rd.load(out).save(tmp_path / "copy")
    for other in (lambda x, a, b: a * x - b, lambda x, a, b: a * x + b + 1e-3, lambda x, a, b: x[99]):
        with pytest.raises(rd.ProblemError, match="not the one that was fitted"):
            rd.load(tmp_path / "copy", model=other).predict(x=[1.0])
    with pytest.raises(rd.ProblemError, match="not the one that was fitted"):
        rd.load(out, model=problem(function_file(tmp_path, "a *= 2"), tmp_path)).update({"x": [7.0], "y": [4.4]})
    rewritten = rd.load(out, model=lambda x, a, b: (a + 1) * x + b - x).predict(x=[1.0])
    np.testing.assert_allclose(rewritten["curve_mean"], posterior.predict(x=[1.0])["curve_mean"])


def test_a_value_that_changed_since_the_fit_is_noticed():
    gain = [1.0]
    posterior = rd.fit(problem(lambda x, a, b: gain[0] * a * x + b), engine="grid")
    gain[0] = 2.0
    with pytest.raises(rd.ProblemError, match="not the one that was fitted"):
        posterior.predict(x=[1.0])


def test_an_edited_program_is_judged_by_what_it_gives(tmp_path):
    rd.fit(problem(program_file(tmp_path), tmp_path), out=tmp_path / "out", report=False)

    def predict_with(extra):
        edited = problem(program_file(tmp_path, extra), tmp_path)
        return rd.load(tmp_path / "out", model=edited).predict(x=[1.0], num_draws=2)

    assert predict_with("# A comment.").equals(predict_with("pass"))
    with pytest.raises(rd.ProblemError, match="not the one that was fitted"):
        predict_with("b += 1")


def test_a_random_model_is_not_taken_for_another():
    rng = np.random.default_rng(0)
    posterior = rd.fit(problem(lambda x, a, b: a * x + b + 1e-3 * rng.standard_normal()), engine="smc", workers=1)
    np.testing.assert_allclose(posterior.predict(x=[0.0])["curve_mean"], posterior["b"].mean(), rtol=0.02)
