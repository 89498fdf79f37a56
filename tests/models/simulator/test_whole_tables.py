"""Models that step, convolve or sum along their rows, against the same function called on the whole table."""

import numpy as np
import pytest
from scipy.integrate import odeint, solve_ivp
from scipy.special import ndtr
from simulator_kit import PYTHON, predict, target_of, write

import retrodict as rd
from retrodict.inference.engine import Draws
from retrodict.inference.model import Prepared
from retrodict.numerics.rows import thinned

T = np.arange(24.0)
FLOW = np.where(T % 8 < 3, 4.0, 0.0)
PRIORS = {"gain": "lognormal(0, 0.3)", "keep": "uniform(0.5, 0.95)"}
Z = np.random.default_rng(0).standard_normal((3, 2))


def tank(flow, gain, keep):
    level = np.zeros(len(flow))
    for row in range(1, len(flow)):
        level[row] = keep * level[row - 1] + gain * flow[row - 1]
    return level


def timed_tank(t, flow, gain, keep):
    return tank(flow, gain, keep)


def euler(t, gain, keep):
    return gain * np.cumprod(np.append(1, 1 - (1 - keep) * np.diff(t)))


def adaptive(t, gain, keep):
    return odeint(lambda y, _: (keep - 1) * y, gain, t, rtol=1e-10, atol=1e-12)[:, 0]


def fussy(t, gain, keep):
    return solve_ivp(lambda _, y: (keep - 1) * y, (0, 30), [gain], t_eval=t, rtol=1e-10, atol=1e-12).y[0]


def decay(t, gain, keep):
    return gain * np.exp((keep - 1) * t)


LEVEL = tank(FLOW, 1.2, 0.8) + 0.05 * np.random.default_rng(1).standard_normal(24)


def block(rows=slice(None), where=None, **changes):
    table = {"t": T, "flow": FLOW, "y": LEVEL} | changes
    return rd.Data({name: np.asarray(x)[rows] for name, x in table.items()}, observe="y ~ normal(u, 0.05)", where=where)


def problem(function, data=None, model=(), **more):
    model = {"function": function, "outputs": ["u"], **dict(model)}
    return rd.Problem(**{"parameters": PRIORS} | more, model=model, data=data or block())


def expected(function, *columns):

    return np.array([function(*columns, np.exp(0.3 * a), 0.5 + 0.45 * ndtr(b)) for a, b in Z])


def check(stated, reference):
    np.testing.assert_allclose(predict(stated, Z), reference, rtol=1e-7, atol=1e-12)


def test_rows_that_repeat_are_all_given():
    check(problem(tank), expected(tank, FLOW))


def test_rows_without_readings_are_given():
    read = T % 5 == 4
    check(problem(timed_tank, block(y=np.where(read, LEVEL, np.nan))), expected(tank, FLOW)[:, read])


def test_a_program_gets_the_whole_table(tmp_path):
    write(
        tmp_path / "sum.py",
        """
        import itertools, sys
        flows = map(float, open(sys.argv[2]).read().split()[1:])
        print("u", *(float(sys.argv[1]) * total for total in itertools.accumulate(flows)), sep="\\n")
        """,
    )
    model = {"command": f"{PYTHON} sum.py {{gain}} {{conditions}}", "conditions": ["flow"], "outputs": ["u"]}
    stated = rd.Problem(parameters=PRIORS, model=model, data=block(), folder=tmp_path)
    check(stated, expected(lambda flow, gain, _: gain * np.cumsum(flow), FLOW))


@pytest.mark.parametrize("function", [tank, timed_tank])
def test_an_input_is_given_at_its_own_points(function):
    inputs = {"flow": rd.Input({"t": T, "v": FLOW}, over="t", value="v", interpolate="step")}
    between_pulses = np.flatnonzero(FLOW == 0)[::2]
    data = rd.Data({"t": T[between_pulses], "y": LEVEL[between_pulses]}, observe="y ~ normal(u, 0.05)")
    check(problem(function, data, inputs=inputs), expected(tank, FLOW)[:, between_pulses])


def test_readings_between_an_inputs_points_need_a_model_that_heeds_its_steps():
    def integral(t, flow, gain, keep):
        return gain * np.append(0, np.cumsum(flow[:-1] * np.diff(t)))

    inputs = {"flow": rd.Input({"t": T, "v": FLOW}, over="t", value="v", interpolate="step")}
    data = rd.Data({"t": [1.5, 9.25], "y": [0, 0]}, observe="y ~ normal(u, 1)")
    check(problem(integral, data, inputs=inputs), np.exp(0.3 * Z[:, :1]) * [6, 17])
    with pytest.raises(rd.ProblemError, match="unevenly spaced"):
        predict(problem(timed_tank, data, inputs=inputs), Z)


@pytest.mark.parametrize("function", [decay, adaptive, fussy, euler])
@pytest.mark.parametrize("rows", [np.tile(np.arange(24), 2), np.repeat(np.arange(24), 2)])
def test_replicates_of_a_series_in_time_are_that_series(function, rows):
    check(problem(function, block(rows)), expected(function, T)[:, rows])


