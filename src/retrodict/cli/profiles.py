"""profile: likelihood intervals beside the posterior's."""

import json
import math
import sys
from argparse import Namespace
from dataclasses import asdict

from retrodict.cli.main import NOT_CONVERGED
from retrodict.cli.output import beside_fit, status_of, working
from retrodict.posterior import load
from retrodict.report.paper import check_format
from retrodict.results.folder import check_own
from retrodict.results.summary import as_json, quoted, rounded
from retrodict.results.text import aligned, bullets
from retrodict.studies import profiles


def profile(arguments: Namespace) -> int:
    out, formats = beside_fit(arguments, "profile"), arguments.format or ["pdf", "png"]
    check_format(formats, arguments.width)
    check_own(out, ["intervals.csv", *(f"profile.{suffix}" for suffix in ("csv", *formats))])
    with working(arguments) as options:
        posterior = load(arguments.fit, arguments.problem)
        found = profiles.profile(posterior, arguments.names, **options)
    rows = [dict(zip(found.columns, row, strict=True)) for row in zip(*found.columns.values(), strict=True)]
    if arguments.json:
        plain = {
            "parameters": {row.pop("parameter"): row for row in rows},
            "findings": list(map(asdict, found.findings)),
        }
        print(json.dumps(as_json({"best_log_likelihood": found.best_log_likelihood, **plain})))
    else:
        header = ["", "best fit", "unit", "95% interval", "68% interval", "posterior's 95%"]
        table = [header, *(_cells(row, posterior.info["parameters"][row["parameter"]]) for row in rows)]
        table = list(map(list, zip(*(column for column in zip(*table, strict=True) if any(column[1:])), strict=True)))
        notes = bullets([finding.message for finding in found.findings])
        print(
            f"{aligned(table)}\n\nBest log likelihood {found.best_log_likelihood:.3f}.\n\n{notes}".rstrip(), flush=True
        )
    paths = found.save(out, formats, arguments.width)
    print(f"In {out}: {', '.join(path.name for path in paths)}", file=sys.stderr)
    return NOT_CONVERGED if any(f.kind == "not_converged" for f in found.findings) else status_of(posterior)


def _cells(row: dict, line: dict) -> list[str]:
    def shown(x: float) -> str:
        gaps = [abs(row[key] - row["best_fit"]) for key in ("low_68", "high_68")]
        return "no limit" if math.isinf(x) else rounded(x, min(*gaps, abs(x)) if math.isfinite(sum(gaps)) else abs(x))

    intervals = [f"{shown(row[f'low_{level}'])} to {shown(row[f'high_{level}'])}" for level in (95, 68)]
    return [
        row["parameter"],
        shown(row["best_fit"]),
        row["unit"],
        *intervals,
        "{q025} to {q975}".format(**quoted(line)),
    ]
