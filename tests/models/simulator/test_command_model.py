import numpy as np
import pytest
from simulator_kit import PYTHON, X, Z, line_at, predict, problem, program_file, target_of, write

import retrodict as rd
from retrodict.models.simulator.program import fill


def test_numbers_reach_the_program_and_return_exactly(tmp_path):
    np.testing.assert_array_equal(predict(problem(program_file(tmp_path), tmp_path)), line_at(Z))


def test_only_known_names_are_filled_in():
    text = '{a} {a:10.3e} {{a}} {n} {"a": 1} {other} ${HOME} {a:} {'
    expected = '0.30000000000000004  3.000e-01 {0.30000000000000004} 5 {"a": 1} {other} ${HOME} {a:} {'
    assert fill(text, {"a": 0.1 + 0.2, "n": 5}) == expected


def test_each_run_has_a_fresh_folder_with_its_files_and_decks(tmp_path):
    (tmp_path / "deck.in").write_bytes(b"\xb5m {a}\r\n{b} {cells} {x}\r\n")
    write(tmp_path / "library/offset.txt", "7")
    write(
        tmp_path / "run.py",
        r"""
        offset = int(open("library/offset.txt").read())
        open("library/offset.txt", "w").write("spoilt")
        open("made-once", "x")
        deck = open("deck.in", "rb").read()
        assert deck.startswith(b"\xb5m ") and deck.endswith(b"\r\n")
        a, b, cells, x = deck.split()[1:]
        print("u", float(a) * float(x) + float(b) + offset + int(cells), sep="\n")
        """,
    )
    model = {"command": f"{PYTHON} run.py", "files": "library", "templates": "deck.in", "conditions": "x"}
    found = predict(problem(model, tmp_path, x=X[:3], define={"cells": 10}), Z[:2])
    np.testing.assert_allclose(found, line_at(Z[:2], X[:3]) + 17)
    assert (tmp_path / "library/offset.txt").read_text() == "7"


def test_an_executable_with_no_conditions_and_two_outputs(tmp_path):
    write(tmp_path / "my run.sh", '#!/bin/sh\nprintf "v;u\\n%s;%s\\n" "$2" "$1" > "$3"')
    (tmp_path / "my run.sh").chmod(0o755)
    model = {"command": "'./my run.sh' {a} {b} {output}", "outputs": ["u", "v"]}
    data = rd.Data({"p": [0], "q": [0]}, observe=["p ~ normal(u, 1)", "q ~ normal(v, 1)"])
    np.testing.assert_array_equal(predict(problem(model, tmp_path, data=data)), Z * [1, 2])


def test_no_shell_reads_the_command(tmp_path):
    model = program_file(tmp_path, "assert sys.argv[5:] == ['$HOME', '*', 'a;b']")
    model["command"] += " $HOME * a;b"
    np.testing.assert_array_equal(predict(problem(model, tmp_path), Z[:1]), line_at(Z[:1]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"command": "run {aa} {output}"}, r"\{aa\} is not a parameter.*Did you mean 'a'"),
        ({"command": "run {a} > {output}"}, "without a shell"),
        ({"command": "run 'open"}, "Check its quotes"),
        ({"command": ""}, "is empty"),
        ({"files": ["lime.py"]}, "Did you mean 'line.py'"),
        ({"conditions": []}, "lists none"),
        ({"conditions": ["x", "a"]}, "lists the unknown a"),
        ({"outputs": []}, "must name each output"),
        ({"template": "x"}, "Did you mean 'templates'"),
        ({"command": "./absent-program {a} {output}"}, "could not be started"),
    ],
)
def test_a_faulty_command_is_refused(tmp_path, change, message):
    with pytest.raises(rd.ProblemError, match=message):
        predict(problem(program_file(tmp_path) | change, tmp_path), np.random.default_rng(0).normal(size=(12, 2)))


def echoing(folder, x, line, order="sorted"):
    """A program that gives 10 x, and prints `line` for each condition."""
    xs = f"{order}(map(float, open(sys.argv[1]).read().split()[1:]))"
    write(folder / "run.py", f"import sys\nprint('x,u')\nfor x in {xs}: print(f'{line},{{10 * x}}')")
    return problem({"command": f"{PYTHON} run.py {{conditions}} {{a}}", "conditions": "x"}, folder, x=x)


@pytest.mark.parametrize(
    ("x", "line", "order"),
    [
        ([3, 1, 2], "{x}", "sorted"),
        ([1550.03, 1550.01, 1550.02], "{x}", "sorted"),
        ([1, 1 / 3, 2 / 3], "{x:.2f}", "sorted"),
        ([1, 0.002, 0.001], "{x:.2f}", "list"),
    ],
)
def test_rows_that_come_back_are_matched_to_their_conditions(tmp_path, x, line, order):
    assert predict(echoing(tmp_path, x, line, order), Z[:1]).tolist() == [[10 * each for each in x]]


@pytest.mark.parametrize(("x", "line"), [([1, 2, 3], "{x + 1}"), ([1, 0.002, 0.001], "{x:.2f}")])
def test_rows_at_other_conditions_are_not_taken_for_ours(tmp_path, x, line):
    with target_of(echoing(tmp_path, x, line)) as target:
        assert np.isnan(target.predict(Z[:1])).all()
        assert "cannot be matched" in target.prepared.failures.example()


def test_labels_reach_the_program_as_they_are(tmp_path):
    write(
        tmp_path / "run.py",
        """
        import csv, sys
        print("u,pole")
        for row in reversed(list(csv.DictReader(open(sys.argv[1])))):
            print(1 if row["pole"] == "+ve" else -1, row["pole"], sep=",")
        """,
    )
    data = rd.Data({"pole": ["+ve", "-ve"], "y": [0, 0]}, observe="y ~ normal(u, 1)")
    model = {"command": f"{PYTHON} run.py {{conditions}} {{a}}", "conditions": "pole"}
    assert predict(problem(model, tmp_path, data=data), Z[:1]).tolist() == [[1, -1]]
