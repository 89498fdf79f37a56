"""report.html: one file, with no script and no request to anywhere."""

import base64
import warnings
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from importlib import resources
from typing import Any

import tomli_w

from retrodict.errors import ProblemError, listing
from retrodict.problem.settings import as_tuple
from retrodict.report.canvas import Panel, as_png
from retrodict.report.engines import history_is_cheap
from retrodict.report.plots import PLOTS
from retrodict.report.tables import estimates_table, findings_list, verdict_box
from retrodict.results.result import Result

_SECTIONS = {
    "Data and model": ("fit", "residuals", "predictive"),
    "Parameters": ("corner", "groups"),
    "Defined curves": ("curves",),
    "States and fields": ("states", "fields", "equations"),
    "How the posterior was found": ("cells", "history", "traces", "loss", "runs"),
}
_OPTIONS: dict[str, dict[str, Any]] = {"states": {"hidden_only": True}, "curves": {"most": 12}}
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_RECORDED = ("seed", "ess_target", "num_readings", "num_draws", "model_runs", "failed_runs")
_ENGINES = {
    "grid": "on an adaptively refined grid (after bayesim; Kurchin, Romano and Buonassisi 2019)",
    "smc": "by adaptive importance sampling and sequential Monte Carlo from a multi-start search for modes, with "
    "weights checked by Pareto k (Vehtari et al. 2024)",
    "nuts": "with the No-U-Turn sampler (Hoffman and Gelman 2014)",
    "gibbs": "by Metropolis-within-Gibbs sampling (Tierney 1994), in many chains at once",
    "hmc": "by Hamiltonian Monte Carlo with adjoint gradients, whitened by a Gauss-Newton Hessian of low rank",
    "laplace": "from a Laplace approximation at each mode, checked by importance sampling",
    "emulator": "through an emulator of the model's outputs, whose error was carried into the posterior",
}


def page(result: Result) -> str:
    summary = result.summary
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A label in a script that the font lacks is still in the caption.
        plots = [_section(heading, kinds, result) for heading, kinds in _SECTIONS.items()]
    body = f"""{verdict_box(summary)}
{estimates_table(summary)}
{"<h2>Findings</h2>" if summary["findings"] else ""}{findings_list(summary)}
{"".join(plots)}
<h2>The problem</h2>
<pre>{escape(tomli_w.dumps(result.setup.problem.stated()))}</pre>
<h2>Record</h2>
{_details(result)}
<h2>Methods, to adapt for a paper</h2>
<p>{escape(_methods_paragraph(result))}</p>"""
    return document(summary["title"] or "retrodict fit", body)


def document(title: str, body: str) -> str:
    title = escape(title)
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>{style}</style>
</head>
<body>
<h1>{title}</h1>
{body}
</body>
</html>
"""


def _section(heading: str, kinds: Sequence[str], result: Result) -> str:
    figures = []
    for kind in kinds:
        if kind != "history" or history_is_cheap(result):
            try:
                panels = PLOTS[kind](result, **_OPTIONS.get(kind, {}))
                for caption in dict.fromkeys(panel.caption for panel in panels):
                    figures.append(figure(caption, [panel for panel in panels if panel.caption == caption]))
            except ProblemError as error:  # Such as a model that cannot be run where the plot needs it.
                figures.append(f'<p class="small">The {kind} plot is left out. {escape(str(error))}</p>')
    return f'<h2>{heading}</h2>\n<div class="plots">{"".join(figures)}</div>\n' if figures else ""


def figure(caption: str, panels: Sequence[Panel]) -> str:
    """Each panel is an image of its own, so that they can wrap to the width of a phone."""
    images = []
    for panel in panels:
        image, text = base64.b64encode(as_png(panel)).decode(), escape(f"{panel.title}. {caption}".removeprefix(". "))
        width, height = (round(104 * inches) for inches in panel.size)
        images.append(f'<img src="data:image/png;base64,{image}" width="{width}" height="{height}" alt="{text}">')
    kind = "wide" if panels[0].side else "wide many" if panels[0].is_small else "wide few" if panels[1:] else "one"
    return f'<figure class="{kind}"><div>{"".join(images)}</div><figcaption>{escape(caption)}</figcaption></figure>\n'


def _details(result: Result) -> str:
    summary, keys = result.summary, (*_RECORDED, "diagnostics", "model", "audit")
    rows = list(_flattened({key: summary[key] for key in keys if key in summary}))[:60]
    rows.append(("versions", _brief(summary["versions"])))
    cells = "".join(f"<tr><th>{escape(name)}</th><td>{escape(value)}</td></tr>" for name, value in rows)
    return f'<div class="scroll small"><table class="details">{cells}</table></div>'


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        name = f"{prefix}{key}".replace("num_", "").replace("_", " ")
        if isinstance(value, Mapping) and not prefix:
            yield from _flattened(value, " ")
        elif value is not None:
            yield name.strip(), _brief(value)


def _brief(value: Any) -> str:
    if isinstance(value, Mapping):
        return listing(f"{key}: {_brief(entry)}" for key, entry in value.items())
    if isinstance(value, list):
        return f"[{listing(map(_brief, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _methods_paragraph(result: Result) -> str:
    summary, problem, engine = result.summary, result.setup.problem, result.summary["engine"]
    priors = listing((f"{name} ~ {parameter.prior}" for name, parameter in problem.parameters.items()), 20)
    if problem.require:
        priors += f", restricted to {listing(problem.require)}"
    observed = listing(dict.fromkeys(text for data in problem.data for text in as_tuple(data.observe)), 8)
    sentences = [
        f"We inferred the unknowns from {summary['num_readings']:,} readings with retrodict "
        f"{summary['versions']['retrodict']} (seed {summary['seed']}).",
        f"The priors were {priors}." if priors else "",
        f"The readings were modelled as {observed}." if observed else "",
        result.setup.model.traits.description,
        f"The posterior was computed {_ENGINES.get(engine, f'by {engine}')}." if engine else "",
        _checks(summary),
        "Intervals are central credible intervals.",
    ]
    return " ".join(filter(None, sentences))


def _checks(summary: Mapping[str, Any]) -> str:
    if not summary["converged"]:
        return "THE FIT DID NOT CONVERGE, so it should not be published as it stands."
    sizes, r_hats = ([line[key] for line in summary["parameters"].values() if line[key]] for key in ("ess", "r_hat"))
    chains = f", and R-hat over {summary['num_chains']} chains was at most {max(r_hats):.3f}" if r_hats else ""
    return f"The effective sample size was at least {min(sizes):,.0f}{chains}." if sizes else ""
