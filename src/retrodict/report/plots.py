"""Every plot of a fit, by name."""

import inspect
from collections.abc import Callable
from typing import Any

from retrodict.errors import ProblemError, choices
from retrodict.problem.settings import check_keys
from retrodict.report import corner, curves, engines, maps
from retrodict.report.canvas import Panel, draw
from retrodict.results.result import Result

PLOTS: dict[str, Callable[..., list[Panel]]] = {
    "fit": curves.fit_panels,
    "residuals": curves.residual_panels,
    "corner": corner.corner_panels,
    "cells": engines.cell_panels,
    "history": engines.history_panels,
    "traces": engines.trace_panels,
    "loss": engines.loss_panels,
    "runs": engines.run_panels,
    "states": maps.state_panels,
    "equations": maps.equation_panels,
    "fields": maps.field_panels,
}


def plot(result: Result, kind: str, ax: Any = None, **options: Any) -> Any:
    if kind not in PLOTS:
        raise ProblemError(f"There is no plot {kind!r}.{choices(kind, PLOTS)}")
    check_keys(options, list(inspect.signature(PLOTS[kind]).parameters)[1:], f"The {kind} plot")
    return draw(PLOTS[kind](result, **options), ax)
