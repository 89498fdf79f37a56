"""Fit the proposal to weighted draws by expectation-maximisation (Cappé et al. 2008), splitting shapes as needed."""

import numpy as np

from retrodict.engines.smc.mixture import Mixture
from retrodict.engines.smc.shape import Shape, draws_needed, fit_shape
from retrodict.engines.weights import effective_size, log_sum_exp, normalised
from retrodict.language.arrays import Floats

NUM_PASSES = 3


def power_for(log_weights: Floats, wanted: float, most: float = 1.0) -> float:
    """The highest power of the weights, up to `most`, that leaves them an effective size of `wanted`."""
    if effective_size(most * log_weights) >= wanted:
        return most
    low, high = np.log(most) - 80, np.log(most)
    for _ in range(14):
        middle = (low + high) / 2
        low, high = (middle, high) if effective_size(np.exp(middle) * log_weights) >= wanted else (low, middle)
    return float(np.exp(low))


def refit(mixture: Mixture, z: Floats, weights: Floats, max_shapes: int) -> Mixture:
    """The mixture moved towards the weighted draws. Shapes with draws to spare are split, up to `max_shapes`."""
    kept = weights > 1e-4 / len(weights)
    z, weights = z[kept], weights[kept] / weights[kept].sum()
    for index in range(NUM_PASSES):
        shapes, claims = _claims(mixture, z, weights)
        if index == 0:
            shapes, claims = _split(shapes, claims, z, max_shapes)
        masses = claims.sum(1)
        # A light mode keeps enough draws to be fitted and weighed.
        shares = 0.9 * masses + 0.1 * normalised(np.log(masses + 1e-300) / 4) + 1e-12
        shapes = [_fit(shape, z, claim) for shape, claim in zip(shapes, claims, strict=True)]
        mixture = Mixture(shapes, shares / shares.sum())
        if len(shapes) == 1:
            break
    return mixture


def _sizes(claims: Floats) -> Floats:
    return claims.sum(-1) ** 2 / ((claims**2).sum(-1) + 1e-300)


def _claims(mixture: Mixture, z: Floats, weights: Floats) -> tuple[list[Shape], Floats]:
    """Each shape's part of each draw's weight. Shapes with too few draws give way, unless they stand alone."""
    log_parts, kept = mixture.log_parts(z), np.arange(len(mixture.shapes))
    while True:
        owned = np.exp(log_parts[kept] - log_sum_exp(log_parts[kept], 0))
        claims = owned * weights
        masses = claims.sum(1)
        alone = (claims * owned).sum(1) > 0.9 * masses
        starved = (masses < 1e-7) | ~alone & (masses < draws_needed(z.shape[1]) / 2 * (weights @ weights))
        if not starved.any() or len(kept) == 1:
            return [mixture.shapes[index] for index in kept], claims
        lightest = np.flatnonzero(starved)[np.argsort(masses[starved], kind="stable")]
        kept = np.delete(kept, lightest[: max(len(lightest) // 4, 1)])


def _split(shapes: list[Shape], claims: Floats, z: Floats, max_shapes: int) -> tuple[list[Shape], Floats]:
    shapes, parts = list(shapes), list(claims)
    for index in np.argsort(-claims.sum(1), kind="stable")[: max(max_shapes - len(shapes), 0)]:
        claim = claims[index]
        if min(_sizes(claim), claim.sum() * _sizes(claims.sum(0))) < 2 * draws_needed(z.shape[1]):
            continue
        shape = _fit(shapes[index], z, claim)
        side = (1 + np.tanh(1.5 * _least_normal(shape, z, claim / claim.sum()))) / 2
        shapes[index], parts[index] = shape, claim * side
        shapes.append(shape)
        parts.append(claim * (1 - side))
    return shapes, np.array(parts)


def _least_normal(shape: Shape, z: Floats, weights: Floats) -> Floats:
    """The draws' coordinate along the axis that a single shape describes worst."""
    v = np.clip(shape.standard(z)[0], -4, 4)
    squares = v * v
    faults = (weights @ (squares * v)) ** 2 + (weights @ (squares * squares) - 3) ** 2 / 4
    return v[:, (faults + shape.influence()).argmax()]


def _fit(shape: Shape, z: Floats, claim: Floats) -> Shape:
    if _sizes(claim) < 2 * z.shape[1] + 8:
        return shape
    own = claim > 1e-4 * claim.max()
    return fit_shape(z[own], claim[own] / claim[own].sum(), shape)