def test_a_pointwise_model_computes_each_condition_once():
    with target_of(problem(lambda flow, gain, keep: gain * flow + keep)) as target:
        assert target.fit.evaluator.plan.groups[0].spec.shape == (1, 2)


def test_a_repeated_time_that_would_be_a_further_step_must_be_explained():
    rows = np.repeat(np.arange(24), 2)
    with pytest.raises(rd.ProblemError, match='rows = "distinct"'):
        predict(problem(timed_tank, block(rows)), Z)
    check(problem(timed_tank, block(rows), {"rows": "distinct"}), expected(tank, FLOW)[:, rows])
    check(problem(timed_tank, block(rows), {"rows": "kept"}), expected(tank, FLOW[rows]))


def test_each_block_is_a_series_unless_it_continues_one():
    other = block(flow=FLOW[::-1])
    check(problem(timed_tank, [block(), other]), np.hstack([expected(tank, FLOW), expected(tank, FLOW[::-1])]))
    check(problem(tank, [block(), other]), np.hstack([expected(tank, FLOW), expected(tank, FLOW[::-1])]))
    check(problem(timed_tank, [block(slice(10)), block(slice(10, None))]), expected(tank, FLOW))
    check(problem(timed_tank, [block(where="t < 10"), block(where="t >= 10")]), expected(tank, FLOW))


def test_the_order_of_blocks_does_not_matter():
    spots = [3, 9, 17]
    reference = expected(tank, FLOW)
    check(problem(timed_tank, [block(spots), block()]), np.hstack([reference[:, spots], reference]))
    check(
        problem(fussy, [block(slice(0, 9, 2)), block(slice(0, 9, 3))]), expected(decay, T)[:, [0, 2, 4, 6, 8, 0, 3, 6]]
    )
    with pytest.raises(rd.ProblemError, match="between those of another block"):
        predict(problem(timed_tank, [block(), block(spots, t=T + 0.5)]), Z)


@pytest.mark.parametrize(
    "function",
    [lambda t, gain, keep: 1e9 + np.cumsum(gain + 0 * t), lambda t, gain, keep: gain * (t - t.mean())],
)
def test_dependence_is_seen_beside_an_offset_and_despite_symmetry(function):
    read = (T % 2 == 0) & (T < 15)
    found = predict(problem(function, block(y=np.where(read, 1, np.nan))), Z)
    np.testing.assert_allclose(found, expected(function, T)[:, read], rtol=0, atol=1e-5)


def test_a_definition_asks_within_the_table():
    check(problem(adaptive, define={"late": "u(t=7.5)"}), expected(decay, np.append(T, 7.5)))


def test_a_load_that_turns_back_is_a_path():
    def plastic(strain, gain, keep):
        stress = [0.0]
        for step in np.diff(strain):
            stress.append(np.clip(stress[-1] + gain * step, -keep, keep))
        return np.array(stress)

    strain = np.linspace(0, 1, 11)
    data = rd.Data({"strain": strain, "y": plastic(strain, 1.2, 0.8)}, observe="y ~ normal(u, 0.02)")
    posterior, path = rd.fit(problem(plastic, data), workers=1, ess=200), np.array([0, 1, 0.6, 0.2])
    check_prediction(posterior, plastic, [path], slice(None), strain=path)
    with pytest.raises(rd.ProblemError, match="depends on the other rows"):
        posterior.predict(strain=path[1:])


def test_each_group_gets_its_own_rows_whole():
    data = block(np.tile(np.arange(24), 2))
    data = rd.Data({**data.file, "site": np.repeat(["a", "b"], 24)}, observe=data.observe)
    stated = problem(tank, data, parameters=PRIORS | {"gain": {"prior": PRIORS["gain"], "per": "site"}})
    np.testing.assert_allclose(predict(stated, Z[:, [0, 0, 1]]), np.tile(expected(tank, FLOW), 2))


@pytest.mark.parametrize("where", ["t > 5", "t != 9"])
def test_a_filter_that_would_change_the_other_rows_must_be_explained(where):
    kept = T > 5 if ">" in where else T != 9
    with pytest.raises(rd.ProblemError, match='rows = "all"'):
        predict(problem(timed_tank, block(where=where)), Z)
    check(problem(timed_tank, block(where=where), {"rows": "all"}), expected(tank, FLOW)[:, kept])
    check(problem(timed_tank, block(where=where), {"rows": "kept"}), expected(tank, FLOW[kept]))
    check(problem(decay, block(where=where)), expected(decay, T[kept]))


def test_a_filter_that_picks_a_series_or_its_start_needs_no_word():
    table = {"run": np.repeat(["a", "b"], 24), "t": np.tile(T, 2), "flow": np.append(1 + T, FLOW), "y": np.ones(48)}
    data = rd.Data(table, observe="y ~ normal(u, 1)", where="run == 'b' and t < 20")
    check(problem(timed_tank, data), expected(tank, FLOW[:20]))


