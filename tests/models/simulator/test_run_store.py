import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from simulator_kit import (
    X,
    Y,
    Z,
    assert_exact,
    calls,
    function_file,
    line_at,
    predict,
    problem,
    program_file,
    target_of,
    write,
)

import retrodict as rd
from retrodict.models.simulator.cache import store, validation
from retrodict.runtime.checkpoint import Checkpoint

MANY = np.random.default_rng(2).standard_normal((40, 2))


def counted(shape=lambda x: x):
    seen = []

    def line(x, a, b):
        seen.append(x.tolist())
        return a * shape(x) + b

    return line, seen


@pytest.mark.parametrize("make", [function_file, program_file])
def test_runs_are_served_until_the_model_changes(tmp_path, make):
    def run(extra="a *= 1", **settings):
        with target_of(problem(make(tmp_path, extra, **settings), tmp_path), tmp_path / "out") as target:
            before = len(calls(tmp_path))
            found = target.predict(Z[:2])
        return len(calls(tmp_path)) - before, found.tolist()

    line = line_at(Z[:2]).tolist()
    assert [run(), run(), run(version="2")] == [(2, line), (0, line), (2, line)]
    assert run("a *= 0") == (2, line_at(Z[:2], 0 * X).tolist())
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["runs.sqlite"]


@pytest.mark.parametrize("edited", ["helper.py", "shift.txt"])
def test_siblings_and_files_are_part_of_the_model(tmp_path, edited):
    write(
        tmp_path / "line.py",
        "import helper\ndef line(x, a, b): return a*x + b + helper.N + int(open('shift.txt').read())",
    )
    stated = problem({"function": "line.py:line", "files": ["shift.txt"]}, tmp_path)
    for shift in (0, 1):
        write(tmp_path / "helper.py", f"N = {shift * (edited == 'helper.py')}")
        write(tmp_path / "shift.txt", f"{shift * (edited == 'shift.txt')}")
        np.testing.assert_allclose(predict(stated, out=tmp_path), line_at(Z) + shift)


def test_constants_are_part_of_the_key(tmp_path):
    for shift in (0.5, 1.5):
        stated = problem(lambda x, a, b, c: a * x + b + c, define={"c": shift})
        np.testing.assert_allclose(predict(stated, out=tmp_path), line_at(Z) + shift)


NOTEBOOK = """
import functools, numpy as np
TABLE = np.arange(3) * {table}
class Medium:
    def __init__(self): self.depth = {attribute}
    @property
    def loss(self): return self.depth * {method}
medium, log, runs, unrelated = Medium(), [], {{"n": 0}}, {unrelated}
@functools.cache
def helper(): return {helper}
def make(shift):
    def function(x, a, b, gain={default}):
        log.append(x)
        runs["n"] += 1
        return gain * a * x + b + shift + TABLE.sum() + helper() + medium.loss + sum(k * {code} for k in range(2))
    return function
function = make({closure})
"""
PARTS = ["table", "attribute", "method", "helper", "default", "code", "closure"]


def notebook_function(**changes):
    scope = {"__name__": "__main__"}
    exec(NOTEBOOK.format(**dict.fromkeys([*PARTS, "unrelated"], 1) | changes), scope)  # noqa: S102
    return scope["function"]


@pytest.mark.parametrize("part", PARTS)
def test_a_change_in_anything_that_a_callable_reads_is_noticed(tmp_path, part):
    predict(problem(notebook_function()), out=tmp_path)
    changed = notebook_function(**{part: 2})
    expected = [changed(X, a, 2 * b) for a, b in Z]
    np.testing.assert_array_equal(predict(problem(changed), out=tmp_path), expected)


def test_a_callable_that_is_defined_again_keeps_its_runs(tmp_path):
    predict(problem(notebook_function()), MANY, tmp_path)
    with target_of(problem(notebook_function(unrelated=2)), tmp_path) as target:
        target.predict(MANY)
        assert target.fit.evaluator.num_reused == len(MANY)


def test_a_value_behind_a_method_called_append_is_noticed(tmp_path):
    class Stack:
        def __init__(self, *layers):
            self.layers = layers

        def append(self, layer):
            return Stack(*self.layers, layer)

    for base in (Stack(1.0), Stack(50.0)):
        found = predict(problem(lambda x, a, b, base=base: a * x + sum(base.append(b).layers)), out=tmp_path)
        np.testing.assert_allclose(found, line_at(Z) + base.layers[0])


def test_a_file_that_is_not_listed_is_noticed_by_the_next_fit_and_by_predictions(tmp_path):
    def line(x, a, b):
        return float((tmp_path / "gain.txt").read_text()) * (a * x + b)

    fits = []
    for gain in (1, 1, 2):
        write(tmp_path / "gain.txt", str(gain))
        fits.append(rd.fit(problem(line), engine="emulator", out=tmp_path / "out", report=False, workers=1))
        assert_exact(fits[-1], gain=gain)
    assert [bool(fit.info["reused_runs"]) for fit in fits] == [False, True, False]
    assert f"{fits[1].info['reused_runs']} stored runs were reused" in " ".join(repr(fits[1]).split())
    with pytest.raises(rd.ProblemError, match="not the one that was fitted"):
        fits[0].predict(x=[1.0])


def test_a_checkpoint_of_a_changed_model_is_dropped(tmp_path):
    gain, left = [1.0], [21]

    def line(x, a, b):
        left[0] -= 1
        if left[0] == 0:
            raise KeyboardInterrupt
        return gain[0] * (a * x + b)

    options = {"engine": "emulator", "out": tmp_path, "report": False, "workers": 1}
    with pytest.raises(KeyboardInterrupt):
        rd.fit(problem(line), **options)
    assert (tmp_path / "checkpoint.npz").exists()
    gain[0] = 2.0
    assert_exact(rd.fit(problem(line), **options), gain=2)


