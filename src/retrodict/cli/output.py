"""What several commands share: progress, tables, and work built on a stored fit."""

import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from retrodict.cli.main import CONVERGED, NOT_CONVERGED
from retrodict.cli.progress import ProgressDisplay
from retrodict.errors import ProblemError
from retrodict.numerics.rows import Columns
from retrodict.posterior import Posterior, load
from retrodict.results.folder import check_replaceable
from retrodict.results.prediction import Question
from retrodict.results.result import Result
from retrodict.results.text import aligned
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import replacing
from retrodict.tables import write_csv
from retrodict.tables.write import as_integers


def ask(
    arguments: Namespace, answer: Callable[[Result, Question, Context], Columns], what: list[str] | None = None
) -> tuple[Posterior, Columns]:
    """The stored fit, and its answer at the rows of the table that was named."""
    question = Question(table=arguments.table, what=what, num_draws=arguments.draws, new_groups=arguments.new_groups)
    with working(arguments) as options:
        posterior = load(arguments.fit, arguments.problem)
        with posterior.running(**options) as context:
            return posterior, answer(posterior.result, question, context)


def status_of(posterior: Posterior) -> int:
    """What is built on a fit that did not converge is no better than that fit."""
    if posterior.converged:
        return CONVERGED
    print("The fit did not converge, so these figures are not from the posterior. See its findings.", file=sys.stderr)
    return NOT_CONVERGED


def refuse_to_overwrite(out: Path | None, mark: str) -> None:
    """Only an earlier output of the same command, which has the cell `mark` in its first line, may be replaced."""
    if out:
        check_replaceable(out, rf"([^\n]*,)?{re.escape(mark)}[,\r\n]|\n\Z".encode())


def write_table(columns: Mapping[str, Any], out: Path | None) -> None:
    columns = {name: as_integers(np.asarray(column)) for name, column in columns.items()}
    if out is None:
        write_csv(sys.stdout, columns)
        return
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as scratch:
        write_csv(scratch, columns)
    print(f"Wrote {out}", file=sys.stderr)


@contextmanager
def working(arguments: Namespace, is_whole_fit: bool = False) -> Iterator[dict[str, Any]]:
    """The fit options that were typed, with a display. Meanwhile, what a user's model prints goes to standard error."""
    names = ("seed", "engine", "ess", "workers", "scheduler", "audit", "fresh")
    given = {name: value for name in names if (value := getattr(arguments, name, None)) is not None}
    with closing(ProgressDisplay(is_whole_fit)) as display, redirect_stdout(sys.stderr):
        yield given | display.options


def beside_fit(arguments: Namespace, suffix: str) -> Path:
    """The folder for what is made from a stored fit. It lies outside the fit's own, which a refit would outdate."""
    fit = arguments.fit.resolve()
    return arguments.out or Path(f"{(fit if fit.is_dir() else fit.parent).name}-{suffix}")


def study_path(study: str, mark: str, arguments: Namespace) -> Path:
    """Checked before any work, with the figure beside it, which is the study's own only if the table is too."""
    out = arguments.out or Path(f"{arguments.problem.stem}-{study}")
    if out.exists() and not out.is_dir():
        raise ProblemError(f"--out {out} is a file, but {study} writes a folder. Choose another name.")
    table = out / f"{study}.csv"
    refuse_to_overwrite(table, mark)
    check_replaceable(table.with_suffix(".png"), rb"(?s)\x89PNG.{,100}Matplotlib" if table.exists() else None)
    return table


def save_study(table: Path, columns: Mapping[str, np.ndarray], panels: Sequence[Any]) -> None:
    from retrodict.report.canvas import save

    write_table(columns, table)
    if panels:
        figure = table.with_suffix(".png")
        save(panels, figure)
        print(f"Wrote {figure}", file=sys.stderr)


def given_values(settings: Sequence[str]) -> dict[str, float]:
    values = {}
    for setting in settings:
        name, _, value = setting.rpartition("=")
        try:
            values[name.strip()] = float(value)
        except ValueError:
            raise ProblemError(f"--set {setting} gives no number. Write it as --set g=9.81.") from None
    return values


def as_cell(value: Any) -> str:
    return ("-" if np.isnan(value) else f"{value:.5g}") if isinstance(value, float) else str(value)


def columns_as_text(columns: Mapping[str, np.ndarray]) -> str:
    cells = [[key, *map(as_cell, column)] for key, column in columns.items()]
    return aligned(list(zip(*(column for column in cells if set(column[1:]) != {"-"}), strict=True)))
