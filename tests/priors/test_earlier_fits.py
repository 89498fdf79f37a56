"""An earlier fit as the prior, against one fit to both sets of data."""

import shutil

import numpy as np
import pytest

import retrodict as rd


def reading(y, mean, sd):
    return rd.Data({"y": [y]}, observe=f"y ~ normal({mean}, {sd})")


def in_two_steps(parameters, first, second, folder, **options):
    rd.fit(rd.Problem(parameters=parameters, data=first), out=folder / "first", report=False)
    carried = {
        name: {**(entry if isinstance(entry, dict) else {}), "prior": f"posterior('{spelling}')"}
        for (name, entry), spelling in zip(parameters.items(), ["first", "./first/"], strict=False)
    }
    return rd.fit(rd.Problem(parameters=carried, data=second, folder=folder), **options)


PAIR = {"a": "normal(0, 1)", "b": "normal(0, 1)"}
CASES = {
    "a ridge": (PAIR, reading(1, "a + b", 0.01), reading(0.3, "a - b", 0.1)),
    "a banana": (PAIR, reading(0, "b - a^2", 0.3), reading(0.8, "a", 0.3)),
    "two modes": ({"a": "normal(0.3, 1)"}, reading(1, "a^2", 0.01), reading(0, "a", 2)),
    "a bound": ({"a": "uniform(0, 5)", "b": "halfnormal(1)"}, reading(0, "a + b", 0.3), reading(0, "a", 0.1)),
    "an array": (
        {"c": {"prior": "lognormal(0, 1)", "shape": 2}},
        reading(2, "c[0]*c[1]", 0.1),
        reading(1, "c[0]", 0.2),
    ),
}


@pytest.mark.parametrize(("case", "engine"), [*((case, "auto") for case in CASES), ("a ridge", "nuts")])
def test_two_steps_give_what_one_does(case, engine, tmp_path):
    parameters, first, second = CASES[case]
    found = in_two_steps(parameters, first, second, tmp_path, engine=engine)
    joint = rd.fit(rd.Problem(parameters=parameters, data=[first, second]), ess=10_000)
    assert found.converged
    for name in joint.info["parameters"]:
        assert abs(found[name].mean() - joint[name].mean()) < 0.15 * joint[name].std()
        assert found[name].std() == pytest.approx(joint[name].std(), rel=0.1)
    if engine == "auto":
        evidence = found.log_evidence + rd.load(tmp_path / "first").log_evidence
        assert evidence == pytest.approx(joint.log_evidence, abs=0.15)


def test_the_stored_fit_outlives_the_earlier_folder_and_never_replaces_it(tmp_path):
    found = in_two_steps(*CASES["a ridge"], tmp_path, out=tmp_path / "second")
    with pytest.raises(rd.ProblemError, match="would be lost"):
        rd.fit(found.result.setup.problem, out=tmp_path / "first")
    shutil.rmtree(tmp_path / "first")
    updated = rd.load(tmp_path / "second").update({"y": [0.3]})
    assert (updated["a"] + updated["b"]).std() == pytest.approx(0.01, rel=0.1)
    assert (updated["a"] - updated["b"]).std() == pytest.approx(0.1 / 2**0.5, rel=0.1)


def test_new_data_far_out_in_the_earlier_fit_are_not_converged(tmp_path):
    first = rd.Data({"y": [0.0]}, observe="y ~ student_t(3, a, 1)")
    found = in_two_steps({"a": "normal(0, 100)"}, first, reading(60, "a", 3), tmp_path)
    assert not found.converged
    assert "too few draws" in found.findings[0].message


def test_slips_are_named(tmp_path):
    data = rd.Data({"y": np.arange(5.0)}, observe="y ~ normal(a, 1)")
    found = in_two_steps({"a": "normal(0, 9)"}, data, data, tmp_path)
    assert any("count twice" in finding.message for finding in found.findings)
    for name, prior, message in [
        ("k", "posterior('first')", "has no k"),
        ("a", "posterior('none')", "no posterior at"),
        ("a", "posterior(first)", "write posterior"),
    ]:
        with pytest.raises(rd.ProblemError, match=message):
            rd.evaluate(rd.Problem(parameters={name: prior}, data=data, folder=tmp_path))
