"""From an engine's draws to a result with its summary and findings."""

import math
import sys
from collections.abc import Mapping
from dataclasses import asdict, replace

import numpy as np

from retrodict.core.context import Context
from retrodict.core.finding import Finding
from retrodict.core.prior import take
from retrodict.core.target import Target
from retrodict.engines.modes import modes_finding
from retrodict.errors import listing
from retrodict.fitting.exploration import Exploration
from retrodict.fitting.maxima import best_fit_of, mode_of
from retrodict.language.arrays import Floats
from retrodict.results.findings.diagnosis import diagnose
from retrodict.results.result import Result, spread
from retrodict.results.storage import FORMAT_VERSION
from retrodict.results.summary import as_json, summarise
from retrodict.version import __version__

_FITTED_DRAWS, _FITTED_NUMBERS, _SLOW_FITTED_DRAWS = 1000, 2_000_000, 16


def conclude(found: Exploration, context: Context) -> Result:
    draws, review, setup = found.draws, found.review, found.target.setup
    target, z, runs = draws.target or found.target, draws.flat, dict(context.tally)
    context.progress("Summing up", 0, None)
    values = draws.values or target.complete(z, context.rng("complete"))
    reported = {name: np.reshape(x, draws.z.shape[:2]) for name, x in target.reported(z, values).items()}
    index = spread(len(z), _num_fitted(target, context))
    fitted = np.empty((0, target.likelihood.num_terms))
    if len(index):
        fitted = target.in_batches(lambda some: target.fitted(z[some], take(values, some)), index)  # type: ignore[index, arg-type]
    mode, (best, best_log_likelihood) = mode_of(target, z), best_fit_of(target, z, found.target)
    lines = {}
    for name, x in reported.items():
        ess = draws.ess.get(name) if isinstance(draws.ess, Mapping) else draws.ess
        unknown = setup.prior.unknowns.get(name.partition("[")[0])
        peaks = {"mode": mode.get(name), "best_fit": best.get(name)}
        lines[name] = summarise(x, ess, draws.r_hat.get(name), peaks, unknown.unit if unknown else "")
    evidence = (None, None) if draws.log_evidence is None or not found.target.has_evidence else _evidence(found)
    summary = {
        "format_version": FORMAT_VERSION,
        "title": setup.problem.title,
        "converged": bool(draws.converged and review.converged),
        "engine": found.choice.name if found.choice else None,
        "engine_reason": found.choice.reason if found.choice else "there are no unknowns",
        "method": setup.model.method,
        "device": "gpu" if draws.on_gpu or found.target.gpu else "cpu",
        "seconds": None,
        "model_runs": runs.get("runs", 0),
        "failed_runs": runs.get("failed_runs", 0),
        "reused_runs": review.num_reused_runs,
        "slow_model": found.target.slow,
        "log_evidence": evidence[0],
        "log_evidence_error": evidence[1],
        "best_log_likelihood": best_log_likelihood,
        "parameters": lines,
        "findings": [],
        "diagnostics": draws.details,
        "model": review.details,
        "num_readings": setup.likelihood.num_readings,
        "num_chains": len(draws.z),
        "num_draws": len(z),
        "seed": context.seed,
        "ess_target": context.ess,
        "versions": _versions(found),
    }
    record = draws.record | review.record
    next_runs = record.pop("next_runs", None) or draws.next_runs
    result = Result(
        setup=setup,
        summary=as_json(summary),
        values=values,
        reported=reported,
        fitted=fitted,
        record=record,
        next_runs=next_runs,
    )
    result = with_findings(result, [*draws.findings, *review.findings, *setup.findings])
    if result.summary["converged"] and target.prior.dimension and all(f.kind != "modes" for f in result.findings):
        result = with_findings(result, modes_finding(target, z[:, : target.prior.dimension]))
    return with_findings(result, [*diagnose(result), *_undefined(reported), *_failures(result, target, z)])


def with_findings(result: Result, findings: list[Finding]) -> Result:
    """Reasons not to trust the numbers come first."""
    every = sorted(dict.fromkeys([*result.findings, *findings]), key=lambda finding: finding.kind != "not_converged")
    converged = result.summary["converged"] and all(finding.kind != "not_converged" for finding in every)
    return replace(result, summary=result.summary | {"converged": converged, "findings": list(map(asdict, every))})


def _versions(found: Exploration) -> dict[str, str]:
    traced = found.target.gpu or (found.choice and found.choice.name == "nuts")
    libraries = {name: sys.modules[name].__version__ for name in ("numpy", "scipy", *["jax"] * bool(traced))}
    return {"retrodict": __version__, "python": sys.version.split()[0], **libraries}


def _num_fitted(target: Target, context: Context) -> int:
    if target.slow and target.setup.model.runs_user_code:
        return 0 if context.max_runs else _SLOW_FITTED_DRAWS
    return int(np.clip(_FITTED_NUMBERS // max(target.likelihood.num_terms, 1), 4, _FITTED_DRAWS))


def _evidence(found: Exploration) -> tuple[float | None, float | None]:
    """With the errors of the sampling, of the model's mesh or network, and of the mass that `require` leaves."""
    errors = found.draws.log_evidence_error, found.review.log_evidence_error, found.target.prior.log_allowed_mass_error
    return found.draws.log_evidence, None if errors[0] is None else math.hypot(errors[0], *errors[1:])


def _undefined(reported: Mapping[str, Floats]) -> list[Finding]:
    names = [name for name, x in reported.items() if not np.isfinite(x).all()]
    message = f"{listing(names)} is not a finite number for some draws, so it has no summary. Correct its definition."
    return [Finding("undefined", message)] if names else []


def _failures(result: Result, target: Target, z: Floats) -> list[Finding]:
    """For models that do not report their own. Failures far from the posterior matter only if they are common."""
    failed, runs = result.summary["failed_runs"], result.summary["model_runs"]
    if not failed or target.slow or target.num_latent or any(f.kind == "failed_runs" for f in result.findings):
        return []
    some = z[spread(len(z), min(200, len(result.fitted)))]
    around = some + 0.3 * (some - np.roll(some, 1, axis=0))
    around = around[target.allowed(around)]
    borders = len(around) and target.in_batches(lambda part: np.isnan(target.predict(part)).any(1), around).any()
    if not borders and failed < 0.02 * runs:
        return []
    effect = (
        "They border the posterior and cut it off there. Correct the model, or state the limit with `require`."
        if borders
        else "They lie away from the posterior. Narrow the priors to where the model holds."
    )
    return [
        Finding("failed_runs", f"{failed:,} of {runs:,} model runs gave no number and got no probability. {effect}")
    ]
