"""How large each raw output is, read from the problem itself, so that any units work."""

from collections.abc import Sequence

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.all_weights.blocks import Block, Use
from retrodict.models.bpinn.shared.roots import roots
from retrodict.numerics.rows import Columns
from retrodict.priors.prior import Prior, Values

_POWERS = 10 ** np.arange(-24, 24.1, 0.5)
_MOST_ROWS = 300
_WAVE_NUMBER = 2.0
"""A typical state turns once or twice across the domain."""


def typical(use: Use, sizes: Floats, half_span: Floats) -> float:
    """How far a use strays from its state's middle."""
    return float(sizes[use.state] * np.prod(_WAVE_NUMBER / half_span[list(use.axes)]))


def middles_and_sizes(
    blocks: Sequence[Block], num_states: int, half_span: Floats, prior: Prior, values: Values
) -> tuple[Floats, Floats]:
    """From the values that readings and conditions give outright; failing those, from the balance of each equation."""
    given: list[list[float]] = [[] for _ in range(num_states)]
    for block in blocks:
        if len(block.uses) == 1 and not (use := next(iter(block.uses.values()))).axes:
            given[use.state] += list(_roots(block, prior, values))
    middles = np.array([np.median(found) if found else 0.0 for found in given])
    sizes = np.array([np.ptp(np.quantile(found, [0.05, 0.95])) / 2 if found else 0.0 for found in given])
    for state in np.flatnonzero(sizes <= 1e-9 * np.abs(middles)).tolist():
        balances = [_balance(block, state, middles, sizes, half_span, prior, values) for block in blocks]
        sizes[state] = max(balances) or abs(middles[state]) or sizes.max() or 1.0
    return middles, sizes


def _roots(block: Block, prior: Prior, values: Values) -> Floats:
    """The value of the one use that makes each row's miss zero."""
    columns, count = _some_rows(block)
    return roots(lambda trial: prior.evaluate(block.residual_program, values, columns, [trial])[0], count)


def _some_rows(block: Block) -> tuple[Columns, int]:
    step = -(-block.row_set.size // _MOST_ROWS)
    return {name: column[::step] for name, column in block.row_set.columns.items()}, -(-block.row_set.size // step)


def _balance(
    block: Block, state: int, middles: Floats, sizes: Floats, half_span: Floats, prior: Prior, values: Values
) -> float:
    """The size at which the state's terms in the block match all the others; zero if they never do."""
    unit, tried = np.where(np.arange(len(sizes)) == state, 1.0, sizes), np.append(0, _POWERS)[:, None]
    raw = [
        middles[use.state] * (not use.axes) + typical(use, unit, half_span) * np.where(use.state == state, tried, 1)
        for use in block.uses.values()
    ]
    misses = np.atleast_2d(prior.evaluate(block.residual_program, values, _some_rows(block)[0], raw)[0])
    rest, own = np.linalg.norm(misses[0]), np.linalg.norm(misses[1:] - misses[0], axis=1)
    return float(_POWERS[np.argmax(own >= rest)]) if rest > 0 and np.any(own >= rest) else 0.0
