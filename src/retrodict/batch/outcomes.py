"""What became of each sample, ranked by how much it needs a look."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from retrodict.batch.samples import Labels
from retrodict.problem.problem import Problem
from retrodict.results.summary import QUANTILES, quoted
from retrodict.runtime.serialisation import State

STATUSES = ("failed", "not converged", "check", "ok")
_FIGURES = ("mean", "sd", *QUANTILES, "ess")
_OF_THE_FIT = ("log_evidence", "best_log_likelihood", "num_readings", "seed")
_ABOUT_INPUT = {"missing", "reading", "method", "unused", "hidden_column", "serial_runs"}


@dataclass(eq=False)
class Outcome:
    labels: Labels
    position: int
    """Among the samples, in the order of the data."""
    folder: str
    summary: State = field(default_factory=dict)
    """As in a single fit's summary.json; empty if there is no fit."""
    sketches: Sequence[State] = ()
    error: str = ""
    findings: Sequence[Mapping[str, str]] = ()
    """Those that set it apart from the others."""
    lines: Mapping[str, State] = field(default_factory=dict)
    """The summary's parameters, under names that all the samples share."""

    @property
    def status(self) -> str:
        if not self.summary:
            return "failed"
        return "not converged" if not self.summary["converged"] else "check" if self.findings else "ok"

    def estimates(self, names: Sequence[str]) -> list[str]:
        lines = [quoted(self.lines[name]) if name in self.lines else None for name in names]
        return [f"{line['mean']} ± {line['sd']}" if line else "" for line in lines]

    @property
    def messages(self) -> list[str]:
        return [self.error] if self.error else [finding["message"] for finding in self.findings]


def ranked(outcomes: Sequence[Outcome], problem: Problem, columns: Sequence[str]) -> tuple[list[Outcome], list[str]]:
    """The doubtful first; and what was said alike of every sample's input, which casts no doubt on any one."""
    fitted = [outcome for outcome in outcomes if outcome.summary]
    said = Counter(f["message"] for o in fitted for f in o.summary["findings"] if f["kind"] in _ABOUT_INPUT)
    shared = [message for message, count in said.items() if count == len(fitted)]
    for outcome in fitted:
        outcome.findings = [finding for finding in outcome.summary["findings"] if finding["message"] not in shared]
        own = dict(zip(columns, outcome.labels, strict=True))
        outcome.lines = {_shared_name(name, problem, own): x for name, x in outcome.summary["parameters"].items()}
    counts = Counter(kind for outcome in fitted for kind in {finding["kind"] for finding in outcome.findings})

    def doubt(outcome: Outcome) -> tuple[int, float, float]:
        """A kind of finding counts for more the fewer samples have it."""
        kinds = {finding["kind"] for finding in outcome.findings}
        of_fit, of_input = (
            -math.fsum(math.log1p(len(fitted) / counts[kind]) for kind in some)
            for some in (kinds - _ABOUT_INPUT, kinds & _ABOUT_INPUT)
        )
        return STATUSES.index(outcome.status), of_fit, of_input

    return sorted(outcomes, key=doubt), shared


def _shared_name(name: str, problem: Problem, own: Mapping[str, str]) -> str:
    """With `per` the samples' own column, k[A1] and k[A2] are both k."""
    base, _, label = name.partition("[")
    parameters = [problem.parameters[base]] if base in problem.parameters else problem.parameters.values()
    return base if label and any(label == f"{own[p.per]}]" for p in parameters if p.per and p.per in own) else name


def parameter_names(outcomes: Sequence[Outcome]) -> list[str]:
    return list(dict.fromkeys(name for outcome in outcomes for name in outcome.lines))


def as_columns(outcomes: Sequence[Outcome], columns: Sequence[str]) -> dict[str, np.ndarray]:
    """A row for each sample."""
    table: dict[str, Any] = {"status": [o.status for o in outcomes]}
    table["converged"] = [bool(o.summary.get("converged")) for o in outcomes]
    for name in parameter_names(outcomes):
        table |= {
            f"{name}_{key}": np.array([o.lines.get(name, {}).get(key) for o in outcomes], float) for key in _FIGURES
        }
    table |= {key: np.array([o.summary.get(key) for o in outcomes], float) for key in _OF_THE_FIT}
    table["findings"] = [" ".join(dict.fromkeys(finding["kind"] for finding in o.findings)) for o in outcomes]
    table["message"] = [" ".join(o.messages) for o in outcomes]
    table["folder"] = [o.folder if o.summary else "" for o in outcomes]
    labels = {f"{c}_label" if c in table else c: [o.labels[i] for o in outcomes] for i, c in enumerate(columns)}
    return {name: np.asarray(column) for name, column in (labels | table).items()}
