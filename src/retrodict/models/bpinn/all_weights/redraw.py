"""Metropolis-within-Gibbs on the last hidden layer, by iterated sampling importance resampling of one unit at a time.

With the output layer integrated out, a unit is a few columns of a linear model, and the others can often make up for
it. So each unit is chosen among its present weights and fresh draws from their prior, in proportion to the integral.
One sweep renews most of the layer, which takes NUTS thousands of steps.
"""

import numpy as np
from numpy.random import Generator

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.all_weights import gaussian
from retrodict.models.bpinn.all_weights.assembly import Assembly, Linear
from retrodict.models.bpinn.all_weights.density import JointDensity
from retrodict.models.bpinn.shared.jets import Jet

NUM_PROPOSALS = 24  # For each unit. More renew it more often, at a cost in proportion.
MAX_ENTRIES = 1_000_000  # Of all the proposals' columns. Past that, a sweep takes only some of the units.


@np.errstate(all="ignore")
def redraw_units(density: JointDensity, z: Floats, rng: Generator) -> Floats:
    assembly, network = density.assembly, density.assembly.network
    hidden, last = density.split(z[None])[1].copy(), len(network.widths) - 1
    layer, inputs = network.matrices(hidden)[-1][0], network.units(assembly.inputs, hidden, depth=last)
    # A random order makes the sweep reversible, which the last test needs.
    count = max(1, MAX_ENTRIES // (NUM_PROPOSALS * len(assembly.inputs[()]) * len(network.scales)))
    chosen = rng.permutation(layer.shape[1])[:count]
    proposals = rng.standard_normal((len(layer), len(chosen), NUM_PROPOSALS))
    proposals[:, :, 0] = layer[:, chosen]
    present, candidates = (network.layer(last, inputs, w.reshape(1, len(layer), -1)) for w in (layer, proposals))
    integrals = [_Integral(assembly, linears, sign, present, candidates) for linears, sign in _factors(density, z)]
    gained = 0.0
    for turn, unit in enumerate(chosen):
        scores = np.nan_to_num(sum(integral.scores(unit, turn) for integral in integrals), nan=-np.inf)
        best = int(np.argmax(scores + rng.gumbel(size=NUM_PROPOSALS)))
        layer[:, unit], gained = proposals[:, turn, best], gained + scores[best] - scores[0]
        for integral in integrals:
            integral.take(unit, turn, best)
    proposed = density.with_hidden(z[None], hidden)[0]
    # The integrals are linearised at the deterministic fit, and this corrects for it.
    before, after = density.log_likelihood(np.stack([z, proposed]))
    return proposed if after - before - gained > -rng.standard_exponential() else z


def _factors(density: JointDensity, z: Floats) -> list[tuple[list[Linear], int]]:
    """The integrals whose product is the density of the hidden weights, each with its power."""
    linears = density.assembly.linearise(density.assembly.prior.values(z[None]), density.fitted_raw)
    conditioning = [(density.fitted_physics, 1), (linears[: len(density.assembly.physics)], -1)]
    return [(linears, 1), *(conditioning if density.conditioned else [])]


class _Integral:
    def __init__(self, assembly: Assembly, linears: list[Linear], power: int, present: Jet, candidates: Jet) -> None:
        self.power, self.size = power, len(assembly.network.scales)
        self.matrix = np.concatenate(assembly.matrices(linears, present), axis=1)[0]
        proposals = np.concatenate(assembly.matrices(linears, candidates), axis=1)[0]
        self.proposals = proposals[:, : -self.size - 1].reshape(len(proposals), -1, NUM_PROPOSALS * self.size)

    def scores(self, unit: int, turn: int) -> Floats:
        """The log integral with each proposal in the unit's place, less a part that they share."""
        others = self.matrix[:, :-1].copy()
        others[:, self._columns(unit)] = 0
        own = np.hstack([self.proposals[:, turn], self.matrix[:, -1:]])
        shared = others.T @ own
        left = own.T @ own - shared.T @ np.linalg.solve(gaussian.regularised(gaussian.gram(others)), shared)
        index = np.column_stack([np.arange(len(left) - 1).reshape(NUM_PROPOSALS, -1), np.full(NUM_PROPOSALS, -1)])
        return self.power * gaussian.log_mass(gaussian.factorise(left[index[:, :, None], index[:, None]]))

    def take(self, unit: int, turn: int, proposal: int) -> None:
        self.matrix[:, self._columns(unit)] = self.proposals[:, turn, self._columns(proposal)]

    def _columns(self, index: int) -> slice:
        return slice(index * self.size, (index + 1) * self.size)
