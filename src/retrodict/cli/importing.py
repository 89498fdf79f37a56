"""import: another field's files as a problem file."""

from argparse import Namespace
from pathlib import Path

from retrodict.cli.main import CONVERGED
from retrodict.errors import ProblemError, listing, printable
from retrodict.fitting.run import set_up
from retrodict.importers.writing import write_problem
from retrodict.problem.problem import IMPORTED, Problem


def import_problem(arguments: Namespace) -> int:
    if arguments.problem.suffix.lower() not in IMPORTED:
        raise ProblemError(
            f"{arguments.problem} is neither PEtab nor SBML. Give a file that ends in one of {listing(IMPORTED)}."
        )
    problem = Problem.load(arguments.problem)
    set_up(problem)  # Refuses what cannot be fitted, before anything is written.
    out = arguments.out or Path()
    paths = write_problem(problem, out if out.suffix == ".toml" else out / f"{arguments.problem.stem}.toml")
    advice = f"retrodict fit {paths[0]}"
    if not problem.data:
        advice = "set its domain, move the unknowns from [define] to [parameters], and add [[data]]."
    print(printable(f"Wrote {' and '.join(map(str, paths))}. Next: {advice}"))
    return CONVERGED
