import threading

import numpy as np
import pytest

import retrodict as rd
from retrodict.cli.main import main
from retrodict.cli.progress import ProgressDisplay
from retrodict.runtime.best_point import BestPoint
from retrodict.runtime.context import Context
from retrodict.runtime.threads import has_abandoned_calls, interruptible_pool


def interrupted(problem, task, **options):
    def progress(current, done, total):
        if current.startswith(task):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        rd.fit(problem, progress=progress, **options)
    return caught.value


@pytest.mark.parametrize(
    ("engine", "task"),
    [("grid", "Drawing"), ("smc", "Sampling"), ("nuts", "Warming up"), ("emulator", "Summing up")],
)
def test_an_interrupt_carries_a_point_near_the_mode(straight, engine, task):
    interrupt, (mean, covariance) = interrupted(straight.problem(), task, engine=engine), straight.exact()
    offset = np.array([interrupt.best_so_far["a"], interrupt.best_so_far["b"]]) - mean
    assert offset @ np.linalg.solve(covariance, offset) < 1
    assert "not a posterior" in interrupt.__notes__[0]


def test_a_network_gives_its_estimate_in_the_users_units():
    t = np.linspace(0, 2, 9)
    problem = rd.Problem(
        parameters={"k": rd.Parameter("loguniform(0.1, 10)", unit="1/s")},
        model={"domain": {"t": [0, 2]}, "states": "u", "equations": ["d(u, t) = -k*u"], "method": "pinn"},
        data=rd.Data({"t": t, "y": np.exp(-2 * t)}, observe="y ~ normal(u, 0.001)"),
    )
    assert interrupted(problem, "Training").best_so_far == {}
    interrupt = interrupted(problem, "Sampling")
    assert interrupt.best_so_far == pytest.approx({"k": 2}, abs=0.005)
    assert interrupt.__notes__[0].endswith("1/s")


def test_a_resumed_fit_remembers_its_best_point(straight, tmp_path):
    first, again = (interrupted(straight.problem(), "Summing up", out=tmp_path / "fit") for _ in range(2))
    assert first.best_so_far == again.best_so_far != {}


def test_the_command_prints_the_estimate_but_no_json(straight, tmp_path, monkeypatch, capsys):
    def interrupt(self, task, done, total):
        if task == "Sampling":
            raise KeyboardInterrupt

    monkeypatch.setattr(ProgressDisplay, "__call__", interrupt)
    assert main(["fit", str(straight.write(tmp_path)), "--json", "--out", str(tmp_path / "fit")]) == 1
    out, err = capsys.readouterr()
    assert not out
    assert "UNFINISHED" in err
    assert [float(line.split()[1]) for line in err.splitlines()[-2:]] == pytest.approx(straight.exact()[0], abs=0.01)


def test_failed_and_unscored_points_never_displace_a_scored_one():
    best = BestPoint()
    best.offer_unscored(np.array([9.0]))
    best.offer(np.arange(4.0)[:, None], np.array([np.nan, -3, -1, -np.inf]))
    best.offer(np.array([[7.0]]), np.array([-2.0]))
    best.offer_unscored(np.array([9.0]))
    assert (best.z, best.log_density) == (2, -1)


def test_an_interrupt_sets_stop_and_does_not_wait_for_a_running_call():
    context, started, release = Context(), threading.Event(), threading.Event()
    with pytest.raises(KeyboardInterrupt), interruptible_pool(1, context.within("chains").stop) as pool:
        call = pool.submit(lambda: started.set() or release.wait(60))
        started.wait()
        raise KeyboardInterrupt
    assert (context.stop[0], call.done(), has_abandoned_calls()) == (1, False, True)
    release.set()
    pool.shutdown()
