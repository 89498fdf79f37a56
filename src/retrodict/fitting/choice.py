"""Which engine to run, and which to try next."""

import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from retrodict.engines.gibbs.groups import Groups
from retrodict.errors import ProblemError, choices
from retrodict.extras import NUTS_LIBRARIES, is_installed, require
from retrodict.inference.costs import LONG_AS_LAST_RESORT, MANY_GROUPS, nuts_seconds, smc_seconds
from retrodict.inference.engine import Engine
from retrodict.inference.target import Target
from retrodict.numerics.modes import Mode, log_standard_normal
from retrodict.problem.settings import check_keys, check_type, from_mapping

# Imported only when chosen, so that a grid fit never waits for JAX.
ENGINES = {
    "grid": "retrodict.engines.grid.engine:Grid",
    "smc": "retrodict.engines.importance.engine:Smc",
    "nuts": "retrodict.engines.nuts.engine:Nuts",
    "hmc": "retrodict.engines.laplace.hmc:Hmc",
    "laplace": "retrodict.engines.laplace.engine:Laplace",
    "emulator": "retrodict.engines.emulator.engine:Emulator",
}
ASKED = "it was asked for"
MOST_FOR_SMC = 60
"""Unknowns. Beyond, nuts is the more likely to converge, whatever it costs."""
_NUM_TRIED, _EVEN_WEIGHTS = 32, 1.5  # Draws, and the sd of their log weights at which a tenth of them count.
_FEW_BESIDE_ADJOINT = 16
_AS_NUTS = {"full_search": True}  # Options of hmc, whose own search would miss a period.


@dataclass(frozen=True)
class Choice:
    name: str
    reason: str
    options: Mapping[str, Any]

    def build(self) -> Engine:
        if self.name == "nuts":
            require("The nuts engine", *NUTS_LIBRARIES)
        return from_mapping(pkgutil.resolve_name(ENGINES[self.name]), self.options, f"[engine] ({self.name})")


def asked_engine(stated: Mapping[str, Any], override: str | None) -> Choice | None:
    """The engine that the user named, checked; None for auto. The file's options belong to the file's engine."""
    in_file = stated.get("name", "auto")
    check_type(in_file, str, "[engine] name")
    name = override or in_file
    if name not in (known := ["auto", *ENGINES]):
        raise ProblemError(f"There is no engine {name!r}.{choices(name, known)}")
    options = {key: value for key, value in stated.items() if key not in ("name", "max_runs") and name == in_file}
    if name == "auto":
        check_keys(options, ["name", "max_runs"], "[engine], which names no engine,")
        return None
    choice = Choice(name, ASKED, options)
    choice.build()
    return choice


def run_budget(stated: Mapping[str, Any]) -> int | None:
    budget = stated.get("max_runs")
    check_type(budget, int | None, "[engine] max_runs")
    if budget is not None and budget < 1:
        raise ProblemError(f"[engine] max_runs is {budget}. Allow at least one run, or remove it.")
    return budget


def automatic(target: Target) -> Iterator[Choice]:
    """The engines to try, in order: first that which is expected to be quickest."""
    count = "1 unknown" if target.dimension == 1 else f"{target.dimension} unknowns"
    if target.latent:
        yield Choice("nuts", "the network's weights are unknowns too", {})
    elif _suits_hmc(target):
        yield Choice("hmc", f"the model has an adjoint and {count}", {})
        yield Choice("smc", "hmc did not converge", {})
    elif target.predictor.is_slow:
        yield Choice("emulator", "model runs are costly", {})
        if not target.start and smc_seconds(target) < LONG_AS_LAST_RESORT:
            yield Choice("smc", "the emulator did not converge", {})
    elif target.gradient and _suits_nuts(target):
        pooled = ", pooled over groups" if target.prior.is_pooled else ""
        if is_installed(*NUTS_LIBRARIES):
            yield Choice("nuts", f"the model has gradients and {count}{pooled}", {})
            yield Choice("smc", "nuts did not converge", {})
        else:
            yield from _without_nuts(target, f"the model has {count}{pooled}, and nuts is not installed")
    else:
        yield Choice("smc", f"the model is cheap and has {count}", {})
        if target.gradient and is_installed(*NUTS_LIBRARIES):
            yield Choice("nuts", "smc did not converge", {})
        elif target.gradient:
            yield Choice("hmc", "smc did not converge", _AS_NUTS)
        elif target.predictor.has_adjoint:
            yield Choice("hmc", "smc did not converge", {})


def _without_nuts(target: Target, reason: str) -> Iterator[Choice]:
    hmc = Choice("hmc", reason, _AS_NUTS)
    if target.dimension > MOST_FOR_SMC and not hmc.build().refuses(target):
        yield hmc
        yield Choice("smc", "hmc did not converge", {})
    else:
        yield Choice("smc", reason, {})
        yield Choice("hmc", "smc did not converge", _AS_NUTS)


def separate_groups(target: Target) -> tuple[Choice, Groups] | None:
    """Whether to try gibbs before those engines. A small problem is left to smc, which also gives the evidence."""
    if not (groups := Groups.of(target)):
        return None
    is_large = target.dimension > MOST_FOR_SMC or _is_for_nuts(target)
    if not (is_large if target.prior.is_pooled else groups.own.size > MANY_GROUPS):
        return None
    return Choice("gibbs", f"the {len(groups):,} groups are independent but for a few shared unknowns", {}), groups


def latent_sweeps(target: Target) -> Choice | None:
    """Whether to try gibbs first on a model that can redraw its own axes, which is several times quicker than nuts."""
    reason = "the network's weights are unknowns too, in one hidden layer"
    return Choice("gibbs", reason, {}) if target.latent and target.latent.sweep else None


def _suits_hmc(target: Target) -> bool:
    """A formula has an adjoint of its own, but goes to nuts unless a field has too many terms for that."""
    prior = target.prior
    if target.hidden:
        is_large = bool(target.gradient) and _suits_nuts(target)
    elif target.likelihood.probes:
        is_large = target.predictor.has_adjoint and len(target.model_axes) > _FEW_BESIDE_ADJOINT
    else:
        is_large = any(u.basis and not u.basis.is_small for u in prior.unknowns.values())
    return is_large and not Choice("hmc", "", {}).build().refuses(target)


def _is_for_nuts(target: Target) -> bool:
    """Whether it would go first, installed or not."""
    return bool(target.gradient) and not target.predictor.is_slow and not _suits_hmc(target) and _suits_nuts(target)


def _suits_nuts(target: Target) -> bool:
    if target.start and target.hidden:  # A network's gradients are dear, and its Laplace approximation is at hand.
        return target.dimension > MOST_FOR_SMC and not _is_nearly_normal(target, target.start)
    if target.dimension > MOST_FOR_SMC:
        return True
    if any(u.spec and u.spec.name in ("gamma", "beta", "student_t", "mixture") for u in target.prior.unknowns.values()):
        return False  # JAX lacks their quantiles.
    return nuts_seconds(target) < smc_seconds(target)


def _is_nearly_normal(target: Target, mode: Mode) -> bool:
    """Whether importance weights about the mode are even. These runs are made again on resuming, so are not counted."""
    normals = np.random.default_rng(0).standard_normal((_NUM_TRIED, target.dimension))
    z = mode.z + normals @ mode.root.T
    with np.errstate(all="ignore"):
        log_weights = target.log_posterior(z, target.predictor.function(z)) - log_standard_normal(normals)
        return bool(np.std(log_weights) < _EVEN_WEIGHTS)
