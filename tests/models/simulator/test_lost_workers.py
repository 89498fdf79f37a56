"""Workers, executors and schedulers that die give a failed run or one message."""

import json
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from simulator_kit import Z, assert_exact, calls, function_file, line_at, predict, problem, target_of, wait_until
from test_parallel_runs import problem_file, stall_after, stalled

import retrodict as rd

ONE_BAD = np.column_stack([np.where(np.arange(6) == 3, -1.0, 1 + Z[:, 0] ** 2), Z[:, 1]])


def assert_one_failed(stated, **options):
    with target_of(stated, **options) as target:
        found = target.predict(ONE_BAD)
        assert (
            "a = -1," in target.prepared.failures.example() and "its worker died" in target.prepared.failures.example()
        )
        assert target.context.tally["failed_runs"] == 1
    np.testing.assert_array_equal(found, np.where(ONE_BAD[:, :1] < 0, np.nan, line_at(ONE_BAD)))


def test_a_run_that_keeps_killing_its_worker_fails(tmp_path):
    assert_one_failed(problem(function_file(tmp_path, "if a < 0: os.kill(os.getppid(), 9); time.sleep(600)"), tmp_path))


def test_only_the_run_that_kills_dask_workers_fails(tmp_path):
    distributed = pytest.importorskip("distributed")
    import dask

    kill = "if a < 0: import psutil; psutil.Process().parents()[1].kill(); time.sleep(600)"
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1, "silence_logs": 50}
    # Dask then blames every task on the worker at its first death, not its fourth.
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        distributed.LocalCluster(n_workers=1, **settings) as cluster,
    ):
        assert_one_failed(problem(function_file(tmp_path, kill), tmp_path), scheduler=cluster.scheduler_address)


def test_a_killed_scheduler_gives_one_message_and_the_fit_resumes(tmp_path):
    pytest.importorskip("distributed")
    command = problem_file(tmp_path, function_file(tmp_path, stall_after(tmp_path, 5)), "emulator")
    (tmp_path / "stall").touch()
    record, quiet = tmp_path / "scheduler.json", {"stderr": subprocess.DEVNULL, "cwd": tmp_path.parent}
    shared = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", record]
    started = [
        subprocess.Popen([sys.executable, "-m", f"distributed.cli.dask_{role}", *shared, *more], **quiet)
        for role, more in [("scheduler", ["--port", "0"]), ("worker", ["--nthreads", "1", "--no-nanny"])]
    ]
    try:
        wait_until(lambda: record.exists() and record.read_text().endswith("}"))
        command += ["--out", tmp_path / "out", "--scheduler", json.loads(record.read_text())["address"]]
        started.append(fit := subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        wait_until(lambda: stalled(tmp_path) and len(calls(tmp_path)) == 5)
        started[0].kill()
        said = [line for line in fit.communicate(timeout=120)[1].splitlines() if not line.startswith(("Wait", "Run"))]
    finally:
        for process in started:
            process.kill()
            process.wait()
    assert fit.returncode == 1
    assert len(said) == 1 and "was lost" in said[0] and "resumes" in said[0], said
    (tmp_path / "stall").unlink()
    assert_exact(rd.fit(tmp_path / "line.toml", out=tmp_path / "out", report=False, workers=1))
    assert json.loads((tmp_path / "out/summary.json").read_text())["reused_runs"] > 0


def test_a_broken_executor_gives_one_message():
    stated = problem(lambda x, a, b: a * x + b)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os._exit, (1,)) as broken:
        with pytest.raises(OSError, match=r"workers failed \(BrokenProcessPool.*resumes"):
            predict(stated, executor=broken)
        with pytest.raises(OSError, match="workers failed"):
            rd.calibrate(stated, executor=broken)
    (closed := ThreadPoolExecutor(1)).shutdown()
    with pytest.raises(OSError, match="after shutdown"):
        predict(stated, executor=closed)
