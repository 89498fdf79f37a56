"""`fit_each`, and the `Batch` that it gives."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from retrodict.batch.job import Job
from retrodict.batch.outcomes import STATUSES, Outcome, as_columns, parameter_names, ranked
from retrodict.batch.running import fit_all
from retrodict.batch.samples import Labels, described, split, without_tables
from retrodict.errors import ProblemError, choices, encodable, printable
from retrodict.fitting.choice import asked_engine
from retrodict.fitting.run import Options, check_stated
from retrodict.models.kinds import build_model
from retrodict.posterior import Location, Posterior, as_options, as_problem, frame, load
from retrodict.problem.dataset import label_of
from retrodict.problem.problem import Problem
from retrodict.problem.settings import as_tuple, check_type
from retrodict.report.progress import with_notebook_bar
from retrodict.results.claim import claimed
from retrodict.results.folder import REPORT_FILE, SIGNATURES, check_replaceable, is_replaceable
from retrodict.results.storage import POSTERIOR_FILE
from retrodict.results.text import aligned, bullets
from retrodict.runtime.context import silent
from retrodict.runtime.serialisation import replacing
from retrodict.tables import write_csv
from retrodict.tables.write import as_integers

if TYPE_CHECKING:
    from pandas import DataFrame

TABLE_FILE = "fits.csv"
_TABLE_SIGNATURE = rb"[^\n]*,status,converged,"
_MOST_PRINTED, _MOST_PRINTED_PARAMETERS, _MOST_EXPLAINED = 20, 5, 5


@dataclass(frozen=True, eq=False, repr=False)
class Batch(Mapping[Any, Posterior]):
    """Separate fits, the doubtful first. `batch["A1"]` opens a sample's posterior."""

    problem: Problem
    columns: tuple[str, ...]
    outcomes: Sequence[Outcome]
    notes: Sequence[str]
    """What holds for the whole batch."""
    folder: Path
    _scratch: Any = None
    """Holds the fits, if no folder was given, for as long as the batch lasts."""

    @property
    def converged(self) -> bool:
        """Whether every sample has a fit, and every fit converged."""
        return all(outcome.summary.get("converged") for outcome in self.outcomes)

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(outcome.status for outcome in self.outcomes)
        return {status: found[status] for status in STATUSES}

    @property
    def verdict(self) -> str:
        words = dict(zip(STATUSES, ("failed", "did not converge", "converged with findings", "converged"), strict=True))
        parts = ", ".join(f"{count:,} {words[status]}" for status, count in self.counts.items() if count)
        return f"A fit for each {' and '.join(self.columns)}, {len(self.outcomes):,} in all: {parts}."

    @property
    def info(self) -> dict[str, Any]:
        """As plain data, with the summary of each fit."""
        fits = [
            {"labels": dict(zip(self.columns, o.labels, strict=True)), "status": o.status, "error": o.error or None}
            | o.summary
            for o in self.outcomes
        ]
        return {"converged": self.converged, "counts": self.counts, "notes": list(self.notes), "fits": fits}

    def summary(self) -> "DataFrame":
        """A row for each sample, as in fits.csv."""
        table = as_columns(self.outcomes, self.columns)
        return frame(table).set_index(list(table)[: len(self.columns)])

    def __getitem__(self, label: Any) -> Posterior:
        labels: Labels = tuple(map(label_of, as_tuple(label)))
        if not (outcome := next((outcome for outcome in self.outcomes if outcome.labels == labels), None)):
            raise KeyError(f"There is no sample {label!r}.{choices(str(label), [str(key) for key in self])}")
        if not outcome.summary:
            raise KeyError(f"There is no fit for {described(self.columns, labels)}. {outcome.error}")
        # Given the file, a posterior stores no runs beside it, and so outlives a temporary folder.
        return load(self.folder / outcome.folder / (POSTERIOR_FILE if self._scratch else ""), self.problem)

    def __iter__(self) -> Iterator[Any]:
        """The labels of the samples that have a fit."""
        return (o.labels if o.labels[1:] else o.labels[0] for o in self.outcomes if o.summary)

    def __len__(self) -> int:
        return sum(bool(outcome.summary) for outcome in self.outcomes)

    def __repr__(self) -> str:
        names, shown = parameter_names(self.outcomes)[:_MOST_PRINTED_PARAMETERS], self.outcomes[:_MOST_PRINTED]
        rows = [[" ".join(self.columns), "status", *names]]
        rows += [[" ".join(o.labels), o.status, *o.estimates(names)] for o in shown]
        more = f"\nand {len(self.outcomes) - len(shown):,} more" if self.outcomes[_MOST_PRINTED:] else ""
        doubts = [
            f"{described(self.columns, o.labels)}: {o.messages[0]}" for o in shown[:_MOST_EXPLAINED] if o.messages
        ]
        parts = [printable(self.problem.title), aligned(rows) + more, printable(self.verdict)]
        return "\n\n".join(filter(None, [*parts, bullets([*self.notes, *doubts])]))


