"""What users hold: `fit` and `load` give a `Posterior`."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from retrodict.errors import Finding, ProblemError, encodable
from retrodict.fitting import history
from retrodict.fitting.choice import ASKED
from retrodict.fitting.run import Options, run_fit, set_up
from retrodict.fitting.updating import with_more_data
from retrodict.inference.setup import Setup
from retrodict.models.simulator.cache.store import copy_database
from retrodict.priors.earlier import folders_named
from retrodict.problem.problem import Problem
from retrodict.problem.settings import as_tuple, check_keys
from retrodict.report.progress import with_notebook_bar
from retrodict.results import prediction
from retrodict.results.claim import claimed
from retrodict.results.folder import (
    CHECKPOINT_FILE,
    REPORT_FILE,
    RUNS_FILE,
    SIGNATURES,
    check_folder,
    check_replaceable,
    write_own,
    write_result,
)
from retrodict.results.prediction import Question
from retrodict.results.result import Result
from retrodict.results.storage import read_result
from retrodict.results.text import as_text
from retrodict.runtime.checkpoint import Checkpoint
from retrodict.runtime.context import Context, Workspace
from retrodict.runtime.serialisation import State, replacing

if TYPE_CHECKING:
    from pandas import DataFrame

Location: TypeAlias = str | os.PathLike[str]
What: TypeAlias = str | Sequence[str] | None


@with_notebook_bar(is_whole_fit=True)
def fit(
    problem: Problem | Location, *, out: Location | None = None, report: bool = True, **options: Any
) -> "Posterior":
    """Find the posterior of a problem, or of the problem file at a path.

    With `out`, results, simulator runs and checkpoints go to that folder, and the same call again resumes.
    Options: `seed` (0), `engine` ("auto", "grid", "smc", "nuts", "hmc", "laplace" or "emulator"), `ess` (2000, the
    effective size to reach), `workers`, `executor` and `scheduler` (where simulator runs go), `audit` (compare solver
    and B-PINN), `fresh` (reuse nothing in `out`), `progress` (called with a task, the amount done and the total; None
    hides the bar of a notebook), and `time_left` (called with None, or with `seconds` and their `bound`). A
    KeyboardInterrupt carries the estimate `best_so_far`.

    >>> import retrodict as rd
    >>> data = rd.Data({"y": [0.9, 1.1]}, observe="y ~ normal(level, 0.1)")
    >>> posterior = rd.fit(rd.Problem(parameters={"level": "normal(0, 10)"}, data=data))
    >>> print(round(posterior["level"].mean(), 1))
    1.0
    """
    return fit_setup(set_up(as_problem(problem)), as_options(options), out, report, Workspace(), {})


def load(folder: Location, model: Callable[..., Any] | Problem | Location | None = None) -> "Posterior":
    """Open a saved posterior. This runs no code.

    To predict or update with a function, command or table, pass `model`: the function, the `Problem` or its file.
    """
    path = Path(folder)
    result = read_result(path, model if model is None or callable(model) else as_problem(model))
    return Posterior(result, Workspace(path if path.is_dir() else None))


class Posterior:
    """The unknowns given the data. Check `converged` and read `findings` before quoting it."""

    def __init__(self, result: Result, workspace: Workspace | None = None) -> None:
        self.result, self._workspace = result, workspace or Workspace()
        self.folder = self._workspace.folder

    @property
    def converged(self) -> bool:
        """Whether the numbers are the posterior of the stated problem."""
        return self.result.summary["converged"]

    @property
    def findings(self) -> list[Finding]:
        return self.result.findings

    @property
    def info(self) -> dict[str, Any]:
        """The contents of summary.json."""
        return self.result.summary

    @property
    def log_evidence(self) -> float | None:
        return self.info["log_evidence"]

    @property
    def next_runs(self) -> "DataFrame | None":
        """For a table that cannot settle the posterior, the runs to make next."""
        return frame(self.result.next_runs) if self.result.next_runs else None

    def __getitem__(self, name: str) -> np.ndarray:
        """The equally weighted draws of a reported quantity: (draw,), or (draw, group) for a per-group name."""
        draws = np.column_stack([self.result.reported[label].ravel() for label in self.result.labels([name])])
        return draws[:, 0] if name in self.result.reported else draws

    def summary(self) -> "DataFrame":
        """A row for each parameter and derived quantity."""
        lines = self.info["parameters"]
        kinds = {key: str if key == "unit" else float for key in next(iter(lines.values()), ())}
        columns = {key: np.array([line[key] for line in lines.values()], kind) for key, kind in kinds.items()}
        return frame({"parameter": list(lines), **columns}).set_index("parameter")

    def draws(self) -> "DataFrame":
        """A row for each equally weighted draw."""
        return frame({name: self[name] for name in self.result.reported})

    def cells(self) -> "DataFrame":
        """The grid's most probable cells, with their bounds."""
        if not (cells := self.result.record.get("cells")):
            raise ProblemError('Only a grid fit has cells. Fit with engine="grid".')
        names, sides = cells["names"], ("low", "high")
        bounds = {f"{name}_{side}": cells[side][:, i] for i, name in enumerate(names) for side in sides}
        table = frame(bounds | {"probability": cells["probability"]})
        return table.sort_values("probability", ascending=False, ignore_index=True)

    def predict(
        self,
        table: Any = None,
        /,
        *,
        what: What = None,
        num_draws: int | None = None,
        new_groups: bool = False,
        **conditions: Any,
    ) -> "DataFrame":
        """Predictions at the rows of a table, or at conditions given by name: `predict(t=[1, 2])`.

        `curve_*` columns describe the model itself, and `reading_*` a new measurement, noise included. `what` names
        observed columns, or any expressions, such as "d(u, x)". With `new_groups`, a label that the data lack is a
        new group, whose `per` parameters are drawn from their priors given the rest of each draw.
        """
        question = Question(table=table, conditions=conditions, what=what, num_draws=num_draws, new_groups=new_groups)
        with self.running() as context:
            return frame(prediction.predict_table(self.result, question, context))

    def predict_draws(
        self,
        table: Any = None,
        /,
        *,
        what: What = None,
        num_draws: int | None = None,
        new_groups: bool = False,
        **conditions: Any,
    ) -> dict[str, prediction.Predicted]:
        """As `predict`, but the draws themselves: `.curve` and `.reading`, each (draw, point)."""
        question = Question(table=table, conditions=conditions, what=what, num_draws=num_draws, new_groups=new_groups)
        with self.running() as context:
            result, wanted, columns = prediction.prepare(self.result, question, context)
            count = prediction.num_prediction_draws(result, num_draws)
            return prediction.predict_draws(result, count, wanted, columns, context, is_joint=True)

    @contextmanager
    def running(self, **options: Any) -> Iterator[Context]:
        """A context in which to run the model again, with the fit's seed and stored runs. Workers stop at its end."""
        with self._workspace.in_use():
            yield Options(seed=self.info["seed"], **options).context(self._workspace)

    @with_notebook_bar(is_whole_fit=True)
    def update(
        self, data: Any, *, block: int | None = None, out: Location | None = None, report: bool = True, **options: Any
    ) -> "Posterior":
        """The joint posterior of the old data and `data`: a `Data`, or a table like that of a `[[data]]` block.

        Simulator runs are reused if no condition is new. This posterior is left as it is. Options are those of `fit`.
        """
        setup = with_more_data(self.result.setup, data, block)
        return fit_setup(setup, self._like_before(options), out, report, self._workspace, self.result.state)

    def after(self, num_rows: int, **options: Any) -> "Posterior":
        """The posterior given only the first rows of the data."""
        result = history.after(self.result, num_rows, self._like_before(options), self._workspace)
        return Posterior(result, self._workspace)

    @with_notebook_bar()
    def history(self, counts: Sequence[int] | None = None, **options: Any) -> "DataFrame":
        """The summary after each count of rows, with the information gained over the prior in bits.

        Each count costs a fit. By default every row is a step or, past 30 rows, 30 steps at most.
        """
        if counts is None:
            counts = history.default_counts(self.result.setup, 30)
        return frame(history.history(self.result, counts, self._like_before(options), self._workspace))

    def plot(self, kind: str = "corner", **options: Any) -> Any:
        """Draw one of the report's plots and return its Matplotlib axes. `truth` overlays known values."""
        from retrodict.report.plots import plot

        return plot(self.result, kind, **options)

    def save_figures(
        self,
        folder: Location,
        kinds: What = None,
        *,
        formats: str | Sequence[str] = "pdf",
        width: float | None = None,
        **options: Any,
    ) -> list[Path]:
        """Write plots at print size, each with its numbers as CSV; by default all, with captions and the estimates.

        `formats` are "pdf", "svg" or "png". `width` is in mm: by default 85 for one panel, and 170 for more. Each
        option goes to the plots that take it. A file that you have edited is never replaced.
        """
        from retrodict.report.plots import files_for_paper

        return write_own(Path(folder), files_for_paper(self.result, as_tuple(kinds or ()), formats, width, options))

    def table(self, style: str = "markdown") -> str:
        """The estimates, rounded to their uncertainty, as a "markdown" or "latex" table."""
        from retrodict.report.typesetting import typeset

        return typeset(self.info, style)

    def report(self, path: Location) -> None:
        """Write the report as one HTML file. It replaces an earlier report, but no other file."""
        from retrodict.report.page import page

        check_replaceable(Path(path), SIGNATURES[REPORT_FILE])
        text = encodable(page(self.result))
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(path)) as scratch:
            scratch.write_text(text, encoding="utf-8")

    def export(self, path: Location, what: What = None, **conditions: Any) -> list[str]:
        """Write the mean, sd and quantiles of states and fields over the domain: .nc for xarray, .vtu for ParaView.

        `what` names any expressions instead, and `conditions` hold a time, a coordinate or a column at one value.
        Returns remarks, such as which values were held.
        """
        from retrodict.results.export import export

        with self.running() as context:
            return export(self.result, Path(path), what, conditions, context)

    def save(self, folder: Location) -> None:
        """Write posterior.nc and summary.json."""
        check_folder(Path(folder))
        with claimed(Path(folder)):
            write_result(self.result, Path(folder))

    def __repr__(self) -> str:
        return as_text(self.info)

    def _repr_html_(self) -> str:
        from retrodict.report.tables import notebook_html

        return encodable(notebook_html(self.info))

    def _like_before(self, options: Mapping[str, Any]) -> Options:
        asked = self.info["engine"] if self.info["engine_reason"] == ASKED else None
        return as_options({"seed": self.info["seed"], "ess": self.info["ess_target"], "engine": asked, **options})


