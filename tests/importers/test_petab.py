"""Small PEtab problems, written here, against closed forms and SciPy's densities."""

import json

import libsbml
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import retrodict as rd
from retrodict.cli.main import main


def sbml(*, reactions=(("A", "B", "cell*k*A"),), rules=(), events=(), size=2.0, change=lambda model: None):
    """A turns into B. `rules` are (name, formula, is a rate), and `events` (trigger, assignments)."""
    document = libsbml.SBMLDocument(3, 2)
    model = document.createModel()
    cell = model.createCompartment()
    cell.initDefaults(), cell.setId("cell"), cell.setSize(size), cell.setConstant(False)
    for name, first in {"A": 4.0, "B": 0.0}.items():
        species = model.createSpecies()
        (
            species.initDefaults(),
            species.setId(name),
            species.setCompartment("cell"),
            species.setInitialConcentration(first),
        )
    for name, value in {"k": 0.5, "back": 0.0, "gamma": 1.0}.items():
        parameter = model.createParameter()
        parameter.setId(name), parameter.setValue(value), parameter.setConstant(False)
    for index, (source, target, formula) in enumerate(reactions):
        reaction = model.createReaction()
        reaction.setId(f"v{index}"), reaction.setReversible(False)
        for reference, name in ((reaction.createReactant(), source), (reaction.createProduct(), target)):
            reference.setSpecies(name), reference.setStoichiometry(1), reference.setConstant(True)
        reaction.createKineticLaw().setMath(libsbml.parseL3Formula(formula))
    for name, formula, is_rate in rules:
        rule = model.createRateRule() if is_rate else model.createAssignmentRule()
        rule.setVariable(name), rule.setMath(libsbml.parseL3Formula(formula))
    for test, assignments in events:
        event = model.createEvent()
        event.setUseValuesFromTriggerTime(True)
        trigger = event.createTrigger()
        trigger.setInitialValue(True), trigger.setPersistent(True), trigger.setMath(libsbml.parseL3Formula(test))
        for name, formula in assignments.items():
            assignment = event.createEventAssignment()
            assignment.setVariable(name), assignment.setMath(libsbml.parseL3Formula(formula))
    change(model)
    return libsbml.writeSBMLToString(document)


BOTH_WAYS = (("A", "B", "cell*k*A"), ("B", "A", "cell*back*B"))
TABLES = {
    "parameter": "parameterId|parameterScale|lowerBound|upperBound|nominalValue|estimate\nk|log10|0.01|10|0.5|1",
    "observable": "observableId|observableFormula|noiseFormula\nseen|A|1",
    "measurement": "observableId|experimentId|time|measurement\nseen||1|2\nseen||3|1",
}


@pytest.fixture
def petab(tmp_path):
    def write(version=2, model=None, more=None, **tables):
        (tmp_path / "model.xml").write_text(model or sbml())
        files = {f"{name}_files": [f"{name}.tsv"] for name in TABLES | tables}
        for name, text in (TABLES | tables).items():
            (tmp_path / f"{name}.tsv").write_text(text.replace("|", "\t").replace("\\\t\\\t", "||") + "\n")
        if version == 1:
            stated = {
                "parameter_file": files.pop("parameter_files")[0],
                "problems": [files | {"sbml_files": ["model.xml"]}],
            }
        else:
            stated = files | {"model_files": {"only": {"language": "sbml", "location": "model.xml"}}}
        (tmp_path / "study.yaml").write_text(json.dumps({"format_version": version, **stated, **(more or {})}))
        return tmp_path / "study.yaml"

    return write


def predicted(path):
    return rd.evaluate(path).columns["predicted"]


def first_version(petab):
    return petab(
        1,
        sbml(reactions=BOTH_WAYS),
        parameter=TABLES["parameter"] + "\nk2|lin|0|5|2|1\nscale|log|0.1|10|3|1\nsd|lin|0|1|0.2|0",
        condition="conditionId|back|B|gamma\nstart|1.5|NaN|7\nslow|0|0|\nfast|k2||2",
        observable="observableId|observableFormula|noiseFormula|observableTransformation|noiseDistribution\n"
        "a|observableParameter1_a*A + gamma|noiseParameter1_a|log10|normal\nb|B|0.1*b|lin|laplace",
        measurement="observableId|preequilibrationConditionId|simulationConditionId|time|measurement|"
        "observableParameters|noiseParameters\na|start|slow|2|3|scale|sd\na|start|fast|inf|5|2|0.3\nb||slow|2|2.5||",
    )


