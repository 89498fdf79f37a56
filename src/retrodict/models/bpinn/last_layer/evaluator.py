"""Formulas in the states, as functions of the output weights."""

from collections.abc import Sequence

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.language.program import Program
from retrodict.models.bpinn.last_layer.design import Design, ScatteredDesign
from retrodict.models.bpinn.last_layer.lattice_design import LatticeDesign, levels_of
from retrodict.models.bpinn.last_layer.network import Network
from retrodict.models.bpinn.last_layer.splines import SplineLayer
from retrodict.models.bpinn.shared.formulation import Channel, Formulas
from retrodict.models.bpinn.shared.task import Sites
from retrodict.priors.prior import Prior, Values


class Evaluator:
    """Formulas at fixed sites. Results are (..., point), with the leading axes of the values and the channels."""

    def __init__(self, formulas: Formulas, sites: Sites, network: Network, prior: Prior) -> None:
        self.formulas, self.sites, self.prior = formulas, sites, prior
        self.design = design_at(network, formulas.channels, sites)

    def __call__(self, values: Values, channels: Floats) -> list[Floats]:
        return self._run(self.formulas.program, values, channels)

    def with_partials(self, values: Values, weights: Floats) -> tuple[Floats, Floats]:
        """The first formula, and its partial derivatives as (draw, channel, point)."""
        first, *partials = self._run(self.formulas.program_with_partials, values, self.design.values(weights))
        return first, np.stack(np.broadcast_arrays(first, *partials)[1:], axis=1)

    def _run(self, program: Program, values: Values, channels: Floats) -> list[Floats]:
        return self.prior.evaluate(program, values, self.sites.columns, list(np.moveaxis(channels, -2, 0)))


def design_at(network: Network, channels: Sequence[Channel], sites: Sites) -> Design:
    is_product = isinstance(network.layer, SplineLayer) and len(network.layer.axes) > 1
    if is_product and (levels := levels_of(sites.points, sites.experiments, network.num_experiments)):
        return LatticeDesign(network, channels, levels)
    return ScatteredDesign(network, channels, sites.points, sites.experiments)


def state_design(network: Network, sites: Sites) -> Design:
    """The raw outputs themselves."""
    channels = [Channel(state, (0,) * sites.points.shape[1]) for state in range(len(network.scales))]
    return design_at(network, channels, sites)
