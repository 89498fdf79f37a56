import h5py
import numpy as np
import pytest
from emulator_kit import ALLOWED, Diode, log_normal, quadrature, said, worst_shift

import retrodict as rd
from retrodict.errors import ProblemError
from retrodict.models.table.rounding import match
from retrodict.tables import read_table, write_csv


def joined(*tables):
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def made(next_runs):
    """What the user's cluster does."""
    rows = {name: np.asarray(next_runs[name]) for name in ("J0", "n", "V", "T")}
    return rows | {"J": Diode.current(**rows)}


def settle(table, most):
    for _ in range(most):
        posterior = rd.fit(Diode.problem(table))
        if posterior.converged:
            return posterior
        table = joined(table, made(posterior.next_runs))
    raise AssertionError(said(posterior, "not_converged"))


@pytest.mark.parametrize("engine", ["grid", "smc", "emulator"])
def test_a_fine_table_gives_the_exact_posterior(engine):
    posterior = rd.fit(Diode.problem(Diode.grid(10), engine=engine))
    assert posterior.converged
    assert posterior.next_runs is None
    assert worst_shift(posterior, Diode.exact()) < ALLOWED


@pytest.mark.parametrize("engine", ["grid", "smc", "emulator"])
def test_a_coarse_table_asks_for_runs_and_widens_its_answer(engine):
    posterior, ((_, median, _), sd) = rd.fit(Diode.problem(Diode.grid(3), engine=engine)), Diode.exact()["n"]
    assert not posterior.converged
    assert "Leaving out" in said(posterior, "not_converged")
    assert list(posterior.next_runs) == ["J0", "n", "V", "T", "J"]
    assert posterior.next_runs["J"].isna().all()
    assert posterior["n"].std() > 1.5 * sd
    assert abs(posterior["n"].mean() - median) < 3 * posterior["n"].std()


def test_the_offline_loop_reaches_the_exact_posterior_from_four_by_four(tmp_path, command):
    write_csv(tmp_path / "runs.csv", Diode.grid(4))
    write_csv(tmp_path / "diode.csv", Diode.readings())
    (tmp_path / "diode.toml").write_text(
        '[parameters]\nJ0 = "loguniform(1e-10, 1e-5)"\nn = "uniform(1, 2)"\n'
        '[model]\ntable = "runs.csv"\nconditions = ["V", "T"]\noutputs = ["J"]\n'
        '[[data]]\nfile = "diode.csv"\nobserve = ["current ~ lognormal(log(J), 0.05)"]\n'
    )
    asked, statuses = tmp_path / "diode-fit" / "next_runs.csv", []
    while not statuses or (statuses[-1] == 3 and len(statuses) < 4):
        if statuses:
            table = read_table(asked, ["J0", "n", "V", "T"])
            rows = made({name: table.numbers(name) for name in table.headers})
            with (tmp_path / "runs.csv").open("a") as file:
                np.savetxt(file, np.column_stack([rows[name] for name in table.headers]), "%.8g", ",")
        statuses.append(command("fit", "diode.toml", "--no-report").returncode)
    assert (statuses[0], statuses[-1]) == (3, 0)
    assert not asked.exists()
    assert worst_shift(rd.load(tmp_path / "diode-fit"), Diode.exact()) < ALLOWED


@pytest.mark.parametrize("engine", ["auto", "grid"])
def test_the_loop_starts_from_no_table(tmp_path, engine):
    start = rd.fit(Diode.problem(tmp_path / "runs.csv", engine=engine))
    assert not start.converged
    assert "no runs in runs.csv" in said(start, "not_converged")
    np.testing.assert_allclose(np.quantile(start["n"], [0.1, 0.5, 0.9]), [1.1, 1.5, 1.9], atol=0.04)
    assert worst_shift(settle(made(start.next_runs), 3), Diode.exact()) < ALLOWED


def test_scattered_runs_in_two_tables_and_any_order():
    rng = np.random.default_rng(0)
    runs = Diode.runs(10 ** rng.uniform(-10, -5, 60), rng.uniform(1, 2, 60))
    order = rng.permutation(600)
    posterior = rd.fit(Diode.problem([{name: x[part] for name, x in runs.items()} for part in np.split(order, 2)]))
    assert posterior.converged
    assert worst_shift(posterior, Diode.exact()) < ALLOWED


