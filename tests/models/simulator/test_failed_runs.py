import numpy as np
import pytest
from simulator_kit import (
    X,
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
)

import retrodict as rd
from retrodict.models.simulator.cache import evaluator

SAYS = "print('mesh tangled', file=sys.stderr, flush=True)"


@pytest.mark.parametrize(
    ("make", "fault", "message"),
    [
        (function_file, "raise ValueError('too stiff')", "ValueError: too stiff"),
        (function_file, "sys.exit(0)", "SystemExit"),
        (function_file, "os._exit(7)", "status 7"),
        (function_file, "import ctypes, resource; resource.setrlimit(4, (0, 0)); ctypes.string_at(0)", "signal 11"),
        (function_file, "os.kill(os.getpid(), 9)", "signal 9"),
        (function_file, "return x * float('nan')", "NaN"),
        (function_file, "return 'done'", "not numbers"),
        (program_file, "sys.exit(3)", "status 3"),
        (program_file, "sys.exit(0)", "wrote no table"),
        (program_file, "open(sys.argv[4], 'w').write('u\\n' + '1.2.3\\n' * 6); sys.exit()", "cannot be read"),
        (program_file, "open(sys.argv[4], 'w').write('u\\n1\\n'); sys.exit()", "1 rows for 6 conditions"),
        (program_file, "a = float('inf')", "it gave"),
    ],
)
def test_a_failed_run_is_counted_and_shown(tmp_path, make, fault, message):
    z = Z[[0, 3, 4]]
    z[:, 0] = [0.5, -1, 1]
    with target_of(problem(make(tmp_path, f"if a < 0: {SAYS}; {fault}"), tmp_path)) as target:
        assert np.isfinite(target.log_likelihood(z)).tolist() == [True, False, True]
        (finding,) = target.failures_at(np.random.default_rng(0).normal(1, 0.01, (500, 2)))
    assert finding.kind == "failed_runs"
    for part in ("1 of 3 model runs failed", "a = -1,", message, "mesh tangled", "far from the posterior"):
        assert part in finding.message


@pytest.mark.parametrize("make", [function_file, program_file])
def test_a_timeout_ends_all_that_the_run_started(tmp_path, make):
    child = "import subprocess; child = subprocess.Popen(['sleep', '600'])"
    hang = f"if a < 0: {child}; open({str(tmp_path / 'pid')!r}, 'w').write(str(child.pid)); time.sleep(600)"
    with target_of(problem(make(tmp_path, hang, timeout=2), tmp_path)) as target:
        z = np.array([[-1.0, 0], [1, 0]])
        assert np.isfinite(target.log_likelihood(z)).tolist() == [False, True]
        wait_until(lambda: not alive(int((tmp_path / "pid").read_text())))
        assert "timeout of 2 s" in target.failures_at(1 + 0.01 * Z)[0].message


def test_a_longer_timeout_gives_a_run_another_chance(tmp_path):
    z = np.array([[-1.0, 0], [1, 0]])
    for timeout, finished in [(0.4, False), (60, True)]:
        stated = problem(function_file(tmp_path, "time.sleep(0.8 * (a < 0))", timeout=timeout), tmp_path)
        assert np.isfinite(predict(stated, z, tmp_path)[0]).all() == finished


def test_a_crash_within_a_chunk_costs_that_run_alone(tmp_path):
    z = np.random.default_rng(0).standard_normal((400, 2))
    found = predict(problem(function_file(tmp_path, "if a > 2: os._exit(1)"), tmp_path), z, workers=2)
    assert (z[:, 0] > 2).sum() > 3
    np.testing.assert_array_equal(found, np.where(z[:, :1] > 2, np.nan, line_at(z)))
    assert len(calls(tmp_path)) == (z[:, 0] <= 2).sum() + 1  # The control run, which rules out an outage.


