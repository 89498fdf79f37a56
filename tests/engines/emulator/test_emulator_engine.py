import numpy as np
import pytest
from emulator_kit import ALLOWED, Enzyme, log_normal, quadrature, said, worst_shift
from scipy import stats
from target_kit import ready

import retrodict as rd
from retrodict.engines.emulator.engine import Emulator
from retrodict.errors import ProblemError
from retrodict.runtime.checkpoint import Checkpoint
from retrodict.runtime.context import Context

RATE = "y ~ normal(rate, 0.03)"


def as_function(function, **more):
    return Enzyme.problem(more.pop("observe", RATE), model={"function": function, "outputs": ["rate"]}, **more)


def test_posterior_and_evidence_match_quadrature_from_few_runs():
    posterior, exact = rd.fit(Enzyme.problem()), Enzyme.exact()
    assert posterior.converged
    assert posterior.info["model_runs"] <= 56
    assert worst_shift(posterior, exact) < ALLOWED
    assert posterior.log_evidence == pytest.approx(exact["log_evidence"], abs=0.1)
    runs = posterior.result.record["runs"]
    assert runs["values"].shape == (posterior.info["model_runs"], 2)
    assert set(np.bincount(runs["batch"])) == {8}


def test_unknown_noise_costs_no_runs():
    def log_density(v, k, log_s):
        return log_normal(Enzyme.y, v * Enzyme.x / (k + Enzyme.x), np.exp(log_s))

    axes = {"V": np.linspace(2.85, 3.15, 70), "K": np.linspace(1.6, 2.4, 70), "log_s": np.linspace(-4.6, -2.4, 50)}
    problem = Enzyme.problem("y ~ normal(V*x/(K + x), exp(log_s))", more={"log_s": "uniform(-7, 2)"})
    posterior = rd.fit(problem)
    assert posterior.converged
    assert posterior.info["model_runs"] <= 56
    assert worst_shift(posterior, quadrature(log_density, **axes)) < ALLOWED


def test_counts():
    counts = np.random.default_rng(3).poisson(9 * np.exp(-Enzyme.x / 4))

    def log_density(v, k):
        return stats.poisson.logpmf(counts, v * np.exp(-Enzyme.x / k)).sum(-1)

    posterior = rd.fit(Enzyme.problem("y ~ poisson(V*exp(-x/K))", counts))
    assert posterior.converged
    exact = quadrature(log_density, V=np.linspace(0.5, 10, 300), K=np.linspace(0.1, 8, 300))
    assert worst_shift(posterior, exact) < ALLOWED


def test_units_of_the_output_do_not_matter():
    posterior = rd.fit(Enzyme.problem("y ~ normal(1e15*V*x/(K + x), 0.03e15)", 1e15 * Enzyme.y))
    assert posterior.converged
    assert posterior.info["model_runs"] == rd.fit(Enzyme.problem()).info["model_runs"]
    assert worst_shift(posterior, Enzyme.exact()) < ALLOWED


@pytest.mark.parametrize("seed", [0, 1])
def test_finds_both_orders_of_two_rates(seed):
    """Absorption and elimination can swap places, and these priors cannot tell them apart."""
    x = Enzyme.x
    y = (np.exp(-0.3 * x) - np.exp(-1.2 * x)) / 0.9 + 0.005 * np.random.default_rng(0).standard_normal(20)
    problem = rd.Problem(
        parameters={"a": "lognormal(-0.5, 1)", "b": "lognormal(-0.5, 1)"},
        data=rd.Data(
            {"x": x, "y": y}, observe="y ~ normal(x*exp(-b*x)*(1 - exp(-(a - b)*x - 1e-12))/((a - b)*x + 1e-12), 0.005)"
        ),
        engine="emulator",
    )
    posterior = rd.fit(problem, seed=seed)
    assert posterior.converged
    assert np.mean(posterior["a"] > posterior["b"]) == pytest.approx(0.5, abs=0.05)


def test_failed_runs_cut_the_posterior_and_gain_no_mass():
    posterior = rd.fit(as_function(lambda x, V, K: V * x / (K + x) if K < 2.0 else x * np.nan), workers=1)
    assert posterior.converged
    assert posterior["K"].max() < 2.0
    assert worst_shift(posterior, Enzyme.exact(highest_k=2.0)) < ALLOWED
    assert "border" in said(posterior, "failed_runs")


def test_accidental_crashes_leave_the_posterior_as_it_is():
    def crashing(x, V, K):
        if int(K * 1e9) % 7 == 0:
            raise RuntimeError("node down")
        return V * x / (K + x)

    posterior = rd.fit(as_function(crashing), workers=1)
    assert posterior.info["failed_runs"] > 0
    assert posterior.converged
    assert worst_shift(posterior, Enzyme.exact()) < ALLOWED