def test_a_posterior_beyond_the_runs_is_not_passed_off_as_known():
    table = Diode.grid(10, n=(1, 1.42))
    posterior = rd.fit(Diode.problem(table))
    assert "beyond its runs in n" in said(posterior, "not_converged")
    assert worst_shift(settle(joined(table, made(posterior.next_runs)), 2), Diode.exact()) < ALLOWED


def test_a_kink_between_levels_is_noticed():
    runs = Diode.grid(10)
    runs["J"] = runs["J"] * np.exp(3 * np.abs(runs["n"] - 1.43))
    assert not rd.fit(Diode.problem(runs)).converged


def test_empty_cells_are_failed_runs():
    runs = Diode.grid(10)
    runs["J"] = np.where((runs["n"] > 1.8) & (runs["V"] > 0.45), np.nan, runs["J"])
    posterior = rd.fit(Diode.problem(runs))
    assert posterior.converged
    assert said(posterior, "failed_runs").startswith("20 of ")
    assert worst_shift(posterior, Diode.exact()) < ALLOWED


def test_conditions_that_the_table_lacks_are_asked_for():
    runs = Diode.grid(5)
    cold = {name: column[runs["T"] == 280] for name, column in runs.items()}
    posterior = rd.fit(Diode.problem(cold))
    assert "lacks 5 of the 10 conditions" in said(posterior, "not_converged")
    assert "T = 320" in said(posterior, "not_converged")
    assert set(posterior.next_runs["T"]) == {320}
    assert len(posterior.next_runs) == 25 * 5


@pytest.mark.parametrize(
    ("levels", "wanted", "found"),
    [
        ([0.1, 0.2, 0.3], [0.1 + 0.2, 0.14, 0.301], [2, None, None]),
        ([0.3333, 0.6667, 1.0], [1 / 3, 2 / 3, 0.3335], [0, 1, None]),
        ([1 / 3, 2 / 3], [0.3333, 0.6667], [0, 1]),
        (np.float32([0.1, 0.7]), [0.1, 0.7], [0, 1]),
        ([1001, 1002, 1003], [1001.4, 1003], [None, 2]),
        ([1e-12, 2e-12], [1.5e-12, 2e-12], [None, 1]),
        ([1.7e9, 1.7e9 + 120, 1.7e9 + 240], [1.7e9 + 60, 1.7e9 + 120], [None, 1]),
        (["dark", "lit"], ["lit", "dim"], [1, None]),
    ],
)
def test_conditions_match_up_to_rounding_and_no_further(levels, wanted, found):
    tabled, codes = match(*(np.array(x) if isinstance(x[0], str) else np.array(x, float) for x in (levels, wanted)))
    assert [list(tabled).index(code) if code in tabled else None for code in codes] == found


def test_prediction_outlives_the_table(tmp_path):
    write_csv(tmp_path / "runs.csv", Diode.grid(10))
    warm = {name: column[Diode.T == 320] for name, column in Diode.readings().items()}
    rd.fit(Diode.problem(tmp_path / "runs.csv", warm), out=tmp_path / "fit", report=False)
    (tmp_path / "runs.csv").unlink()
    posterior = rd.load(tmp_path / "fit")
    expected = Diode.current(posterior["J0"], posterior["n"], 0.3, 280)
    predicted = posterior.predict_draws(what="J", V=[0.3], T=[280.0], num_draws=len(expected))["J"].curve
    np.testing.assert_allclose(np.sort(predicted[:, 0]), np.sort(expected), rtol=1e-3)
    with pytest.raises(ProblemError, match=r"no runs at V = 0.33"):
        posterior.predict(what="J", V=[0.33], T=[280.0])


def test_several_outputs_text_conditions_and_hdf5(tmp_path):
    a, b, t = (x.ravel() for x in np.meshgrid(np.linspace(-3, 3, 5), np.linspace(-3, 3, 5), [0.0, 1.0]))
    with h5py.File(tmp_path / "runs.h5", "w") as file:
        file.update(a=a, b=b, side=np.where(t, b"right", b"left"), total=a + b * t, Other=b + 0 * t)
    data = rd.Data(
        {"side": ["left"], "u": [0.4], "w": [-0.7]}, observe=["u ~ normal(total, 0.1)", "w ~ normal(own, 0.2)"]
    )
    model = {
        "table": tmp_path / "runs.h5",
        "conditions": ["side"],
        "outputs": ["total", "own"],
        "columns": {"own": "Other"},
    }
    posterior = rd.fit(rd.Problem(parameters=dict.fromkeys("ab", "uniform(-3, 3)"), model=model, data=data))
    assert posterior.converged
    np.testing.assert_allclose(posterior.summary()[["mean", "sd"]], [[0.4, 0.1], [-0.7, 0.2]], atol=0.015)


