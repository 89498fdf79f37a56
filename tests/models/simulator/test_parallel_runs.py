import json
import multiprocessing
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psutil
import pytest
from simulator_kit import (
    X,
    Y,
    Z,
    alive,
    assert_exact,
    calls,
    function_file,
    line_at,
    predict,
    problem,
    program_file,
    target_of,
    wait_until,
    write,
)

import retrodict as rd
from retrodict.cli.main import main
from retrodict.models.simulator.cache import validation
from retrodict.models.simulator.workers import cluster as dask_cluster


def test_runs_are_made_side_by_side(tmp_path):
    (room := tmp_path / "room").mkdir()
    meet = f"open(f'{room}/{{a}}', 'w')\nwhile len(os.listdir('{room}')) < 3: time.sleep(0.02)"
    stated = problem(program_file(tmp_path, meet, timeout=60), tmp_path)
    np.testing.assert_array_equal(predict(stated, Z[:3], workers=3), line_at(Z[:3]))


def test_runs_that_write_the_same_deck_take_turns_and_the_wait_is_not_timed(tmp_path):
    def through_a_deck(x, a, b):
        (tmp_path / "deck.json").write_text(json.dumps([a, b]))
        time.sleep(0.7)
        a, b = json.loads((tmp_path / "deck.json").read_text())
        return a * x + b

    z = np.random.default_rng(0).standard_normal((5, 2))
    stated = problem({"function": through_a_deck, "timeout": 2})
    np.testing.assert_array_equal(predict(stated, z, workers=5), line_at(z))


def test_runs_that_write_their_own_files_do_not_wait(tmp_path):
    def meeting(x, a, b):
        time.sleep(0.01)  # Quicker runs would go to one worker in a chunk.
        with open(os.devnull, "w"), open(tmp_path / str(a), "w"):
            while 1 < len(os.listdir(tmp_path)) < 4:  # The first run is tracked, and so is alone.
                time.sleep(0.02)
        return a * x + b

    stated = problem({"function": meeting, "timeout": 60})
    np.testing.assert_array_equal(predict(stated, Z[:4], workers=3), line_at(Z[:4]))


def test_workers_change_no_number(tmp_path):
    stated = problem(function_file(tmp_path), tmp_path)
    draws = [rd.fit(stated, engine="grid", workers=workers)["a"] for workers in (1, 3)]
    np.testing.assert_array_equal(*draws)
    np.testing.assert_array_equal(draws[0], rd.fit(problem(lambda x, a, b: a * x + b), engine="grid")["a"])


@pytest.mark.parametrize(
    "make", [lambda: ThreadPoolExecutor(2), lambda: ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))]
)
def test_any_executor_runs_a_closure_and_survives_its_crash(make):
    limit = 0.0
    with make() as executor:
        found = predict(problem(lambda x, a, b: a * x + b if a > limit else os._exit(1)), executor=executor)
    np.testing.assert_array_equal(found, np.where(Z[:, :1] > limit, line_at(Z), np.nan))


def test_a_callable_that_cannot_travel_stays_here():
    lock = threading.Lock()

    def line(x, a, b):
        with lock:
            threading.Event().wait(0.1)
            return a * x + b

    np.testing.assert_array_equal(predict(problem(line), workers=2), line_at(Z))
    with pytest.raises(rd.ProblemError, match="cannot be sent"):
        predict(problem({"function": line, "timeout": 5}))


def test_a_script_needs_no_main_guard(tmp_path):
    write(
        tmp_path / "script.py",
        """
        import os, time
        import numpy as np
        from simulator_kit import predict, problem
        print("started")
        def where(x, a, b):
            time.sleep(0.1)
            return np.full(len(x), os.getpid())
        print(len(np.unique(predict(problem(where), workers=2))) > 1)
        """,
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, tmp_path / "script.py"], env=environment, text=True)
    assert printed.split() == ["started", "True"]


def problem_file(folder, model, engine):
    np.savetxt(folder / "data.csv", np.column_stack([X, Y]), delimiter=",", header="x,y")
    settings = "".join(f"{key} = {json.dumps(value)}\n" for key, value in (model | {"outputs": "u"}).items())
    write(
        folder / "line.toml",
        f'[parameters]\na = "normal(0, 1)"\nb = "normal(0, 2)"\n[model]\n{settings}[engine]\nname = "{engine}"\n'
        '[[data]]\nfile = "data.csv"\nobserve = "y ~ normal(u, 0.2)"',
    )
    return [sys.executable, "-m", "retrodict", "fit", str(folder / "line.toml"), "--no-report", "--workers", "2"]


def test_check_shows_why_a_run_failed(tmp_path, capsys):
    problem_file(tmp_path, function_file(tmp_path, "if a > 0: raise ValueError('too stiff')"), "auto")
    main(["check", str(tmp_path / "line.toml")])
    assert "ValueError: too stiff" in capsys.readouterr().out