def as_problem(problem: Problem | Location) -> Problem:
    if not isinstance(problem, Problem | str | os.PathLike):
        raise ProblemError(f"This needs a Problem or the path of a problem file, not a {type(problem).__name__}.")
    return problem if isinstance(problem, Problem) else Problem.load(problem)


def as_posterior(posterior: Posterior | Location) -> Posterior:
    if not isinstance(posterior, Posterior | str | os.PathLike):
        raise ProblemError(f"This needs a Posterior or its folder, not a {type(posterior).__name__}. Fit it first.")
    return posterior if isinstance(posterior, Posterior) else load(posterior)


def frame(columns: Mapping[str, Any]) -> "DataFrame":
    import pandas  # Slow to import, and the command needs none of it.

    return pandas.DataFrame(columns)


def as_options(given: Mapping[str, Any]) -> Options:
    check_keys(given, list(Options.__dataclass_fields__), "The call")
    return Options(**{key: x for key, x in given.items() if (key, x) != ("progress", None)})


def fit_setup(
    setup: Setup,
    options: Options,
    out: Location | None,
    report: bool,
    earlier: Workspace,
    state: State,
    brief: bool = False,
) -> Posterior:
    if out is None:
        return Posterior(run_fit(setup, options, earlier, state), earlier)
    check_folder(folder := Path(out), with_report=report)
    for named in [setup.problem.path(name).resolve() for name in folders_named(setup.problem)]:
        if folder.resolve() == (named.parent if named.is_file() else named):
            raise ProblemError(
                f"{folder} holds the fit that serves as the prior, which would be lost. Choose another --out."
            )
    with claimed(folder):
        if earlier.folder and (earlier.folder / RUNS_FILE).exists() and not (folder / RUNS_FILE).exists():
            copy_database(earlier.folder / RUNS_FILE, folder / RUNS_FILE)
        workspace = Workspace(folder)
        result = run_fit(setup, options, workspace, state, folder)
        # The numbers are safe before the slower page is drawn.
        write_result(result, folder, brief)
        Checkpoint(folder / CHECKPOINT_FILE, fresh=True).remove()
        posterior = Posterior(result, workspace)
        if report:
            options.progress("Writing the report", 0, None)
            posterior.report(folder / REPORT_FILE)
    return posterior
