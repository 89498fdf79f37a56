import json

import pytest

from retrodict.cli.examples import FOLDER
from retrodict.cli.main import main

QUICK = {"ball", "rod", "predator_prey", "population_pk", "simulator", "diode_table"}
NAMES = sorted(path.name for path in FOLDER.iterdir() if path.name != "__pycache__")


def test_the_list_names_every_example(capsys):
    assert main(["example"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[:-2]] == NAMES
    assert set(NAMES) > QUICK


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]
)
def test_an_example_converges_and_gets_its_whole_report(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["example", name, "--fit"]) == 0
    assert json.loads((tmp_path / f"{name}-fit" / "summary.json").read_text())["converged"]
    page = (tmp_path / f"{name}-fit" / "report.html").read_text(encoding="utf-8")
    assert page.count("<img") >= 3
    assert "is left out" not in page
    assert len(page) < 3_000_000
