"""What works, and what is said, where an optional library is missing or too old."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
from target_kit import ready

import retrodict as rd
from retrodict import extras
from retrodict.cli.examples import FOLDER
from retrodict.engines.importance.engine import Smc
from retrodict.engines.laplace.hmc import Hmc
from retrodict.fitting.choice import automatic, separate_groups
from retrodict.inference.engine import Draws

ADVICE = 'pip install "retrodict[jax]"'


@pytest.fixture
def no_nuts(monkeypatch):
    monkeypatch.setitem(extras.OLDEST, "numpyro", (999,))


def means(count, observe="y ~ normal(a[i], 1)"):
    data = rd.Data({"i": np.arange(count), "y": np.linspace(-2, 2, count)}, observe=observe)
    return rd.Problem(parameters={"a": {"prior": "normal(0, 1)", "shape": count}}, data=data)


def test_the_table_agrees_with_the_packaging():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    stated = project["optional-dependencies"]
    assert stated["all"] == [f"retrodict[{','.join(sorted(set(extras.EXTRAS.values())))}]"]
    for library, extra in extras.EXTRAS.items():
        wanted = f"{library}>={'.'.join(map(str, extras.OLDEST.get(library, ())))}"
        assert any(wanted in each for each in stated[extra])
        assert extras.is_installed(library)


def test_auto_never_names_nuts_and_still_samples_groups_one_by_one(no_nuts):
    data = rd.Data({"g": np.arange(12), "y": np.zeros(12)}, observe="y ~ normal(a, 1)")
    pooled = rd.Problem(parameters={"a": {"prior": "normal(m, 1)", "per": "g"}, "m": "normal(0, 1)"}, data=data)
    orders = [[choice.name for choice in automatic(ready(problem))] for problem in (means(3), pooled, means(80))]
    assert orders == [["smc", "hmc"], ["smc", "hmc"], ["hmc", "smc"]]
    assert separate_groups(ready(pooled))


def test_many_unknowns_and_a_period_among_them_are_fitted_without_nuts(no_nuts):
    t = np.sort(np.random.default_rng(0).uniform(0, 100, 60))
    wave = rd.Data({"t": t, "w": np.sin(7.3 * t)}, observe="w ~ normal(sin(omega*t), 0.3)")
    stated = means(70)
    problem = stated.replace(parameters={**stated.parameters, "omega": "uniform(1, 10)"}, data=[*stated.data, wave])
    posterior = rd.fit(problem, ess=500)
    assert (posterior.converged, posterior.info["engine"]) == (True, "hmc")
    sd = 0.3 / np.linalg.norm(t * np.cos(7.3 * t))
    assert posterior["omega"].mean() == pytest.approx(7.3, abs=4.5 * sd / 500**0.5)
    assert posterior["omega"].std() == pytest.approx(sd, rel=0.15)
    assert posterior["a[0]"].mean() == pytest.approx(-1, abs=4.5 * (0.5 / 500) ** 0.5)


def test_what_needs_nuts_is_refused_with_the_extra(no_nuts, straight):
    dense = means(201, "y ~ normal(a[i], 1, correlation=exp(-lag(i)^2))")
    deep = rd.Problem.load(FOLDER / "rod" / "rod.toml").replace(pinn={"weights": "all", "layers": [8, 8]})
    for problem, engine in [(straight.problem(), "nuts"), (deep, None), (dense, None)]:
        with pytest.raises(rd.ProblemError, match="needs numpyro 999 or later") as refusal:
            rd.fit(problem, engine=engine)
        assert str(refusal.value).endswith(ADVICE)


def test_a_fit_that_does_not_converge_names_the_extra(no_nuts, monkeypatch, straight):
    def fail(engine, target, context):
        z = target.prior.sample(context.rng("failed"), 100)[None]
        return Draws(z=z, ess=100, faults=["Failed."], alternatives=["nuts"])

    monkeypatch.setattr(Smc, "run", fail)
    monkeypatch.setattr(Hmc, "run", fail)
    assert rd.fit(straight.problem()).findings[0].message.endswith(ADVICE)