def test_a_model_that_changes_during_the_fit_is_not_converged():
    seen = []

    def line(x, a, b):
        seen.append(a)
        return a * x + b + 0.5 * (len(seen) > 3)

    posterior = rd.fit(problem(line), engine="smc", workers=1)
    assert not posterior.converged
    assert "changed during the fit" in posterior.findings[0].message


def test_stored_runs_outlast_an_outage_at_the_start(tmp_path):
    is_down = [False]

    def line(x, a, b):
        assert not is_down[0], "no licence"
        return a * x + b

    predict(problem(line), MANY, tmp_path)
    is_down[0] = True
    with pytest.raises(rd.ProblemError, match=r"once worked.*no licence"):
        predict(problem(line), MANY, tmp_path)
    is_down[0] = False
    with target_of(problem(line), tmp_path) as target:
        target.predict(MANY)
        assert target.fit.evaluator.num_reused == len(MANY)


@pytest.mark.parametrize(("gain", "num_reused"), [(1, 6), (2, 0)])
def test_a_store_of_format_1_serves_the_callable_that_filled_it(tmp_path, gain, num_reused):
    shutil.copy(Path(__file__).parent / "stored/format-1-callable.sqlite", tmp_path / "runs.sqlite")
    with target_of(problem(lambda x, a, b: gain * (a * x + b)), tmp_path) as target:
        assert len(target.runs.stored()[1]) == num_reused
        np.testing.assert_array_equal(target.predict(Z), gain * line_at(Z))


def test_other_priors_noise_and_readings_start_from_the_stored_runs(tmp_path):
    line, seen = counted()
    predict(problem(line), out=tmp_path)
    data = rd.Data({"x": X, "y": Y + 1}, observe="y ~ normal(u, s)")
    parameters = {"s": "halfnormal(1)", "b": "uniform(-9, 9)", "a": "normal(1, 5)"}
    with target_of(problem(line, parameters=parameters, data=data), tmp_path) as target:
        seen.clear()
        values, predictions = target.runs.stored()
    np.testing.assert_array_equal(values["a"], np.sort(Z[:, 0]))
    np.testing.assert_array_equal(predictions, line_at(Z[Z[:, 0].argsort()]))
    assert not seen


def test_a_restarted_fit_is_not_offered_its_own_runs(tmp_path):
    line, _ = counted()
    offered = []
    for key, z in [("first", Z), ("second", MANY), ("second", MANY), ("third", Z)]:
        with target_of(problem(line), tmp_path, checkpoint=Checkpoint(key=key)) as target:
            offered.append(len(target.runs.stored()[1]))
            target.predict(z)
    assert offered == [0, 6, 6, 46]


def test_a_fresh_fit_neither_uses_nor_deletes_runs(tmp_path):
    line, seen = counted()
    predict(problem(line), MANY, tmp_path)
    predict(problem(line), MANY[:5], tmp_path, fresh=True)
    assert len(seen) == 45
    with target_of(problem(line), tmp_path) as target:
        seen.clear()
        target.predict(MANY)
    assert not seen


def test_fewer_conditions_are_served_from_the_store(tmp_path):
    line, seen = counted()
    predict(problem(line), MANY, tmp_path)
    with target_of(problem(line, x=X[[4, 1]]), tmp_path) as target:
        assert len(target.runs.stored()[1]) == len(MANY)
        np.testing.assert_array_equal(target.predict(MANY), line_at(MANY, X[[4, 1]]))
    assert len(seen) == len(MANY) + validation.MIN_REPEATS


@pytest.mark.parametrize(("before", "after"), [(X, X[2:]), (X[:4], X)])
def test_conditions_that_affect_each_other_are_not_pieced_together(tmp_path, before, after):
    line, _ = counted(lambda x: x - x[0])
    predict(problem(line, x=before), MANY, tmp_path)
    np.testing.assert_array_equal(predict(problem(line, x=after), MANY, tmp_path), line_at(MANY, after - after[0]))


def test_quick_runs_do_not_fill_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_QUICK_BYTES", 200_000)
    z = np.random.default_rng(0).standard_normal((30_000, 2))
    np.testing.assert_array_equal(predict(problem(lambda x, a, b: a * x + b), z, tmp_path), line_at(z))
    assert (tmp_path / "runs.sqlite").stat().st_size < 400_000


def test_a_full_disk_is_a_clear_error_that_spoils_no_run(tmp_path):
    line, seen = counted()
    with target_of(problem(line), tmp_path) as target:
        target.predict(Z)
        target.fit.evaluator.store.execute("PRAGMA max_page_count = 1")
        with pytest.raises(OSError, match=r"disk is full.*Free some disk space"):
            target.predict(np.random.default_rng(0).standard_normal((3000, 2)))
    with target_of(problem(line), tmp_path) as target:
        seen.clear()
        np.testing.assert_array_equal(target.predict(Z), line_at(Z))
    assert not seen


def test_a_store_that_cannot_be_read_is_refused(tmp_path):
    line, _ = counted()
    predict(problem(line), out=tmp_path)
    with closing(sqlite3.connect(tmp_path / "runs.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(rd.ProblemError, match="format 99"):
        predict(problem(line), out=tmp_path)
    (tmp_path / "runs.sqlite").write_text("not a database" * 100)
    with pytest.raises(rd.ProblemError, match="damaged"):
        predict(problem(line), out=tmp_path)