def test_a_rough_model_is_not_called_converged():
    posterior = rd.fit(Enzyme.problem("y ~ normal(V*x/(K + x) + 0.03*sin(1e5*K*x), 0.03)", budget=64))
    assert not posterior.converged
    assert "budget of 64 runs" in said(posterior, "not_converged")


@pytest.mark.parametrize("budget", [1, 5])
def test_a_short_budget_gives_a_wider_answer_that_is_not_converged(budget):
    posterior, ((_, median, _), sd) = rd.fit(Enzyme.problem(budget=budget)), Enzyme.exact()["K"]
    assert not posterior.converged
    assert posterior.info["model_runs"] == budget
    assert "max_runs" in said(posterior, "not_converged")
    assert posterior["K"].std() > 1.5 * sd
    assert abs(posterior["K"].mean() - median) < 3 * posterior["K"].std()


def test_new_readings_reuse_stored_runs(tmp_path):
    calls = []

    def rate(x, V, K):
        calls.append(K)
        return V * x / (K + x)

    first = rd.fit(as_function(rate, y=Enzyme.y * 1.01), out=tmp_path, report=False, workers=1)
    second = rd.fit(as_function(rate), out=tmp_path, report=False, workers=1)
    assert second.converged
    assert second.info["reused_runs"] == first.info["model_runs"] - 2  # The last two were repeats.
    assert 0 < second.info["model_runs"] <= 24
    assert worst_shift(second, Enzyme.exact()) < ALLOWED


@pytest.mark.parametrize("batches", [1, 3])
def test_resumes_to_the_same_draws(tmp_path, batches):
    def run(path, interrupt_at=None):
        def progress(task, done, total):
            if task == "Running the model" and done == interrupt_at:
                context.checkpoint.write()
                raise KeyboardInterrupt

        context = Context(ess=200, checkpoint=Checkpoint(path), progress=progress)
        return Emulator().run(ready(Enzyme.problem(), context), context).z, context.tally["runs"]

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "state", 8 * batches)
    assert Checkpoint(tmp_path / "state").resumed
    np.testing.assert_equal(run(tmp_path / "state"), run(None))


def test_many_readings_and_parameters_match_the_closed_form():
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 3000)
    design = np.cos(np.pi * np.arange(8) * x[:, None])
    y = design @ rng.standard_normal(8) + 0.5 * rng.standard_normal(len(x))
    formula = " + ".join(f"c{i}*cos({i}*pi*x)" for i in range(8))
    problem = rd.Problem(
        parameters={f"c{i}": "normal(0, 1)" for i in range(8)},
        data=rd.Data({"x": x, "y": y}, observe=f"y ~ normal({formula}, 0.5)"),
        engine="emulator",
    )
    covariance = np.linalg.inv(design.T @ design / 0.25 + np.eye(8))
    means, sds = covariance @ design.T @ y / 0.25, np.sqrt(np.diag(covariance))
    exact = {f"c{i}": (stats.norm.ppf([0.05, 0.5, 0.95], means[i], sds[i]), sds[i]) for i in range(8)}
    posterior = rd.fit(problem)
    assert posterior.converged
    assert posterior.info["model_runs"] <= 64
    assert worst_shift(posterior, exact) < ALLOWED


def test_only_the_noise_is_unknown():
    problem = as_function(lambda x: 3 * x / (2 + x), observe="y ~ normal(rate, s)").replace(
        parameters={"s": "loguniform(1e-3, 1)"}
    )
    posterior = rd.fit(problem, workers=1)
    squares = ((Enzyme.y - 3 * Enzyme.x / (2 + Enzyme.x)) ** 2).sum()
    assert posterior.info["model_runs"] == 1
    assert np.median(posterior["s"]) == pytest.approx(np.sqrt(squares / stats.chi2.median(20)), rel=0.02)


def test_too_many_parameters_are_refused():
    more = {f"c{i}": "normal(0, 1)" for i in range(14)}
    with pytest.raises(ProblemError, match="up to 15"):
        rd.fit(Enzyme.problem(f"y ~ normal(V*x/(K + x) + {' + '.join(more)}, 0.03)", more=more))


@pytest.mark.slow
def test_intervals_cover_truths_drawn_from_the_prior():
    rng, ranks = np.random.default_rng(0), []
    for seed in range(100):
        v, k = rng.uniform(0.5, 10), rng.uniform(0.1, 8)
        y = v * Enzyme.x / (k + Enzyme.x) + 0.03 * rng.standard_normal(20)
        posterior = rd.fit(Enzyme.problem(y=y), seed=seed, ess=500)
        assert posterior.converged
        ranks.append(np.mean(posterior["K"] < k))
    assert stats.kstest(ranks, "uniform").pvalue > 0.01
