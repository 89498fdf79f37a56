from dataclasses import replace

import numpy as np
import pytest
from catalogue import FAMILIES, draw_case
from judge import RIGHT, WRONG, faults, fit_case, run_trial
from network_families import UNSETTLED
from quadrature import Separable, uniform
from scipy import stats


@pytest.mark.slow
def test_no_random_problem_is_converged_and_wrong_and_most_are_right():
    trials = [run_trial(family, seed) for family in FAMILIES for seed in range(10)]
    assert not [str(trial) for trial in trials if trial.outcome == WRONG]
    assert np.mean([trial.outcome == RIGHT for trial in trials if trial.family not in UNSETTLED]) >= 0.9


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
@pytest.mark.parametrize("family", FAMILIES)
def test_halving_the_cells_leaves_the_exact_answer(family, seed):
    separable = draw_case(family, seed).separable
    exact, finer = separable.exact(), separable.exact(fineness=2)
    assert exact.log_evidence == pytest.approx(finer.log_evidence, abs=0.01)
    for name, draws in finer.draws.items():
        points = np.quantile(draws, np.linspace(0.01, 0.99, 50))
        assert exact.cdfs[name](points) == pytest.approx(finer.cdfs[name](points), abs=0.008)


def test_the_quadrature_matches_a_conjugate_line(straight):
    coefficients = {"a": (0, 2), "b": (0, 2)}
    exact = Separable({"idle": uniform(0, 1)}, coefficients, lambda idle: [1, straight.x], straight.y, 0.3).exact()
    (_, slope), covariance = straight.exact()
    marginal = stats.multivariate_normal(cov=4 + 4 * np.outer(straight.x, straight.x) + 0.09 * np.eye(12))
    assert exact.log_evidence == pytest.approx(marginal.logpdf(straight.y))
    assert exact.cdfs["b"](slope + np.sqrt(covariance[1, 1:])) == pytest.approx(stats.norm.cdf(1))


def test_the_judge_passes_a_right_fit_and_fails_one_with_halved_noise():
    case = draw_case("coarse_table", 0)
    case = replace(case, curve="gain*(1 + p*x)", model=None)
    x = case.conditions["x"]
    separable = replace(case.separable, columns=lambda p: [1 + p * x], observed=1 + 2 * x, noise=0.2)
    for noise, is_right in (0.2, True), (0.1, False):
        posterior = fit_case(replace(case, separable=replace(separable, noise=noise)), seed=0)
        assert posterior.converged
        assert (not faults(separable.exact(), posterior, None, None)) == is_right


def test_the_judge_fails_a_dropped_mode_by_its_draws_and_by_its_evidence():
    exact = draw_case("slow_peaks", 0).separable.exact()
    assert not faults(exact, exact.draws, exact.log_evidence + 0.02, 0.01)
    kept = exact.draws["m1"] < exact.draws["m2"]
    found = faults(exact, {name: draws[kept] for name, draws in exact.draws.items()}, None, None)
    assert any(fault.startswith("m1 is off") for fault in found)
    assert "log evidence" in faults(exact, exact.draws, exact.log_evidence + np.log(kept.mean()), 0.01)[0]
