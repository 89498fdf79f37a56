"""Making the fits that are missing, and recording each as it ends, so that a killed batch resumes."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from retrodict.batch.job import Job, Task
from retrodict.batch.outcomes import Outcome
from retrodict.batch.samples import Sample, folder_names
from retrodict.errors import ProblemError
from retrodict.fitting.run import Options
from retrodict.inference.model import Model
from retrodict.problem.problem import Problem
from retrodict.results.storage import POSTERIOR_FILE, read_result
from retrodict.runtime.serialisation import State, fingerprint, replacing
from retrodict.studies.parallel import as_finished
from retrodict.version import __version__

FITS_FOLDER, _RECORD_FILE = "fits", ".outcome.json"


def fit_all(job: Job, samples: Sequence[Sample], folder: Path, settings: Options, model: Model) -> list[Outcome]:
    """A sample that failed is not recorded, so it is tried again the next time."""
    (folder / FITS_FOLDER).mkdir(exist_ok=True)
    shared, outcomes, pending = _shared_key(job, model), list[Outcome](), []
    for sample, name in zip(samples, folder_names(samples), strict=True):
        outcome = Outcome(sample.labels, len(outcomes), f"{FITS_FOLDER}/{name}", error=sample.error)
        outcomes.append(outcome)
        if sample.error:
            continue
        key, place = _key(shared, sample), folder.absolute() / outcome.folder
        if settings.fresh or not _restore(outcome, place, key):
            (place / _RECORD_FILE).unlink(missing_ok=True)
            pending.append((outcome, key, Task(sample, place)))
        elif model.traits.runs_user_code:
            pending.append((outcome, key, Task(sample, place, _state(outcome, place))))
    if num_kept := sum(bool(outcome.summary) for outcome in outcomes):
        settings.progress("Resuming, with fits already made", num_kept, len(samples))
    context = settings.context()
    # Where there are fewer samples than cores, each fit has several.
    each = 1 if job.sends_files else max(context.workers // max(len(pending), 1), 1)
    job = replace(job, options=replace(job.options, workers=each))
    with closing(as_finished(job, [task for *_, task in pending], context)) as finished:
        for done, (index, made) in enumerate(finished, len(samples) - len(pending) + 1):
            outcome, key, task = pending[index]
            _record(outcome, made or {"error": "Its process died, perhaps for lack of memory."}, task.folder, key)
            settings.progress("Fitting", done, len(samples))
    return outcomes


def _shared_key(job: Job, model: Model) -> str:
    stated, options = job.problem.stated(), job.options
    for source in (*stated["data"], *stated.get("inputs", {}).values()):
        del source["file"]  # So that more files can be added.
    settings = [__version__, int(options.seed), options.engine, int(options.ess), options.audit]
    return fingerprint([stated, model.identity(), _named_files(stated, job.problem), settings])


def _key(shared: str, sample: Sample) -> str:
    """Changes with anything that changes the sample's fit."""
    tables = [
        [t.columns, t.unfiltered, t.rows, t.cautions] for t in (*sample.datasets.values(), *sample.inputs.values())
    ]
    return fingerprint([shared, sample.labels, list(sample.datasets), tables])


def _named_files(stated: Any, problem: Problem) -> list[str]:
    """Digests of whatever else the problem names, such as a covariance matrix, doses or an earlier fit."""
    if isinstance(stated, Mapping | list):
        parts = stated.values() if isinstance(stated, Mapping) else stated
        return [digest for part in parts for digest in _named_files(part, problem)]
    found = []
    for name in [stated, *re.findall(r"""['"]([^'"]+)['"]""", stated)] if isinstance(stated, str) else []:
        for path in (Path(problem.folder, name), Path(problem.folder, name, POSTERIOR_FILE)):
            if os.path.isfile(path):
                with suppress(OSError), open(path, "rb") as file:
                    found.append(hashlib.file_digest(file, "sha256").hexdigest())
    return found


def _restore(outcome: Outcome, place: Path, key: str) -> bool:
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((place / _RECORD_FILE).read_bytes())
        if record["key"] == key and (place / POSTERIOR_FILE).exists():
            outcome.summary, outcome.sketches = record["summary"], record["sketches"]
    return bool(outcome.summary)


def _state(outcome: Outcome, place: Path) -> State | None:
    """That of the stored fit, if it is the one recorded."""
    with suppress(ProblemError):
        stored = read_result(place)
        return stored.state if stored.summary == outcome.summary else None
    return None


def _record(outcome: Outcome, made: State, place: Path, key: str) -> None:
    if "error" in made:
        outcome.error, outcome.summary, outcome.sketches = made["error"], {}, ()
    if "summary" not in made:
        return
    outcome.summary, outcome.sketches = made["summary"], made["sketches"]
    record = json.dumps({"key": key, "summary": outcome.summary, "sketches": outcome.sketches}).encode()
    place.mkdir(exist_ok=True)
    for name, content in (made["files"] | {_RECORD_FILE: record}).items():
        if not (place / name).exists() or (place / name).read_bytes() != content:
            with replacing(place / name) as scratch:
                scratch.write_bytes(content)
