"""One fit, from a checked problem to its result, resumable throughout."""

import numbers
import time
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path

from retrodict.errors import ProblemError, located
from retrodict.fitting.audit import audited, by_other_method
from retrodict.fitting.choice import Choice, asked_engine, run_budget
from retrodict.fitting.conclusion import conclude, with_findings
from retrodict.fitting.exploration import explore
from retrodict.fitting.fields import range_findings, terms_foreseen, terms_needed, too_few_terms, with_terms
from retrodict.fitting.interruption import interruptible
from retrodict.fitting.trial import check_model_answers
from retrodict.inference.setup import Setup, assemble
from retrodict.models.kinds import build_model
from retrodict.problem.problem import Problem
from retrodict.results.folder import CHECKPOINT_FILE
from retrodict.results.result import Result
from retrodict.runtime.checkpoint import Checkpoint
from retrodict.runtime.context import Context, Progress, Workspace, num_cores, silent
from retrodict.runtime.devices import gpu_for
from retrodict.runtime.forecast import Forecast, TimeLeft
from retrodict.runtime.serialisation import State, fingerprint
from retrodict.runtime.threads import one_blas_thread
from retrodict.version import __version__

MAX_ESS, MAX_WORKERS = 1_000_000, 1024


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to fit; `rd.fit` explains each."""

    seed: int = 0
    engine: str | None = None
    ess: int = 2000
    workers: int | None = None
    executor: Executor | None = None
    scheduler: str | None = None
    audit: bool = False
    fresh: bool = False
    progress: Progress = silent
    time_left: Callable[[TimeLeft | None], None] | None = None

    def __post_init__(self) -> None:
        for name, least, most in [("seed", 0, 2**63), ("ess", 50, MAX_ESS), ("workers", 1, MAX_WORKERS)]:
            value = getattr(self, name)
            if value is not None and not (
                isinstance(value, numbers.Real) and value % 1 == 0 and least <= int(float(value)) <= most
            ):
                raise ProblemError(f"{name} is {value!r}. Give a whole number from {least:,} to {most:,}.")

    def context(self, workspace: Workspace | None = None) -> Context:
        """For work that needs no checkpoint."""
        shared = {name: getattr(self, name) for name in ("executor", "scheduler", "fresh", "progress")}
        workers, workspace = int(self.workers or num_cores()), workspace or Workspace()
        return Context(seed=int(self.seed), ess=int(self.ess), workers=workers, workspace=workspace, **shared)


def set_up(problem: Problem) -> Setup:
    check_stated(problem)
    return assemble(problem, build_model(problem))


def check_stated(problem: Problem) -> None:
    if not problem.parameters and "states" not in problem.model:
        raise ProblemError('The problem has no unknowns. Add some under [parameters], such as a = "uniform(0, 1)".')
    if not problem.data and "states" not in problem.model:
        raise ProblemError("The problem has no measurements. Add a [[data]] block with a file and what to observe.")


def run_fit(
    setup: Setup,
    options: Options,
    workspace: Workspace | None = None,
    state: State | None = None,
    out: Path | None = None,
) -> Result:
    """`state` is that of the fit which this one updates. The caller removes the checkpoint from `out` afterwards."""
    start, problem = time.perf_counter(), setup.problem
    gpu_for(is_large=False)  # Refuses a wrong RETRODICT_DEVICE before any work.
    asked, second = asked_engine(problem.engine, options.engine), None
    if options.audit:
        with located("The audit cannot run"):
            second = by_other_method(setup)
    checkpoint = Checkpoint(out / CHECKPOINT_FILE, _key(setup, options), options.fresh) if out else Checkpoint()
    if checkpoint.resumed:
        options.progress("Resuming from the checkpoint", 0, None)
    forecast = Forecast(None if second else options.time_left)  # Nothing is known of how long an audit takes.
    budget = run_budget(problem.engine)
    context = replace(options.context(workspace), checkpoint=checkpoint, max_runs=budget, forecast=forecast)
    with interruptible(setup.prior, context):
        result = _fit(setup, state or {}, asked, context)
        if second:
            audit_context = replace(options.context(), checkpoint=checkpoint, path="audit/")
            result = audited(result, _fit(second, {}, None, audit_context))
    return replace(result, summary=result.summary | {"seconds": round(time.perf_counter() - start, 3)})


def _fit(setup: Setup, state: State, asked: Choice | None, context: Context) -> Result:
    with context.workspace.in_use(), one_blas_thread(with_scipy=bool(setup.model.traits.method)):
        prepared = setup.model.prepare(setup, state, context)
        check_model_answers(setup, prepared, context)
        finer = with_terms(setup, terms_foreseen(setup, prepared.target, context))
        if not finer:
            found = explore(prepared, asked, context)
            counts = (
                terms_needed(setup, found.prepared.target, found.draws.flat, context) if found.draws.converged else {}
            )
            if not (finer := with_terms(setup, counts)):
                result = conclude(found, setup, context)
                return with_findings(result, [*too_few_terms(counts), *range_findings(result, context)])
    return _fit(finer, state, asked, context.within(f"{finer.prior.num_terms} terms"))


def _key(setup: Setup, options: Options) -> str:
    """Changes with anything that changes the answer."""
    tables = [[table.columns, table.unfiltered] for table in (*setup.datasets, *setup.input_tables.values())]
    settings = [__version__, int(options.seed), options.engine, int(options.ess)]
    return fingerprint([setup.problem.stated(), tables, setup.model.identity(), settings])
