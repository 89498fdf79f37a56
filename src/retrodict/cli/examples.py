"""example: list the examples, or copy one here."""

import shutil
import tomllib
from argparse import Namespace
from pathlib import Path

from retrodict.cli.main import CONVERGED, main
from retrodict.errors import ProblemError, choices

FOLDER = Path(__file__).parents[1] / "examples"


def example(arguments: Namespace) -> int:
    problems = {path.stem: path for path in sorted(FOLDER.glob("*/*.toml")) if path.stem == path.parent.name}
    name = arguments.name
    if name is None:
        for stem, path in problems.items():
            print(f"{stem:{max(map(len, problems))}}  {tomllib.loads(path.read_text(encoding='utf-8'))['title']}")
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
    ending = "\n" if arguments.fit else f"Next: retrodict fit {name}.toml"
    print(f"Copied {', '.join(path.name for path in files)}. {ending}")
    return main(["fit", f"{name}.toml"]) if arguments.fit else CONVERGED
