"""The commands and their options. This imports nothing heavy, so that `--help` is instant."""

import argparse
import re
from pathlib import Path
from typing import Any

from retrodict.version import __version__

_EXIT_STATUS = "Exit status: 0 converged, 3 finished but not converged, 2 bad input, 1 anything else."


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="retrodict",
        description="From measurements and a model to unknowns with error bars. Start with: retrodict example ball",
        epilog=_EXIT_STATUS,
    )
    root.add_argument("--version", action="version", version=f"retrodict {__version__}")
    commands = root.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, module: str, purpose: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        sub.set_defaults(handler=(module, name))
        return sub

    fit = command("fit", "fitting", "find the posterior; the same command again resumes")
    fit.epilog = _EXIT_STATUS
    _problem(fit)
    fit.add_argument("--out", type=Path, metavar="DIR", help="the folder for results (default: NAME-fit)")
    fit.add_argument(
        "--each",
        action="append",
        metavar="COLUMN",
        help="a separate fit for each label, into NAME-by-COLUMN; repeatable",
    )
    fit.add_argument("--audit", action="store_true", help="fit equations by solver and B-PINN, and compare them")
    _fit_options(fit, writes=True)

    check = command("check", "checking", "show what was read, and try the model at a few draws from the prior")
    _problem(check)
    _seed(check)

    evaluate = command("evaluate", "evaluation", "score the model at one point, and show it beside the readings")
    _problem(evaluate)
    _set(evaluate, "a value; any that is not given is its `start`, else its prior's median")
    evaluate.add_argument("--json", action="store_true", help="print JSON, and write nothing unless --out is given")
    evaluate.add_argument("--out", type=Path, metavar="DIR", help="for the table and plot (default: NAME-evaluation)")
    _workers(evaluate)

    importing = command("import", "importing", "write a PEtab problem or an SBML model as a problem file")
    importing.set_defaults(handler=("importing", "import_problem"))
    importing.add_argument("problem", type=Path, metavar="FILE", help="PEtab's YAML file, or an SBML file")
    importing.add_argument("--out", type=Path, metavar="FILE", help="default: NAME.toml, with NAME.csv beside it")

    example = command("example", "examples", "list the examples, or copy one here")
    example.add_argument("name", nargs="?", metavar="NAME")
    example.add_argument("--fit", action="store_true", help="also fit it")

    predict = command("predict", "fitting", "predict at the conditions in a table, as CSV")
    _posterior(predict)
    predict.add_argument("table", type=Path, metavar="CONDITIONS")
    predict.add_argument(
        "--what", action="append", metavar="EXPRESSION", help="an observed column or any expression; repeatable"
    )
    _draws(predict)
    _csv(predict)
    _workers(predict)

    update = command("update", "fitting", "find the joint posterior of a fit's data and new readings")
    _posterior(update)
    update.add_argument("table", type=Path, metavar="NEW_DATA")
    update.add_argument("--block", type=int, metavar="N", help="which [[data]] block the new table is like")
    update.add_argument(
        "--out", type=Path, metavar="DIR", help="the folder for results (default: FIT+NAME, after the table)"
    )
    _fit_options(update, writes=True)

    report = command("report", "fitting", "write the report of a saved fit")
    _posterior(report)
    report.add_argument("--out", type=Path, metavar="FILE", help="default: report.html in the fit's folder")

    figures = command("figures", "fitting", "write figures at print size, their numbers, and the table of estimates")
    _posterior(figures)
    figures.add_argument("kinds", nargs="*", metavar="KIND", help="such as fit, corner or curves (default: all)")
    for name, purpose in [("name", "a parameter or curve"), ("observed", "a column"), ("group", "a group")]:
        figures.add_argument(f"--{name}", action="append", metavar="NAME", help=f"{purpose} to show; repeatable")
    _figure_options(figures, "FIT-figures")

    export = command("export", "fitting", "write the mean, sd and quantiles of states and fields over the domain")
    _posterior(export)
    export.add_argument("--out", type=Path, metavar="FILE", required=True, help=".nc for xarray, or .vtu for ParaView")
    export.add_argument(
        "--what", action="append", metavar="EXPRESSION", help="default: every state and field; repeatable"
    )
    _set(export, "hold a time, a coordinate or a column at one value")

    _add_studies(command)
    return root


