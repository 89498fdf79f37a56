"""The verdict, estimates and findings as HTML, for the page and for notebooks."""

import re
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from retrodict.results.text import estimates, how_fitted, missing_moments, verdict

_ROWS_SHOWN = 20
_GOOD, _WARNED, _FAILED = "#009e73", "#e69f00", "#d55e00"


def boxed(html: str, converged: bool, has_findings: bool) -> str:
    """Its colours are inline, since a notebook has no style sheet of ours, and translucent, for dark themes."""
    colour = _FAILED if not converged else _WARNED if has_findings else _GOOD
    return f'<p style="padding: 0.7em 1em; border-left: 0.35em solid {colour}; background: {colour}1a">{html}</p>'


def verdict_box(summary: Mapping[str, Any]) -> str:
    count = len(summary["findings"])
    advice = f" Read the {'findings' if count > 1 else 'finding'} below before you quote them." if count else ""
    advice = advice if summary["converged"] else " Do not quote them. The first finding says what to do."
    said = verdict(summary, passed="Converged: these numbers are the posterior of the stated problem.")
    return boxed(f"<strong>{said}</strong>{advice}<br>{escape(how_fitted(summary))}", summary["converged"], count > 0)


def estimates_table(summary: Mapping[str, Any]) -> str:
    """A long table is folded after its first rows, so that what follows it can be found."""
    if not summary["parameters"]:
        return ""
    header, *rows = estimates(summary)
    count = len(rows) if len(rows) <= 1.5 * _ROWS_SHOWN else _ROWS_SHOWN
    more = f"<details><summary>{len(rows) - count:,} more</summary>{_table(header, rows[count:])}</details>"
    note = f"<p>{escape(missing)}</p>" if (missing := missing_moments(summary)) else ""
    return _table(header, rows[:count]) + (more if rows[count:] else "") + note


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    head = "".join(f"<th>{escape(cell)}</th>" for cell in header)
    body = "".join(
        f"<tr><th>{escape(name)}</th>{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}</tr>"
        for name, *cells in rows
    )
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def findings_list(summary: Mapping[str, Any]) -> str:
    return bullet_list([finding["message"] for finding in summary["findings"]])


def bullet_list(messages: Sequence[str]) -> str:
    items = [re.sub("`([^`]+)`", r"<code>\1</code>", escape(message)) for message in messages]
    return f"<ul>{''.join(f'<li>{item}</li>' for item in items)}</ul>" if items else ""


def notebook_html(summary: Mapping[str, Any]) -> str:
    """The two classes stop Jupyter from typesetting text between dollar signs."""
    title = f"<h4>{escape(summary['title'])}</h4>" if summary["title"] else ""
    parts = title + verdict_box(summary) + estimates_table(summary) + findings_list(summary)
    return f'<div class="tex2jax_ignore mathjax_ignore">{parts}</div>'
