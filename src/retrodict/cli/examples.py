"""example: list the examples, or copy one here."""

import shutil
import tomllib
from argparse import Namespace
from pathlib import Path

from retrodict.cli.main import CONVERGED, main
from retrodict.errors import ProblemError, choices

FOLDER = Path(__file__).parents[1] / "examples"


def example(arguments: Namespace) -> int:
    problems = {path.stem: path for path in sorted(FOLDER.glob("*/*.*ml")) if _is_problem(path)}
    name = arguments.name
    if name is None:
        for stem, path in problems.items():
            print(f"{stem:{max(map(len, problems))}}  {_title(path)}")
        print("\nCopy one here with: retrodict example NAME")
        return CONVERGED
    if name not in problems:
        raise ProblemError(f"There is no example {name!r}.{choices(name, problems)}")
    files = [path for path in sorted(problems[name].parent.iterdir()) if path.is_file()]
    for path in files:
        if (here := Path(path.name)).exists() and here.read_bytes() != path.read_bytes():
            raise ProblemError(f"A different {here} is already here. Move it, or copy the example in another folder.")
    for path in files:
        shutil.copyfile(path, path.name)
    ending = "\n" if arguments.fit else f"Next: retrodict fit {problems[name].name}"
    print(f"Copied {', '.join(path.name for path in files)}. {ending}")
    return main(["fit", problems[name].name]) if arguments.fit else CONVERGED


def _is_problem(path: Path) -> bool:
    return path.stem == path.parent.name and path.suffix in (".toml", ".yaml")


def _title(path: Path) -> str:
    """PEtab has no key for one, so it is the first comment."""
    text = path.read_text(encoding="utf-8")
    return tomllib.loads(text)["title"] if path.suffix == ".toml" else text.splitlines()[0].removeprefix("# ")
