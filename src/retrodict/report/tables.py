"""The verdict, estimates and findings as HTML, for the page and for notebooks."""

from collections.abc import Mapping
from html import escape
from typing import Any

from retrodict.results.text import estimates, how_fitted, missing_moments, verdict


def verdict_box(summary: Mapping[str, Any]) -> str:
    count = len(summary["findings"])
    state = "failed" if not summary["converged"] else "warned" if count else ""
    advice = f" Read the {'findings' if count > 1 else 'finding'} below before you quote them." if count else ""
    said = verdict(summary, passed="Converged: these numbers are the posterior of the stated problem.")
    return f'<p class="verdict {state}"><strong>{said}</strong>{advice}<br>{escape(how_fitted(summary))}</p>'


def estimates_table(summary: Mapping[str, Any]) -> str:
    if not summary["parameters"]:
        return ""
    header, *rows = estimates(summary)
    head = "".join(f"<th>{escape(cell)}</th>" for cell in header)
    body = "".join(
        f"<tr><th>{escape(name)}</th>{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}</tr>"
        for name, *cells in rows
    )
    note = f"<p>{escape(missing)}</p>" if (missing := missing_moments(summary)) else ""
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>{note}'


def findings_list(summary: Mapping[str, Any]) -> str:
    items = "".join(f"<li>{escape(finding['message'])}</li>" for finding in summary["findings"])
    return f"<ul>{items}</ul>" if items else ""


def notebook_html(summary: Mapping[str, Any]) -> str:
    """The two classes stop Jupyter from typesetting text between dollar signs."""
    title = f"<h4>{escape(summary['title'])}</h4>" if summary["title"] else ""
    parts = title + verdict_box(summary) + estimates_table(summary) + findings_list(summary)
    return f'<div class="tex2jax_ignore mathjax_ignore">{parts}</div>'
