"""Each engine is killed at several moments, and the same command must then give the uninterrupted result."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest

import retrodict as rd
from retrodict.runtime.checkpoint import Checkpoint

# The real command, but it writes a checkpoint at every step and sends itself a signal after a given step.
DOOMED = """
import os, signal, sys
from retrodict.cli.main import main
from retrodict.runtime.checkpoint import Checkpoint

step, number, record, steps = int(sys.argv[1]), int(sys.argv[2]), Checkpoint.record, []

def record_then_die(self, name, stage):
    record(self, name, stage)
    steps.extend([name] * bool(self.path))
    if len(steps) == step:
        if number == 9:
            self.write()
        os.kill(os.getpid(), number)

Checkpoint.record = record_then_die
sys.exit(main(sys.argv[3:]))
"""
PROBLEM = """
[parameters]
a = "uniform(0, 5)"
k = "loguniform(0.1, 10)"
[[data]]
file = "decay.csv"
observe = "y ~ normal(a*exp(-k*t), 0.05)"
"""


@pytest.fixture
def decay(tmp_path):
    t = np.linspace(0, 2, 9)
    np.savetxt(tmp_path / "decay.csv", np.c_[t, 2 * np.exp(-t)], delimiter=",", header="t,y", comments="")
    (tmp_path / "decay.toml").write_text(PROBLEM)
    return tmp_path / "decay.toml"


@pytest.fixture
def steps(monkeypatch):
    """The names of the steps that fits in this process compute."""
    names, record = [], Checkpoint.record

    def counted(self, name, stage):
        names.extend([name] * bool(self.path))
        record(self, name, stage)

    monkeypatch.setattr(Checkpoint, "record", counted)
    return names


def kill(problem, engine, step, number):
    words = [
        sys.executable,
        "-c",
        DOOMED,
        str(step),
        str(int(number)),
        "fit",
        problem.name,
        "--engine",
        engine,
        "--no-report",
    ]
    run = subprocess.run(words, cwd=problem.parent, capture_output=True, text=True, timeout=300)
    assert run.returncode == (-9 if number == signal.SIGKILL else 1), run.stderr
    assert "Traceback" not in run.stderr
    return problem.parent / "decay-fit"


def timeless(summary):
    return json.dumps({key: value for key, value in summary.items() if key != "seconds"})


@pytest.mark.parametrize("engine", ["grid", "smc", "nuts", pytest.param("hmc", marks=pytest.mark.slow), "emulator"])
def test_a_killed_fit_resumes_to_the_same_result(decay, steps, engine):
    whole = rd.fit(decay, engine=engine, out=decay.parent / "whole", report=False)
    total = len(steps)
    assert total >= 3
    for step, number in [(1, signal.SIGTERM), (total // 2 + 1, signal.SIGKILL), (total - 1, signal.SIGINT)]:
        out = kill(decay, engine, step, number)
        steps.clear()
        resumed = rd.fit(decay, engine=engine, out=out, report=False)
        assert len(steps) == total - step
        assert resumed.draws().equals(whole.draws())
        assert timeless(resumed.info) == timeless(whole.info)
        assert not (out / "checkpoint.npz").exists()


def test_a_killed_network_resumes_without_training_again(decay, steps):
    equations = '["d(u, t) = -k*u", "u = a at t = 0"]'
    model = f'[model]\ndomain = {{ t = [0, 2] }}\nstates = "u"\nmethod = "pinn"\nequations = {equations}\n'
    decay.write_text(PROBLEM.replace("a*exp(-k*t)", "u") + model)
    whole = rd.fit(decay, out=decay.parent / "whole", report=False)
    assert "network" in steps
    out = kill(decay, "auto", len(steps) - 1, signal.SIGKILL)
    steps.clear()
    resumed = rd.fit(decay, engine="auto", out=out, report=False)
    assert len(steps) == 1
    assert resumed.draws().equals(whole.draws())
    assert resumed.predict(t=[1]).equals(whole.predict(t=[1]))


@pytest.mark.parametrize("changed", ["decay.csv", "decay.toml", "decay-fit/checkpoint.npz"])
def test_a_changed_problem_or_damaged_checkpoint_starts_again(decay, changed):
    out = kill(decay, "smc", 2, signal.SIGKILL)
    path = decay.parent / changed
    path.write_bytes(
        path.read_bytes().replace(b"0.05)", b"0.2)").replace(b"2.0", b"2.3", 1) if "/" not in changed else b"PK"
    )
    assert timeless(rd.fit(decay, engine="smc", out=out, report=False).info) == timeless(
        rd.fit(decay, engine="smc").info
    )