def test_the_published_rule_takes_the_runs_and_their_uncertainty_as_they_are():
    runs, readings = Diode.grid(8), Diode.readings()
    runs["uncertainty"] = 0.5 * runs["J"]
    engine = {"name": "grid", "refine": False, "model_error": "table"}
    cells = rd.fit(Diode.problem(runs, engine=engine)).cells()
    logs, sd = np.log(runs["J"]).reshape(64, 10), 0.05 + np.log(1.5)
    on_edge = np.isin(runs["J0"], runs["J0"][[0, -1]])[::10] * 1 + np.isin(runs["n"], [1, 2])[::10]
    mass = np.exp(-(((logs - np.log(readings["current"])) / sd) ** 2).sum(1) / 2) / 2.0**on_edge
    np.testing.assert_allclose(cells["probability"][:2], np.sort(mass / mass.sum())[::-1][:2], rtol=1e-6)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda runs: joined(runs, runs | {"J": 2 * runs["J"]}), "give different J for the same"),
        (lambda runs: runs | {"n": np.where(np.arange(90) == 4, np.nan, runs["n"])}, "n is empty"),
        (lambda runs: {name: column for name, column in runs.items() if name != "J0"}, "J0"),
    ],
)
def test_a_faulty_table_is_refused(damage, message):
    with pytest.raises(ProblemError, match=message):
        rd.fit(Diode.problem(damage(Diode.grid(3))))


def test_a_table_that_is_sharp_far_from_the_posterior_still_settles_it():
    """The current spans nine powers of ten, and its offset keeps logarithms from straightening it."""
    runs, voltages = Diode.grid(20), Diode.readings()
    runs["J"] = runs["J"] - 1e-4
    currents = Diode.current(3e-8, 1.43, Diode.V, Diode.T) - 1e-4 + 1e-4 * np.random.default_rng(0).standard_normal(10)
    data = rd.Data(voltages | {"current": currents}, observe="current ~ normal(J, 1e-4)")

    def log_density(j0, n):
        return log_normal(currents, Diode.current(j0, n, Diode.V, Diode.T) - 1e-4, 1e-4) - np.log(j0[..., 0])

    posterior = rd.fit(Diode.problem(runs).replace(data=data))
    assert posterior.converged
    exact = quadrature(log_density, J0=np.linspace(1.5e-8, 6e-8, 700), n=np.linspace(1.35, 1.51, 700))
    assert worst_shift(posterior, exact) < ALLOWED


@pytest.mark.parametrize(
    ("tabled", "measured"),
    [(1.7e9 + 60 * np.arange(6), 1.7e9 + 60), ([1001, 1001.2, 1001.4, 1100, 1200, 1300], 1001)],
)
def test_a_close_condition_does_not_stand_in_for_the_one_measured(tabled, measured):
    a, t = (x.ravel() for x in np.meshgrid(np.linspace(-3, 3, 7), tabled))
    model = {"table": {"a": a, "t": t, "u": a + (t != measured)}, "conditions": ["t"], "outputs": ["u"]}
    data = rd.Data({"t": [measured], "y": [0.5]}, observe="y ~ normal(u, 0.1)")
    posterior = rd.fit(rd.Problem(parameters={"a": "uniform(-3, 3)"}, model=model, data=data))
    assert posterior["a"].mean() == pytest.approx(0.5, abs=0.01)


def test_runs_that_spell_a_condition_differently_all_count():
    a, t = (x.ravel() for x in np.meshgrid(np.linspace(-3, 3, 8), [1 / 3, 2 / 3]))
    table = {"a": a, "t": np.where(a > 0, t, t.round(4)), "u": a * t}
    data = rd.Data({"t": [0.3333, 0.6667], "y": [0.2, 0.4]}, observe="y ~ normal(u, 0.1)")
    model = {"table": table, "conditions": ["t"], "outputs": ["u"]}
    posterior = rd.fit(rd.Problem(parameters={"a": "uniform(-3, 3)"}, model=model, data=data))
    assert posterior.info["model"]["table_runs"] == 8


def test_a_doubt_about_how_the_table_was_read_is_reported():
    runs = Diode.grid(10)
    runs["j"] = runs.pop("J")
    assert "'j' serves as 'J'" in said(rd.fit(Diode.problem(runs)), "reading")
