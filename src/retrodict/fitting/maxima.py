"""The summary's two point estimates: the mode and the best fit."""

from retrodict.engines.optimise.point_estimates import best_fit, map_estimate
from retrodict.inference.setup import Setup
from retrodict.inference.target import Target, reported
from retrodict.language.arrays import Floats
from retrodict.language.tree import symbols_in

MOST_UNKNOWNS = 300
"""Each step of the search takes a run for each unknown."""


def mode_of(target: Target, z: Floats) -> dict[str, float]:
    return _named(target, top) if _can_climb(target) and (top := map_estimate(target, z)) is not None else {}


def best_fit_of(target: Target, z: Floats, setup: Setup) -> tuple[dict[str, float], float | None]:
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
    scoring = likelihood.model_parameters | symbols_in(*(n for o in likelihood.observations for n in o.spec.nodes))
    idle = set(prior.unknowns) - scoring
    named = _named(target, top)
    definitions = setup.resolver.definitions
    uses = {
        name: symbols_in(definitions[stem]) if (stem := name.partition("[")[0]) in definitions else {stem}
        for name in named
    }
    return {name: x for name, x in named.items() if not uses[name] & idle}, log_likelihood


def _can_climb(target: Target) -> bool:
    """Over a network's weights a peak means nothing, and for a slow or large model the search costs too much."""
    return not target.latent and not target.predictor.is_slow and 0 < target.dimension <= MOST_UNKNOWNS


def _named(target: Target, z: Floats) -> dict[str, float]:
    values = target.prior.values(z[None])
    is_hidden = target.hidden and target.likelihood.derived_needs_model
    quantities = target.prior.reported(values) if is_hidden else reported(target, z[None], values)
    return {name: x[0] for name, x in quantities.items()}
