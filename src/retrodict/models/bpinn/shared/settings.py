"""The `[pinn]` table. Whatever it leaves out, the B-PINN chooses."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from retrodict.errors import ProblemError, did_you_mean, located
from retrodict.language.algebra import expand_derivatives
from retrodict.language.parser import parse
from retrodict.language.resolver import Resolver
from retrodict.language.tree import Apply, Name, Node, names_in, substitute, symbols_in
from retrodict.models.equations.system import System
from retrodict.problem.problem import Problem
from retrodict.problem.settings import check_keys, from_mapping

# Limits on input, checked before anything of that size is built.
MAX_LAYERS, MAX_WIDTH, MAX_WEIGHTS, MAX_POINTS = 12, 5000, 200_000, 100_000


@dataclass(frozen=True, kw_only=True)
class PinnSettings:
    layers: Sequence[int] | None = None
    """The width of each hidden layer. Giving it makes that network the stated problem."""
    activation: Literal["tanh", "sin", "sine"] | None = None
    weights: Literal["last", "all"] = "last"
    weight_sd: float | None = None
    points: int | None = None
    residual_sd: float | None = None
    ansatz: Mapping[str, str] = field(default_factory=dict)
    physics: Literal["conditioned", "penalty"] = "conditioned"

    def __post_init__(self) -> None:
        if self.layers is not None:
            if not 1 <= len(self.layers) <= MAX_LAYERS or not all(1 <= width <= MAX_WIDTH for width in self.layers):
                raise ProblemError(f"[pinn] layers must list 1 to {MAX_LAYERS} widths, each from 1 to {MAX_WIDTH:,}.")
            if sum(a * b for a, b in itertools.pairwise(self.layers)) > MAX_WEIGHTS:
                raise ProblemError(f"[pinn] layers makes more than the limit of {MAX_WEIGHTS:,} weights. Narrow them.")
        if self.points is not None and not 1 <= self.points <= MAX_POINTS:
            raise ProblemError(f"[pinn] points is {self.points:,}. Give 1 to {MAX_POINTS:,}, or leave it out.")
        for key in ("weight_sd", "residual_sd"):
            if (sd := getattr(self, key)) is not None and not 0 < sd < math.inf:
                raise ProblemError(f"[pinn] {key} is {sd:g}, but it must be positive. Correct it, or leave it out.")

    @property
    def fixes_network(self) -> bool:
        return bool(self.layers or self.activation or self.weight_sd)

    @property
    def activation_function(self) -> str:
        return "sin" if self.activation in ("sin", "sine") else "tanh"

    @classmethod
    def of(cls, problem: Problem) -> "PinnSettings":
        return from_mapping(cls, problem.pinn, "[pinn]")

    def ansatz_trees(self, system: System) -> dict[str, Node]:
        """Each state that has an ansatz, as a tree in which `system.state(name)` stands for its raw output, `net`."""
        check_keys(self.ansatz, system.states, "[pinn] ansatz")
        known = system.resolver
        resolver = Resolver(known.written, {**known.functions, "net": system.coordinates}, known.parameters)
        net = Apply("net", tuple(map(Name, system.coordinates)), (0,) * len(system.coordinates))
        trees, allowed = {}, [*system.coordinates, *system.columns, *known.parameters]
        for state, text in self.ansatz.items():
            with located(f"[pinn] ansatz {state}"):
                tree = expand_derivatives(resolver.resolve(parse(text)))
                trees[state] = substitute(tree, {net: system.state(state)})
                if system.uses(tree) or trees[state] is tree or "net" in symbols_in(trees[state]):
                    raise ProblemError('It must use plain `net` and no state, as in "x*(1 - x)*net".')
                for name in names_in(tree):
                    if name not in allowed:
                        raise ProblemError(f"{name!r} is not declared.{did_you_mean(name, allowed) or ' Declare it.'}")
        return trees
