"""From an engine's draws to a result with its summary and findings."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial

import numpy as np

from retrodict.engines.optimise.objective import affordable
from retrodict.engines.optimise.point_estimates import best_fit, map_estimate
from retrodict.engines.optimise.separation import modes_finding
from retrodict.errors import Finding, ProblemError, listing
from retrodict.fitting.exploration import Exploration
from retrodict.fitting.failures import failure_findings
from retrodict.inference.costs import draw_seconds
from retrodict.inference.engine import Draws
from retrodict.inference.model import Review
from retrodict.inference.setup import Setup, assemble
from retrodict.inference.target import Target, completed, fitted, reported
from retrodict.language.arrays import Floats
from retrodict.language.binders import why_it_fails
from retrodict.language.tree import symbols_in, walk
from retrodict.models.kinds import build_model
from retrodict.numerics.rows import take, thinned
from retrodict.results.findings.earlier_fits import check_earlier_fits
from retrodict.results.findings.parameters import check_fields, check_priors
from retrodict.results.findings.residuals import check_residuals
from retrodict.results.findings.tradeoffs import check_tradeoffs
from retrodict.results.result import Result
from retrodict.results.schema import FORMAT_VERSION
from retrodict.results.summary import as_json, summarise, summarise_counts
from retrodict.results.units import unit_of
from retrodict.runtime.context import Context
from retrodict.version import __version__

_FITTED_DRAWS, _FITTED_NUMBERS, _SLOW_FITTED_DRAWS = 1000, 2_000_000, 16
"""How many predictions at the readings are stored for checks and plots: bounded in size, and few if each is a run."""
_FITTED_SECONDS, _MOST_FITTED_SECONDS = 0.1, 3.0
MOST_UNKNOWNS = 300
"""For the two point estimates, the mode and the best fit. Each step of their search takes a run for each unknown."""


def conclude(found: Exploration, setup: Setup, context: Context) -> Result:
    draws, review, stated = _with_repeats_together(found.draws), found.review, found.prepared.target
    target, z, runs = _final_target(found, setup, context), draws.flat, dict(context.tally)
    context.progress("Summing up", 0, None)
    values = draws.values or completed(target, z, context.rng("complete"))
    quantities = {name: np.reshape(x, draws.z.shape[:2]) for name, x in reported(target, z, values).items()}
    index = thinned(np.arange(len(z)), _num_fitted(target, draws, setup, context))
    predictions = np.empty((0, target.likelihood.num_terms))
    if len(index):
        predictions = fitted(target, z[index], take(values, index))
    mode = _mode(target, found.draws.flat) if found.choice else {}
    best, best_log_likelihood = (
        _best_fit(target, found.draws.flat, setup) if found.prepared.has_evidence else ({}, None)
    )
    failures, failure_details = failure_findings(found, target, runs, context)
    lines = {}
    for name, x in (draws.reported or quantities).items():
        ess = draws.ess.get(name) if isinstance(draws.ess, Mapping) else draws.ess
        peaks = {"mode": mode.get(name), "best_fit": best.get(name)}
        lines[name] = summarise(x, ess, draws.r_hat.get(name), peaks, unit_of(setup.problem, name))
        unknown = setup.prior.unknowns.get(name.partition("[")[0])
        lines[name] |= summarise_counts(x) if unknown and unknown.is_count else {}
    log_evidence, log_evidence_error = found.evidence()
    summary = {
        "format_version": FORMAT_VERSION,
        "title": setup.problem.title,
        "converged": draws.converged,
        "engine": found.choice.name if found.choice else None,
        "engine_reason": found.reason,
        "method": setup.model.traits.method,
        "device": "gpu" if stated.predictor.gpu or (draws.gradient and draws.gradient.gpu) else "cpu",
        "seconds": None,
        "model_runs": runs.get("runs", 0),
        "failed_runs": runs.get("failed_runs", 0),
        "reused_runs": review.num_reused_runs,
        "slow_model": stated.predictor.is_slow,
        "log_evidence": log_evidence,
        "log_evidence_error": log_evidence_error,
        "best_log_likelihood": best_log_likelihood,
        "parameters": lines,
        "findings": [],
        "diagnostics": draws.details,
        "model": review.details | failure_details,
        "num_readings": setup.likelihood.num_readings,
        "num_chains": len(draws.z),
        "num_draws": len(z),
        "seed": context.seed,
        "ess_target": context.ess,
        "versions": _versions(found),
    }
    result = Result(
        setup=setup,
        state=found.state,
        summary=as_json(summary),
        values=values,
        reported=quantities,
        fitted=predictions,
        record=draws.record | review.record,
        next_runs=review.next_runs,
    )
    faults = [Finding("not_converged", fault) for fault in draws.faults if not review.is_root_cause]
    result = with_findings(result, [*faults, *draws.findings, *_reviewed(review, setup), *failures, *setup.findings])
    if (
        result.summary["converged"]
        and target.prior.dimension
        and {"modes", "symmetry"}.isdisjoint(f.kind for f in result.findings)
    ):
        result = with_findings(result, modes_finding(target, z[:, : target.prior.dimension]))
    return with_findings(result, [*_diagnose(result), *_undefined(quantities, setup)])


def _reviewed(review: Review, setup: Setup) -> list[Finding]:
    findings = list(review.findings)
    if review.wants_other_method and (problem := setup.model.by_other_method(setup.problem)):
        with suppress(ProblemError):
            other = assemble(problem, build_model(problem), setup.datasets, setup.input_tables)
            other.model.check(other.likelihood.probes)
            message = f'{findings[0].message} Or try method = "{other.model.traits.method}".'
            findings[0] = replace(findings[0], message=message)
    return findings


def _final_target(found: Exploration, setup: Setup, context: Context) -> Target:
    """That of the draws. A hidden state is read as a later prediction would read it, with what the review settled."""
    target, likelihood = found.draws.target or found.prepared.target, setup.likelihood
    if not target.hidden or not found.review.state:
        return target
    forward = setup.model.bind(likelihood.probes, setup, found.state, context)
    return replace(target, hidden=replace(target.hidden, predict=partial(likelihood.run, forward)))


def with_findings(result: Result, findings: list[Finding]) -> Result:
    """Reasons not to trust the numbers come first."""
    every = sorted(dict.fromkeys([*result.findings, *findings]), key=lambda finding: finding.kind != "not_converged")
    converged = result.summary["converged"] and all(finding.kind != "not_converged" for finding in every)
    return replace(result, summary=result.summary | {"converged": converged, "findings": list(map(asdict, every))})


def _versions(found: Exploration) -> dict[str, str]:
    traced = found.prepared.target.predictor.gpu or found.draws.gradient
    names = ("numpy", "scipy", "jax") if traced else ("numpy", "scipy")
    libraries = {name: sys.modules[name].__version__ for name in names}
    return {"retrodict": __version__, "python": sys.version.split()[0], **libraries}


def _num_fitted(target: Target, draws: Draws, setup: Setup, context: Context) -> int:
    """As many of each chain. All that posterior.nc shows, if they cost next to nothing and it cannot make them."""
    if target.predictor.is_slow and setup.model.traits.runs_user_code:
        return 0 if context.max_runs else _SLOW_FITTED_DRAWS
    num_chains, size = len(draws.z), len(draws.flat) if isinstance(draws.ess, Mapping) else max(int(draws.ess), 4)
    is_cheap = setup.signature.outputs and not target.hidden and size * draw_seconds(target) < _FITTED_SECONDS
    count = np.clip(
        _FITTED_NUMBERS // max(target.likelihood.num_terms, 1), 4, max(size * bool(is_cheap), _FITTED_DRAWS)
    )
    count = min(count, affordable(target, _MOST_FITTED_SECONDS, _SLOW_FITTED_DRAWS, count))
    return int(max(count - count % num_chains, min(count, num_chains)))


def _with_repeats_together(draws: Draws) -> Draws:
    """Resampling repeats draws. Apart, they would pass for independent ones in any estimate of autocorrelation."""
    if len(draws.z) > 1 or draws.values or draws.reported or not draws.z.size:
        return draws
    flat = np.ascontiguousarray(draws.flat)
    distinct, inverse = np.unique(flat.view(f"V{flat[0].nbytes}").ravel(), return_inverse=True)
    places = np.random.default_rng(0).permutation(len(distinct))
    return draws if len(distinct) == len(flat) else replace(draws, z=draws.z[:, np.argsort(places[inverse])])


def _undefined(reported: Mapping[str, Floats], setup: Setup) -> list[Finding]:
    names = [name for name, x in reported.items() if not np.isfinite(x).all()]
    message = f"{listing(names)} is not a finite number for some draws, so it has no summary. Correct its definition."
    trees = [tree for name in names if (tree := setup.resolver.definitions.get(name.partition("[")[0]))]
    message += f" Perhaps {reason}." if (reason := why_it_fails(walk(*trees))) else ""
    return [Finding("undefined", message)] if names else []


def _diagnose(result: Result) -> list[Finding]:
    """Every check, in the order in which a reader should see them. Draws that are not the posterior get none."""
    if not result.summary["converged"] or not result.setup.prior.dimension or not result.setup.problem.data:
        return []
    prior, values = result.setup.prior, thinned(result.values, 2000)
    # Between separate modes everything looks correlated.
    one_mode = all(finding.kind != "modes" for finding in result.findings)
    tradeoffs, named = check_tradeoffs(prior.reported(values)) if one_mode else ([], set())
    priors = check_priors(result, np.clip(prior.to_z(values), -1e6, 1e6), named)
    return [*check_fields(result), *check_earlier_fits(result), *check_residuals(result), *priors, *tradeoffs]


def _mode(target: Target, z: Floats) -> dict[str, float]:
    return _named(target, top) if _can_climb(target) and (top := map_estimate(target, z)) is not None else {}


def _best_fit(target: Target, z: Floats, setup: Setup) -> tuple[dict[str, float], float | None]:
    """With the log likelihood there."""
    prior, likelihood = target.prior, target.likelihood
    is_free = any(unknown.basis for unknown in prior.unknowns.values())  # A field could follow any readings.
    if is_free or not likelihood.num_readings or not _can_climb(target) or not (found := best_fit(target, z)):
        return {}, None
    top, log_likelihood = found
    if target.predictor.is_local:  # It is not to be trusted beyond the draws.
        axes, scored = target.model_axes, target.log_likelihood(z[:: len(z) // 32 + 1]) + prior.log_allowed_mass
        is_within = ((top >= z.min(0)) & (top <= z.max(0)))[axes].all()
        if not is_within and log_likelihood > scored.max() + 1:
            return {}, None
    idle = idle_names(setup)
    return {name: x for name, x in _named(target, top).items() if name.partition("[")[0] not in idle}, log_likelihood


def idle_names(setup: Setup) -> set[str]:
    """The unknowns that only priors use, and the definitions that use those. The likelihood says nothing of them."""
    likelihood = setup.likelihood
    scoring = likelihood.model_parameters | symbols_in(*(n for o in likelihood.observations for n in o.spec.nodes))
    idle = set(setup.prior.unknowns) - scoring
    return idle | {name for name, node in setup.resolver.definitions.items() if symbols_in(node) & idle}


def _can_climb(target: Target) -> bool:
    """Over a network's weights a peak means nothing, and for a slow or large model the search costs too much."""
    return not target.latent and not target.predictor.is_slow and 0 < target.dimension <= MOST_UNKNOWNS


def _named(target: Target, z: Floats) -> dict[str, float]:
    values = target.prior.values(z[None])
    is_hidden = target.hidden and target.likelihood.derived_needs_model
    quantities = target.prior.reported(values) if is_hidden else reported(target, z[None], values)
    return {name: x[0] for name, x in quantities.items()}
