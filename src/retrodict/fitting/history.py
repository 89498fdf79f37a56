"""The posterior after each observation."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from retrodict.errors import ProblemError
from retrodict.fitting.run import Options, run_fit
from retrodict.fitting.updating import model_for_refit
from retrodict.inference.setup import Setup, assemble
from retrodict.numerics.rows import take
from retrodict.results.result import Result
from retrodict.results.summary import describe
from retrodict.runtime.context import Workspace, silent


def num_rows(setup: Setup) -> int:
    return sum(len(dataset.rows) for dataset in setup.datasets)


def default_counts(setup: Setup, most: int) -> list[int]:
    """From the first reading, every count of rows if there are few; else more at the start, where each tells most."""
    first, total = setup.likelihood.observations[0], num_rows(setup)
    skipped = sum(len(dataset.rows) for dataset in setup.datasets[: first.block])
    read = [np.asarray(o.row_set.index) for o in setup.likelihood.observations if o.block == first.block]
    skipped += int(np.concatenate(read).min())
    steps = range(1, total - skipped + 1) if total - skipped <= most else np.geomspace(1, total - skipped, most)
    return sorted({skipped + round(step) for step in steps})


def after(result: Result, count: int, options: Options, workspace: Workspace | None = None) -> Result:
    """The fit to the first `count` rows, through the `[[data]]` blocks in order."""
    setup, total = result.setup, num_rows(result.setup)
    if not 1 <= count <= total:
        raise ProblemError(f"There is no posterior after {count} rows. Ask for 1 to {total}.")
    if count == total:
        return result
    datasets = []
    for block, dataset in enumerate(setup.datasets):
        if count > 0 and setup.model.traits.runs_user_code:  # It may need the later rows' conditions.
            observed = {o.name for o in setup.likelihood.observations if o.block == block}
            is_early = np.arange(len(dataset.rows)) < count
            unread = {name: np.where(is_early, dataset.columns[name], np.nan) for name in observed}
            datasets.append(replace(dataset, columns={**dataset.columns, **unread}))
        elif count > 0:
            datasets.append(replace(dataset, columns=take(dataset.columns, slice(count)), rows=dataset.rows[:count]))
        count -= len(dataset.rows)
    problem = setup.problem.replace(data=setup.problem.data[: len(datasets)])
    early = assemble(problem, model_for_refit(setup), datasets, setup.input_tables, prior=setup.prior)
    early = replace(early, findings=[finding for finding in early.findings if finding.kind != "missing"])
    return run_fit(early, options, workspace, result.state)


def information_bits(result: Result) -> float:
    """The Kullback-Leibler divergence from prior to posterior: the mean log likelihood less the log evidence."""
    values, predictions = result.fitted_draws()
    if result.summary["log_evidence"] is None or not len(predictions) or result.setup.model.traits.is_trained:
        return _information_if_normal(result)
    mean = result.setup.likelihood.log_total(values, predictions).mean()
    return max(0.0, float(mean - result.summary["log_evidence"]) / np.log(2))


def _information_if_normal(result: Result) -> float:
    z = np.clip(result.setup.prior.to_z(result.values), -40, 40)
    covariance = np.atleast_2d(np.cov(z.T))
    return float((z**2).mean(0).sum() - z.shape[1] - np.linalg.slogdet(covariance)[1]) / (2 * np.log(2))


def history(
    result: Result, counts: Sequence[int], options: Options, workspace: Workspace | None = None
) -> dict[str, np.ndarray]:
    """A row for each count of rows and each reported quantity, starting with the prior at count 0."""
    prior = result.setup.prior
    values, likelihood = prior.values(prior.sample(options.context().rng("history"), 4000)), result.setup.likelihood
    drawn = prior.reported(values) | ({} if likelihood.derived_needs_model else likelihood.derived(values, None, 4000))
    stages = [(0, drawn, 0.0, True)]
    for done, count in enumerate(counts):
        options.progress("Posterior after each row", done, len(counts))
        fit = after(result, count, replace(options, progress=silent, time_left=None), workspace)
        stages.append((count, dict(fit.reported), information_bits(fit), fit.summary["converged"]))
    rows = [
        {"rows": count, "parameter": name, **describe(np.ravel(x)), "information_bits": bits, "converged": converged}
        for count, draws, bits, converged in stages
        for name, x in draws.items()
    ]
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}
