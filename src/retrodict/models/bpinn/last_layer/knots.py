"""De Boor's equidistribution, which trains the hidden layer: move the knots until every cell makes the same error."""

from dataclasses import replace

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer.architecture import carried_over
from retrodict.models.bpinn.last_layer.collocation import Collocation
from retrodict.models.bpinn.last_layer.evaluator import state_design
from retrodict.models.bpinn.last_layer.splines import SplineBasis, SplineLayer

STEEPEST_GRADING = 0.3  # Neighbouring cells differ in width by about this fraction at most.
UNRESOLVED, NEGLIGIBLE = 3e-3, 1e-9  # Errors, as shares of the state's scale.
LEAST_CONTRAST = 2.0  # Even knots are kept unless one place needs this many times the density of another.
LEAST_DENSITY = 0.3  # Of the mean, so that no part of the domain is left bare.
LEAST_SHARE = 0.6  # Of its cells that an axis keeps in one move, since the errors are only estimates.
LEAST_TRANSFER = 1.5  # Of cells to or from an axis. With few cells, less would be the estimates' own error.
SAME_WIDTH = 0.1  # A layer whose cells would all change by a smaller fraction is kept, which saves a solve.


def equidistributed(collocation: Collocation, z: Floats, weights: Floats) -> SplineLayer:
    """A layer of about the same size, with its cells shared among the axes and spread along each as the state needs."""
    network, sites, task = collocation.network, collocation.interior, collocation.task
    layer = network.splines
    # Beyond an outline the state is anything at all, which spoils the test below nearby. The residual bounds it.
    is_cut = task.formulation.geometry.region and task.formulation.system.equations
    most = 3 * collocation.cell_errors(task.prior.values(z[None]), weights) if is_cut else np.inf
    design = state_design(network, sites)
    widths = [np.diff(axis.edges)[axis.cell_of(x)] for axis, x in zip(layer.axes, sites.points.T, strict=True)]
    volumes = np.prod(widths, axis=0)
    needs = []
    for index, axis in enumerate(layer.axes):
        # What one degree less would lose along this axis shows where the state is hard to follow.
        lowered = (*layer.axes[:index], replace(axis, degree=axis.degree - 1), *layer.axes[index + 1 :])
        lower = replace(network, layer=SplineLayer(lowered))
        lost = weights - carried_over(lower, carried_over(network, weights, lower), network)
        errors = np.abs(design.change(lost[None])[0] / network.scales[:, None]).max(axis=0)
        needs.append(_cells_needed(axis, axis.cell_of(sites.points[:, index]), np.minimum(errors, most), volumes))
    shares = np.array([need.mean() for need in needs])
    shares = np.maximum(shares, 1e-3 * shares.max())
    shares = np.clip(shares / np.exp(np.log(shares).mean()), LEAST_SHARE, 1 / LEAST_SHARE)
    shares /= np.exp(np.log(shares).mean())
    if np.all(np.abs(shares - 1) * layer.num_cells < LEAST_TRANSFER):
        shares = np.ones_like(shares)
    axes = [
        _equidistributed_along(axis, need, max(round(axis.num_cells * share), axis.degree + 1 if axis.periodic else 2))
        for axis, need, share in zip(layer.axes, needs, shares, strict=True)
    ]
    is_same = all(
        new.num_cells == old.num_cells and np.allclose(np.diff(new.edges) / np.diff(old.edges), 1, atol=SAME_WIDTH)
        for new, old in zip(axes, layer.axes, strict=True)
    )
    return layer if is_same else SplineLayer(tuple(axes))


def _cells_needed(axis: SplineBasis, cells: np.ndarray, errors: Floats, volumes: Floats) -> Floats:
    """How many cells each one along an axis should become, up to a common factor."""
    total = np.bincount(cells, volumes, axis.num_cells)
    squares = np.bincount(cells, volumes * errors**2, axis.num_cells) / np.where(total > 0, total, 1)
    errors = np.sqrt(np.convolve(np.pad(squares, 1, "edge"), [0.25, 0.5, 0.25], "valid")) + NEGLIGIBLE
    # A front that is not yet resolved yields much more slowly than the power law says.
    return errors ** (1 / axis.degree) * np.sqrt(1 + errors / UNRESOLVED)


def _equidistributed_along(axis: SplineBasis, need: Floats, num_cells: int) -> SplineBasis:
    length = axis.edges[-1] - axis.edges[0]
    fine = axis.divided(8 * axis.num_cells)
    density = np.interp(fine.centres, axis.centres, need / np.diff(axis.edges))
    if density.max() < LEAST_CONTRAST * density.min():
        return axis.even(num_cells)
    widths = 1 / np.maximum(density, LEAST_DENSITY * need.sum() / length)
    for _ in range(4):
        widths *= np.sum(np.diff(fine.edges) / widths) / num_cells
        slack = STEEPEST_GRADING * (fine.centres - axis.edges[0])
        widths = np.minimum.accumulate(widths - slack) + slack
        widths = np.minimum.accumulate((widths + slack)[::-1])[::-1] - slack
    counted = np.concatenate([[0], np.cumsum(np.diff(fine.edges) / widths)])
    return replace(axis, edges=np.interp(np.linspace(0, counted[-1], num_cells + 1), counted, fine.edges))
