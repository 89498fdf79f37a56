"""How the known parts of the equations vary along one coordinate, which decides the first cells and time steps."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from retrodict.language.algebra import JUMPS, call
from retrodict.language.arrays import Floats
from retrodict.language.program import Program
from retrodict.language.resolver import PART
from retrodict.language.tree import Apply, Node, Number, is_call, symbols_in, walk
from retrodict.models.equations.geometry import Geometry
from retrodict.models.equations.system import System
from retrodict.models.solver.shared.backend import Request
from retrodict.numerics.rows import take

_NUM_SAMPLES, _NUM_DENSE, _MOST_EXPERIMENTS = 8192, 2**20, 8
_BUMPS = ("exp", "tanh", "logistic", "erf")


class Variation(NamedTuple):
    breaks: Floats
    """Both ends of the coordinate, and each place between at which something steps."""
    num_cells: float
    """How many even cells it takes for no term to cross its whole range within one."""


def variation(system: System, request: Request, coordinate: str, solve: int) -> Variation:
    """In one experiment, of the terms that use no state and no other coordinate. Steps must use no unknown."""
    (low, high), prior = system.geometry.domain[coordinate], request.scope.prior
    columns = {name: column[0] for name, column in take(request.columns, [solve]).items()}
    others = {*system.states, *system.coordinates, PART} - {coordinate}

    def is_own(node: Node) -> bool:
        names = symbols_in(node)
        return coordinate in names and not names & others and not any(":" in name for name in names)

    def evaluate(node: Node, x: Floats) -> Floats:
        rows = {name: np.full(len(x), cell) for name, cell in columns.items()} | {coordinate: x}
        return np.broadcast_to(prior.evaluate(Program([node]), request.middle, rows)[0], (1, len(x)))[0]

    x, breaks, num_cells = np.linspace(low, high, _NUM_SAMPLES), [np.array([low, high])], 0.0
    for step in filter(is_own, system.steps(system.roots, coordinate)):
        if symbols_in(step).isdisjoint(prior.unknowns):
            breaks.append(_steps(step, x, evaluate))
    breaks += [
        np.array([place]) for c in system.conditions for f in c.faces for name, place in f.fixed if name == coordinate
    ]
    found = np.unique(np.clip(np.concatenate(breaks), low, high))
    found = np.append(found[np.diff(found, prepend=-np.inf) > 1e-8 * (high - low)][:-1], high)
    is_smooth = np.diff(np.searchsorted(found, x + 1e-8 * (high - low))) == 0
    is_smooth &= np.diff(np.searchsorted(found, x - 1e-8 * (high - low))) == 0
    for node in walk(*system.roots):
        if (is_call(node, *_BUMPS, "sin", "cos") or isinstance(node, Apply)) and is_own(node):
            terms = np.nan_to_num(evaluate(node, x), posinf=0, neginf=0)
            if not system.steps([node], coordinate) and np.ptp(terms):
                num_cells = max(num_cells, np.abs(np.diff(terms))[is_smooth].max(initial=0) / np.ptp(terms) * len(x))
    return Variation(found, num_cells)


def hides_feature(system: System, request: Request, seen: Floats) -> bool:
    """Whether a fixed bump or inclusion falls between the points (point, axis) at which a mesh integrates.

    Coarser meshes would miss it too, and so agree with this one.
    """
    geometry, prior = system.geometry, request.scope.prior
    statements = [*system.equations, *system.conditions_on(str(geometry.time), -1)]
    features = [
        node
        for node in walk(*(statement.residual for statement in statements))
        if is_call(node, *_BUMPS, *JUMPS, "and", "max", "min")
        and (names := symbols_in(node)) & set(geometry.space)
        and names.isdisjoint(
            [*system.states, PART, geometry.time, *(name for name, u in prior.unknowns.items() if not u.is_number)]
        )
    ]
    if not features:
        return False
    dense = Geometry(domain=geometry.domain).interior(_NUM_DENSE)
    for solve in range(min(request.num_solves, _MOST_EXPERIMENTS)):
        cells = {name: column[solve] for name, column in request.columns.items()}
        everywhere, at_mesh = (
            prior.evaluate(Program(features), request.middle, cells | dict(zip(geometry.space, x.T, strict=True)))
            for x in (dense[:, geometry.plane], seen)
        )
        for values, met in zip(map(np.ravel, everywhere), at_mesh, strict=True):
            beyond = np.abs(values - np.median(met)) > 3 * np.ptp(met) + 1e-300
            if beyond.any() and geometry.contains(dense[beyond][:200]).any():
                return True
    return False


def _steps(step: Node, x: Floats, evaluate: Callable[[Node, Floats], Floats]) -> Floats:
    if is_call(step, "mod"):
        step = call("floor", call("/", *step.args))
    # A window that is narrower than the samples is still met at the numbers that state it.
    stated = [node.value for node in walk(step) if isinstance(node, Number) and x[0] < node.value < x[-1]]
    x = np.union1d(x, stated)
    changes = np.flatnonzero(np.diff(np.nan_to_num(evaluate(step, x))))
    return bisected(lambda x: evaluate(step, x), x[changes], x[changes + 1])


def bisected(function: Callable[[Floats], np.ndarray], low: Floats, high: Floats) -> Floats:
    """Where a piecewise constant function leaves the value that it has at each `low`."""
    if not len(low):
        return high
    first = function(low)
    for _ in range(45):
        middle = (low + high) / 2
        is_same = function(middle) == first
        low, high = np.where(is_same, middle, low), np.where(is_same, high, middle)
    return high