def stall_after(folder, count):
    """While the file `stall` exists, every run past the first `count` records its process and waits."""
    log, stall = str(folder / "calls.log"), str(folder / "stall")
    return (
        f"if os.path.exists({stall!r}) and os.path.exists({log!r}) and len(open({log!r}).readlines()) >= {count}: "
        f"print(os.getpid(), file=open({stall!r}, 'a'), flush=True); time.sleep(600)"
    )


def stalled(folder):
    return (folder / "stall").read_text().split()


@pytest.mark.parametrize(
    ("stop", "make", "pause", "engine", "count"),
    [
        (signal.SIGKILL, function_file, 0.05, "auto", 13),
        pytest.param(signal.SIGKILL, function_file, 0.002, "smc", 1500, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, program_file, 0, "grid", 150, marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, program_file, 0, "emulator", 3, marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, program_file, 0, "emulator", 3, marks=pytest.mark.slow),
    ],
)
def test_a_stopped_fit_leaves_no_process_and_repeats_only_a_few_runs(tmp_path, stop, make, pause, engine, count):
    model = make(tmp_path, f"{stall_after(tmp_path, count)}\ntime.sleep({pause})")
    command = problem_file(tmp_path, model, engine)
    whole = rd.fit(tmp_path / "line.toml", out=tmp_path / "whole", report=False)
    every_run = sorted(calls(tmp_path))
    (tmp_path / "calls.log").unlink()
    (tmp_path / "stall").touch()
    with subprocess.Popen([*command, "--out", tmp_path / "out"], start_new_session=True) as fit:
        try:
            wait_until(lambda: len(stalled(tmp_path)) == 2)
            family = psutil.Process(fit.pid).children(recursive=True)
        finally:
            os.killpg(fit.pid, stop)
    wait_until(lambda: not any(alive(process.pid) for process in family))
    (tmp_path / "stall").unlink()
    resumed = rd.fit(tmp_path / "line.toml", out=tmp_path / "out", report=False)
    assert set(calls(tmp_path)) == set(every_run)
    assert len(calls(tmp_path)) - len(every_run) <= (
        validation.MIN_REPEATS if pause >= 0.05 else validation.MAX_REPEATS
    )
    assert (resumed.info["model_runs"], resumed.info["failed_runs"]) == (whole.info["model_runs"], 0)
    np.testing.assert_array_equal(resumed["a"], whole["a"])


@pytest.fixture
def cluster():
    distributed = pytest.importorskip("distributed")
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1, "silence_logs": 50}
    with distributed.LocalCluster(n_workers=2, **settings) as started:
        yield started


def test_an_address_with_no_scheduler_is_refused(monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(dask_cluster, "CONNECT_SECONDS", 0.3)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(rd.ProblemError, match="No Dask scheduler answers"):
            predict(problem(lambda x, a, b: x), scheduler=f"tcp://127.0.0.1:{silent.getsockname()[1]}")


def num_stored(folder):
    with closing(sqlite3.connect(folder / "runs.sqlite")) as database:
        return database.execute("SELECT total(count) FROM runs").fetchone()[0]


def held_results(cluster):
    return sum(task.state == "memory" and "run_in_worker" in key for key, task in list(cluster.scheduler.tasks.items()))


def test_a_dask_worker_killed_mid_fit_loses_nothing(tmp_path, cluster):
    (tmp_path / "stall").touch()

    def kill_the_stalled_workers():
        wait_until(lambda: stalled(tmp_path))
        wait_until(lambda: num_stored(tmp_path) == len(calls(tmp_path)) and held_results(cluster) == 0)
        runner = psutil.Process(int(stalled(tmp_path)[0]))
        (tmp_path / "stall").unlink()
        victims = {nanny.pid for nanny in cluster.workers.values()} & {parent.pid for parent in runner.parents()}
        os.kill(victims.pop(), signal.SIGKILL)

    stall = f"if a == {Z[3, 0].item()!r}: exec({stall_after(tmp_path, 0)!r})"
    stated = problem(function_file(tmp_path, stall), tmp_path)
    (tmp_path / "calls.log").touch()
    with ThreadPoolExecutor(1) as thread:
        killing = thread.submit(kill_the_stalled_workers)
        np.testing.assert_array_equal(predict(stated, out=tmp_path, scheduler=cluster.scheduler_address), line_at(Z))
        killing.result()
    assert len(calls(tmp_path)) == len(Z)
    assert_exact(rd.fit(stated, engine="grid", scheduler=cluster.scheduler_address))


@pytest.mark.parametrize("make", [function_file, program_file])
def test_workers_need_none_of_the_users_files(tmp_path, make):
    with ThreadPoolExecutor(1) as executor, target_of(problem(make(tmp_path), tmp_path), executor=executor) as target:
        (tmp_path / "line.py").unlink()
        np.testing.assert_array_equal(target.predict(Z[:2]), line_at(Z[:2]))