def test_conditions_rest_placeholders_and_noise(petab):
    found = rd.evaluate(first_version(petab))
    curves = np.array([3 * 3 * np.exp(-1) + 1, 2 * 3.2 + 2, -4 * np.expm1(-1)])
    assert_allclose(found.columns["predicted"], curves, rtol=1e-6)
    logs = stats.lognorm(np.log(10) * np.array([0.2, 0.3]), scale=curves[:2]).logpdf([3, 5]).sum()
    assert found.log_likelihood == pytest.approx(logs + stats.laplace(curves[2], 0.1 * curves[2]).logpdf(2.5), abs=1e-4)
    priors = stats.loguniform(0.01, 10).logpdf(0.5) + stats.loguniform(0.1, 10).logpdf(3) - np.log(5)
    assert found.log_prior == pytest.approx(priors)
    assert not found.findings


def test_the_written_problem_is_the_same_and_overwrites_nothing(petab, tmp_path, capsys):
    path, out = first_version(petab), tmp_path / "written" / "mine.toml"
    assert main(["import", str(path), "--out", str(out)]) == 0
    assert rd.evaluate(out).log_likelihood == rd.evaluate(path).log_likelihood
    assert main(["import", str(path), "--out", str(out)]) == 2
    assert "exists already" in capsys.readouterr().err


def test_a_fit_is_stored_and_reported(petab, tmp_path):
    posterior = rd.fit(first_version(petab), out=tmp_path / "fit")
    assert posterior.converged
    assert list(posterior.info["parameters"]) == ["k", "k2", "scale"]
    assert "is left out" not in (tmp_path / "fit" / "report.html").read_text(encoding="utf-8")
    stored = rd.load(tmp_path / "fit").predict(time=2, experiment="slow", what="B")["curve_mean"][0]
    assert stored == pytest.approx(np.mean(-4 * np.expm1(-2 * posterior["k"])), rel=0.02)


def test_periods_change_states_and_constants(petab):
    path = petab(
        condition="conditionId|targetId|targetValue\nmore|A|A + 1\nmore|gamma|2*gamma\nfew|A|1",
        experiment="experimentId|time|conditionId\none|0|\none|1|more\none|2|more\nlate|2|few",
        model=sbml(reactions=[("A", "B", "cell*k*gamma*A")]),
        measurement="observableId|experimentId|time|measurement\nseen|one|1|0\nseen|one|3|0\nseen|late|3|0",
    )
    first = 4 * np.exp(-0.5) + 1
    assert_allclose(predicted(path), [first, (first * np.exp(-1) + 1) * np.exp(-2), np.exp(-0.5)], rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "exact"),
    [
        ({"events": [("A < 2", {"A": "4"})]}, lambda t: 4 * np.exp(-0.5 * (t % np.log(4)))),
        ({"events": [("time >= 2", {"cell": "2*cell"})]}, lambda t: 4 * np.exp(-0.5 * t) / np.where(t > 2, 2, 1)),
        ({"events": [("time >= 0", {"A": "9"})]}, lambda t: 4 * np.exp(-0.5 * t)),
        ({"rules": [("cell", "1", True)]}, lambda t: 8 * np.exp(-0.5 * t) / (2 + t)),
        ({"rules": [("cell", "2*exp(time)", False)]}, lambda t: 4 * np.exp(-1.5 * t)),
        (
            {"reactions": [("A", "B", "piecewise(log(100)*k*A, time < 2, root(3, 0))")]},
            lambda t: 4 * np.exp(-0.5 * np.minimum(t, 2)),
        ),
    ],
)
def test_events_rules_and_compartments(petab, model, exact):
    assert_allclose(predicted(petab(model=sbml(**model))), exact(np.array([1.0, 3])), rtol=1e-4)


@pytest.mark.parametrize(
    ("formula", "value"),
    [
        ("log(8, 2) + ln(1) + log10(100)", 5),
        ("-2^2 + 2**3", 4),
        ("piecewise(1, !(k > 1) && time > 0, 2)", 1),
        ("arccot(1)*sec(0)", np.pi / 4),
    ],
)
def test_formulas(petab, formula, value):
    path = petab(observable=f"observableId|observableFormula|noiseFormula\nseen|{formula} + 0*A|1")
    assert_allclose(predicted(path), value)


