"""Every plot of a fit, by name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes

from retrodict.errors import ProblemError, choices, encodable
from retrodict.problem.settings import check_keys, check_type
from retrodict.report import checks, corner, curves, engines, fit, groups, maps, paper
from retrodict.report.canvas import Panel, draw
from retrodict.report.typesetting import STYLES, typeset
from retrodict.results.result import Result

PLOTS: dict[str, Callable[..., list[Panel]]] = {
    "fit": fit.fit_panels,
    "residuals": checks.residual_panels,
    "predictive": checks.predictive_panels,
    "curves": curves.curve_panels,
    "corner": corner.corner_panels,
    "groups": groups.group_panels,
    "cells": engines.cell_panels,
    "history": engines.history_panels,
    "traces": engines.trace_panels,
    "loss": engines.loss_panels,
    "runs": engines.run_panels,
    "states": maps.state_panels,
    "equations": maps.equation_panels,
    "fields": maps.field_panels,
}
_MOST_SAVED = 200


def plot(result: Result, kind: str, ax: Any = None, **options: Any) -> Any:
    _check_options(options, [kind], f"The {kind} plot")
    if "overlay" in _options_of(kind) and isinstance(ax, Axes):  # On one axes, no group is to be left out.
        options = {"overlay": True, **options}
    return draw(PLOTS[kind](result, **options), ax)


def files_for_paper(
    result: Result, kinds: Sequence[str], formats: str | Sequence[str], width: float | None, options: Mapping[str, Any]
) -> dict[str, bytes]:
    """By name: the figures of those kinds, or else every one that the page has, with captions and the estimates."""
    paper.check_format(formats, width)
    wanted = kinds or [kind for kind in PLOTS if kind != "history" or engines.history_is_cheap(result)]
    _check_options(options, wanted, "The call")
    files, captions = dict[str, bytes](), []
    for kind in wanted:
        given = {key: x for key, x in {"most": _MOST_SAVED, **options}.items() if key in _options_of(kind)}
        if panels := PLOTS[kind](result, **given):
            files |= paper.figure_files(kind, panels, formats, width)
            captions.append(" ".join([f"{kind}:", *dict.fromkeys(panel.caption for panel in panels)]))
        elif kinds:
            raise ProblemError(f"This fit has nothing for the {kind} plot. See docs/report.md for which fits have.")
    if kinds:
        return files
    texts = {f"estimates.{suffix}": typeset(result.summary, style) for style, suffix in STYLES.items()}
    texts["captions.txt"] = "\n\n".join(captions) + "\n"
    return files | {name: encodable(text).encode() for name, text in texts.items()}


def _check_options(options: Mapping[str, Any], kinds: Sequence[str], place: str) -> None:
    check_keys(options, {key: None for kind in kinds for key in _options_of(kind)}, place)
    for key, least in (("most", 1), ("fan", 0)):
        count = options.get(key, least)
        check_type(count, int, key)
        if count < least:
            raise ProblemError(f"{key} is {count}. Give {least} or more.")


def _options_of(kind: str) -> list[str]:
    if kind not in PLOTS:
        raise ProblemError(f"There is no plot {kind!r}.{choices(kind, PLOTS)}")
    return list(inspect.signature(PLOTS[kind]).parameters)[1:]
