"""The summary's two point estimates: the mode and the best fit."""

from retrodict.core.runs import Tabulated
from retrodict.core.target import Target
from retrodict.engines.modes import best_fit, peak
from retrodict.language.arrays import Floats
from retrodict.language.tree import symbols_in

MOST_UNKNOWNS = 300
"""Each step of the search takes a run for each unknown."""


def mode_of(target: Target, z: Floats) -> dict[str, float]:
    return _named(target, top) if _can_climb(target) and (top := peak(target, z)) is not None else {}


def best_fit_of(target: Target, z: Floats, stated: Target) -> tuple[dict[str, float], float | None]:
    """With the log likelihood there. `target` may be an emulation of the `stated` one."""
    prior, likelihood = target.prior, target.likelihood
    # A field could follow any readings, and a state with a prior of its own has no likelihood in the parameters alone.
    is_free = any(unknown.basis for unknown in prior.unknowns.values()) or not stated.has_evidence
    if is_free or not likelihood.num_readings or not _can_climb(target) or not (found := best_fit(target, z)):
        return {}, None
    top, log_likelihood = found
    if target is not stated or isinstance(stated, Tabulated) or stated.setup.model.method == "pinn":
        # The approximation was checked only where the draws lie.
        axes, scored = target.model_axes, target.log_likelihood(z[:: len(z) // 32 + 1]) + prior.log_allowed_mass
        is_within = ((top >= z.min(0)) & (top <= z.max(0)))[axes].all()
        if not is_within and log_likelihood > scored.max() + 1:
            return {}, None
    scoring = target.setup.model_parameters | symbols_in(*(n for o in likelihood.observations for n in o.law.nodes))
    idle = set(prior.unknowns) - scoring
    named = _named(target, top)
    definitions = target.setup.resolver.definitions
    uses = {
        name: symbols_in(definitions[stem]) if (stem := name.partition("[")[0]) in definitions else {stem}
        for name in named
    }
    return {name: x for name, x in named.items() if not uses[name] & idle}, log_likelihood


def _can_climb(target: Target) -> bool:
    """Over a network's weights a peak means nothing, and for a slow or large model the search costs too much."""
    return not target.num_latent and not target.slow and 0 < target.dimension <= MOST_UNKNOWNS


def _named(target: Target, z: Floats) -> dict[str, float]:
    values = target.prior.values(z[None])
    is_network = target.likelihood.derived_needs_model and target.setup.model.method == "pinn"
    reported = target.prior.reported(values) if is_network else target.reported(z[None], values)
    return {name: x[0] for name, x in reported.items()}