def test_a_missing_condition_is_refused_only_where_it_matters():
    gap = np.where(T == 9, np.nan, 1)
    with pytest.raises(rd.ProblemError, match="flow is empty in row 10"):
        predict(problem(timed_tank, block(flow=FLOW * gap)), Z)
    check(problem(adaptive, block(t=T * gap)), expected(adaptive, T)[:, T != 9])


def test_dependence_that_only_the_posterior_shows_is_found():
    def smoothed(flow, gain, keep):
        return gain * flow if keep < 0.93 else tank(flow, gain, keep)

    y = tank(FLOW, 1.2, 0.94)
    stated = problem(smoothed, block(y=y), parameters=PRIORS | {"keep": "uniform(0.5, 0.95)"})
    with target_of(stated) as target:
        assert target.fit.evaluator.plan.layout.is_compact

        draws = Draws(z=np.tile([0.6, 2.2], (1, 10, 1)) + 1e-3 * np.arange(10)[:, None], ess=10)
        assert isinstance(target.prepared.review(draws, target.context.within("review")), Prepared)
        assert not target.fit.evaluator.plan.layout.is_compact


@pytest.fixture(scope="module")
def fits():
    y = decay(T, 1.2, 0.8)
    stated = {f: problem(f) for f in (tank, timed_tank)} | {f: problem(f, block(y=y)) for f in (adaptive, euler)}
    return {function: rd.fit(each, workers=1, ess=200) for function, each in stated.items()}


def check_prediction(posterior, function, whole, rows, **asked):
    found = posterior.predict_draws(num_draws=5, **asked)["y"].curve
    values = thinned(posterior.result.values, 5)
    reference = [function(*whole, *pair)[rows] for pair in zip(values["gain"], values["keep"], strict=True)]
    np.testing.assert_allclose(found, reference, rtol=1e-7)


def test_fitted_rows_are_predicted_within_their_table(fits):
    rows = [17, 3, 9]
    check_prediction(fits[timed_tank], tank, [FLOW], rows, t=T[rows] * (1 + 1e-15), flow=FLOW[rows])
    check_prediction(fits[tank], tank, [FLOW], slice(3, 21), flow=FLOW[3:21])


def test_a_forecast_continues_the_table_and_a_scenario_starts_anew(fits):
    more = np.array([1.0, 2, 3])
    check_prediction(fits[timed_tank], tank, [np.append(FLOW, more)], slice(24, None), t=[24, 25, 26], flow=more)
    check_prediction(fits[tank], tank, [np.append(FLOW, more)], slice(24, None), t=[24, 25, 26], flow=more)
    check_prediction(fits[timed_tank], tank, [more], slice(None), t=[0, 1, 2], flow=more)
    check_prediction(fits[tank], tank, [np.tile(more, 2)], slice(None), flow=np.tile(more, 2))


def test_an_adaptive_solver_is_predicted_anywhere_from_the_fitted_start(fits):
    check_prediction(fits[adaptive], decay, [np.array([40, 2.5])], slice(None), t=[40, 2.5])


@pytest.mark.parametrize(
    ("function", "asked"),
    [
        (timed_tank, {"t": [2.5], "flow": [4]}),
        (timed_tank, {"t": [40], "flow": [4]}),
        (timed_tank, {"t": [5, 6], "flow": [9, 9]}),
        (timed_tank, {"t": [0, 2, 4], "flow": [9, 9, 9]}),
        (tank, {"flow": [0, 0]}),
        (euler, {"t": [40]}),
        (euler, {"t": np.linspace(0, 23, 300)}),
        (adaptive, {"t": [-1, 3]}),
    ],
)
def test_rows_with_no_right_answer_are_refused(fits, function, asked):
    with pytest.raises(rd.ProblemError, match="depends on the other rows"):
        fits[function].predict(num_draws=20, **asked)


def test_an_update_continues_the_table(fits, tmp_path):
    early = rd.fit(problem(timed_tank, block(slice(10))), workers=1, ess=200)
    early.update(block(slice(10, None)).file).save(tmp_path)
    joint, whole = rd.load(tmp_path, model=timed_tank), fits[timed_tank]
    for name in PRIORS:
        assert abs(joint[name].mean() - whole[name].mean()) < 0.4 * whole[name].std()
    check_prediction(joint, tank, [FLOW], [12], t=[12], flow=FLOW[12])
    with pytest.raises(rd.ProblemError, match="continue it from t = 9"):
        early.update(block(slice(15, None)).file)
    fits[tank].update({"t": [24, 25], "flow": [1, 2], "y": tank(np.append(FLOW, [1, 2]), 1.2, 0.8)[24:]}).save(tmp_path)
    assert abs(rd.load(tmp_path)["gain"].mean() - 1.2) < 0.02
    with pytest.raises(rd.ProblemError, match="whether the new rows continue"):
        fits[tank].update({"flow": [1, 2, 1.5, 1, 3], "y": np.ones(5)})
