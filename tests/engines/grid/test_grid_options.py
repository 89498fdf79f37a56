"""The grid's options, limits, use of runs, and the published fixed grid."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats
from target_kit import ready

from retrodict.engines.grid import adaptive, runs
from retrodict.engines.grid.engine import Grid
from retrodict.engines.grid.peaks import best_step
from retrodict.errors import ProblemError
from retrodict.numerics.modes import Mode
from retrodict.problem.problem import Data, Problem
from retrodict.runtime.checkpoint import Checkpoint
from retrodict.runtime.context import Context

T, Y, SD = np.array([2.0, 2.3]), np.array([3.0, 0.1]), np.array([0.2, 0.5])
PRIORS = {"v0": "uniform(0, 20)", "g": "uniform(0, 20)"}
BALL = Problem(parameters=PRIORS, data=Data({"t": T, "y": Y, "sd": SD}, observe="y ~ normal(v0*t - g*t^2/2, sd)"))
X = np.linspace(0.1, 3, 15)
READINGS = {"x": X, "y": 2 * np.exp(-0.7 * X) + 0.05 * np.random.default_rng(0).standard_normal(len(X))}


def decay(observe="y ~ normal(a*exp(-k*x), 0.05)", **priors):
    priors = {"a": "uniform(0, 10)", "k": "loguniform(0.01, 10)"} | priors
    return Problem(parameters=priors, data=Data(READINGS, observe=observe))


def prepare(problem, **settings):
    context = Context(workers=1, **settings)
    return ready(problem, context), context


def fit(problem, max_runs=None, seed=0, **options):
    target, context = prepare(problem, max_runs=max_runs, seed=seed)
    if reason := Grid(**options).refuses(target):
        raise ProblemError(reason)
    draws = Grid(**options).run(target, context)
    return draws, target.prior.values(draws.flat), context


def watched(target, **changes):
    """The target, and the batches that its model is asked for."""
    batches, predict = [], target.predictor.function
    return target.with_predictor(function=lambda z: (batches.append(z), predict(z))[1], **changes), batches


def assert_not_converged(draws, words):
    assert not draws.converged
    (fault,) = draws.faults
    assert words in fault and not draws.findings


def assert_agree(values, expected, sds):
    for name in expected:
        moved = np.quantile(values[name], [0.05, 0.5, 0.95]) - np.quantile(expected[name], [0.05, 0.5, 0.95])
        assert np.abs(moved).max() < sds * expected[name].std()


def published(v0, g, errors=None):
    """Each cell's probability under bayesim's rule, worked cell by cell."""
    heights = v0[:, None, None] * T - g[None, :, None] * T**2 / 2
    log_likelihood = np.zeros(heights.shape[:2])
    for i, j in np.ndindex(*log_likelihood.shape):
        beside = [
            (a, b) for a, b in [(i - 1, j), (i + 1, j), (i, j - 1), (i, j + 1)] if 0 <= a < len(v0) and 0 <= b < len(g)
        ]
        change = np.max([np.abs(heights[cell] - heights[i, j]) for cell in beside], axis=0)
        log_likelihood[i, j] = stats.norm.logpdf(Y, heights[i, j], SD + (change if errors is None else errors)).sum()
    return special.softmax(log_likelihood)


def on_grid(cells, v0, g):
    probability, centres = np.zeros((len(v0), len(g))), (cells["low"] + cells["high"]) / 2
    index = [np.abs(centres[:, [axis]] - levels).argmin(1) for axis, levels in enumerate([v0, g])]
    np.testing.assert_allclose(centres, np.column_stack([v0[index[0]], g[index[1]]]))
    probability[*index] = cells["probability"]
    return probability


def test_the_published_rule_is_reproduced_and_not_called_converged():
    draws, _, context = fit(BALL, divisions={"v0": 10, "g": 20}, refine=False, model_error="neighbours")
    v0, g = np.arange(1.0, 20, 2), np.arange(0.5, 20)
    np.testing.assert_allclose(on_grid(draws.record["cells"], v0, g), published(v0, g), atol=1e-12)
    assert context.tally["runs"] == 200
    assert_not_converged(draws, "model error moves the posterior")


def test_a_fixed_grid_sits_on_a_tables_levels_and_takes_its_uncertainty(tmp_path):
    v0, g = np.arange(2.0, 19, 2), np.arange(1.0, 20, 3)
    rows = [f"{a},{b},{t},{a * t - b * t * t / 2},0.9" for a in v0 for b in g for t in T]
    (tmp_path / "runs.csv").write_text("\n".join(["v0,g,t,h,uncertainty", *rows]))
    model = {"table": "runs.csv", "conditions": ["t"], "outputs": ["h"]}
    data = Data({"t": T, "y": Y, "sd": SD}, observe="y ~ normal(h, sd)")
    problem = Problem(parameters=PRIORS | {"g": "uniform(-0.5, 20.5)"}, model=model, data=data, folder=tmp_path)
    draws, _, _ = fit(problem, refine=False, model_error="table")
    np.testing.assert_allclose(on_grid(draws.record["cells"], v0, g), published(v0, g, 0.9), atol=1e-9)


def test_a_fixed_grid_is_converged_only_when_it_is_fine_enough():
    problem = decay("y ~ normal(a*exp(-k*x), s)", a="uniform(1.7, 2.3)", k="uniform(0.55, 0.85)", s="halfnormal(1)")
    (fine, values, _), (adaptive, expected, _) = fit(problem, divisions=50, refine=False), fit(problem)
    assert fine.converged
    assert_agree(values, expected, 0.3)
    assert fine.log_evidence == pytest.approx(adaptive.log_evidence, abs=0.05)
    assert_not_converged(fit(problem, divisions={"a": 50, "k": 6}, refine=False)[0], "too wide in k.")


def test_a_fixed_grid_owns_up_to_a_peak_between_its_cells():
    t = np.random.default_rng(1).uniform(0, 50, 12)
    data = Data({"t": t, "y": 0.5 * np.sin(33.3 * t)}, observe="y ~ normal(a*sin(w*t), 0.3)")
    problem = Problem(parameters={"a": "uniform(0, 1)", "w": "uniform(0, 100)"}, data=data)
    assert_not_converged(fit(problem, divisions=40, refine=False)[0], "could lie between them")


def test_the_rule_has_vanished_from_a_refined_grid():
    draws, values, _ = fit(BALL, divisions=5, model_error="neighbours")
    assert draws.converged
    assert_agree(values, fit(BALL)[1], 0.25)


def test_cells_are_recorded_in_the_users_units():
    draws, values, _ = fit(decay())
    cells, points = draws.record["cells"], np.column_stack([values["a"], values["k"]])
    assert cells["names"] == ["a", "k"]
    assert (np.diff(cells["probability"]) <= 0).all()
    inside = ((cells["low"][:, None] <= points) & (points < cells["high"][:, None])).all(-1)
    assert (inside.sum(0) == 1).all()
    np.testing.assert_allclose(inside.mean(1), cells["probability"], atol=0.005)


def test_min_width_stops_the_splitting():
    draws, values, _ = fit(decay(), min_width={"a": 0.3})
    cells = draws.record["cells"]
    assert (cells["high"] - cells["low"])[:, 0].min() >= 0.3
    assert draws.converged
    assert_agree(values, fit(decay())[1], 0.25)
    sharp = decay("y ~ normal(a*exp(-k*x), 1e-4)")
    assert_not_converged(fit(sharp, min_width={"a": 1, "k": 1})[0], "min_width")


def test_a_slow_model_is_run_in_few_batches_and_never_twice_at_a_point():
    target, context = prepare(decay("y ~ normal(a*exp(-k*x), s)", s="loguniform(0.001, 1)"))
    target, batches = watched(target, is_slow=True)
    draws = Grid().run(target, context)
    points = np.concatenate(batches)[:, :2]
    assert draws.converged
    assert len(batches) < 20
    assert len(np.unique(points.round(9), axis=0)) == len(points) < 2000
    stand_in = draws.target.predict(draws.flat[:100])
    assert context.tally["runs"] == len(points)
    np.testing.assert_allclose(stand_in, target.predict(draws.flat[:100]), atol=0.005)


@pytest.mark.parametrize("max_runs", [20, 100, 400])
def test_a_budget_is_kept(max_runs):
    draws, _, context = fit(decay(), max_runs=max_runs)
    assert context.tally["runs"] <= max_runs
    assert_not_converged(draws, "max_runs")


def test_the_limit_on_cells_ends_in_advice(monkeypatch):
    monkeypatch.setattr(adaptive, "MAX_CELLS", 90)
    draws, _, _ = fit(decay())
    assert draws.details["cells"] <= 90
    assert_not_converged(draws, "limit")


def test_interpolation_that_real_runs_contradict_is_dropped():
    # No run of the first cells falls in the notch, and the model is otherwise linear.
    data = Data({"y": [0.0]}, observe="y ~ normal(a + where(abs(a - 0.11) < 0.09, 50, 0), 5)")
    target, context = prepare(Problem(parameters={"a": "uniform(-1, 1)"}, data=data))
    target = target.with_predictor(is_slow=True)
    draws = Grid(divisions=3).run(target, context)
    assert draws.converged
    assert not (np.abs(target.prior.values(draws.flat)["a"] - 0.11) < 0.09).any()


def test_runs_that_do_not_fit_in_memory_are_made_again(monkeypatch):
    kept, _, first = fit(decay())
    monkeypatch.setattr(runs, "MAX_KEPT", 1000)
    remade, _, second = fit(decay())
    assert second.tally["runs"] > first.tally["runs"]
    np.testing.assert_allclose(remade.z, kept.z, atol=1e-6)


@pytest.mark.parametrize("steps", [1, 3, 6])
def test_an_interrupted_fit_resumes_to_the_same_draws(tmp_path, steps):
    def interrupt(*_):
        if next(calls) == steps:
            raise KeyboardInterrupt

    whole, _, uninterrupted = fit(decay())
    calls, path = iter(range(100)), tmp_path / "checkpoint.npz"
    target, context = prepare(decay(), checkpoint=Checkpoint(path), progress=interrupt)
    with pytest.raises(KeyboardInterrupt):
        Grid().run(target, context)
    context.checkpoint.write()
    target, context = prepare(decay(), checkpoint=Checkpoint(path))
    np.testing.assert_array_equal(Grid().run(target, context).z, whole.z)
    assert context.tally == uninterrupted.tally


def test_another_seed_gives_other_draws():
    assert not np.array_equal(fit(BALL)[0].z, fit(BALL, seed=1)[0].z)


def test_a_model_that_has_found_its_mode_is_not_run_far_from_it():
    (whole, expected, _), (target, context) = fit(decay()), prepare(decay())
    # The claimed covariance is far too small, so the grid has to grow.
    start = Mode(z=whole.flat.mean(0), log_density=0.0, root=np.linalg.cholesky(np.cov(whole.flat.T)) / 5)
    target, batches = watched(replace(target, start=start))
    draws = Grid().run(target, context)
    assert_agree(target.prior.values(draws.flat), expected, 0.25)
    assert np.abs(np.concatenate(batches) - whole.flat.mean(0)).max() < 0.5


def test_a_column_that_a_model_appends_counts_towards_the_score():
    target, context = prepare(decay())
    predict, values = target.predictor.function, target.prior.values
    target = target.with_predictor(
        function=lambda z: np.column_stack([predict(z), -(((values(z)["a"] - 3) / 0.02) ** 2) / 2]), has_correction=True
    )
    draws = Grid().run(target, context)
    data = [*decay().data, Data({"v": [3.0]}, observe="v ~ normal(a, 0.02)")]
    assert draws.converged
    assert_agree(target.prior.values(draws.flat), fit(Problem(parameters=decay().parameters, data=data))[1], 0.25)


def test_a_gain_and_an_offset_applied_to_a_functions_output_cost_no_runs():
    priors = {"k": "loguniform(0.01, 10)", "a": "uniform(0, 10)", "b": "normal(0, 5)", "s": "halfnormal(1)"}
    model = {"function": lambda k, x: np.exp(-k * x), "outputs": ["u"]}
    draws, values, context = fit(
        Problem(parameters=priors, model=model, data=Data(READINGS, observe="y ~ normal(a*u + b, s)"))
    )
    formula, expected, _ = fit(decay("y ~ normal(a*exp(-k*x) + b, s)", **priors))
    assert draws.converged
    assert draws.record["cells"]["names"] == ["k"]
    assert context.tally["runs"] < 2000
    assert_agree(values, expected, 0.3)
    assert draws.log_evidence == pytest.approx(formula.log_evidence, abs=0.06)


@pytest.mark.parametrize(
    ("problem", "options", "words"),
    [
        (decay("y ~ normal(a*exp(-k*x) + b + c*x + d*x^2, 1)", **dict.fromkeys("bcd", "normal(0, 1)")), {}, "has 5"),
        (decay("y ~ normal(0, a + k)"), {}, "has 0"),
        (decay("y ~ normal(sqrt(-a - k), 1)"), {}, "No point of the grid"),
        (decay("y ~ normal(sqrt(-a - k), 1)"), {"refine": False}, "No point of the grid"),
        (decay("y ~ normal(a*k, 1, lower=0)"), {"refine": False, "model_error": "neighbours"}, "widens an sd"),
        (BALL, {"divisions": {"v": 3}}, "Did you mean 'v0'"),
        (BALL, {"divisions": 0}, "above zero"),
        (BALL, {"min_width": {"g": -1.0}}, "above zero"),
        (BALL, {"divisions": 10**12}, "the limit is"),
        (BALL, {"divisions": 10**12, "refine": False}, "the limit is"),
        (BALL, {"max_runs": 5}, "max_runs"),
        (BALL, {"max_runs": 50, "divisions": 10, "refine": False}, "max_runs"),
        (BALL, {"model_error": "table"}, "refine = false"),
        (BALL, {"model_error": "table", "refine": False}, "uncertainty column"),
    ],
)
def test_what_cannot_be_served_is_refused(problem, options, words):
    with pytest.raises(ProblemError, match=words):
        fit(problem, **options)


def test_the_best_step_in_a_box_matches_bounded_least_squares():
    from scipy.optimize import lsq_linear

    rng = np.random.default_rng(0)
    design, miss = (
        rng.standard_normal((200, 6, 4)) + 5 * rng.standard_normal((200, 6, 1)),
        5 * rng.standard_normal((200, 6)),
    )
    with np.errstate(all="ignore"):
        steps = best_step(
            np.vecdot(design.mT, miss[:, None]), design.mT @ design, -np.ones((200, 4)), np.ones((200, 4))
        )
    exact = [lsq_linear(a, b, (-1, 1), method="bvls").x for a, b in zip(design, miss, strict=True)]
    np.testing.assert_allclose(steps, exact, atol=1e-6)
