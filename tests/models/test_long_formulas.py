"""Formulas that are large enough to be compiled, and the small ones that must not wait for that."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from target_kit import ready

import retrodict as rd
from retrodict.engines.optimise.linearisation import ByDifferences, FromSums, linearising
from retrodict.engines.optimise.objective import Objective
from retrodict.runtime.context import Context

X, NOISE = np.linspace(0, 2, 6001), np.random.default_rng(0).standard_normal(6001)
Y = 1 + 0.5 * X + 0.1 * NOISE


def problem_of(observe, **sections):
    parameters = {"a": "normal(1, 0.5)", "b": "lognormal(a - 1.5, 0.5)", "s": "halfnormal(1)"}
    return rd.Problem(parameters=parameters, data=rd.Data({"x": X, "y": Y}, observe=observe), **sections)


def test_a_fit_matches_least_squares_whatever_the_workers():
    first, second = (rd.fit(problem_of("y ~ normal(a + b*x, s)"), workers=count) for count in (1, 2))
    assert first.draws().equals(second.draws())
    best, covariance = np.polyfit(X, Y, 1, cov=True)
    for name, value, sd in zip("ba", best, np.sqrt(np.diag(covariance)), strict=True):
        line = first.info["parameters"][name]
        assert line["best_fit"] == pytest.approx(value, abs=0.01 * sd)
        assert line["mean"] == pytest.approx(value, abs=4 * sd / 2000**0.5)
        assert line["sd"] == pytest.approx(sd, rel=4 / 4000**0.5)
    assert first.info["parameters"]["s"]["best_fit"] == pytest.approx(np.std(Y - np.polyval(best, X)), rel=1e-4)


def test_failed_runs_and_require_count_as_in_numpy():
    problem, z = problem_of("y ~ normal(sqrt(a - 1) + b*x, s)", require="b < 1"), NOISE[:120].reshape(40, 3)
    compiled, staged = ready(problem, Context()), ready(problem, Context()).with_predictor(log_likelihood=None)
    assert_allclose(compiled.log_likelihood(z), staged.log_likelihood(z), rtol=1e-12)
    assert compiled.context.tally == staged.context.tally
    assert 0 < compiled.context.tally["failed_runs"] < compiled.context.tally["runs"] < 40


@pytest.mark.parametrize(
    "noise",
    ["normal(a*exp(b*x), s", "student_t(4, a*x^b, s*(1 + x)", "normal(a + sqrt(b*x), s, correlation=0.1^lag(x)"],
)
def test_the_compiled_normal_equations_match_differences(noise):
    objective, z = Objective(ready(problem_of(f"y ~ {noise})"))), NOISE[:12].reshape(4, 3) / 2
    methods = linearising(objective), ByDifferences(objective)
    assert isinstance(methods[0], FromSums)
    step, index, other = np.full((4, 2), 1e-5), np.array([1, 3]), z[:2]

    def results(method, step):
        here = method.linearise(z, step)
        return [*here.sums, here.pull(index, other, objective.predict(other))]

    for exact, ahead, behind in zip(
        results(methods[0], step), results(methods[1], step), results(methods[1], -step), strict=True
    ):
        assert_allclose(exact, (ahead + behind) / 2, rtol=1e-5)


def test_an_unknown_that_moves_a_jump_is_left_to_differences():
    assert ready(problem_of("y ~ normal(where(x < 1, a, b), s)")).predictor.least_squares
    assert not ready(problem_of("y ~ normal(where(x < a, 1, b), s)")).predictor.least_squares


@pytest.mark.parametrize(("rows", "imported"), [(70, "[]"), (6001, "['llvmlite']")])
def test_a_small_formula_loads_no_compiler_and_a_long_one_no_jax(rows, imported):
    script = f"""
import sys, numpy as np, retrodict as rd
data = rd.Data({{"x": np.linspace(0, 1, {rows}), "y": np.zeros({rows})}}, observe="y ~ normal(a*x, 1)")
assert rd.fit(rd.Problem(parameters={{"a": "normal(0, 1)"}}, data=data)).converged
print([name for name in ("llvmlite", "jax") if name in sys.modules])
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.strip() == imported
