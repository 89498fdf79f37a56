"""Separate fits, held to closed forms, with bad samples, kills and clusters."""

import csv
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import retrodict as rd
from retrodict.cli.main import main
from retrodict.runtime.context import Context
from retrodict.studies.parallel import as_finished

X = np.arange(1.0, 13)
NOISE = 0.1 * np.array([0.3, -1.2, 0.8, 0.1, -0.5, 1.4, -0.9, 0.2, -1.1, 0.9, 0.6, -0.4])
PROBLEM = """title = "<b>Lines</b>"
[parameters]
a = "normal(0, 100)"
[[data]]
file = "plate.csv"
wide = { keep = ["x"], names = "well", values = "y" }
observe = ["y ~ normal(a*x, 0.1)"]
"""


def write_plate(wells):
    rows = [["x", *wells], *zip(X, *wells.values(), strict=True)]
    Path("plate.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    Path("p.toml").write_text(PROBLEM)


def lines(count):
    return {f"A{i}": i * X + np.roll(NOISE, i) for i in range(1, count + 1)}


def table_in(folder):
    with open(Path(folder, "fits.csv"), encoding="utf-8") as file:
        return {row["well"]: row for row in csv.DictReader(file)}


def assert_exact(line, y, x=X):
    sd = 0.1 / np.sqrt(x @ x)
    assert float(line["a_ess"]) >= 2000
    assert float(line["a_mean"]) == pytest.approx(x @ y / (x @ x), abs=4 * sd / 2000**0.5)
    assert float(line["a_sd"]) == pytest.approx(sd, rel=4 / 4000**0.5)


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_bad_samples_cost_only_themselves_and_come_first(capsys):
    good = lines(3)
    bad = {"B1": X**2, "B2": ["OVER", *X[1:]], "B3": [""] * 12, "../<i>=1": [*(X + NOISE)[:-1], ""]}
    write_plate(good | bad)
    assert main(["fit", "p.toml", "--each", "well", "--workers", "1"]) == 3
    table, page = table_in("p-by-well"), Path("p-by-well/report.html").read_text("utf-8")
    assert list(table) == ["B2", "B3", "B1", "../<i>=1", *good]
    assert [row["status"] for row in table.values()] == ["failed"] * 2 + ["check"] * 2 + ["ok"] * 3
    assert "row 2, column 'B2': 'OVER'" in table["B2"]["message"] and "misfit" in table["B1"]["findings"]
    for well, y in good.items():
        assert_exact(table[well], y)
    assert len({row["seed"] for row in table.values() if row["seed"]}) == 5
    assert page.index("well B2: failed") < page.index("well B1: check") < page.index("<th>A1")
    assert "<i>" not in page and "<b>" not in page and "2 failed" in capsys.readouterr().out
    assert Path("p-by-well", table["../<i>=1"]["folder"]).resolve().parent == Path("p-by-well/fits").resolve()
    assert rd.load("p-by-well/fits/A2").predict(x=10)["curve_mean"][0] == pytest.approx(20, abs=0.2)


def test_a_sample_is_fitted_as_it_would_be_alone():
    write_plate(lines(2))
    problem = rd.Problem.load("p.toml").replace(parameters={"a": {"prior": "normal(0, 100)", "per": "well"}})
    batch = rd.fit_each(problem, "well", workers=1)
    data = vars(problem.data[0]) | {"where": "well == 'A2'"}
    alone = rd.fit(problem.replace(data=data), seed=int(batch.summary().loc["A2", "seed"]))
    assert batch["A2"].info["parameters"] == alone.info["parameters"]
    assert batch.summary().loc["A2", "a_mean"] == alone.info["parameters"]["a[A2]"]["mean"]


def test_only_new_and_changed_samples_are_fitted_again():
    def written(wells, **options):
        write_plate(wells)
        rd.fit_each("p.toml", "well", out="out", report=False, workers=1, **options)
        return {well: Path("out/fits", well, "posterior.nc").stat().st_mtime_ns for well in wells}

    first, wells = written(lines(2)), lines(3) | {"A1": 7 * X + NOISE}
    second = written(wells)
    assert second["A2"] == first["A2"] and second["A1"] != first["A1"]
    assert_exact(table_in("out")["A1"], wells["A1"])
    assert written(wells, seed=1)["A2"] != first["A2"]


def test_a_change_to_a_file_that_the_problem_names_fits_every_sample_again():
    write_plate(lines(1))
    problem, stamps = rd.Problem.load("p.toml").replace(title="See 'notes.txt'"), []
    for text in ("one", "one", "two"):
        Path("notes.txt").write_text(text)
        rd.fit_each(problem, "well", out="out", report=False)
        stamps.append(Path("out/fits/A1/posterior.nc").stat().st_mtime_ns)
    assert stamps[0] == stamps[1] != stamps[2]


def test_a_function_whose_text_is_the_same_but_whose_results_are_not_is_fitted_again():
    write_plate(wells := lines(1))
    data, stamps = vars(rd.Problem.load("p.toml").data[0]) | {"observe": "y ~ normal(model, 0.1)"}, []
    for gain in (1, 1, 2):
        problem = rd.Problem(
            parameters={"a": "normal(0, 100)"}, model=partial(lambda g, a, x: g * a * x, gain), data=data
        )
        assert_exact(
            rd.fit_each(problem, "well", out="out", report=False, workers=1).summary().iloc[0], wells["A1"], gain * X
        )
        stamps.append(Path("out/fits/A1/posterior.nc").stat().st_mtime_ns)
    assert stamps[0] == stamps[1]


def test_files_inputs_and_filters_are_divided_too():
    for gain, run in enumerate(("r1", "r2", "r3"), 1):
        np.savetxt(f"{run}.csv", np.column_stack([X, 2 * gain * X + NOISE]), header="x y")
    Path("r4.csv").write_bytes(bytes(range(256)))
    gains = {"file": ["r1", "r1", "r2", "r2"], "x": [0, 20, 0, 20], "v": [1, 1, 2, 2]}
    data = rd.Data("r?.csv", observe="y ~ normal(a*gain*x, 0.1)", where="file != 'r3' and x < 9")
    inputs = {"gain": rd.Input(gains, over="x", value="v")}
    batch = rd.fit_each(rd.Problem(parameters={"a": "normal(0, 100)"}, data=data, inputs=inputs), "file", workers=1)
    table = batch.summary()
    assert table["status"].to_dict() == {"r4": "failed", "r1": "ok", "r2": "ok"} and list(batch) == ["r1", "r2"]
    for gain in (1, 2):
        assert_exact(table.loc[f"r{gain}"], (2 * gain * X + NOISE)[:8], gain * X[:8])


def test_rows_of_doses_are_no_readings():
    rows = [
        f"{i},0,{i},1,0\n" + "".join(f"{i},{t},,0,{3 * i + e}\n" for t, e in zip(X, NOISE, strict=True)) for i in (1, 2)
    ]
    Path("events.csv").write_text("ID,t,AMT,EVID,DV\n" + "".join(rows))
    model = {"states": ["u"], "domain": {"t": [0, 12]}, "equations": ["d(u, t) = 0", "u = 0 at t = 0"]}
    model |= {"experiments": "ID", "doses": {"file": "events.csv", "into": "u"}}
    data = rd.Data("events.csv", observe="DV ~ normal(a*u, 0.1)")
    table = rd.fit_each(
        rd.Problem(parameters={"a": "normal(0, 100)"}, model=model, data=data), "ID", workers=1
    ).summary()
    assert table["num_readings"].tolist() == [12, 12]
    assert_exact(table.loc["2"], 6 + NOISE, np.full(12, 2.0))


def test_two_columns_and_a_function_that_fails_for_one_sample():
    def line(a, x, scale=1.0):
        if np.any(scale < 0):
            raise RuntimeError("no such scale")
        return a * x * scale

    frame = {"day": np.repeat([1, 1, 2], 12), "well": np.repeat(["A", "B", "A"], 12), "x": np.tile(X, 3)}
    frame |= {"y": np.tile(3 * X + NOISE, 3), "scale": np.repeat([1.0, -1, 3], 12)}
    data = rd.Data(frame, observe="y ~ normal(line, 0.1)")
    batch = rd.fit_each(
        rd.Problem(parameters={"a": "normal(0, 100)"}, model=line, data=data), ["day", "well"], workers=1
    )
    assert batch.counts["failed"] == 1 and "no such scale" in batch.summary().loc[("1", "B"), "message"]
    assert_exact(batch.summary().loc[("2", "A")], 3 * X + NOISE, 3 * X)
    assert batch[1, "A"].predict(x=1.0, scale=1.0)["curve_mean"][0] == pytest.approx(3, abs=0.02)


@pytest.mark.parametrize(
    ("column", "message"), [("wel", "Did you mean 'well'"), ("a", "column of labels"), ("well", "OVER")]
)
def test_what_no_sample_survives_is_one_error(capsys, column, message):
    write_plate({"A1": ["OVER", *X[1:]]})
    assert main(["fit", "p.toml", "--each", column]) == 2 and message in capsys.readouterr().err


def test_a_table_of_the_users_own_is_not_replaced():
    write_plate(lines(1))
    Path("fits.csv").write_text("mine\n")
    with pytest.raises(rd.ProblemError, match="not an earlier output"):
        rd.fit_each("p.toml", "well", out=".")


def test_a_killed_batch_resumes_to_the_same_table():
    write_plate(lines(20))
    command = [sys.executable, "-m", "retrodict", "fit", "p.toml", "--each", "well", "--no-report", "--workers", "1"]
    with subprocess.Popen([*command, "--out", "killed"]) as process:
        while len(done := list(Path().glob("killed/fits/*/.outcome.json"))) < 3 and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    stamps = [path.stat().st_mtime_ns for path in done]
    assert not Path("killed/fits.csv").exists()
    rd.fit_each("p.toml", "well", out="killed", report=False, workers=2)
    assert [path.stat().st_mtime_ns for path in done] == stamps
    with ThreadPoolExecutor(1) as executor:
        rd.fit_each("p.toml", "well", out="whole", report=False, executor=executor)
    assert table_in("killed") == table_in("whole")


def test_an_item_that_kills_its_process_costs_only_itself():
    found = dict(as_finished(lambda item: os._exit(1) if item == 2 else item, range(5), Context(workers=2)))
    assert found == {0: 0, 1: 1, 2: None, 3: 3, 4: 4}


def test_a_cluster_that_cannot_see_the_folder_sends_its_fits_back(capsys, monkeypatch):
    distributed, is_dir = pytest.importorskip("distributed"), Path.is_dir
    monkeypatch.setattr(Path, "is_dir", lambda path: not (path.is_absolute() and path.name == "fits") and is_dir(path))
    write_plate(wells := lines(3))
    options = {"n_workers": 1, "threads_per_worker": 2, "processes": False, "dashboard_address": None}
    with distributed.LocalCluster(protocol="tcp", host="127.0.0.1", **options) as cluster:
        words = ["--each", "well", "--json", "--no-report", "--scheduler", cluster.scheduler_address]
        assert main(["fit", "p.toml", *words]) == 0
    assert json.loads(capsys.readouterr().out)["counts"]["ok"] == 3
    assert_exact(table_in("p-by-well")["A3"], wells["A3"])
    assert rd.load("p-by-well/fits/A3").converged and not Path("p-by-well/fits/A3/.lock").exists()
