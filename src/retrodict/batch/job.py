"""One sample's fit, as a worker makes it."""

import errno
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from retrodict.batch.samples import Sample, described, digest
from retrodict.errors import ProblemError
from retrodict.fitting.run import Options
from retrodict.inference.setup import Setup, assemble, check_constant
from retrodict.language.functions import is_text
from retrodict.language.tree import names_in
from retrodict.likelihood.signature import Signature
from retrodict.models.kinds import build_model
from retrodict.numerics.rows import thinned
from retrodict.posterior import fit_setup
from retrodict.problem.problem import Problem
from retrodict.results.folder import NEXT_RUNS_FILE, SUMMARY_FILE
from retrodict.results.result import Result
from retrodict.results.storage import POSTERIOR_FILE
from retrodict.results.summary import as_json
from retrodict.runtime.context import Workspace
from retrodict.runtime.serialisation import State
from retrodict.studies.parallel import LOADING

_SKETCHES, _SKETCH_POINTS, _SKETCH_DRAWS = 3, 100, 25


class Task(NamedTuple):
    sample: Sample
    folder: Path
    earlier: State | None = None
    """The state of a fit that still holds, unless the user's code now gives other results."""


@dataclass(frozen=True)
class Job:
    """What all the samples of a batch share."""

    problem: Problem
    signature: Signature
    columns: tuple[str, ...]
    options: Options
    sends_files: bool
    """Whether workers may be on other machines."""

    def __call__(self, task: Task) -> State:
        """The `summary` and `sketches`, with any `files` to be stored; an `error`; or that the fit `still_holds`."""
        try:
            setup = self._setup(task.sample)
            if task.earlier is not None and self._is_same_model(setup, task.earlier):
                return {"still_holds": True}
            # With one seed for all, the fits' Monte Carlo errors would be alike, and would not average out.
            options = replace(self.options, seed=int(digest(int(self.options.seed), task.sample.labels)[:8], 16))
            with nullcontext(task.folder) if task.folder.parent.is_dir() else TemporaryDirectory() as place:
                result = fit_setup(setup, options, Path(place), False, Workspace(), {}, brief=True).result
                paths = [Path(place, name) for name in (POSTERIOR_FILE, SUMMARY_FILE, NEXT_RUNS_FILE)]
                files = {path.name: path.read_bytes() for path in paths if self.sends_files and path.exists()}
            return {"summary": result.summary, "sketches": sketches(result), "files": files}
        except Exception as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            return {"error": str(error) if isinstance(error, ProblemError) else f"{type(error).__name__}: {error}"}

    def _setup(self, sample: Sample) -> Setup:
        title = ": ".join(filter(None, [self.problem.title, described(self.columns, sample.labels)]))
        problem = self.problem.replace(title=title, data=[self.problem.data[block] for block in sample.datasets])
        with LOADING:
            model = build_model(self.problem, self.signature)
        datasets = list(sample.datasets.values())
        check_constant(datasets, model, sample.inputs)
        return assemble(problem, model, datasets, sample.inputs)

    def _is_same_model(self, setup: Setup, state: State) -> bool:
        """Binding a program repeats a run of the fit. Its text may be the same, and a value that it reads may not."""
        with suppress(ProblemError), (workspace := Workspace()).in_use():
            setup.model.bind(setup.likelihood.probes, setup, state, self.options.context(workspace))
            return True
        return False


def sketches(result: Result) -> list[State]:
    """Some readings `y`, and the model's median `curve`, along the one condition that varies or else along itself."""
    likelihood, found = result.setup.likelihood, []
    values, predictions = result.fitted_draws(_SKETCH_DRAWS)
    noises = likelihood.noise(values, predictions) if len(predictions) else {}
    for o, noise in list(noises.items())[:_SKETCHES]:
        with np.errstate(all="ignore"):
            curve = np.median(np.broadcast_to(noise.curve, (len(predictions), o.size)), axis=0)
        columns = o.row_set.columns
        varying = [n for n in names_in(*o.spec.signal) if n in columns and (columns[n] != columns[n][0]).any()]
        along = varying[0] if len(varying) == 1 and not is_text(columns[varying[0]]) else ""
        x = columns[along] if along else curve
        order = np.argsort(x, kind="stable")
        worst = np.abs(o.observed - curve)[order].argmax()
        shown = order[np.union1d(thinned(np.arange(o.size), _SKETCH_POINTS), [worst, o.size - 1])]
        points = {"x": x[shown], "y": o.observed[shown], "curve": curve[shown]}
        found.append(as_json({"name": o.name, "along": along or "the model", **points}))
    return found