@pytest.mark.parametrize(
    ("version", "cells", "exact"),
    [
        (1, "log10|parameterScaleNormal|0;0.5", stats.lognorm(0.5 * np.log(10))),
        (1, "log|parameterScaleLaplace|0;0.5", stats.loglaplace(2)),
        (1, "log10|parameterScaleUniform|-1;0", stats.loguniform(0.1, 1)),
        (1, "log10|normal|1;2", stats.norm(1, 2)),
        (2, "|gamma|3;0.5", stats.gamma(3, scale=0.5)),
        (2, "|rayleigh|2", stats.rayleigh(scale=2)),
        (2, "|chisquare|3", stats.chi2(3)),
        (2, "|exponential|4", stats.expon(scale=4)),
        (2, "|cauchy|1;2", stats.cauchy(1, 2)),
    ],
)
def test_priors_are_cut_at_the_bounds(petab, version, cells, exact):
    names = "objectivePriorType|objectivePriorParameters" if version == 1 else "priorDistribution|priorParameters"
    header = f"parameterId|lowerBound|upperBound|nominalValue|estimate|parameterScale|{names}"
    tables = {"parameter": f"{header}\nk|0.2|3|0.5|1|{cells}"}
    if version == 1:
        tables |= {
            "condition": "conditionId|back\nc|0",
            "measurement": "observableId|simulationConditionId|time|measurement\nseen|c|1|2",
        }
    expected = exact.logpdf(0.5) - np.log(exact.cdf(3) - exact.cdf(0.2))
    assert rd.evaluate(petab(version, **tables)).log_prior == pytest.approx(expected)


def with_delay(model):
    model.getEvent(0).createDelay().setMath(libsbml.parseL3Formula("1"))


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"model": sbml(events=[("A < 2", {"A": "4"})], change=with_delay)}, "Events with a delay"),
        (
            {"model": sbml(change=lambda model: model.createAlgebraicRule().setMath(libsbml.parseL3Formula("A - B")))},
            "Algebraic",
        ),
        ({"model": sbml(reactions=[("A", "B", "delay(A, 1)")])}, "delay"),
        ({"model": "<sbml"}, "not valid SBML"),
        ({"more": {"extensions": {"sciml": {}}}}, "sciml"),
        ({"observable": "observableId|observableFormula|noiseFormula\nseen|__import__('os')|1"}, "row 2"),
        ({"observable": "observableId|observableFormula|noiseFormula\nseen|AA|1"}, "'AA' has no value"),
        ({"observable": "observableId|observableFormula|noiseFormula\nseen|A \\|\\| B && k|1"}, "two ways"),
        ({"measurement": "observableId|time|measurement\nseem|1|2"}, "row 2.*Did you mean 'seen'"),
        ({"parameter": "parameterId|estimate\nk|true"}, "cannot run from"),
    ],
)
def test_what_cannot_be_expressed_is_refused_by_name(petab, stated, message):
    with pytest.raises(rd.ProblemError, match=message):
        rd.evaluate(petab(**stated))


def test_a_model_alone_can_be_solved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "decay.xml").write_text(sbml())
    assert main(["import", "decay.xml"]) == 0
    assert rd.fit("decay.toml").predict(time=2, what="A")["curve_mean"][0] == pytest.approx(4 / np.e, rel=1e-4)


def test_each_experiment_s_own_parameters_share_a_direction(petab):
    count, rates = 20, np.linspace(0.1, 2, 20)
    path = petab(
        parameter="parameterId|lowerBound|upperBound|nominalValue|estimate\n"
        + "\n".join(f"k{i}|0|5|1|true" for i in range(count)),
        condition="conditionId|targetId|targetValue\n" + "\n".join(f"c{i}|k|k{i}" for i in range(count)),
        experiment="experimentId|time|conditionId\n" + "\n".join(f"e{i}|0|c{i}" for i in range(count)),
        measurement="observableId|experimentId|time|measurement\n" + "\n".join(f"seen|e{i}|1|0" for i in range(count)),
    )
    function = rd.log_likelihood(path)
    slopes = function.gradient({f"k{i}": rate for i, rate in enumerate(rates)})
    assert_allclose(list(slopes.values()), 16 * np.exp(-2 * rates), rtol=1e-3)
    assert function._predictor.linearised.args[0].count == 1


@pytest.mark.parametrize("name", ["pi", "normal"])
def test_a_condition_may_set_a_name_that_has_a_meaning_here(petab, name):
    path = petab(
        1,
        sbml(reactions=[("A", "B", "cell*k*A*back")]).replace("back", name),
        condition=f"conditionId|{name}\nslow|1\nfast|2",
        measurement="observableId|simulationConditionId|time|measurement\nseen|slow|2|1\nseen|fast|2|1",
    )
    assert_allclose(rd.evaluate(path).columns["predicted"], 4 * np.exp([-1, -2]), rtol=1e-5)


@pytest.mark.parametrize("name", ["pi", "normal", "exp", "d", "sum"])
def test_an_estimated_parameter_may_have_a_name_that_has_a_meaning_here(petab, name):
    model = sbml(reactions=[("A", "B", "cell*k*A*back")]).replace("back", name)
    path = petab(model=model, parameter=TABLES["parameter"] + f"\n{name}|lin|1|3|2|1")
    assert_allclose(predicted(path), 4 * np.exp([-1, -3]), rtol=1e-5)
