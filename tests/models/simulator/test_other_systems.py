"""Network file systems, mocked beneath SQLite and HDF5, and a Python that lacks what Windows lacks."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from simulator_kit import assert_exact, calls, function_file, problem, program_file, write
from test_parallel_runs import problem_file

import retrodict as rd
from retrodict.models.simulator.cache import validation

MOST_REPEATED = validation.MAX_REPEATS + 2

SHIM = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#ifdef LOCK_ERROR
int flock(int file, int how) { errno = LOCK_ERROR; return -1; }
#define FCNTL(name) int name##_(int file, int what, void *with) { \
    if (what == F_SETLK || what == F_SETLKW || what == F_GETLK) { errno = LOCK_ERROR; return -1; } \
    return ((int (*)(int, int, ...))dlsym(RTLD_NEXT, #name))(file, what, with); } \
    __asm__(".globl " #name "; .type " #name ", %function; .set " #name ", " #name "_");
FCNTL(fcntl) FCNTL(fcntl64)
#else
#define MMAP(name) void *name(void *at, size_t size, int access, int flags, int file, off_t from) { \
    if (file >= 0 && flags & MAP_SHARED && access & PROT_WRITE) { errno = ENODEV; return MAP_FAILED; } \
    return ((__typeof__(&name))dlsym(RTLD_NEXT, #name))(at, size, access, flags, file, from); }
MMAP(mmap) MMAP(mmap64)
#endif
"""
WINDOWS = """
import os, signal, sys
sys.modules["fcntl"] = None
for name in "fork killpg setpgid setsid getuid pread sched_getaffinity O_NOFOLLOW".split():
    delattr(os, name)
del signal.SIGKILL, signal.SIGHUP
"""


def run(words, **environment):
    return subprocess.run(words, env=os.environ | environment, capture_output=True, text=True, timeout=300)


def as_if_killed(out, copy):
    """A store whose runs are all still in its write-ahead log."""
    copy.mkdir()
    with closing(sqlite3.connect(out / "runs.sqlite")) as whole, closing(sqlite3.connect(out / "live")) as live:
        live.executescript("PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 0; PRAGMA user_version = 1")
        live.executescript("\n".join(whole.iterdump()))
        for suffix in ("", "-wal", "-shm"):
            shutil.copyfile(out / f"live{suffix}", copy / f"runs.sqlite{suffix}")


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="the mock is a preloaded library")
@pytest.mark.parametrize("flag", ["-DNO_MAPS", "-DLOCK_ERROR=ENOLCK", "-DLOCK_ERROR=ENOSYS"])
def test_a_file_system_without_maps_or_locks(tmp_path, flag):
    write(tmp_path / "shim.c", SHIM)
    subprocess.run(["cc", "-shared", "-fPIC", flag, "shim.c", "-o", "shim.so", "-ldl"], cwd=tmp_path, check=True)
    mocked = {"LD_PRELOAD": str(tmp_path / "shim.so")}
    command = problem_file(tmp_path, function_file(tmp_path), "grid")
    first = run([*command, "--out", tmp_path / "out"], **mocked)
    assert (first.returncode, first.stderr) == (0, "")
    with closing(sqlite3.connect(tmp_path / "out" / "runs.sqlite")) as database:
        assert database.execute("PRAGMA journal_mode").fetchone() != ("wal",)
    made = len(calls(tmp_path))
    as_if_killed(tmp_path / "out", tmp_path / "killed")
    script = "import sys, retrodict as rd; rd.fit(sys.argv[1], out=sys.argv[2], report=False); rd.load(sys.argv[2])"
    second = run([sys.executable, "-c", script, tmp_path / "line.toml", tmp_path / "killed"], **mocked)
    assert (second.returncode, second.stderr) == (0, "")
    assert len(calls(tmp_path)) - made <= MOST_REPEATED
    assert_exact(rd.load(tmp_path / "killed"))


def test_an_update_takes_the_runs_that_a_killed_fit_left_in_the_log(tmp_path):
    stated = problem(function_file(tmp_path), tmp_path)
    rd.fit(stated, engine="grid", out=tmp_path / "out", report=False, workers=1).save(tmp_path / "saved")
    as_if_killed(tmp_path / "out", tmp_path / "killed")
    shutil.copy(tmp_path / "out" / "posterior.nc", tmp_path / "killed")
    made = list(calls(tmp_path))
    rd.load(tmp_path / "killed", stated).update({"x": [1.0], "y": [1.5]}, out=tmp_path / "new", report=False, workers=1)
    assert len(set(calls(tmp_path))) + 2 * MOST_REPEATED >= len(calls(tmp_path)) >= len(made) > 20 * MOST_REPEATED


@pytest.fixture
def windows(tmp_path):
    write(tmp_path / "site" / "sitecustomize.py", WINDOWS)
    return {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *sys.path])}


@pytest.mark.parametrize("make", [function_file, program_file])
def test_without_fork_a_model_works_and_a_timeout_is_refused(tmp_path, windows, make):
    done = run([*problem_file(tmp_path, make(tmp_path, "print('noise')"), "emulator"), "--out", tmp_path], **windows)
    assert done.returncode == 0, done.stderr
    assert_exact(rd.load(tmp_path))
    refused = run([*problem_file(tmp_path, make(tmp_path, timeout=9), "auto"), "--out", tmp_path / "new"], **windows)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "timeout needs Linux" in refused.stderr


def test_without_fork_a_callable_and_a_formula_work(tmp_path, windows):
    script = """if True:
        import sys, time, numpy as np, retrodict as rd
        from simulator_kit import X, Y, assert_exact, line_at, predict, problem, PRIORS
        z = np.random.default_rng(0).standard_normal((150, 2))
        assert np.array_equal(predict(problem(lambda x, a, b: time.sleep(0.003) or a*x + b), z, workers=2), line_at(z))
        data = rd.Data({"x": X, "y": Y}, observe="y ~ normal(a*x + b, 0.2)")
        assert_exact(rd.fit(rd.Problem(parameters=PRIORS, data=data), out=sys.argv[1], report=False))
    """
    done = run([sys.executable, "-c", script, tmp_path / "out"], **windows)
    assert (done.returncode, done.stderr) == (0, "")
