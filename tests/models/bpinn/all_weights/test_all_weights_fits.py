import numpy as np
import pytest
from all_weights_kit import CASES, ROD, SMALL, X

import retrodict as rd
from retrodict.models.bpinn.all_weights.model import AllWeightsFit


def assert_exact(case, info):
    """Within four Monte Carlo errors, and the tenth of an sd that a network is allowed."""
    (quantiles, sd), line = case.exact(), info["parameters"]["k"]
    assert info["converged"]
    assert line["ess"] >= 2000
    for key, exact in zip(("q05", "q50", "q95"), quantiles, strict=True):
        assert abs(line[key] - exact) < 4 * line[f"mcse_{key}"] + 0.1 * sd


@pytest.fixture(scope="module")
def rod():
    return rd.fit(CASES["noisy rod"].problem())


@pytest.fixture(scope="module")
def rod_by_nuts():
    return rd.fit(CASES["noisy rod"].problem(), engine="nuts")


@pytest.mark.parametrize(("fixture", "engine"), [("rod", "gibbs"), ("rod_by_nuts", "nuts")])
def test_the_conditioned_rod_has_the_exact_posterior(fixture, engine, request):
    rod = request.getfixturevalue(fixture)
    assert rod.info["engine"] == engine
    assert_exact(CASES["noisy rod"], rod.info)
    assert rod.info["model"]["output_layer"] == "integrated"
    assert all(each["r_hat"] < 1.01 for each in rod.info["diagnostics"]["watched"].values())


def test_an_output_layer_that_cannot_be_integrated_out_is_sampled():
    info = rd.fit(CASES["heavy tails"].problem()).info
    assert (info["engine"], info["model"]["output_layer"]) == ("gibbs", "sampled")
    assert_exact(CASES["heavy tails"], info)


def test_the_deterministic_fit_is_reported(rod):
    quantiles, sd = CASES["noisy rod"].exact()
    assert abs(rod.info["model"]["point_estimate"]["k"] - quantiles[1]) < 0.5 * sd


def test_a_stored_posterior_predicts_the_state(rod, tmp_path):
    rod.save(tmp_path / "fit")
    predicted = rd.load(tmp_path / "fit").predict(what="u", x=X)
    middle = CASES["noisy rod"].solution(rod.info["parameters"]["k"]["q50"], X)
    assert predicted["curve_q50"].to_numpy() == pytest.approx(middle, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name != "noisy rod"])
def test_each_kind_of_problem_has_its_exact_posterior(name):
    assert_exact(CASES[name], rd.fit(CASES[name].problem(), seed=1).info)


@pytest.mark.slow
def test_nuts_with_sweeps_between_its_transitions_has_the_exact_posterior():
    assert_exact(CASES["heavy tails"], rd.fit(CASES["heavy tails"].problem(), seed=1, engine="nuts").info)


@pytest.mark.slow
def test_a_deep_network_has_the_exact_posterior():
    assert_exact(CASES["automatic rod"], rd.fit(CASES["automatic rod"].problem(layers=[8, 16]), seed=1).info)


def test_a_forward_problem_needs_no_parameters_and_no_data():
    model = {"domain": {"x": [0, 1]}, "states": ["u"], "equations": ROD}
    problem = rd.Problem(define={"k": 1, "middle": "u(0.5)"}, model=model, pinn={"weights": "all"} | SMALL)
    info = rd.fit(problem, ess=200).info
    assert info["converged"]
    assert info["parameters"]["middle"]["mean"] == pytest.approx(1 / np.pi**2, rel=0.01)


@pytest.mark.slow
def test_a_state_that_no_network_tried_can_represent_is_not_converged():
    model = {"domain": {"x": [0, 1]}, "states": ["u"], "equations": ["u = sin(2000*x)"]}
    problem = rd.Problem(model=model, pinn={"weights": "all", "points": 8}, engine={"name": "nuts", "max_draws": 40})
    findings = rd.fit(problem).info["findings"]
    assert any(f["kind"] == "not_converged" and "equations are missed" in f["message"] for f in findings)


@pytest.mark.parametrize(("fixture", "engine"), [("rod", None), ("rod_by_nuts", "nuts")])
def test_an_interrupted_fit_resumes_to_the_same_numbers(fixture, engine, request, tmp_path, monkeypatch):
    whole, tasks = request.getfixturevalue(fixture), []

    def interrupt(task, done, total):
        tasks.append(task)
        if task == "Sampling" and tasks.count(task) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rd.fit(CASES["noisy rod"].problem(), engine=engine, out=tmp_path, progress=interrupt)
    monkeypatch.setattr(AllWeightsFit, "_starts", None)  # Beginning again would fail.
    resumed = rd.fit(CASES["noisy rod"].problem(), engine=engine, out=tmp_path, report=False)
    assert resumed.info["parameters"] == whole.info["parameters"]
