import io
import sys
from types import SimpleNamespace

import pytest

import retrodict as rd
from retrodict.cli.progress import ProgressDisplay
from retrodict.report import progress
from retrodict.runtime import forecast
from retrodict.runtime.forecast import Forecast, TimeLeft


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    for module in (forecast, progress):
        monkeypatch.setattr(module, "time", clock)
    return clock


def test_the_time_left_follows_the_recent_rate_and_is_unknown_without_one(clock):
    reports = []
    expected = Forecast(reports.append)
    expected.expect(0, 1000)
    assert reports == [None]
    for clock.now in range(1, 41):
        expected.reach(10 * clock.now)
    assert reports[-1] == (60, "about")
    for clock.now in range(41, 81):
        expected.reach(400 + 2 * (clock.now - 40))
    assert reports[-1] == (260, "about")
    expected.reach(1001)
    assert reports[-1] is None
    expected.expect(5, 100, unit="transitions")
    assert reports[-1] is None


def test_a_line_in_a_log_has_the_time_left_until_that_runs_out(clock, capsys):
    display = ProgressDisplay(is_whole_fit=True)
    display.time_left(TimeLeft(191, "at least"))
    for clock.now in (5, 11, 12, 200):
        display("Sampling", 3, 10)
    assert capsys.readouterr().err.splitlines() == ["Sampling: 3 of 10, at least 3 min left", "Sampling: 3 of 10"]


def test_one_bar_spans_the_tasks_and_never_moves_back(clock, monkeypatch):
    terminal = io.StringIO()
    monkeypatch.setattr(terminal, "isatty", lambda: True)
    monkeypatch.setattr(sys, "stderr", terminal)
    display, shown = ProgressDisplay(is_whole_fit=True), []
    for clock.now, task, seconds in [(10, "Warming up", 30), (30, "Sampling", 10), (40, "Tempering", 80)]:
        display.time_left(TimeLeft(seconds, "about"))
        display(task, 0, None)
        shown.append(terminal.getvalue().rpartition("\r")[2])
        assert f"about {seconds} s left  {task}" in shown[-1]
    display.close()
    assert [line.count("#") for line in shown] == [4, 14, 14]


@pytest.mark.parametrize("engine", ["grid", "smc", "nuts", "emulator"])
def test_every_engine_forecasts_and_no_number_changes(straight, engine, clock):
    reports = []

    def time_left(left):
        reports.append(left)
        clock.now += 1

    watched = rd.fit(straight.problem(), engine=engine, time_left=time_left)
    assert any(reports) or engine == "grid"  # A line needs no runs once its cells are made.
    assert reports[-1] is None
    assert watched.draws().equals(rd.fit(straight.problem(), engine=engine).draws())