def test_a_chunk_that_turns_out_slow_is_stored_as_it_goes(tmp_path):
    z = np.column_stack([np.arange(1.0, 6.0), np.zeros(5)])
    with target_of(problem(function_file(tmp_path, "time.sleep(0.2 * (a > 0))"), tmp_path)) as target:
        target.predict(-np.abs(np.random.default_rng(0).standard_normal((200, 2))))
        before = target.fit.evaluator.store.last_block()
        np.testing.assert_array_equal(target.predict(z), line_at(z))
        assert target.fit.evaluator.store.last_block() - before >= 3
    assert len(calls(tmp_path)) == 205


def test_a_run_that_was_signalled_once_is_not_a_failure(tmp_path):
    once = f"if not os.path.exists(m := {str(tmp_path / 'mark')!r}): open(m, 'w'); os.kill(os.getpid(), 15)"
    np.testing.assert_array_equal(predict(problem(program_file(tmp_path, once), tmp_path), Z[:1]), line_at(Z[:1]))


def test_if_all_fail_the_fit_stops_early_and_can_be_tried_again(tmp_path):
    licence, log = tmp_path / "licence", tmp_path / "tries"
    check = f"open({str(log)!r}, 'a').write('.'); os.path.exists({str(licence)!r}) or sys.exit('no licence')"
    stated, z = problem(program_file(tmp_path, check), tmp_path), np.random.default_rng(0).normal(size=(500, 2))
    with pytest.raises(rd.ProblemError, match=r"runs failed(.|\n)*status 1(.|\n)*no licence"):
        predict(stated, z, tmp_path)
    assert len(log.read_text()) < 30
    licence.touch()
    np.testing.assert_array_equal(predict(stated, z[:2], tmp_path), line_at(z[:2]))


@pytest.mark.parametrize(("limit", "borders"), [(0.52, True), (1.5, False)])
def test_failures_gain_no_probability_and_are_placed(limit, borders):
    posterior = rd.fit(problem(lambda x, a, b: a * x + b if a < limit else np.nan * X), engine="smc")
    (finding,) = [finding for finding in posterior.findings if finding.kind == "failed_runs"]
    assert posterior["a"].max() < limit
    assert ("border the posterior" in finding.message) == borders


def with_outage(is_down):
    """`is_down` gets the number of the run."""
    seen = []

    def line(x, a, b):
        seen.append(a)
        if is_down(len(seen)):
            raise RuntimeError("no licence")
        return a * x + b

    return line


@pytest.mark.parametrize("engine", ["emulator", "smc"])
def test_a_lasting_outage_stops_the_fit_and_leaves_no_trace(tmp_path, monkeypatch, engine):
    monkeypatch.setattr(evaluator, "OUTAGE_WAITS", (0, 0))
    is_down, options = [True], {"engine": engine, "out": tmp_path, "report": False, "workers": 1}
    line = with_outage(lambda number: is_down[0] and number > 12)
    with pytest.raises(rd.ProblemError, match=r"stopped working.*no licence"):
        rd.fit(problem(line), **options)
    is_down[0] = False
    assert_exact(posterior := rd.fit(problem(line), **options))
    assert (posterior.info["failed_runs"], posterior.info["reused_runs"]) == (0, 12)


@pytest.mark.parametrize("down", [range(1, 9), range(11, 15), range(18, 25), range(2, 10**6, 3)])
def test_failures_that_pass_do_not_shape_the_posterior(down):
    posterior = rd.fit(problem(with_outage(down.__contains__)), engine="emulator", workers=1)
    assert_exact(posterior)
    assert not posterior.info["failed_runs"]


def test_a_stored_failure_is_tried_again(tmp_path):
    limit = [0.0]
    stated = problem(lambda x, a, b: a * x + b if a > limit[0] else np.nan * x)
    assert np.isnan(predict(stated, Z, tmp_path)).any()
    limit[0] = -np.inf
    np.testing.assert_array_equal(predict(stated, Z, tmp_path), line_at(Z))
