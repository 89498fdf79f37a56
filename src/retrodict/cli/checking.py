"""check: what was read, and what the model gives at a few draws from the prior."""

import time
from argparse import Namespace
from contextlib import closing

import numpy as np

from retrodict.cli.main import CONVERGED
from retrodict.cli.output import working
from retrodict.errors import listing, printable
from retrodict.fitting.choice import asked_engine, automatic, latent_sweeps, run_budget, separate_groups
from retrodict.fitting.run import Options, set_up
from retrodict.fitting.trial import check_model_answers
from retrodict.inference.engine import num_kept
from retrodict.inference.setup import Setup
from retrodict.language.functions import is_text
from retrodict.problem.dataset import Dataset, is_missing, label_of
from retrodict.problem.problem import Problem
from retrodict.results.text import aligned, bullets
from retrodict.runtime.context import Context, Workspace

_NUM_TRIALS = 3


def check(arguments: Namespace) -> int:
    with working(arguments):
        setup = set_up(Problem.load(arguments.problem))
    problem = setup.problem
    if problem.title:
        print(printable(problem.title), end="\n\n")
    tables = {f"[[data]] {i + 1}": dataset for i, dataset in enumerate(setup.datasets)}
    tables |= {f"[inputs.{name}]": setup.input_tables[name] for name in problem.inputs}
    tables |= {place: setup.input_tables[place] for place in setup.model.own_tables()}
    for place, dataset in tables.items():
        print(_table(place, dataset), end="\n\n")
    print(_priors(setup), end="\n\n", flush=True)
    with working(arguments) as options, closing(Workspace()) as workspace:
        trials = _trials(setup, Options(**options).context(workspace))
    print(trials)
    if setup.findings:
        print(f"\n{bullets([finding.message for finding in setup.findings])}")
    return CONVERGED


def _table(place: str, dataset: Dataset) -> str:
    rows = [["column", "first", "range", "missing"]]
    for name, column in dataset.columns.items():
        present = column[~is_missing(column)]
        if is_text(column) or not len(present):
            extent = listing(np.unique(present).astype(str), 4)
        else:
            extent = f"{present.min():.6g} to {present.max():.6g}"
        rows.append([name, label_of(column[0]), extent, str(len(column) - len(present))])
    notes = [*dataset.notes, *([f"Not used: {listing(dataset.unused)}."] if any(dataset.unused) else [])]
    heading = printable(f"{place}: {len(dataset.rows):,} rows of {dataset.label}")
    return "\n".join(filter(None, [heading, bullets(notes), aligned(rows)]))


def _priors(setup: Setup) -> str:
    prior = setup.prior
    drawn = (
        prior.values(prior.sample(np.random.default_rng(0), min(2000, num_kept(prior.dimension))))
        if prior.dimension
        else {}
    )
    rows = [["parameter", "prior", "90% of it", "enters"]]
    for name, unknown in prior.unknowns.items():
        low, high = np.quantile(drawn[name], [0.05, 0.95])
        extent = f"{len(unknown.labels)} terms" if unknown.basis else f"{low:.2g} to {high:.2g} {unknown.unit}"
        enters = "the model" if unknown.axes.start in setup.likelihood.model_axes else "after it"
        label = name if unknown.groups is None else f"{name}[{len(unknown.groups)} groups]"
        label += str(list(unknown.shape)) if unknown.shape else ""
        rows.append([label, setup.problem.parameters[name].prior, extent.strip(), enters])
    return aligned(rows) if drawn else "There are no unknowns."


def _trials(setup: Setup, context: Context) -> str:
    asked = asked_engine(setup.problem.engine, None)
    run_budget(setup.problem.engine)  # Refuses a bad one.
    if setup.model.traits.is_trained:
        setup.model.check(setup.likelihood.probes)
        return "The equations go to a B-PINN, which is trained by `retrodict fit`; they and the data are usable."
    prepared = setup.model.prepare(setup, {}, context)
    check_model_answers(setup, prepared, context)
    z = setup.prior.sample(context.rng("check"), _NUM_TRIALS)
    start, values = time.perf_counter(), setup.prior.values(z)
    if not prepared.can_predict:
        setup.model.bind(setup.likelihood.probes, setup, {}, context)  # Says what it lacks.
    predictions = prepared.target.predictor.function(z)
    seconds = (time.perf_counter() - start) / len(z)
    shown = dict(list(setup.prior.reported(values).items())[:8])
    rows = [[name, *(f"{x:.4g}" for x in draws)] for name, draws in shown.items()]
    for o, noise in setup.likelihood.noise(values, predictions).items():
        with np.errstate(all="ignore"):
            curves = np.broadcast_to(noise.curve, (len(z), o.size))
        ranges = ["failed" if np.isnan(c).any() else f"{c.min():.4g} to {c.max():.4g}" for c in curves]
        rows.append([f"model of {o.name}", *ranges])
    header = ["prior draw", *(str(i + 1) for i in range(len(z)))]
    choice = asked or (next(automatic(prepared.target)) if prepared.target.dimension else None)
    engine = f" A fit will start with {choice.name}, as {choice.reason}." if choice else ""
    separate = separate_groups(prepared.target)
    gibbs = separate[0] if separate else latent_sweeps(prepared.target)
    if gibbs and not asked:
        engine = f" A fit will try gibbs first, as {gibbs.reason}."
    remarks = f"A run takes about {seconds:.2g} s.{engine} {printable(prepared.failures.example())}"
    return f"{aligned([header, *rows])}\n\n{remarks.rstrip()}"
