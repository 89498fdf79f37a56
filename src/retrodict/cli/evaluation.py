"""evaluate: the model at one point."""

import json
from argparse import Namespace
from dataclasses import asdict

from retrodict.cli.main import CONVERGED
from retrodict.cli.output import columns_as_text, given_values, save_study, study_path, working
from retrodict.numerics.rows import take
from retrodict.results.summary import as_json
from retrodict.results.text import aligned, bullets
from retrodict.studies import evaluation

_ROWS_SHOWN = 30


def evaluate(arguments: Namespace) -> int:
    table = study_path("evaluation", "log_density", arguments) if arguments.out or not arguments.json else None
    with working(arguments) as options:
        found = evaluation.evaluate(arguments.problem, given_values(arguments.set), **options)
    if arguments.json:
        plain = {key: getattr(found, key) for key in ("log_likelihood", "log_prior", "values")}
        print(json.dumps(as_json(plain | {"findings": list(map(asdict, found.findings)), "table": found.columns})))
    else:
        print(_as_text(found), flush=True)
    if table:
        save_study(table, found.columns, found.panels())
    return CONVERGED


def _as_text(found: evaluation.Evaluation) -> str:
    num_hidden = len(found.columns["row"]) - _ROWS_SHOWN
    more = f"\nand {num_hidden:,} more" if num_hidden > 0 else ""
    parts = [
        aligned([[name, f"{x:.6g}"] for name, x in found.values.items()]),
        columns_as_text(take(found.columns, slice(_ROWS_SHOWN))) + more,
        aligned([["log likelihood", f"{found.log_likelihood:.3f}"], ["log prior", f"{found.log_prior:.3f}"]]),
        bullets([finding.message for finding in found.findings]),
    ]
    return "\n\n".join(filter(None, parts))
