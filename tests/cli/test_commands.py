import csv
import io
import json
import subprocess
import sys
from dataclasses import replace

import pytest

import retrodict as rd
from retrodict.cli.main import main
from retrodict.posterior import Posterior
from retrodict.results.claim import claimed


@pytest.fixture
def here(tmp_path, straight, monkeypatch):
    monkeypatch.chdir(tmp_path)
    straight.write(tmp_path)
    return tmp_path


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_fit_writes_its_files_and_json_is_all_that_it_prints(here, command, straight):
    run = command("fit", "line.toml", "--json")
    assert run.returncode == 0
    assert json.loads(run.stdout) == json.loads((here / "line-fit" / "summary.json").read_text())
    assert json.loads(run.stdout)["parameters"]["b"]["mean"] == pytest.approx(straight.exact()[0][1], abs=0.01)
    assert {path.name for path in here.glob("line-fit/[!.]*")} == {"summary.json", "posterior.nc", "report.html"}


def test_bad_input_is_one_line_and_exit_2(here, command):
    (here / "line.toml").write_text((here / "line.toml").read_text().replace("b*x", "bb*x"))
    run = command("fit", "line.toml")
    assert (run.returncode, run.stdout, len(run.stderr.splitlines())) == (2, "", 1)
    assert "Did you mean 'b'" in run.stderr
    assert not (here / "line-fit").exists()


def test_a_refusal_during_the_fit_leaves_no_folder(here):
    (here / "line.toml").write_text((here / "line.toml").read_text().replace("b*x", "b*sqrt(-1 - x - a^2)"))
    assert main(["fit", "line.toml"]) == 2
    assert not (here / "line-fit").exists()


def test_a_fit_that_cannot_converge_exits_3_with_advice(here, capsys):
    (here / "line.toml").write_text((here / "line.toml").read_text() + "[engine]\nmax_runs = 300\n")
    assert main(["fit", "line.toml", "--no-report"]) == 3
    printed = capsys.readouterr().out
    assert "NOT CONVERGED" in printed
    assert "max_runs" in printed


@pytest.mark.parametrize(
    "arguments",
    [["--help"], ["fit", "line.toml", "--engine", "grid", "--no-report"], ["fit", "line.toml", "--no-report"]],
)
def test_light_commands_import_nothing_heavy(here, arguments):
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "retrodict", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert run.returncode == 0
    assert "retrodict.cli.arguments" in imported
    assert not imported & {"jax", "pandas", "matplotlib", "scipy.stats", *["numpy"] * (arguments == ["--help"])}


def test_importing_and_fitting_change_no_global_setting(here):
    script = """
import jax, matplotlib, os, pkgutil, importlib
before = dict(jax.config.values), dict(matplotlib.rcParams), dict(os.environ)
import retrodict
for module in pkgutil.walk_packages(retrodict.__path__, "retrodict."):
    importlib.import_module(module.name)
assert retrodict.fit("line.toml", engine="nuts", ess=400, out="out").converged
assert before == (dict(jax.config.values), dict(matplotlib.rcParams), dict(os.environ))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_commands_that_follow_a_fit(here, capsys, straight):
    def run(*words):
        assert main(list(words)) == 0
        return capsys.readouterr().out

    assert "12 rows of line.csv" in run("check", "line.toml")
    run("fit", "line.toml", "--no-report")
    (here / "at.csv").write_text("x\n1\n10\n")
    assert float(rows_of(run("predict", "line-fit", "at.csv"))[0]["curve_mean"]) == pytest.approx(
        straight.exact()[0].sum(), abs=0.01
    )
    assert [row["x"] for row in rows_of(run("predict", "line-fit", "at.csv"))] == ["1", "10"]
    assert run("suggest", "line-fit", "at.csv", "--on", "b").splitlines()[1].startswith("10 ")
    run("simulate", "line.toml", "--set", "a=0.5", "--set", "b=1.2", "--out", "more.csv")
    assert json.loads(run("update", "line-fit", "more.csv", "--json", "--no-report"))["num_readings"] == 24
    run("fit", "line.toml", "--no-report", "--engine", "grid", "--out", "other")
    assert "other" in run("compare", "line-fit", "other")
    assert main(["compare", "line-fit", "line-fit+more"]) == 2
    run("report", "other")
    run("sweep", "line.toml", "noise", "0.1", "0.2", "--ess", "200")
    assert len(rows_of((here / "line-sweep" / "sweep.csv").read_text())) == 4
    assert "Passed" in run("calibrate", "line.toml", "--fits", "20", "--workers", "1")
    assert all(
        (here / name).stat().st_size > 5000
        for name in ("other/report.html", "line-sweep/sweep.png", "line-calibration/calibration.png")
    )


def test_no_command_overwrites_the_users_files(here, capsys):
    before = (here / "line.csv").read_text()
    assert main(["simulate", "line.toml", "--out", "line.csv"]) == 2
    rd.fit("line.toml", out="fit", report=False)
    assert (
        main(["predict", "fit", "line.csv", "--out", "line.csv"]) == main(["report", "fit", "--out", "line.csv"]) == 2
    )
    (here / "ball.toml").write_text("mine")
    assert main(["example", "ball"]) == 2
    assert ((here / "line.csv").read_text(), (here / "ball.toml").read_text()) == (before, "mine")


def test_two_fits_in_one_folder_are_refused(here, command):
    with claimed(here / "line-fit"):
        run = command("fit", "line.toml")
    assert run.returncode == 2
    assert "Another fit is using" in run.stderr


def test_a_write_that_fails_leaves_the_earlier_result_whole(here):
    limited = "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)); "
    words = [sys.executable, "-B", "-c", limited + "runpy.run_module('retrodict', run_name='__main__')"]
    rd.fit("line.toml", out="line-fit", report=False)
    before = {path.name: path.read_bytes() for path in (here / "line-fit").iterdir()}
    run = subprocess.run([*words, "fit", "line.toml", "--seed", "1"], capture_output=True, text=True)
    assert (run.returncode, len(run.stderr.splitlines())) == (1, 1)
    assert {path.name: path.read_bytes() for path in (here / "line-fit").iterdir()} == before


def test_a_full_disk_is_a_clear_error(here, capsys):
    (here / "line-fit").mkdir()
    (here / "line-fit" / ".posterior.nc.part").symlink_to("/dev/full")
    assert main(["fit", "line.toml"]) == 1
    assert "The disk is full" in capsys.readouterr().err


def test_results_typed_into_next_runs_are_never_lost(straight_fit, tmp_path):
    Posterior(replace(straight_fit.result, next_runs={"a": [1], "y": [None]})).save(tmp_path)
    (tmp_path / "next_runs.csv").write_text("a,y\n1,42\n")
    straight_fit.save(tmp_path)
    assert (tmp_path / "next_runs.edited-1.csv").read_text() == "a,y\n1,42\n"
    assert not (tmp_path / "next_runs.csv").exists()