def _add_studies(command: Any) -> None:
    compare = command("compare", "studies", "rank fits of the same data by evidence and leave-one-out score")
    compare.add_argument("fits", nargs="+", type=Path, metavar="FIT")
    _csv(compare, "also write the table to this file")

    profile = command("profile", "profiles", "find profile likelihoods: what the readings alone say of each parameter")
    _posterior(profile)
    profile.add_argument(
        "names", nargs="*", metavar="NAME", help="parameters or derived quantities (default: the former)"
    )
    profile.add_argument("--json", action="store_true", help="print the intervals as JSON")
    _figure_options(profile, "FIT-profile")
    _workers(profile)

    suggest = command("suggest", "studies", "rank candidate measurements by the information they would give")
    _posterior(suggest)
    suggest.add_argument("table", type=Path, metavar="CANDIDATES")
    suggest.add_argument(
        "--on", action="append", metavar="NAME", help="what to learn about; repeatable (default: all parameters)"
    )
    _draws(suggest)
    _csv(suggest, "also write the whole ranking to this file")
    _workers(suggest)

    simulate = command("simulate", "studies", "make data at the rows of the problem's tables")
    _problem(simulate)
    _set(simulate, "a true value; any that is not given is drawn from its prior")
    simulate.add_argument("--block", type=int, metavar="N", help="which [[data]] block to write, if there are several")
    _csv(simulate)
    _seed(simulate)

    calibrate = command("calibrate", "studies", "check by simulation that the problem's intervals cover the truth")
    _problem(calibrate)
    calibrate.add_argument("--fits", type=int, default=100, metavar="N", help="how many data sets (default: 100)")
    calibrate.add_argument("--simulate-with", type=Path, metavar="PROBLEM", help="make the data with another problem")
    calibrate.add_argument("--out", type=Path, metavar="DIR", help="default: NAME-calibration")
    _fit_options(calibrate, writes=False)

    sweep = command("sweep", "studies", "refit across values of one setting, a row filter or a simulated noise level")
    sweep._negative_number_matcher = re.compile(r"-\.?\d")  # Before Python 3.14, -1e-2 is taken for an option.
    _problem(sweep)
    sweep.add_argument(
        "setting", metavar="SETTING", help="a key such as pinn.residual_sd or define.K, or: where, noise"
    )
    sweep.add_argument("values", nargs="+", metavar="VALUE")
    _set(sweep, "a true value, to simulate the data instead of reading them")
    sweep.add_argument("--reference", metavar="'NAME = EXPRESSION'", help="report the relative L2 error against this")
    sweep.add_argument("--out", type=Path, metavar="DIR", help="default: NAME-sweep")
    _fit_options(sweep, writes=False)


def _problem(command: argparse.ArgumentParser) -> None:
    command.add_argument("problem", type=Path, metavar="PROBLEM", help="the problem file, or PEtab's YAML file")


def _posterior(command: argparse.ArgumentParser) -> None:
    command.add_argument("fit", type=Path, metavar="FIT", help="the folder that `retrodict fit` wrote")
    command.add_argument("--problem", type=Path, metavar="FILE", help="the problem file, to use its program or table")


def _figure_options(command: argparse.ArgumentParser, folder: str) -> None:
    command.add_argument("--format", action="append", metavar="NAME", help="pdf, svg or png; repeatable")
    command.add_argument("--width", type=float, metavar="MM", help="default: 85 for one panel, and 170 for more")
    command.add_argument("--out", type=Path, metavar="DIR", help=f"default: {folder}")


def _draws(command: argparse.ArgumentParser) -> None:
    command.add_argument("--draws", type=int, metavar="N", help="how many posterior draws, and so model runs, to use")
    command.add_argument("--new-groups", action="store_true", help="take labels that the data lack for new groups")


def _set(command: argparse.ArgumentParser, purpose: str) -> None:
    command.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help=f"{purpose}; repeatable")


def _csv(command: argparse.ArgumentParser, purpose: str = "default: standard output") -> None:
    command.add_argument("--out", type=Path, metavar="FILE", help=purpose)


def _seed(command: argparse.ArgumentParser) -> None:
    command.add_argument("--seed", type=int, metavar="N", help="the same seed gives the same numbers (default: 0)")


def _workers(command: argparse.ArgumentParser) -> None:
    command.add_argument("--workers", type=int, metavar="N", help="processes to use (default: one per core)")
    command.add_argument("--scheduler", metavar="ADDRESS", help="send simulator runs to this Dask scheduler")


def _fit_options(command: argparse.ArgumentParser, writes: bool) -> None:
    _seed(command)
    command.add_argument("--engine", metavar="NAME", help="auto, grid, smc, nuts, hmc, laplace or emulator")
    command.add_argument("--ess", type=int, metavar="N", help="the effective size to reach (a fit's default: 2000)")
    _workers(command)
    if writes:
        command.add_argument("--fresh", action="store_true", help="reuse neither the checkpoint nor stored runs")
        command.add_argument("--json", action="store_true", help="print the summary as JSON, and nothing else")
        command.add_argument("--no-report", action="store_false", dest="report", help="do not write report.html")
