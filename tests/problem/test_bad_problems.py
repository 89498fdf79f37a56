import runpy
from pathlib import Path

import pytest

import retrodict as rd
from retrodict.fitting.run import set_up

PROBLEM = """
[parameters]
rate = "uniform(0, 2)"

[define]
K = 3

[[data]]
file = "data.csv"
observe = ["y ~ normal(K*exp(-rate*t), error)"]
"""
DATA = "t,y,error\n0,3.1,0.1\n1,1.2,0.1\n2,0.4,0.1\n"


def load(folder, old="", new="", data=DATA):
    assert old in PROBLEM
    (folder / "p.toml").write_text(PROBLEM.replace(old, new, 1), encoding="utf-8")
    (folder / "data.csv").write_text(data)
    return rd.Problem.load(folder / "p.toml")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("-rate*t", "-rat*t", r"\[\[data\]\] 1: 'rat' is not a parameter.*Did you mean 'rate'"),
        ("y ~", "height ~", "'height' is not .* a column of"),
        ("[parameters]", "[paramters]", "Did you mean 'parameters'"),
        ("observe", "observed", "Did you mean 'observe'"),
        ("uniform(0, 2)", "uniform(2, 0)", r"\[parameters\] rate: .*impossible: its low must be below"),
        ("uniform(0, 2)", "loguniform(0, 2)", "its low must be positive"),
        ("uniform(0, 2)", "normal(0, -1)", "its sd must be positive"),
        ("uniform(0, 2)", "halfnormal(1, upper=-1)", "leave it some probability"),
        ("uniform(0, 2)", "unifrom(0, 2)", "Did you mean 'uniform'"),
        ("uniform(0, 2)", "uniform(0)", r"Write uniform\(low, high\)"),
        ("uniform(0, 2)", "uniform(0, rate)", "circle: rate -> rate"),
        ('"uniform(0, 2)"', "1.5", r"move it to \[define\]"),
        ('"uniform(0, 2)"', '{ prior = "uniform(0, 2)", start = 3 }', "lies outside"),
        ('"uniform(0, 2)"', '{ prior = "uniform(0, 2)", unit = 3 }', "must be text"),
        ("K = 3", "rate = 3", "declared in .* and again in"),
        ("K = 3", 'K = "2*L"\nL = "K"', "circle: K -> L -> K"),
        ("K = 3", "K = 3,5", "not valid TOML.*line 6"),
        ("K*exp(-rate*t)", "log(-1 - rate)", r"no answer .* row 2, log\(-1 - rate\) is nan"),
        ("K*exp(-rate*t)", "rate/t", r"row 2, rate/t is inf"),
        ("error)", "-rate)", "its sd must be positive"),
        ("normal(", 'poisson(rate)"]#', "y is 3.1 in row 2, which poisson noise cannot give"),
        ("data.csv", "dta.csv", "dta.csv"),
        ("[[data]]", '[[data]]\nwhere = "t > 5"', "keeps no row.*t holds 0, 1, 2"),
        ("[[data]]", '[[data]]\ncolumns = { time = "t" }', "hides the old name"),
        ("[parameters]", 'require = ["rate > 5"]\n[parameters]', "No draw from the priors"),
        ("[define]", '[engine]\nname = "gird"\n[define]', "Did you mean 'grid'"),
        ("[define]", '[engine]\nname = "grid"\ndivision = 3\n[define]', "Did you mean 'divisions'"),
        ("[define]", '[model]\nfuncton = "f.py:f"\n[define]', "Did you mean 'function'"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, old, new, words):
    with pytest.raises(rd.ProblemError, match=words):
        rd.fit(load(tmp_path, old, new))


def test_a_negative_uncertainty_is_named_by_row(tmp_path):
    with pytest.raises(rd.ProblemError, match=r"data\.csv.*The sd, error, is -0\.1 in row 3, but it must be positive"):
        set_up(load(tmp_path, data=DATA.replace("1.2,0.1", "1.2,-0.1")))


def test_unused_parameters_and_hidden_columns_are_reported(tmp_path):
    problem = load(tmp_path, "[define]", 'spare = "normal(0, 1)"\n[define]', "t,y,error,K\n0,3,0.1,7\n")
    assert [finding.kind for finding in set_up(problem).findings] == ["unused", "hidden_column"]
    assert set_up(load(tmp_path)).findings == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_problem_file_opens_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "p.toml").write_text('title = "Décroissance à 20 °C"\n' + PROBLEM, encoding=encoding, newline="\r\n")
    assert rd.Problem.load(tmp_path / "p.toml").title == "Décroissance à 20 °C"


def test_dates_are_a_coordinate(tmp_path):
    dated = '[[data]]\ncolumns = { t = { from = "Date", since = 2014-10-01, unit = "day" } }'
    setup = set_up(load(tmp_path, "[[data]]", dated, "Date,y,error\n2014-10-03,1,0.1\n2014-11-01 12:00,2,0.1\n"))
    assert list(setup.datasets[0].columns["t"]) == [2, 31.5]


def test_mangled_problems_end_in_clear_errors():
    fuzz = runpy.run_path(Path(__file__).parents[1] / "fuzz" / "fuzz_problems.py")["fuzz"]
    tried, accepted = fuzz(0, lambda tried: tried < 300)
    assert 10 < accepted < tried


@pytest.mark.parametrize("test", ["t == 1 or 2", "t", "t > '2024-03-01'"])
def test_a_filter_that_would_keep_the_wrong_rows_is_refused(tmp_path, test):
    with pytest.raises(rd.ProblemError, match=r"where: .*compar"):
        set_up(load(tmp_path, "[[data]]", f'[[data]]\nwhere = "{test}"'))


@pytest.mark.parametrize("labels", [["1.1", "1.10"], ["01", "1"], [20240101000000001, 20240101000000002]])
def test_labels_that_are_equal_as_numbers_stay_apart(labels):
    data = rd.Data({"y": [1, 2], "site": labels}, observe="y ~ normal(a, 1)")
    setup = set_up(rd.Problem(parameters={"a": {"prior": "normal(0, 1)", "per": "site"}}, data=data))
    assert setup.prior.labels == [f"a[{label}]" for label in labels]


def test_likely_slips_are_reported():
    table = {"t": [0, 1, 2], "y": [1, 2, 3], "site": ["a", "b", "b"]}
    problem = rd.Problem(
        parameters={"a": "normal(0, 1)"},
        define={"ratio": "a/aa"},
        inputs={"q": rd.Input(table, over="t", value="y")},
        data=rd.Data(table, where="site != 'A'", observe="y ~ normal(a*q(60*t), 1)"),
    )
    messages = [finding.message for finding in set_up(problem).findings]
    assert [any(words in message for message in messages) for words in ("'aa'", "never holds", "held level")] == [
        True
    ] * 3
