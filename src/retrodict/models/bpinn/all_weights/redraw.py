"""Metropolis-within-Gibbs on the last hidden layer, by iterated sampling importance resampling of one unit at a time.

With the output layer integrated out, a unit is a few columns of a linear model, and the others can often make up for
it. So each unit is chosen among its present weights and fresh draws from their prior, in proportion to the integral.
One sweep renews most of the layer, which takes NUTS thousands of steps. Many chains are swept at once.
"""

import numpy as np
from numpy.random import Generator

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.all_weights import gaussian
from retrodict.models.bpinn.all_weights.assembly import BATCH_ENTRIES, Assembly, Linear
from retrodict.models.bpinn.all_weights.density import JointDensity
from retrodict.models.bpinn.shared.jets import Jet
from retrodict.numerics.rows import in_batches

NUM_PROPOSALS = 24  # For each unit. More renew it more often, at a cost in proportion.
FEW_PROPOSALS = 8  # Where sweeps are the whole cost, a further sweep gains more than further proposals.
MAX_ENTRIES = 1_000_000  # Of all the proposals' columns. Past that, a sweep takes only some of the units.


@np.errstate(all="ignore")
def redraw_units(density: JointDensity, z: Floats, rng: Generator, num_proposals: int = NUM_PROPOSALS) -> Floats:
    """One sweep of each chain in `z` (chain, axis)."""
    entries = num_proposals * len(density.assembly.inputs[()]) * len(density.assembly.network.scales)
    num_units = min(max(1, MAX_ENTRIES // entries), density.assembly.network.widths[-1])
    size = 2 * BATCH_ENTRIES // (entries * num_units)
    return in_batches(lambda z: _sweep(density, z, num_units, num_proposals, rng), size, z)


def _sweep(density: JointDensity, z: Floats, num_units: int, num_proposals: int, rng: Generator) -> Floats:
    assembly, network, chains = density.assembly, density.assembly.network, np.arange(len(z))
    hidden, last = density.split(z)[1].copy(), len(network.widths) - 1
    layer, inputs = network.matrices(hidden)[-1], network.units(assembly.inputs, hidden, depth=last)
    # A random order makes the sweep reversible, which the last test needs.
    chosen = rng.permutation(layer.shape[2])[:num_units]
    proposals = rng.standard_normal((*layer.shape[:2], num_units, num_proposals))
    proposals[..., 0] = layer[..., chosen]
    present, candidates = (network.layer(last, inputs, w.reshape(*layer.shape[:2], -1)) for w in (layer, proposals))
    integrals = [
        _Integral(assembly, linears, sign, present, candidates, num_proposals) for linears, sign in _factors(density, z)
    ]
    gained = np.zeros(len(z))
    for turn, unit in enumerate(chosen):
        scores = np.fmax(sum(integral.scores(unit, turn) for integral in integrals), -np.inf)
        best = np.argmax(scores + rng.gumbel(size=scores.shape), axis=1)
        layer[:, :, unit] = proposals[chains, :, turn, best]
        gained += scores[chains, best] - scores[:, 0]
        for integral in integrals:
            integral.take(unit, turn, best)
    proposed = density.with_hidden(z, hidden)
    # The integrals are linearised at the deterministic fit, and this corrects for it.
    before, after = np.split(density.log_likelihood(np.vstack([z, proposed])), 2)
    is_taken = after - before - gained > -rng.standard_exponential(len(z))
    return np.where(is_taken[:, None], proposed, z)


def _factors(density: JointDensity, z: Floats) -> list[tuple[list[Linear], int]]:
    """The integrals whose product is the density of the hidden weights, each with its power."""
    linears = density.assembly.linearise(density.assembly.prior.values(z), density.fitted_raw)
    conditioning = [(density.fitted_physics, 1), (linears[: len(density.assembly.physics)], -1)]
    return [(linears, 1), *(conditioning if density.conditioned else [])]


class _Integral:
    """`matrix` is each chain's [A b], and `proposals` (chain, row, turn, proposal, output) the columns on offer."""

    def __init__(
        self, assembly: Assembly, linears: list[Linear], power: int, present: Jet, candidates: Jet, count: int
    ) -> None:
        self.power, self.size = power, len(assembly.network.scales)
        self.matrix = np.concatenate(assembly.matrices(linears, present), axis=1)
        columns = np.concatenate(assembly.matrices(linears, candidates), axis=1)[..., : -self.size - 1]
        self.proposals = columns.reshape(*columns.shape[:2], -1, count, self.size)
        own = np.arange(count * self.size).reshape(count, -1)
        self._blocks = np.column_stack([own, np.full(count, -1)])

    def scores(self, unit: int, turn: int) -> Floats:
        """(chain, proposal): the log integral with each proposal in the unit's place, less a part that they share."""
        others = self.matrix[..., :-1].copy()
        others[..., self._columns(unit)] = 0
        own = np.concatenate([self.proposals[:, :, turn].reshape(*others.shape[:2], -1), self.matrix[..., -1:]], -1)
        shared = others.mT @ own
        schur = gaussian.gram(own) - shared.mT @ np.linalg.solve(gaussian.regularised(gaussian.gram(others)), shared)
        blocks = schur[:, self._blocks[:, :, None], self._blocks[:, None]]
        return self.power * gaussian.log_mass(gaussian.factorise(blocks))

    def take(self, unit: int, turn: int, proposals: np.ndarray) -> None:
        self.matrix[..., self._columns(unit)] = self.proposals[np.arange(len(proposals)), :, turn, proposals]

    def _columns(self, unit: int) -> slice:
        return slice(unit * self.size, (unit + 1) * self.size)
