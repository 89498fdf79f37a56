"""Runs the code on every page of the manual. A block that starts with `# name.ext` is a file for the others."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE = re.compile(r"# ([\w-]+\.\w+)\n")


def script_of(page):
    """Lines of a `console` block that start with `$ retrodict` run too, and must exit with 0."""
    steps = []
    for language, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        if named := FILE.match(text):
            steps.append(f"__import__('pathlib').Path({named[1]!r}).write_text({text[named.end() :]!r}, 'utf-8')")
        elif language == "python":
            steps.append(text)
        elif language == "console":
            commands = [shlex.split(line)[2:] for line in text.splitlines() if line.startswith("$ retrodict ")]
            steps += [f"assert __import__('retrodict.cli.main').cli.main.main({words!r}) == 0" for words in commands]
    return "\n".join(steps)


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    (tmp_path / "the_page.py").write_text(script_of(page), encoding="utf-8")
    run = subprocess.run([sys.executable, "the_page.py"], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr[-3000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", page.read_text(encoding="utf-8")))
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
