"""fit, update, predict, report, export and figures."""

import json
import re
import sys
from argparse import Namespace
from pathlib import Path

from retrodict import posterior as library
from retrodict.cli.main import CONVERGED, NOT_CONVERGED
from retrodict.cli.output import ask, beside_fit, refuse_to_overwrite, status_of, working, write_table
from retrodict.errors import printable
from retrodict.results.folder import NEXT_RUNS_FILE, REPORT_FILE, SUMMARY_FILE
from retrodict.results.prediction import predict_table
from retrodict.results.storage import POSTERIOR_FILE


def fit(arguments: Namespace) -> int:
    if arguments.each:
        return _fit_each(arguments)
    out = arguments.out or Path(f"{arguments.problem.stem}-fit")
    with working(arguments, is_whole_fit=True) as options:
        posterior = library.fit(arguments.problem, out=out, report=arguments.report, **options)
    return _show(posterior, out, arguments.json)


def _fit_each(arguments: Namespace) -> int:
    from retrodict.batch.batch import TABLE_FILE, fit_each
    from retrodict.batch.running import FITS_FOLDER

    out = arguments.out or Path(f"{arguments.problem.stem}-by-" + re.sub(r"\W", "_", "_".join(arguments.each)))
    with working(arguments) as options:
        batch = fit_each(arguments.problem, arguments.each, out=out, report=arguments.report, **options)
    files = [name for name in (REPORT_FILE, TABLE_FILE, FITS_FOLDER) if (out / name).exists()]
    print(json.dumps(batch.info) if arguments.json else f"{batch!r}\n\nIn {out}: {', '.join(files)}")
    return CONVERGED if batch.converged else NOT_CONVERGED


def update(arguments: Namespace) -> int:
    out = arguments.out or Path(f"{arguments.fit.resolve().name}+{arguments.table.stem}")
    with working(arguments, is_whole_fit=True) as options:
        earlier = library.load(arguments.fit, arguments.problem)
        posterior = earlier.update(arguments.table, block=arguments.block, out=out, report=arguments.report, **options)
    if out.resolve() != arguments.fit.resolve():
        print(f"{arguments.fit} is unchanged. To add further readings, update {out}.", file=sys.stderr)
    return _show(posterior, out, arguments.json)


def predict(arguments: Namespace) -> int:
    refuse_to_overwrite(arguments.out, "curve_mean")
    posterior, columns = ask(arguments, predict_table, arguments.what)
    write_table(columns, arguments.out)
    return status_of(posterior)


def report(arguments: Namespace) -> int:
    posterior = library.load(arguments.fit, arguments.problem)
    out = arguments.out or (posterior.folder or arguments.fit.parent) / REPORT_FILE
    refuse_to_overwrite(out, "<!doctype html>")
    posterior.report(out)
    print(f"Wrote {out}")
    return CONVERGED


def export(arguments: Namespace) -> int:
    from retrodict.results.export import export as write_export

    held: dict[str, float | str] = {}
    for name, _, text in (entry.partition("=") for entry in arguments.set):
        try:
            held[name.strip()] = float(text)
        except ValueError:
            held[name.strip()] = text.strip()
    with working(arguments):
        posterior = library.load(arguments.fit, arguments.problem)
        with posterior.running() as context:  # A column may be named as an argument of `Posterior.export` is.
            remarks = write_export(posterior.result, Path(arguments.out), arguments.what, held, context)
    print("\n".join([*map(printable, remarks), f"Wrote {arguments.out}"]))
    return status_of(posterior)


def figures(arguments: Namespace) -> int:
    posterior, out = library.load(arguments.fit, arguments.problem), beside_fit(arguments, "figures")
    chosen = {"names": arguments.name, "observed": arguments.observed, "groups": arguments.group}
    options = {key: x for key, x in chosen.items() if x} | {"formats": arguments.format or "pdf"}
    paths = posterior.save_figures(out, arguments.kinds, width=arguments.width, **options)
    print(f"In {out}: {', '.join(path.name for path in paths)}")
    return status_of(posterior)


def _show(posterior: library.Posterior, out: Path, as_json: bool) -> int:
    if as_json:
        print(json.dumps(posterior.info))
    else:
        files = [name for name in (REPORT_FILE, SUMMARY_FILE, POSTERIOR_FILE, NEXT_RUNS_FILE) if (out / name).exists()]
        print(f"{posterior!r}\n\nIn {out}: {', '.join(files)}")
    return CONVERGED if posterior.converged else NOT_CONVERGED
