"""Expectation-maximisation of the proposal on weighted draws (Cappé et al. 2008), splitting components as needed."""

import numpy as np

from retrodict.engines.importance.mixture import Component, Mixture
from retrodict.engines.importance.transport import TransportMap, draws_needed, fit_map
from retrodict.language.arrays import Floats
from retrodict.numerics.weights import log_sum_exp, normalised, power_for

FITTED_SHARE = 0.15
"""Weights are tempered until this share of the draws is effective, before anything is fitted to them."""
LEAST_MASS = 1e-6  # A component with less is dropped. Coverage points bring it back if that was a mistake.


def refit(mixture: Mixture, z: Floats, log_weights: Floats, max_components: int) -> Mixture:
    """The mixture moved towards the weighted draws. Components with draws to spare are split."""
    z, log_weights = z[np.isfinite(log_weights)], log_weights[np.isfinite(log_weights)]
    weights = normalised(power_for(log_weights, FITTED_SHARE * len(z)) * log_weights)
    for may_split in (True, False):
        components, owned = _responsibilities(mixture, z, weights)
        if may_split:
            components, owned = _split(components, owned, z, log_weights, max_components)
        masses = owned @ weights + 1e-300
        # A light mode or a far tail keeps enough draws to be fitted and weighed.
        shares = 0.8 * masses / masses.sum() + 0.2 * normalised(np.log(masses) / 4)
        fitted = [_fit(each, *_claim(z, log_weights, own)) for each, own in zip(components, owned, strict=True)]
        mixture = Mixture(fitted, shares)
        if len(components) == 1:
            break
    return mixture


def _responsibilities(mixture: Mixture, z: Floats, weights: Floats) -> tuple[list[Component], Floats]:
    """Each component's part in each draw. Those with too few draws give way, unless they stand alone."""
    log_parts, kept = mixture.log_parts(z), np.arange(len(mixture.components))
    while True:
        owned = np.exp(log_parts[kept] - log_sum_exp(log_parts[kept], 0))
        masses = owned @ weights
        alone = owned**2 @ weights > 0.9 * masses
        starved = (masses < LEAST_MASS) | ~alone & (owned.sum(1) < draws_needed(z.shape[1]))
        if not starved.any() or len(kept) == 1:
            return [mixture.components[index] for index in kept.tolist()], owned
        lightest = np.flatnonzero(starved)[np.argsort(masses[starved], kind="stable")]
        kept = np.delete(kept, lightest[: max(len(lightest) // 3, 1)])


def _claim(z: Floats, log_weights: Floats, own: Floats) -> tuple[Floats, Floats]:
    """A component's draws and their weights. Each is tempered by itself, so that the hardest is not left behind."""
    near = own > 1e-3 * own.max()
    log_own, log_weights = np.log(own[near]), log_weights[near]
    wanted = min(max(FITTED_SHARE * own.sum(), draws_needed(z.shape[1]) / 2), own.sum() / 2)
    return z[near], normalised(log_own + power_for(log_weights, wanted, log_base=log_own) * log_weights)


def _fit(component: Component, z: Floats, weights: Floats) -> Component:
    if not isinstance(component, TransportMap):
        return component
    return fit_map(z, weights, component) if 1 / (weights @ weights) > 2 * z.shape[1] + 8 else component


def _split(
    components: list[Component], owned: Floats, z: Floats, log_weights: Floats, max_components: int
) -> tuple[list[Component], Floats]:
    """Those that add most to the variance of the weights go first."""
    components, parts = list(components), list(owned)
    variance_shares = owned @ normalised(2 * log_weights)
    for index in np.argsort(-variance_shares, kind="stable")[: max(min(max_components - len(components), 4), 0)]:
        mine, weights = _claim(z, log_weights, owned[index])
        if 1 / (weights @ weights) < 1.5 * draws_needed(z.shape[1]) or variance_shares[index] < 0.02:
            continue
        if not isinstance(component := _fit(components[index], mine, weights), TransportMap):
            # A sweep stays as it is. A new component takes up the draws that it weighs too heavily.
            heavy = normalised(np.log(owned[index] + 1e-300) + 2 * power_for(log_weights, len(z) / 8) * log_weights)
            components.append(fit_map(z, heavy, TransportMap(centre=z[0], whiten=np.diag(1 / z.std(0)))))
            parts[index] = owned[index] * 0.7
            parts.append(owned[index] * 0.3)
            continue
        components[index] = component
        side = (1 + np.tanh(1.5 * component.to_standard(z)[0][:, _least_normal(component, mine, weights)])) / 2
        parts[index] = owned[index] * side
        components.append(component)
        parts.append(owned[index] * (1 - side))
    return components, np.array(parts)


def _least_normal(component: TransportMap, z: Floats, weights: Floats) -> int:
    """The axis that a single component describes worst."""
    v = np.clip(component.to_standard(z)[0], -4, 4)
    squares = v * v
    faults = (weights @ (squares * v)) ** 2 + (weights @ (squares * squares) - 3) ** 2 / 4
    return int((faults + component.influence()).argmax())
