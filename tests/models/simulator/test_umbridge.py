import socket
from contextlib import suppress

import numpy as np
import pytest
from scipy import stats
from umbridge_kit import TIMES, listening, serving

import retrodict as rd
from retrodict.cli.main import main

Y = 0.5 + 1.2 * TIMES + 0.1 * np.random.default_rng(0).standard_normal(8)
DESIGN = np.c_[np.ones(8), TIMES]
COVARIANCE = np.linalg.inv(DESIGN.T @ DESIGN / 0.01 + np.eye(2) / 4)
MEAN = COVARIANCE @ DESIGN.T @ Y / 0.01
POINT = {"a": 0.4, "b": 1.3}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "runs.txt"


@pytest.fixture(scope="module")
def url(log):
    with serving(log) as (address, _, _):
        yield address


def line(url, table=None, observe="y ~ normal(model, 0.1)", parameters=None, **model):
    data = rd.Data(table or {"t": TIMES, "y": Y}, observe=observe)
    parameters = parameters or dict.fromkeys("ab", "normal(0, 2)")
    return rd.Problem(parameters=parameters, data=data, model={"url": url, "name": "line", **model})


def predicted(problem, values=POINT):
    return rd.evaluate(problem, values, workers=1).table()["predicted"].to_numpy()


def is_exact(posterior):
    found, sds = posterior.summary(), COVARIANCE.diagonal() ** 0.5
    return np.allclose((found["mean"] - MEAN) / sds, 0, atol=0.2) and np.allclose(found["sd"] / sds, 1, atol=0.15)


def test_the_command_fits_it_and_reuses_its_runs_and_opening_the_fit_asks_nothing(url, log, tmp_path):
    np.savetxt(tmp_path / "line.csv", np.c_[TIMES, Y], delimiter=",", header="t,y", comments="")
    (problem := tmp_path / "line.toml").write_text(
        f'[parameters]\na = "normal(0, 2)"\nb = "normal(0, 2)"\n[model]\nurl = "{url}"\nname = "line"\n'
        'conditions = ["t"]\n[[data]]\nfile = "line.csv"\nobserve = "y ~ normal(model, 0.1)"\n'
    )
    words, counts = ["fit", str(problem), "--out", str(tmp_path), "--ess", "500", "--workers", "2", "--no-report"], []
    log.write_text("")
    for command in (words, words, ["report", str(tmp_path)]):
        assert main(command) == 0
        counts.append(len(log.read_text().split()))
    assert counts[0] > 500 and counts[1] - counts[0] < 50 and counts[2] == counts[1]
    assert is_exact(rd.load(tmp_path)) and main(["check", str(problem)]) == 0
    with pytest.raises(rd.ProblemError, match="runs none by itself"):
        rd.load(tmp_path).predict(t=TIMES[3])
    posterior = rd.load(tmp_path, problem)
    assert posterior.predict(t=TIMES[3], num_draws=200)["curve_mean"][0] == pytest.approx(DESIGN[3] @ MEAN, abs=0.01)
    with pytest.raises(rd.ProblemError, match="only at the rows of the data"):
        posterior.predict(t=TIMES + 0.1)


