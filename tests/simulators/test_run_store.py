import sqlite3
from contextlib import closing

import numpy as np
import pytest
from simulator_kit import X, Y, Z, calls, function_file, line_at, predict, problem, program_file, target_of, write

import retrodict as rd
from retrodict.core.checkpoint import Checkpoint
from retrodict.models.simulation import store
from retrodict.models.simulation.digest import Digest
from retrodict.models.simulation.loan import NUM_CHECKS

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
        before = len(calls(tmp_path))
        found = predict(problem(make(tmp_path, extra, **settings), tmp_path), Z[:2], tmp_path / "out")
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
    def function(x, gain={default}):
        log.append(x)
        runs["n"] += 1
        return gain * x + shift + TABLE.sum() + helper() + medium.loss + sum(k * {code} for k in range(2))
    return function
function = make({closure})
"""
PARTS = ["table", "attribute", "method", "helper", "default", "code", "closure"]


def notebook_function(**changes):
    scope = {"__name__": "__main__"}
    exec(NOTEBOOK.format(**dict.fromkeys([*PARTS, "unrelated"], 1) | changes), scope)  # noqa: S102
    return scope["function"]


@pytest.mark.parametrize("part", PARTS)
def test_all_that_a_callable_reads_is_part_of_the_key(part):
    assert Digest(notebook_function()).text != Digest(notebook_function(**{part: 2})).text


def test_using_a_callable_does_not_change_its_key():
    used = notebook_function(unrelated=2)
    used(1.0)
    assert Digest(used).text == Digest(notebook_function()).text


def test_other_priors_noise_and_readings_start_from_the_stored_runs(tmp_path):
    line, seen = counted()
    predict(problem(line), out=tmp_path)
    data = rd.Data({"x": X, "y": Y + 1}, observe="y ~ normal(u, s)")
    parameters = {"s": "halfnormal(1)", "b": "uniform(-9, 9)", "a": "normal(1, 5)"}
    with target_of(problem(line, parameters=parameters, data=data), tmp_path) as target:
        runs = target.stored_runs()
    np.testing.assert_array_equal(runs.values["a"], np.sort(Z[:, 0]))
    np.testing.assert_array_equal(runs.predictions, line_at(Z[Z[:, 0].argsort()]))
    assert len(seen) == len(Z)


def test_a_restarted_fit_is_not_offered_its_own_runs(tmp_path):
    line, _ = counted()
    offered = []
    for key, z in [("first", Z), ("second", MANY), ("second", MANY), ("third", Z)]:
        with target_of(problem(line), tmp_path, checkpoint=Checkpoint(key=key)) as target:
            offered.append(len(target.stored_runs().predictions))
            target.predict(z)
    assert offered == [0, 6, 6, 46]


def test_a_fresh_fit_neither_uses_nor_deletes_runs(tmp_path):
    line, seen = counted()
    predict(problem(line), MANY, tmp_path)
    predict(problem(line), MANY[:5], tmp_path, fresh=True)
    predict(problem(line), MANY, tmp_path)
    assert len(seen) == 45


def test_fewer_conditions_are_served_from_the_store(tmp_path):
    line, seen = counted()
    predict(problem(line), MANY, tmp_path)
    with target_of(problem(line, x=X[[4, 1]]), tmp_path) as target:
        assert len(target.stored_runs().predictions) == len(MANY)
        np.testing.assert_array_equal(target.predict(MANY), line_at(MANY, X[[4, 1]]))
    assert len(seen) == len(MANY) + NUM_CHECKS


def test_only_new_conditions_are_run(tmp_path):
    line, seen = counted()
    predict(problem(line, x=X[:4]), MANY, tmp_path)
    np.testing.assert_array_equal(predict(problem(line), MANY, tmp_path), line_at(MANY))
    assert seen[len(MANY) :] == [X.tolist()] * NUM_CHECKS + [X[4:].tolist()] * len(MANY)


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
        target.bench.store.execute("PRAGMA max_page_count = 1")
        with pytest.raises(OSError, match=r"disk is full.*Free some disk space"):
            target.predict(np.random.default_rng(0).standard_normal((3000, 2)))
    seen.clear()
    np.testing.assert_array_equal(predict(problem(line), Z, tmp_path), line_at(Z))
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
