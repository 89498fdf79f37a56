"""The batch's report: the doubtful fits, each estimate across the samples, and then every fit."""

import warnings
from collections.abc import Sequence
from functools import partial
from html import escape

import numpy as np
import tomli_w
from matplotlib.axes import Axes

from retrodict.batch.outcomes import Outcome, parameter_names
from retrodict.batch.samples import described
from retrodict.problem.problem import Problem
from retrodict.report.axes import BLUE, GREY, ORANGE, RED, label_axes, label_ticks, legend_above, wants_log
from retrodict.report.canvas import Panel
from retrodict.report.page import document, figure
from retrodict.report.tables import boxed, bullet_list
from retrodict.results.units import with_unit
from retrodict.runtime.serialisation import State

_MOST_DOUBTFUL, _MOST_ROWS, _MOST_PARAMETERS = 200, 2000, 12
_COLOURS = {"ok": BLUE, "check": ORANGE, "not converged": RED}
_WIDTH, _HEIGHT = 240, 100


def page(
    problem: Problem, columns: Sequence[str], outcomes: Sequence[Outcome], verdict: str, notes: Sequence[str]
) -> str:
    doubtful, names = [o for o in outcomes if o.status != "ok"], parameter_names(outcomes)[:_MOST_PARAMETERS]
    box = boxed(f"<strong>{escape(verdict)}</strong>", outcomes[0].status in ("ok", "check"), bool(doubtful))
    in_order = sorted(outcomes, key=lambda outcome: outcome.position)
    panels = [
        Panel(
            f"{name}: each sample's median and 95% interval.",
            partial(_across, name, with_unit(problem, name), columns, in_order),
        )
        for name in names
    ]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A label in a script that the font lacks is still in the table.
        plots = "".join(figure(panel.caption, [panel]) for panel in panels)
    cards = "".join(_card(outcome, columns) for outcome in doubtful[:_MOST_DOUBTFUL])
    key = '<p class="small">Each sketch of the readings and the model is followed by one of the residuals.</p>'
    body = f"""{box}
{bullet_list(notes)}
{f"<h2>Doubtful fits</h2>{key}{cards}{_rest(len(doubtful) - _MOST_DOUBTFUL)}" if doubtful else ""}
<h2>Across the samples</h2>
<div class="plots">{plots}</div>
<h2>Every fit</h2>
<p class="small">Mean ± sd. For one sample's whole report, run <code>retrodict report</code> on its folder.</p>
{_table(problem, outcomes[:_MOST_ROWS], columns, names)}{_rest(len(outcomes) - _MOST_ROWS)}
<h2>The problem</h2>
<pre>{escape(tomli_w.dumps(problem.stated()))}</pre>"""
    return document(problem.title or "retrodict fits", body)


def _rest(count: int) -> str:
    return f"<p>{count:,} more are in fits.csv.</p>" if count > 0 else ""


def _card(outcome: Outcome, columns: Sequence[str]) -> str:
    sketches = "".join(_sketch(each, 1.0) for sketch in outcome.sketches for each in (sketch, _residuals(sketch)))
    heading = f"{described(columns, outcome.labels)}: {outcome.status}"
    return f"<section><h3>{escape(heading)}</h3>{sketches}{bullet_list(outcome.messages)}</section>\n"


def _residuals(sketch: State) -> State:
    y, curve = (np.array(sketch[key], float) for key in ("y", "curve"))
    return {**sketch, "name": f"residual of {sketch['name']}", "y": y - curve, "curve": 0 * curve}


def _table(problem: Problem, outcomes: Sequence[Outcome], columns: Sequence[str], names: Sequence[str]) -> str:
    rows = []
    for o in outcomes:
        cells = [o.status, *o.estimates(names)]
        sketch = "".join(_sketch(sketch, 0.45) for sketch in o.sketches[:1])
        figures = "".join(f"<td>{escape(cell)}</td>" for cell in cells)
        rows.append(f"<tr><th>{escape(' '.join(o.labels))}</th><td>{sketch}</td>{figures}</tr>\n")
    labels = [" ".join(columns), "", "status", *(with_unit(problem, name) for name in names)]
    head = "".join(f"<th>{escape(label)}</th>" for label in labels)
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{"".join(rows)}</tbody></table></div>'


def _sketch(sketch: State, scale: float) -> str:
    """Readings and model with no axes. A thousand of these by Matplotlib would take longer than the fits."""
    x, y, curve = (np.array(sketch[key], float) for key in ("x", "y", "curve"))
    if not (shown := np.isfinite(x + y + curve)).any():
        return ""
    x, heights = np.log(x[shown]) if wants_log(x[shown]) else x[shown], np.array([y[shown], curve[shown]])
    across = 4 + (_WIDTH - 8) * (x - x.min()) / (np.ptp(x) or 1)
    dots, line = _HEIGHT - 4 - (_HEIGHT - 8) * (heights - heights.min()) / (np.ptp(heights) or 1)
    title = escape(f"{sketch['name']} against {sketch['along']}")
    return (
        f'<svg role="img" aria-label="{title}" viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{scale * _WIDTH:.0f}" '
        f'fill="none" stroke-linecap="round"><title>{title}</title><path stroke="{GREY}" stroke-width="5" d="'
        + "".join(f"M{a:.0f} {b:.0f}h0" for a, b in zip(across, dots, strict=True))
        + f'"/><polyline stroke="{BLUE}" stroke-width="2" points="'
        + " ".join(f"{a:.0f},{b:.0f}" for a, b in zip(across, line, strict=True))
        + '"/></svg>'
    )


def _across(name: str, label: str, columns: Sequence[str], outcomes: Sequence[Outcome], ax: Axes) -> None:
    points = np.array([[o.lines.get(name, {}).get(key) for key in ("q025", "q50", "q975")] for o in outcomes], float)
    for status, colour in _COLOURS.items():
        if (index := np.flatnonzero([outcome.status == status for outcome in outcomes])).size:
            ax.vlines(index, points[index, 0], points[index, 2], colour, linewidth=0.8)
            ax.plot(index, points[index, 1], ".", color=colour, markersize=5 if len(points) < 200 else 2, label=status)
    ax.set_yscale("log" if wants_log(points[np.isfinite(points)]) else "linear")
    label_axes(ax, " ".join(columns), label)
    label_ticks(ax, [" ".join(outcome.labels) for outcome in outcomes])
    legend_above(ax)
