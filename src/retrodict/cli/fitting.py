"""fit, update, predict and report."""

import json
import sys
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from retrodict import posterior as library
from retrodict.cli.main import CONVERGED, NOT_CONVERGED
from retrodict.cli.progress import working
from retrodict.core.plain import replacing
from retrodict.errors import ProblemError
from retrodict.fitting.run import Options
from retrodict.results.folder import NEXT_RUNS_FILE, REPORT_FILE, SUMMARY_FILE
from retrodict.results.storage import POSTERIOR_FILE
from retrodict.tables import write_csv


def fit(arguments: Namespace) -> int:
    out = arguments.out or Path(f"{arguments.problem.stem}-fit")
    with working(arguments) as options:
        posterior = library.fit(arguments.problem, out=out, report=not arguments.no_report, **options)
    return _show(posterior, out, arguments.json)


def update(arguments: Namespace) -> int:
    out = arguments.out or Path(f"{arguments.fit.resolve().name}+{arguments.table.stem}")
    with working(arguments) as options:
        earlier = library.load(arguments.fit, arguments.problem)
        posterior = earlier.update(
            arguments.table, block=arguments.block, out=out, report=not arguments.no_report, **options
        )
    print(f"{arguments.fit} is unchanged. To add further readings, update {out}.", file=sys.stderr)
    return _show(posterior, out, arguments.json)


def predict(arguments: Namespace) -> int:
    refuse_to_overwrite(arguments.out, "curve_mean")
    with working(arguments) as options:
        posterior = library.load(arguments.fit, arguments.problem)
        settings = Options(seed=posterior.info["seed"], **options)
        columns = posterior.predict_columns(arguments.table, arguments.what, arguments.draws, {}, settings)
    write_table(columns, arguments.out)
    return status_of(posterior)


def report(arguments: Namespace) -> int:
    posterior = library.load(arguments.fit, arguments.problem)
    out = arguments.out or (posterior.folder or arguments.fit.parent) / REPORT_FILE
    refuse_to_overwrite(out, "<!doctype html>")
    posterior.report(out)
    print(f"Wrote {out}")
    return CONVERGED


def status_of(posterior: library.Posterior) -> int:
    """What is built on a fit that did not converge is no better than that fit."""
    if posterior.converged:
        return CONVERGED
    print("The fit did not converge, so these figures are not from the posterior. See its findings.", file=sys.stderr)
    return NOT_CONVERGED


def refuse_to_overwrite(out: Path | None, mark: str) -> None:
    """Only an earlier output of the same command, which has `mark` in its first line, may be replaced."""
    if out and out.is_file() and out.stat().st_size:
        with out.open("rb") as file:
            if mark.encode() not in file.readline(100_000):
                raise ProblemError(f"--out {out} exists, and this command did not write it. Choose another name.")


def write_table(columns: Mapping[str, Any], out: Path | None) -> None:
    if out is None:
        write_csv(sys.stdout, columns)
        return
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as scratch:
        write_csv(scratch, columns)
    print(f"Wrote {out}", file=sys.stderr)


def _show(posterior: library.Posterior, out: Path, as_json: bool) -> int:
    if as_json:
        print(json.dumps(posterior.info))
    else:
        files = [name for name in (REPORT_FILE, SUMMARY_FILE, POSTERIOR_FILE, NEXT_RUNS_FILE) if (out / name).exists()]
        print(f"{posterior!r}\n\nIn {out}: {', '.join(files)}")
    return CONVERGED if posterior.converged else NOT_CONVERGED
