"""The user's files are kept, any name can be saved, and one fit at a time has the folder."""

import errno
import fcntl
import os
import sqlite3
import subprocess
import sys
import warnings
from contextlib import closing

import numpy as np
import pytest

import retrodict as rd
from retrodict.cli.main import main
from retrodict.results.claim import claimed
from retrodict.studies import calibration, sweeps

MINE = {
    "report.html": b"<!doctype html>\n<p>Minutes of the meeting",
    "summary.json": b'{"format_version": 1, "versions": {"other": "2"}}',
    "posterior.nc": b"\x89HDF\r\n\x1a\n of another sampler",
    "checkpoint.npz": b"PK\x03\x04 weights of a network, trained all week",
    "next_runs.csv": b"monday,5 km\n",
    "runs.sqlite": b"notes",
    ".lock": b"pinned versions",
}


def never(*arguments, **options):
    raise AssertionError("work was begun")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["report.html", "summary.json", "posterior.nc"])
def test_a_fit_is_refused_before_any_work(tmp_path, straight, monkeypatch, name):
    (tmp_path / name).write_bytes(MINE[name])
    monkeypatch.setattr("retrodict.posterior.run_fit", never)
    with pytest.raises(rd.ProblemError, match=f"{name} exists.*Move it"):
        rd.fit(straight.problem(), out=tmp_path)
    assert contents(tmp_path) == {name: MINE[name]}


def test_files_whose_names_are_not_needed_are_left_alone(tmp_path, straight, monkeypatch):
    monkeypatch.setattr("retrodict.runtime.checkpoint.SECONDS_BETWEEN_WRITES", 0)
    mine = {name: MINE[name] for name in MINE if name not in ("summary.json", "posterior.nc")}
    for name, content in mine.items():
        (tmp_path / name).write_bytes(content)
    posterior = rd.fit(straight.problem(), out=tmp_path, report=False)
    posterior.save(tmp_path)
    with pytest.raises(rd.ProblemError, match="exists"):
        posterior.report(tmp_path / "report.html")
    assert contents(tmp_path).items() >= mine.items()
    assert len(contents(tmp_path)) == len(MINE)


def test_our_own_files_are_replaced(tmp_path, straight_fit):
    for _ in range(2):
        straight_fit.report(tmp_path / "report.html")
    for _ in range(2):
        straight_fit.save(tmp_path)
    assert not (tmp_path / "report.html").exists()


@pytest.mark.parametrize("version", [0, 1])
def test_another_programs_database_is_not_touched(tmp_path, straight, version):
    with closing(sqlite3.connect(tmp_path / "runs.sqlite")) as database:
        database.executescript(f"CREATE TABLE runs (km); PRAGMA user_version = {version}")
    before = (tmp_path / "runs.sqlite").read_bytes()
    data = rd.Data({"x": straight.x, "y": straight.y}, observe="y ~ normal(model, 0.3)")
    with pytest.raises(rd.ProblemError, match="not a run store"):
        rd.fit(straight.problem().replace(data=data, model=lambda x, a, b: a + b * x), out=tmp_path)
    assert (tmp_path / "runs.sqlite").read_bytes() == before


@pytest.mark.parametrize("suffix", ["csv", "png"])
@pytest.mark.parametrize("words", [["calibrate"], ["sweep", "noise", "0.1"]])
def test_a_study_is_refused_before_any_work(tmp_path, straight, monkeypatch, words, suffix):
    monkeypatch.setattr(calibration, "calibrate", never)
    monkeypatch.setattr(sweeps, "sweep", never)
    (mine := tmp_path / f"{'sweep' if words[1:] else 'calibration'}.{suffix}").write_text("volts,reading\n")
    for out in (tmp_path, mine):
        assert main([words[0], str(straight.write(tmp_path)), *words[1:], "--out", str(out)]) == 2
    assert mine.read_text() == "volts,reading\n"


def test_a_study_replaces_its_own_output(tmp_path, straight):
    words = ["sweep", str(straight.write(tmp_path)), "where", "x > 0", "x > 1", "--out", str(tmp_path)]
    assert main(words) == main(words) == 0


def opened(posterior, folder):
    posterior.save(folder)
    assert rd.load(folder).draws().equals(posterior.draws())
    with warnings.catch_warnings(action="ignore"):
        import arviz
    return arviz.from_netcdf(folder / "posterior.nc")


@pytest.mark.parametrize(
    ("grouped", "single"),
    [(["chain", "draw"], []), (["a"], ["a_group"]), (["a", "a_group"], []), ([], ["chain", "chain_", "chain__"])],
)
def test_any_parameter_names_are_saved(tmp_path, grouped, single):
    parameters = {name: {"prior": "normal(0, 1)", "per": "who"} for name in grouped}
    parameters |= dict.fromkeys(single, "normal(0, 1)")
    data = rd.Data({"y": [1, 2], "who": ["p/q", "r]"]}, observe=f"y ~ normal({' + '.join(parameters)}, 1)")
    posterior = rd.fit(rd.Problem(parameters=parameters, data=data), ess=100)
    stored = opened(posterior, tmp_path).posterior
    assert len(stored.data_vars) == len(parameters)
    for name in parameters:
        assert any(np.isin(each, posterior[name]).all() for each in stored.data_vars.values())
    for name in set(parameters) - {"chain", "draw"}:
        assert np.isin(stored[name], posterior[name]).all()


@pytest.mark.parametrize(
    "names", [["y", "y_reading"], ["y_reading", "y"], ["y", "y_2", "y"], [".", "a/b", "a per b"], ["chain", "draw"]]
)
def test_any_observed_names_are_saved(tmp_path, names):
    blocks = [rd.Data({name: [i] * (i + 1)}, observe=f"{name} ~ normal(m, 1)") for i, name in enumerate(names)]
    posterior = rd.fit(rd.Problem(parameters={"m": "normal(0, 1)"}, data=blocks), ess=100)
    stored = opened(posterior, tmp_path).observed_data
    assert sorted(each.size for each in stored.data_vars.values()) == list(range(1, len(names) + 1))


@pytest.fixture
def no_locks(monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)


def test_without_locks_the_folder_is_held_until_its_fit_dies(tmp_path, no_locks):
    script = "import sys, pathlib; sys.modules['fcntl'] = None; from retrodict.results.claim import claimed\n"
    script += "with claimed(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    words = [sys.executable, "-c", script, tmp_path]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as fit:
        fit.stdout.readline()
        with pytest.raises(rd.ProblemError, match="Another fit"), claimed(tmp_path):
            pass
        fit.kill()
    with claimed(tmp_path):
        pass
    assert os.listdir(tmp_path) == [".lock"]


def test_a_lease_from_another_machine_holds_until_it_is_stale(tmp_path, no_locks):
    (lease := tmp_path / f".lease-{'0' * 8}-1-{'0' * 32}").touch()
    with pytest.raises(rd.ProblemError, match="another machine"), claimed(tmp_path):
        pass
    os.utime(lease, (0, 0))
    with claimed(tmp_path):
        assert not lease.exists()
