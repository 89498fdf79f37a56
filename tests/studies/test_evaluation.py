import csv
import json
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

import retrodict as rd
from retrodict.cli.main import main
from retrodict.models.solver import precision

T = np.linspace(0.2, 2, 10)
Y = 2 * np.exp(-0.8 * T) + 0.01 * np.cos(9 * T)
EQUATIONS = {"domain": {"t": [0, 2]}, "states": "u", "equations": ["d(u, t) = -k*u", "u = 2 at t = 0"]}
RUNS = {"k": np.repeat(np.linspace(0.5, 1.5, 21), len(T)), "t": np.tile(T, 21)}


def falling(k, t):
    return 2 * np.exp(-k * t)


def decay(model, curve="u", prior="uniform(0.5, 1.5)", **more):
    data = rd.Data({"t": T, "y": Y}, observe=f"y ~ normal({curve}, 0.01)")
    return rd.Problem(parameters={"k": prior}, model=model, data=data, **more)


@pytest.mark.parametrize(
    "problem",
    [
        decay({}, "2*exp(-k*t)"),
        decay(EQUATIONS),
        decay(EQUATIONS | {"method": "pinn"}),
        decay({"function": falling, "outputs": ["u"], "conditions": ["t"]}),
    ],
    ids=["formula", "solver", "pinn", "function"],
)
def test_each_kind_of_model_gives_three_decimals_far_from_the_fit(problem):
    found = rd.evaluate(problem, {"k": 1.2})
    assert found.log_likelihood == pytest.approx(stats.norm(falling(1.2, T), 0.01).logpdf(Y).sum(), abs=5e-4)
    assert found.table()["predicted"].to_numpy() == pytest.approx(falling(1.2, T))
    assert not found.findings


def test_a_table_is_interpolated_and_says_so():
    problem = decay({"table": RUNS | {"u": falling(**RUNS)}, "outputs": ["u"], "conditions": ["t"]})
    found = rd.evaluate(problem, {"k": 0.83})
    assert found.columns["predicted"] == pytest.approx(falling(0.83, T), rel=1e-4)
    assert [finding.kind for finding in found.findings] == ["accuracy"]
    with pytest.raises(rd.ProblemError, match="no number at k = 9"):
        rd.evaluate(problem, {"k": 9})


def test_a_mesh_is_refined_to_three_decimals_or_the_limit_is_reported(monkeypatch):
    x, t = np.tile([0.2, 0.5, 0.7], 3), np.repeat([0.05, 0.1, 0.2], 3)
    exact = np.sin(np.pi * x) * np.exp(-(np.pi**2) * t)
    # The abs keeps the scheme at second order, where the first mesh is too coarse.
    equations = ["d(u, t) = D*d(u, x, x)", "u = 0 at x = 0", "u = 0 at x = 1", "u = abs(sin(pi*x)) at t = 0"]
    problem = rd.Problem(
        parameters={"D": "lognormal(0, 1)"},
        model={"domain": {"x": [0, 1], "t": [0, 0.2]}, "states": "u", "equations": equations},
        data=rd.Data({"x": x, "t": t, "y": exact + 0.02}, observe="y ~ normal(u, 0.01)"),
    )
    expected, found = 9 * stats.norm(0, 0.01).logpdf(0.02), rd.evaluate(problem)
    assert found.log_likelihood == pytest.approx(expected, abs=5e-4)
    assert not found.findings
    monkeypatch.setattr(precision, "finer", lambda *_: None)
    coarse = rd.evaluate(problem)
    assert abs(coarse.log_likelihood - expected) > 5e-4
    assert "reached its limit" in coarse.findings[0].message