def test_entries_go_to_the_right_rows(url):
    exact, order = 0.4 + 1.3 * TIMES, np.array([5, 0, 0, 7])
    np.testing.assert_allclose(predicted(line(url, {"y": np.where(TIMES < 1, np.nan, Y)})), exact[TIMES >= 1])
    np.testing.assert_allclose(predicted(line(url, {"n": order, "y": Y[order]}, index="n")), exact[order])
    twice = {"t": TIMES.repeat(2), "y": Y.repeat(2)}
    np.testing.assert_allclose(predicted(line(url, twice, conditions="t", config={"scale": 2})), 2 * exact.repeat(2))
    np.testing.assert_allclose(predicted(line(url, inputs=["b", "a"])), 1.3 + 0.4 * TIMES)
    table, own = {"who": ["p", "q"] * 8, "y": Y.repeat(2)}, {"prior": "normal(mu, 1)", "per": "who"}
    grouped = line(
        url,
        table,
        "y ~ normal(model, sd)",
        {"sd": "halfnormal(1)", "mu": "normal(0, 1)", "a": own, "b": "normal(0, 2)"},
    )
    np.testing.assert_allclose(predicted(grouped, {"a[p]": 0.4, "a[q]": 1.4, "b": 1.3}), exact.repeat(2) + [0, 1] * 8)
    observe, array = ["y ~ normal(total, 1)", "t ~ normal(gap, 1)"], {"v": {"prior": "normal(0, 1)", "shape": 2}}
    pair = line(url, None, observe, array, name="pair", outputs=["total", "gap"])
    np.testing.assert_allclose(predicted(pair, {"v[0]": 3, "v[1]": 1}), [4] * 8 + [2] * 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "lien"}, "Did you mean 'line'"),
        ({"name": None}, "Use one of decay, line, pair"),
        ({"inputs": ["a"]}, "takes 2 numbers, but a give 1"),
        ({"inputs": ["a", "c"]}, "'c' is not a parameter"),
        ({"outputs": ["u", "v"]}, "2 names, but the server gives 1 vectors"),
        ({"table": {"y": Y[:7]}}, "gives 8 numbers for model, but the tables that use it have 7 rows"),
        ({"table": {"n": [1, 8], "y": Y[:2]}, "index": "n"}, "n is 8.*entries 0 to 7"),
        ({"name": "decay", "inputs": "a"}, "answered OutputSizes with status 500"),
        ({"config": {"scale": float("nan")}}, "finite numbers"),
    ],
)
def test_a_mismatch_is_refused_before_any_run(url, log, changes, message):
    log.write_text("")
    with pytest.raises(rd.ProblemError, match=message):
        rd.fit(line(url, **changes))
    assert not log.read_text()


def test_a_wrong_address_is_explained(url):
    with listening() as (_, closed):
        wrong = [url.removeprefix("http://"), url.replace("//", "//me:secret@"), f"{url}/elsewhere", closed]
        for address, message in zip(wrong, ["plain address"] * 2 + ["status 404", "Connection refused"], strict=True):
            with pytest.raises(rd.ProblemError, match=message):
                rd.fit(line(address))


@pytest.mark.parametrize(("fault", "cause"), [("raise", "status 500"), ("nan", "NaN"), ("hang", "timeout")])
def test_failed_runs_get_no_probability_and_are_explained(url, fault, cause):
    parameters = {"a": "normal(0, 2)", "b": "normal(0, 2)"}
    problem = line(url, parameters=parameters, config={"fault": fault}, timeout=1)
    assert rd.log_likelihood(problem, workers=1)({"a": 0.4, "b": [1.3, 4]}).tolist() == [
        pytest.approx(stats.norm.logpdf(Y, 0.4 + 1.3 * TIMES, 0.1).sum()),
        -np.inf,
    ]
    posterior = rd.fit(problem, engine="emulator", workers=2, ess=500)
    assert is_exact(posterior)
    assert any(finding.kind == "failed_runs" and cause in finding.message for finding in posterior.findings)


def test_a_server_that_dies_stops_the_fit_and_another_resumes_it(url, tmp_path):
    with serving(tmp_path / "runs.txt") as (doomed, server, own):

        def kill(task, done, total):
            if (tmp_path / "runs.txt").exists() and len((tmp_path / "runs.txt").read_text().split()) > 30:
                server.kill()
                server.wait()
                with suppress(OSError):  # It stops listening, but the port stays this test's own.
                    own.shutdown(socket.SHUT_RDWR)

        with pytest.raises(rd.ProblemError, match=r"stopped working.*no answer"):
            rd.fit(line(doomed), out=tmp_path / "fit", ess=300, workers=1, report=False, progress=kill)
    posterior = rd.fit(line(url), out=tmp_path / "fit", ess=300, workers=1, report=False)
    assert is_exact(posterior) and posterior.info["reused_runs"] > 20
