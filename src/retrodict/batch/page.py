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
from retrodict.report.canvas import BLUE, GREY, ORANGE, RED, Panel, label_axes, legend_above, plain, wants_log
from retrodict.report.page import document, figure
from retrodict.report.tables import boxed
from retrodict.runtime.serialisation import State

_MOST_DOUBTFUL, _MOST_ROWS, _MOST_PARAMETERS, _MOST_TICKS = 200, 2000, 12, 16
_COLOURS = {"ok": BLUE, "check": ORANGE, "not converged": RED}
_WIDTH, _HEIGHT = 240, 100


def page(
    problem: Problem, columns: Sequence[str], outcomes: Sequence[Outcome], verdict: str, notes: Sequence[str]
) -> str:
    doubtful, names = [o for o in outcomes if o.status != "ok"], parameter_names(outcomes)[:_MOST_PARAMETERS]
    box = boxed(f"<strong>{escape(verdict)}</strong>", outcomes[0].status in ("ok", "check"), bool(doubtful))
    in_order = sorted(outcomes, key=lambda outcome: outcome.position)
    panels = [
        Panel(f"{name}: each sample's median and 95% interval.", partial(_across, name, columns, in_order))
        for name in names
    ]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A label in a script that the font lacks is still in the table.
        plots = "".join(figure(panel.caption, [panel]) for panel in panels)
    cards = "".join(_card(outcome, columns) for outcome in doubtful[:_MOST_DOUBTFUL])
    body = f"""{box}
{_items(notes)}
{f"<h2>Doubtful fits</h2>{cards}{_rest(len(doubtful) - _MOST_DOUBTFUL)}" if doubtful else ""}
<h2>Across the samples</h2>
<div class="plots">{plots}</div>
<h2>Every fit</h2>
<p class="small">Mean ± sd. For one sample's whole report, run <code>retrodict report</code> on its folder.</p>
{_table(outcomes[:_MOST_ROWS], columns, names)}{_rest(len(outcomes) - _MOST_ROWS)}
<h2>The problem</h2>
<pre>{escape(tomli_w.dumps(problem.stated()))}</pre>"""
    return document(problem.title or "retrodict fits", body)


def _items(messages: Sequence[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(message)}</li>' for message in messages)}</ul>" if messages else ""


def _rest(count: int) -> str:
    return f"<p>{count:,} more are in fits.csv.</p>" if count > 0 else ""


def _card(outcome: Outcome, columns: Sequence[str]) -> str:
    sketches = "".join(_sketch(sketch, 1.0) for sketch in outcome.sketches)
    heading = f"{described(columns, outcome.labels)}: {outcome.status}"
    return f"<section><h3>{escape(heading)}</h3>{sketches}{_items(outcome.messages)}</section>\n"


def _table(outcomes: Sequence[Outcome], columns: Sequence[str], names: Sequence[str]) -> str:
    rows = []
    for o in outcomes:
        cells = [o.status, *o.estimates(names)]
        sketch = "".join(_sketch(sketch, 0.45) for sketch in o.sketches[:1])
        figures = "".join(f"<td>{escape(cell)}</td>" for cell in cells)
        rows.append(f"<tr><th>{escape(' '.join(o.labels))}</th><td>{sketch}</td>{figures}</tr>\n")
    head = "".join(f"<th>{escape(cell)}</th>" for cell in (" ".join(columns), "", "status", *names))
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


def _across(name: str, columns: Sequence[str], outcomes: Sequence[Outcome], ax: Axes) -> None:
    points = np.array([[o.lines.get(name, {}).get(key) for key in ("q025", "q50", "q975")] for o in outcomes], float)
    for status, colour in _COLOURS.items():
        if (index := np.flatnonzero([outcome.status == status for outcome in outcomes])).size:
            ax.vlines(index, points[index, 0], points[index, 2], colour, linewidth=0.8)
            ax.plot(index, points[index, 1], ".", color=colour, markersize=5 if len(points) < 200 else 2, label=status)
    ax.set_yscale("log" if wants_log(points[np.isfinite(points)]) else "linear")
    label_axes(ax, " ".join(columns), name)
    ticks = range(0, len(outcomes), -(-len(outcomes) // _MOST_TICKS))
    ax.set_xticks(ticks, [plain(" ".join(outcomes[i].labels)[-8:]) for i in ticks], rotation=45, fontsize=7)
    legend_above(ax)