def test_values_come_from_the_caller_then_start_then_the_median():
    problem = rd.Problem(
        parameters={
            "mu": rd.Parameter("normal(0, 3)", start=1.5),
            "s": "lognormal(-1, 0.5)",
            "k": rd.Parameter("normal(mu, 2)", per="who"),
        },
        define={"twice": "2*mu"},
        data=rd.Data({"who": ["Ann", "Bo"], "y": [1.0, 2.0]}, observe="y ~ lognormal(k, s)"),
    )
    s = np.exp(-1)
    found = rd.evaluate(problem, {"k[Ann]": 0.2})
    assert found.values == pytest.approx({"mu": 1.5, "s": s, "k[Ann]": 0.2, "k[Bo]": 1.5, "twice": 3})
    priors = stats.norm(0, 3).logpdf(1.5), stats.lognorm(0.5, scale=s).logpdf(s), *stats.norm(1.5, 2).logpdf([0.2, 1.5])
    assert found.log_prior == pytest.approx(sum(priors))
    assert found.log_likelihood == pytest.approx(stats.lognorm(s, scale=np.exp([0.2, 1.5])).logpdf([1, 2]).sum())
    assert list(found.columns["who"]) == ["Ann", "Bo"]
    assert found.plot() is not None
    changed = rd.evaluate(problem, {"k[Bo]": 3, "k": 2, "mu": 0}).values
    assert [changed[name] for name in ("mu", "k[Ann]", "k[Bo]")] == [0, 2, 3]


def test_the_prior_is_normalised_for_require_and_is_zero_outside_its_range():
    problem = decay({}, "2*exp(-k*t)", require=["k > 1"])
    assert rd.evaluate(problem, {"k": 1.2}).log_prior == pytest.approx(np.log(2), abs=0.02)
    outside = rd.evaluate(problem, {"k": 3})
    assert (outside.log_prior, outside.findings[0].kind) == (-np.inf, "impossible")


@pytest.mark.parametrize(
    ("problem", "values", "message"),
    [
        (decay(EQUATIONS), {"kk": 1}, "Did you mean 'k'"),
        (decay(EQUATIONS), {"k": np.inf}, "finite"),
        (decay(EQUATIONS, require=["k > 1"]), {"k": 0.7}, "do not meet `require`"),
        (decay({}, "sqrt(k - 1)"), {"k": 0.7}, "no number at k = 0.7"),
        (decay(EQUATIONS | {"equations": ["d(u, t) = -k*u"]}), {}, "only after a fit"),
    ],
)
def test_what_cannot_be_scored_is_refused(problem, values, message):
    with pytest.raises(rd.ProblemError, match=message):
        rd.evaluate(problem, values)


def test_json_writes_nothing_and_imports_nothing_heavy(tmp_path, straight):
    straight.write(tmp_path)
    code = (
        "import sys; from retrodict.cli.main import main; main(['evaluate', 'line.toml', '--set', 'b=1', '--json']);"
        "assert not {'jax', 'pandas', 'matplotlib'} & set(sys.modules)"
    )
    found = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path))
    assert found["log_likelihood"] == pytest.approx(stats.norm(straight.x, 0.3).logpdf(straight.y).sum())
    assert found["log_prior"] == pytest.approx(stats.norm(0, 2).logpdf([0, 1]).sum())
    assert found["values"] == {"a": 0, "b": 1}
    assert {path.name for path in tmp_path.iterdir()} == {"line.toml", "line.csv"}


def test_the_command_writes_a_table_and_a_plot_and_replaces_only_its_own(tmp_path, straight, monkeypatch, capsys):
    monkeypatch.chdir(straight.write(tmp_path).parent)
    for slope in (1, 2):
        assert main(["evaluate", "line.toml", "--set", f"b={slope}"]) == 0
    assert f"{stats.norm(2 * straight.x, 0.3).logpdf(straight.y).sum():.3f}" in capsys.readouterr().out
    table = tmp_path / "line-evaluation" / "evaluation.csv"
    residuals = [float(row["residual"]) for row in csv.DictReader(table.read_text().splitlines())]
    assert residuals == pytest.approx((straight.y - 2 * straight.x) / 0.3)
    assert table.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    table.write_text("my notes")
    assert main(["evaluate", "line.toml"]) == 2


def test_a_root_that_fails_is_named():
    data = rd.Data({"y": [1.0]}, observe="y ~ normal(root(s^2 + a, s, 0, 3), 1)")
    with pytest.raises(rd.ProblemError, match="no zero between its limits"):
        rd.evaluate(rd.Problem(parameters={"a": "uniform(1, 2)"}, data=data))
