"""compare, suggest, simulate, calibrate and sweep."""

import os
import sys
import tomllib
from argparse import Namespace
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from retrodict.cli.main import CONVERGED, NOT_CONVERGED
from retrodict.cli.output import (
    as_cell,
    ask,
    columns_as_text,
    given_values,
    refuse_to_overwrite,
    save_study,
    status_of,
    study_path,
    working,
    write_table,
)
from retrodict.errors import ProblemError, printable
from retrodict.problem.problem import Problem
from retrodict.results.text import aligned
from retrodict.studies import calibration, comparison, design, simulation, sweeps

_BEST_SHOWN = 10


def compare(arguments: Namespace) -> int:
    refuse_to_overwrite(arguments.out, "loo_difference")
    columns = comparison.comparison(arguments.fits)
    rows = [["model", "log evidence", "probability", "leave-one-out", "behind the best", "unreliable readings"]]
    for i, name in enumerate(columns["model"]):
        evidence, loo, behind = (
            "-" if np.isnan(x := columns[key][i]) else f"{x:.2f} ± {np.nan_to_num(columns[f'{key}_error'][i]):.2f}"
            for key in ("log_evidence", "loo", "loo_difference")
        )
        probability, unreliable = as_cell(columns["probability"][i]), as_cell(columns["loo_unreliable"][i])
        rows.append([name, evidence, probability, loo, behind, unreliable])
    print(f"{aligned(rows)}\n\nHigher is better. A difference under twice its error settles nothing.")
    if np.isnan(columns["log_evidence"]).any():
        print("Probabilities need the evidence of every fit. Where chains ran, refit with --engine smc to get it.")
    if arguments.out:
        write_table(columns, arguments.out)
    return CONVERGED


def suggest(arguments: Namespace) -> int:
    refuse_to_overwrite(arguments.out, "information_bits")
    posterior, columns = ask(arguments, partial(design.ranking, on=arguments.on or ()))
    print(columns_as_text({key: column[:_BEST_SHOWN] for key, column in columns.items()}))
    if arguments.out:
        write_table(columns, arguments.out)
    return status_of(posterior)


def simulate(arguments: Namespace) -> int:
    problem = Problem.load(arguments.problem)
    if arguments.out and os.path.lexists(arguments.out):  # Simulated readings look just like real ones.
        raise ProblemError(
            f"--out {arguments.out} exists, and may hold real readings. Remove it, or choose another name."
        )
    block = arguments.block or (1 if len(problem.data) <= 1 else 0)
    if problem.data and not 1 <= block <= len(problem.data):
        raise ProblemError(
            f"The problem has {len(problem.data)} [[data]] blocks. Write each with --block N and the same --seed."
        )
    with working(arguments):
        made = simulation.simulate(problem, given_values(arguments.set), seed=arguments.seed or 0)
    _show_truth(made.truth)
    write_table(made.problem.data[block - 1].file, arguments.out)
    return CONVERGED


def calibrate(arguments: Namespace) -> int:
    from retrodict.report.studies import rank_panels

    table = study_path("calibration", "coverage_50", arguments)
    with working(arguments) as options:
        outcome = calibration.calibrate(
            arguments.problem, fits=arguments.fits, simulate_with=arguments.simulate_with, **options
        )
    print(f"{columns_as_text(outcome.columns())}\n\n{printable(outcome.verdict)}")
    save_study(table, outcome.columns(), rank_panels(outcome.ranks))
    return CONVERGED if outcome.passed else NOT_CONVERGED


def sweep(arguments: Namespace) -> int:
    values = arguments.values if arguments.setting == "where" else [_value(word) for word in arguments.values]
    table = study_path("sweep", "divergences", arguments)
    with working(arguments) as options:
        truth = given_values(arguments.set)
        outcome = sweeps.sweep(
            arguments.problem, arguments.setting, values, truth=truth, reference=arguments.reference, **options
        )
    _show_truth(outcome.truth)
    print(columns_as_text(outcome.columns()))
    save_study(table, outcome.columns(), outcome.panels())
    return CONVERGED if all(posterior.converged for posterior in outcome.posteriors) else NOT_CONVERGED


def _show_truth(truth: Mapping[str, float]) -> None:
    if truth:
        print(printable("Simulated at " + ", ".join(f"{name} = {x:.6g}" for name, x in truth.items())), file=sys.stderr)


def _value(word: str) -> Any:
    """A number, list or boolean as TOML would read it; anything else is text."""
    try:
        return tomllib.loads(f"value = {word}")["value"]
    except tomllib.TOMLDecodeError:
        return word
