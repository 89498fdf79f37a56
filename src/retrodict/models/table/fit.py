"""The posterior of a table, and whether the table settles it."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.random import Generator

from retrodict.errors import Finding, listing
from retrodict.inference.engine import Draws
from retrodict.inference.model import Failures, Prepared, Review
from retrodict.inference.parts import Predictor
from retrodict.language.arrays import Floats
from retrodict.models.table.cross_validation import cross_validation_error
from retrodict.models.table.interpolation import MatchedRuns
from retrodict.models.table.next_runs import first_batch, next_batch
from retrodict.models.table.prediction import fitted_state
from retrodict.models.table.scales import inside, outside
from retrodict.numerics.rows import take
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State
from retrodict.surrogate.accuracy import TOLERANCE, border_error, share_for
from retrodict.surrogate.acquisition import DESIGN_SHARE, POPULATION_SIZE, Planner
from retrodict.surrogate.emulation import MAX_KEPT, Emulation
from retrodict.surrogate.interpolant import succeeded
from retrodict.surrogate.sentinels import sentinel_findings

MAX_OUTSIDE, MAX_UNTESTED = 0.02, 0.2
"""The shares of the posterior, and of a prior, that may lie beyond the runs without a word."""
MAX_RECORDED = 2000
"""Runs that are stored for plots."""
NEXT = "Make the runs in next_runs.csv, add them to the table, and repeat the command."


def prepared(matched: MatchedRuns, local: Emulation | None = None) -> Prepared:
    """If the error is too large, the review fits again: with a local surrogate that is accurate, or wider noise."""
    if not (emulation := local or matched.global_surrogate):
        return Prepared(matched.scorer, review=partial(_review_empty, matched), has_evidence=False, can_predict=False)
    num_terms = matched.likelihood.num_terms
    batch_size = max(2**20 * num_terms // (num_terms + MAX_KEPT), 1)
    predictor = Predictor(lambda z: matched.predict(z, local), batch_size=batch_size, is_local=True)
    target = replace(matched.scorer, predictor=predictor, runs=matched.source())
    rows = matched.query.rows.of_runs(matched.complete_runs[emulation.runs])
    state = fitted_state(rows, matched.scales[emulation.trained.transform], emulation.interpolant.process)
    failures = Failures(counts=(int((~succeeded(matched.predictions)).sum()), len(matched.predictions)))

    def review(draws: Draws, context: Context) -> Review | Prepared:
        rng, z = context.rng("table"), draws.some(POPULATION_SIZE)
        error, omitted = cross_validation_error(emulation, matched.values, z, rng)
        refit = error > TOLERANCE and draws.converged
        for nearer in matched.local_surrogates(z) if refit and not local else ():
            if cross_validation_error(nearer, matched.values, z, rng)[0] <= 2 * TOLERANCE:
                return prepared(matched, nearer)
        share = _weight_of_readings(emulation, z, error)
        verdict = replace(
            _verdict(matched, local, draws, error, omitted, share, rng), record=_record(matched, emulation)
        )
        if not refit:
            return verdict
        widened = replace(target, widening=emulation.as_target(share).widening)
        return Prepared(widened, state, lambda draws, context: verdict, has_evidence=False, failures=failures)

    return Prepared(target, state, review, failures=failures)


def _review_empty(matched: MatchedRuns, draws: Draws, context: Context) -> Review:
    finding = Finding("not_converged", f"{_why_empty(matched)} These draws are the prior's. {NEXT}")
    return Review(findings=[finding, *matched.contents.findings], next_runs=first_batch(matched, context.rng("table")))


def _weight_of_readings(emulation: Emulation, z: Floats, error: float) -> float:
    """The runs themselves are right, so the posterior need be widened no more than takes in the best few."""
    size, score = emulation.interpolant.process.x.shape[1], emulation.target.score
    run = min(2 * size + 1, len(emulation.runs) - 1)
    gap = np.median(score(z, emulation.mean(z))) - score(emulation.z[run], emulation.interpolant.outputs[run])
    return max(share_for(error), float(np.fmin(0.01, size / 2 / max(gap, 1.0))))


def _verdict(
    matched: MatchedRuns,
    local: Emulation | None,
    draws: Draws,
    error: float,
    omitted: str,
    share: float,
    rng: Generator,
) -> Review:
    """`error` was shown by leaving out what is `omitted`, and leaves the readings a `share` of their weight."""
    assert matched.global_surrogate
    planner = Planner(matched.global_surrogate, rng, partial(_is_surveyed, matched, local))
    z = draws.some(POPULATION_SIZE)
    border = border_error(planner.emulation, planner.population(z)) if planner.emulation.feasibility else 0.0
    beyond = outside(matched.good_values, matched.prior.values(draws.flat))
    extrapolated = [name for name, which in beyond.items() if which.mean() > MAX_OUTSIDE]
    unexplored = planner.leaves_open
    faults = {
        f"Leaving out {omitted} shows an error in the log likelihood of {error:.3g}, where {TOLERANCE} is "
        "allowed.": error > TOLERANCE,
        f"The posterior reaches beyond its runs in {listing(extrapolated)}.": bool(extrapolated),
        "Failed runs border the posterior, and it is not clear where.": border > TOLERANCE,
        "Another region may fit as well.": any(candidate.is_likely for candidate in planner.unresolved_modes),
        "The runs are too far apart to rule out another mode between them.": unexplored,
    }
    findings, next_runs = _notes(matched, rng), None
    if reasons := " ".join(sentence for sentence, holds in faults.items() if holds):
        next_runs = next_batch(matched, planner, z, planner.population(z, DESIGN_SHARE * share), unexplored)
        findings.insert(0, Finding("not_converged", f"The table cannot settle the posterior. {reasons} {NEXT}"))
    details = {"table_runs": len(matched.complete_runs), "table_error": error}
    return Review(findings=findings, next_runs=next_runs, details=details, log_evidence_error=error)


def _is_surveyed(matched: MatchedRuns, local: Emulation | None, z: Floats) -> np.ndarray:
    """Beyond the runs there are findings of their own, and a local surrogate knows better wherever it is sure."""
    values = matched.prior.values(z)
    within = inside(matched.good_values, values)
    if not local:
        return within
    return within & ~(inside(take(matched.values, local.runs), values) & (local.predictive_sd(z) <= 1))


def _why_empty(matched: MatchedRuns) -> str:
    contents, query = matched.contents, matched.query
    if not contents.rows.num_runs:
        return f"There are no runs in {listing([*contents.labels, *contents.unwritten])} yet."
    if len(absent := query.absent()):
        return (
            f"The table lacks {len(absent):,} of the {query.size:,} conditions that the data need, such as "
            f"{query.describe(absent[0])}. Conditions are never interpolated; `where` can leave such readings out."
        )
    return (
        f"Of the table's {contents.rows.num_runs:,} runs, {len(matched.complete_runs):,} have a row for each condition "
        "of the data, and too few of those give usable numbers."
    )


def _notes(matched: MatchedRuns, rng: Generator) -> list[Finding]:
    """What the user should know even of a table that suffices."""
    assert matched.global_surrogate
    contents = matched.contents
    findings = sentinel_findings(matched.scorer, matched.z, matched.global_surrogate.sentinels)
    if num_partial := contents.rows.num_runs - len(matched.complete_runs):
        message = f"{num_partial:,} runs are left out, as they lack rows for some conditions of the data. Add those."
        findings.append(Finding("missing", message))
    if contents.unwritten:
        findings.append(Finding("missing", f"No runs were found in {listing(contents.unwritten)}. Check the name."))
    beyond = outside(matched.good_values, matched.prior.values(matched.prior.sample(rng, 2000)))
    if untested := [name for name, which in beyond.items() if which.mean() > MAX_UNTESTED]:
        message = (
            f"The prior of {listing(untested)} reaches well beyond the table, where only extrapolation says that "
            "nothing else fits. Add runs there, or narrow the prior."
        )
        findings.append(Finding("untested_prior", message))
    return findings + contents.findings


def _record(matched: MatchedRuns, emulation: Emulation) -> State:
    """For plots: the runs, or of a large table those that were used."""
    values = np.column_stack(list(matched.values.values()))
    values = values if len(values) <= MAX_RECORDED else values[emulation.runs]
    return {"runs": {"names": list(matched.values), "values": values, "batch": np.zeros(len(values), int)}}
