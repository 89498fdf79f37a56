"""Nothing that a run starts outlives its timeout or the fit, however it hides."""

import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from simulator_kit import PYTHON, Z, alive, calls, line_at, predict, problem, program_file, target_of, wait_until, write

from retrodict.models.kinds import build_model
from retrodict.models.simulator.workers import local as workers
from retrodict.runtime import serialisation as plain

# One child in a group of its own, one in a session of its own, and one orphan that also has that.
HIDING = """
import os, sys, time
def settle():
    print(os.getpid(), file=open(sys.argv[1], "a"), flush=True)
    time.sleep(600)
if not os.fork():
    os.setpgid(0, 0); settle()
if not os.fork():
    os.setsid(); settle()
if not os.fork():
    os.setsid(); os._exit(0) if os.fork() else settle()
settle()
"""


def hiding(folder, prefix="", **settings):
    write(folder / "hide.py", HIDING)
    return problem({"command": f"{prefix} {PYTHON} hide.py {folder / 'pids'} {{a}} {{b}}", **settings}, folder)


def strays(folder):
    return [int(pid) for pid in (folder / "pids").read_text().split()] if (folder / "pids").exists() else []


@pytest.mark.parametrize("has_subreaper", [True, False])
def test_a_timeout_ends_them(tmp_path, monkeypatch, has_subreaper):
    if not has_subreaper:
        start = workers._START.replace("main()", "main.__globals__['become_subreaper'] = bool; main()")
        monkeypatch.setattr(workers, "_START", start)
    with target_of(hiding(tmp_path, "env -i" if has_subreaper else "", timeout=1.5)) as target:
        assert np.isnan(target.predict(Z[:1])).all()
        assert len(strays(tmp_path)) == 4
        assert not any(map(alive, strays(tmp_path)))


@pytest.mark.parametrize("victim", ["fit", "supervisor", "study"])
def test_they_end_with_whatever_is_killed(tmp_path, victim):
    work = "rd.calibrate(stated, workers=2)" if victim == "study" else "rd.fit(stated, workers=1)"
    script = f"import sys; sys.path[:] = {sys.path!r}; import pathlib, retrodict as rd, test_stray_processes as t; "
    script += f"stated = t.hiding(pathlib.Path({str(tmp_path)!r})); {work}"
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL) as fit:
        try:
            wait_until(lambda: len(strays(tmp_path)) >= 4)
            first, (supervisor, *_) = strays(tmp_path), psutil.Process(fit.pid).children()
            (supervisor if victim == "supervisor" else fit).send_signal(signal.SIGKILL)
            wait_until(lambda: not any(map(alive, first)))
        finally:
            fit.kill()
    wait_until(lambda: not any(map(alive, strays(tmp_path))))


@pytest.mark.parametrize("path", ["./run", "../model/run", "bin/../run"])
def test_a_program_given_by_its_path_starts_behind_a_launcher(tmp_path, path):
    (folder := tmp_path / "model" / "bin").mkdir(parents=True)
    model = program_file(folder := folder.parent)
    write(folder / "run", f'#!/bin/sh\nexec {PYTHON} line.py "$@"\n')
    (folder / "run").chmod(0o755)
    model["command"] = f"env {path} {{a}} {{b}} {{conditions}} {{output}}"
    np.testing.assert_array_equal(predict(problem(model, folder), Z[:1]), line_at(Z[:1]))
    assert len(calls(folder)) == 1


def test_runs_are_stored_under_the_bare_names_of_a_commands_files(tmp_path):
    write(tmp_path / "run", "")
    model = build_model(problem({"command": "./run {a} {b}"}, tmp_path))
    assert model.code.digest == plain.fingerprint([["run", "{a}", "{b}"], [], model.code.files.digests, {}, ""])