@with_notebook_bar()
def fit_each(
    problem: Problem | Location,
    by: str | Sequence[str],
    *,
    out: Location | None = None,
    report: bool = True,
    **options: Any,
) -> Batch:
    """Fit the rows of each label in the column `by`, or of each combination in several, separately and in parallel.

    With `out`, the table, the report and every fit go to that folder, and the same call again makes only the fits
    that are missing or whose data have changed. Options are those of `fit`; workers each take whole fits.
    """
    check_type(by, str | Sequence[str], "by")
    problem, settings, columns = as_problem(problem), as_options(options), tuple(dict.fromkeys(as_tuple(by)))
    check_stated(problem)
    asked_engine(problem.engine, settings.engine)
    if not columns or not problem.data or {*columns} & {*problem.parameters, *problem.define}:
        raise ProblemError("Separate fits need a [[data]] block, and the name of its column of labels. Give both.")
    model, notes = build_model(problem), list[str]()
    samples = split(problem, model, columns, notes)
    scratch = TemporaryDirectory(prefix="retrodict-") if out is None else None
    folder = Path(scratch.name if scratch else out or ".")
    _check_folder(folder, report)
    is_remote = bool(settings.scheduler or settings.executor)
    alone = replace(settings, executor=None, scheduler=None, progress=silent, time_left=None)
    job = Job(without_tables(problem), model.signature, columns, alone, is_remote)
    with claimed(folder):
        outcomes = fit_all(job, samples, folder, settings, model)
        if not any(outcome.summary for outcome in outcomes):
            first = described(columns, outcomes[0].labels)
            raise ProblemError(f"No sample could be fitted. For {first}: {outcomes[0].error}")
        outcomes, shared = ranked(outcomes, problem, columns)
        batch = Batch(problem, columns, outcomes, [*notes, *shared], folder, scratch)
        if out is not None:
            _write(batch, report, settings)
    return batch


def _check_folder(folder: Path, with_report: bool) -> None:
    if (folder / POSTERIOR_FILE).exists():
        raise ProblemError(f"{folder} holds a single fit. Choose another --out for the batch.")
    check_replaceable(folder / TABLE_FILE, _TABLE_SIGNATURE)
    if with_report:
        check_replaceable(folder / REPORT_FILE, SIGNATURES[REPORT_FILE])


def _write(batch: Batch, with_report: bool, settings: Options) -> None:
    table, report = batch.folder / TABLE_FILE, batch.folder / REPORT_FILE
    _check_folder(batch.folder, with_report)
    columns = as_columns(batch.outcomes, batch.columns)
    with replacing(table) as scratch:
        write_csv(scratch, {name: as_integers(column) for name, column in columns.items()})
    if is_replaceable(report, SIGNATURES[REPORT_FILE]):
        report.unlink(missing_ok=True)
    if with_report:
        from retrodict.batch.page import page

        settings.progress("Writing the report", 0, None)
        text = page(batch.problem, batch.columns, batch.outcomes, batch.verdict, batch.notes)
        with replacing(report) as scratch:
            scratch.write_text(encodable(text), encoding="utf-8")
