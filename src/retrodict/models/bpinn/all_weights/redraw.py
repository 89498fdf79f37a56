"""A move that redraws the last hidden layer, one unit at a time.

With the output layer integrated out, a unit is a few columns of a linear model, and the others can often make up for
it. So each unit is chosen among its present weights and fresh draws from their prior, in proportion to the integral
(iterated sampling importance resampling). One sweep renews most of the layer, which takes NUTS thousands of steps.
"""

import numpy as np
from numpy.random import Generator

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.all_weights import gaussian
from retrodict.models.bpinn.all_weights.density import Density
from retrodict.models.bpinn.all_weights.rows import Linear, Rows
from retrodict.models.bpinn.shared.jets import Jet

NUM_OFFERS = 24
_MOST_ENTRIES = 1_000_000


def redraw_units(density: Density, z: Floats, rng: Generator) -> Floats:
    rows, network = density.rows, density.rows.network
    proposed, last = z.copy(), len(network.widths) - 1
    hidden = density.split(proposed[None])[1]
    layer, inputs = network.matrices(hidden)[-1][0], network.units(rows.inputs, hidden, depth=last)
    # A random order makes the sweep reversible, which the last test needs.
    count = max(1, _MOST_ENTRIES // (NUM_OFFERS * len(rows.inputs[()]) * len(network.scales)))
    chosen = rng.permutation(layer.shape[1])[:count]
    offers = rng.standard_normal((len(layer), len(chosen), NUM_OFFERS))
    offers[:, :, 0] = layer[:, chosen]
    present, offered = (network.layer(last, inputs, w.reshape(1, len(layer), -1)) for w in (layer, offers))
    integrals = [_Integral(rows, linears, sign, present, offered) for linears, sign in _factors(density, z)]
    gained = 0.0
    for turn, unit in enumerate(chosen):
        scores = np.nan_to_num(sum(integral.scores(unit, turn) for integral in integrals), nan=-np.inf)
        best = int(np.argmax(scores + rng.gumbel(size=NUM_OFFERS)))
        layer[:, unit], gained = offers[:, turn, best], gained + scores[best] - scores[0]
        for integral in integrals:
            integral.take(unit, turn, best)
    # The integrals are linearised at the deterministic fit, and this corrects for it.
    before, after = density.log_likelihood(np.stack([z, proposed]))
    return proposed if after - before - gained > -rng.standard_exponential() else z


def _factors(density: Density, z: Floats) -> list[tuple[list[Linear], int]]:
    """The integrals whose product is the density of the hidden weights, each with its power."""
    linears = density.rows.linearise(density.rows.prior.values(z[None]), density.fitted_raw)
    conditioning = [(density.fitted_physics, 1), (linears[: len(density.rows.physics)], -1)]
    return [(linears, 1), *(conditioning if density.conditioned else [])]


class _Integral:
    def __init__(self, rows: Rows, linears: list[Linear], power: int, present: Jet, offered: Jet) -> None:
        self.power, self.size = power, len(rows.network.scales)
        self.matrix, offers = (np.concatenate(rows.matrices(linears, jet), axis=1)[0] for jet in (present, offered))
        self.offers = offers[:, : -self.size - 1].reshape(len(offers), -1, NUM_OFFERS * self.size)

    def scores(self, unit: int, turn: int) -> Floats:
        """The log integral with each offer in the unit's place, less a part that they share."""
        others = self.matrix[:, :-1].copy()
        others[:, self._columns(unit)] = 0
        own = np.hstack([self.offers[:, turn], self.matrix[:, -1:]])
        shared = others.T @ own
        left = own.T @ own - shared.T @ np.linalg.solve(gaussian.regularised(gaussian.gram(others)), shared)
        index = np.column_stack([np.arange(len(left) - 1).reshape(NUM_OFFERS, -1), np.full(NUM_OFFERS, -1)])
        return self.power * gaussian.log_mass(gaussian.factorise(left[index[:, :, None], index[:, None]]))

    def take(self, unit: int, turn: int, offer: int) -> None:
        self.matrix[:, self._columns(unit)] = self.offers[:, turn, self._columns(offer)]

    def _columns(self, index: int) -> slice:
        return slice(index * self.size, (index + 1) * self.size)
