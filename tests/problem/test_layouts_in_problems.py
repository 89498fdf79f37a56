"""Each layout gives the fit of the same readings in a plain table, and works with what follows a fit."""

import numpy as np
import pytest

import retrodict as rd
from retrodict.cli.main import main
from retrodict.fitting.run import set_up

LINE = "y ~ normal(a*x, 0.1)"
LAYOUTS = {
    "positions": ({"d.txt": "7 2.1 1\n7 3.9 2\n7 6.0 3\n7 8.1 4\n"}, {"columns": {"x": 3, "y": 2}}),
    "table": ({"d.txt": "x,y\n1,9\n\nx,y\n1,2.1\n2,3.9\n3,6.0\n4,8.1\n"}, {"table": 2}),
    "wide": (
        {"d.txt": "well,1,2,3,4\nA,2.1,3.9,6.0,8.1\nB,9,9,9,9\n"},
        {"wide": {"keep": ["w"], "names": "x", "values": "y"}, "columns": {"w": 1}, "where": "w == 'A'"},
    ),
    "matrix": (
        {"d.txt": "9,2.1,3.9,6.0,8.1\n9,9,9,9,9\n"},
        {"matrix": {"rows": "r", "columns": "x", "values": "y"}, "where": "r == 0 and x > 0"},
    ),
    "files": ({"d1.txt": "x,y\n1,2.1\n2,3.9\n", "d2.txt": "y;x\n6,0;3\n8,1;4\n"}, {"file": "d?.txt"}),
}


def problem_in(folder, files, keys, observe=LINE):
    for name, text in files.items():
        (folder / name).write_text(text)
    data = {"file": "d.txt", "observe": observe} | keys
    return rd.Problem(parameters={"a": "normal(0, 100)"}, data=data, folder=folder)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_fitted_stored_and_simulated(tmp_path, layout):
    problem = problem_in(tmp_path, *LAYOUTS[layout])
    rd.fit(problem, out=tmp_path / "fit", report=False)
    posterior = rd.load(tmp_path / "fit")
    assert posterior["a"].mean() == pytest.approx(60.3 / 30, abs=0.1 * 0.1 / 30**0.5)
    assert posterior.predict({"x": [10]})["curve_mean"][0] == pytest.approx(20.1, abs=0.03)

    made = rd.simulate(problem, {"a": 50.0})
    made.tables[0].to_csv(tmp_path / "made.csv", index=False)
    keys = {key: value for key, value in LAYOUTS[layout][1].items() if key != "table"} | {"file": "made.csv"}
    for again in (made.problem, problem_in(tmp_path, {}, keys)):
        columns = set_up(again).datasets[0].columns
        assert columns["x"].tolist() == [1, 2, 3, 4] and np.allclose(columns["y"], 50 * columns["x"], atol=0.5)


@pytest.mark.parametrize("layout", ["wide", "matrix", "files"])
def test_a_covariance_follows_the_rows_of_a_layout(tmp_path, layout):
    x, y, covariance = np.arange(1, 5), np.array([2.1, 3.9, 6.0, 8.1]), 0.01 * (np.diag([1, 9, 2, 4]) + 0.5)
    np.savetxt(tmp_path / "cov.txt", covariance)
    posterior = rd.fit(problem_in(tmp_path, *LAYOUTS[layout], "y ~ normal(a*x, covariance='cov.txt')"))
    weights = np.linalg.solve(covariance, x)
    assert posterior["a"].mean() == pytest.approx(weights @ y / (weights @ x), abs=0.1 * (weights @ x) ** -0.5)
    assert posterior["a"].std() == pytest.approx((weights @ x) ** -0.5, rel=0.07)


def test_a_new_file_updates_a_fit_of_many_with_a_group_of_its_own(tmp_path):
    problem = problem_in(tmp_path, *LAYOUTS["files"]).replace(
        parameters={"a": {"prior": "normal(0, 9)", "per": "file"}}
    )
    (tmp_path / "new.txt").write_text("x,y\n1,5\n2,10\n")
    updated = rd.fit(problem).update(tmp_path / "new.txt")
    assert updated["a[new]"].mean() == pytest.approx(5, abs=0.01) and "a[d2]" in updated.info["parameters"]


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("1,2\n2,4\n", r"no row of names.*columns = \{ x = 1"),
        ("x,y,x\n1,2,3\n", r"columns 1 .* and 3 .* by position"),
        ("x,y\n1,2\n\nx,y\n1,3\n", "table = 1"),
        ("x  /  y\n1  2  3\n", "do not line up.* by position"),
        ("x,y\n7,1,2\n8,2,4\n", "this row has 3.* by position"),
        ("x,400,450\n1,2,3\n", "`wide`"),
    ],
)
def test_a_refusal_names_the_key_that_settles_it(tmp_path, text, remedy):
    with pytest.raises(rd.ProblemError, match=remedy):
        set_up(problem_in(tmp_path, {"d.txt": text}, {}))


def test_a_reading_is_named_by_its_file_and_row(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    problem_in(tmp_path, {"a.txt": "x,y\n1,2\n", "b.txt": "x,y\n1,2\n2,-4\n"}, {})
    data = "file = ['a.txt', 'b.txt']\nobserve = 'y ~ poisson(a*x)'"
    (tmp_path / "p.toml").write_text(f"[parameters]\na = 'uniform(0, 9)'\n[[data]]\n{data}")
    assert main(["check", "p.toml"]) == 2 and "y is -4 in row 3 of b" in capsys.readouterr().err
