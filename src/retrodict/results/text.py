"""A summary in plain words and aligned columns."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from retrodict.errors import listing, printable
from retrodict.results.summary import quoted

_WIDTH = 100
_METHODS = {"solver": "the solver", "pinn": "a B-PINN"}


def verdict(summary: Mapping[str, Any], passed: str = "Converged.") -> str:
    return passed if summary["converged"] else "NOT CONVERGED: these numbers are not the posterior yet."


def how_fitted(summary: Mapping[str, Any]) -> str:
    method = f" Equations by {_METHODS.get(summary['method'], summary['method'])}." if summary["method"] else ""
    engine = f"Engine {summary['engine']}, as" if summary["engine"] else "No engine, as"
    runs = f" {summary['model_runs']:,} model runs in" if summary["model_runs"] else " Took"
    reused = f" {summary['reused_runs']:,} stored runs were reused." if summary.get("reused_runs") else ""
    evidence, error = summary["log_evidence"], summary["log_evidence_error"]
    plus_minus = "" if error is None else f" ± {max(error, 0.01):.2f}"
    return f"{engine} {summary['engine_reason']}.{method}{runs} {summary['seconds']:.1f} s.{reused}" + (
        "" if evidence is None else f" Log evidence {evidence:.2f}{plus_minus}."
    )


def estimates(summary: Mapping[str, Any]) -> list[list[str]]:
    """The table of estimates, header first, rounded to the uncertainty. Columns that are empty are left out."""
    rows = [["", "mean", "sd", "unit", "95% interval", "68% interval", "median", "ess", "R-hat"]]
    # What describes the whole population comes before each group's own.
    for name, line in sorted(summary["parameters"].items(), key=lambda item: "[" in item[0]):
        shown = quoted(line)
        intervals = [f"{shown[low]} to {shown[high]}" for low, high in (("q025", "q975"), ("q16", "q84"))]
        checks = [f"{line['ess']:.0f}" if line["ess"] else "", f"{line['r_hat']:.3f}" if line["r_hat"] else ""]
        rows.append([name, shown["mean"], shown["sd"], line["unit"], *intervals, shown["q50"], *checks])
    kept = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*kept, strict=True)]


def missing_moments(summary: Mapping[str, Any]) -> str:
    """What a dash in the table of estimates means."""
    names = [name for name, line in summary["parameters"].items() if line["sd"] is None and line["q50"] is not None]
    note = f"A few far draws would decide the moments left out for {listing(names)}. Quote the median and an interval."
    return note if names else ""


def likeliest_counts(summary: Mapping[str, Any]) -> list[str]:
    """A sentence for each whole number that a few values account for."""
    sentences = []
    for name, line in summary["parameters"].items():
        shares = sorted(line.get("probabilities", {}).items(), key=lambda item: -item[1])[:5]
        if sum(share for _, share in shares) > 0.9:
            shown = [f"{value} ({share:.1%})" if share < 1 else f"{value} in every draw" for value, share in shares]
            sentences.append(f"{name} is {' or '.join(shown)}.")
    return sentences


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Names to the left, figures to the right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )


def bullets(messages: Sequence[str]) -> str:
    return "\n".join(
        textwrap.fill(
            printable(message),
            _WIDTH,
            initial_indent="- ",
            subsequent_indent="  ",
            break_on_hyphens=False,
            break_long_words=False,
        )
        for message in messages
    )


def as_text(summary: Mapping[str, Any]) -> str:
    parts = [
        printable(summary["title"]),
        aligned(estimates(summary)),
        textwrap.fill(printable(" ".join([*likeliest_counts(summary), missing_moments(summary)]).strip()), _WIDTH),
        f"{verdict(summary)}\n{textwrap.fill(how_fitted(summary), _WIDTH)}",
        bullets([finding["message"] for finding in summary["findings"]]),
    ]
    return "\n\n".join(filter(None, parts))
