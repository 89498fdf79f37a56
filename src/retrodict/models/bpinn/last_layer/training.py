"""Training from start to end, and its outcome as plain data."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from retrodict.models.bpinn.last_layer import storage
from retrodict.models.bpinn.last_layer.growth import fit_automatic
from retrodict.models.bpinn.last_layer.rivals import find_rivals
from retrodict.models.bpinn.last_layer.search import anchored
from retrodict.models.bpinn.last_layer.stated import fit_stated
from retrodict.models.bpinn.last_layer.trainer import Fit, Trainer, unsolvable
from retrodict.runtime.serialisation import State


def train(trainer: Trainer) -> Fit:
    formulation = trainer.task.formulation
    fit = fit_stated(trainer) if formulation.is_stated else fit_automatic(trainer)
    if formulation.settings.physics != "penalty":
        return fit
    # Its bias grows with the network, so the one that suits the conditioned form is taken as given.
    anchor = anchored(replace(fit.anchor.output, rule="penalty"), fit.anchor.z, fit.anchor.weights)
    if anchor is None:
        raise unsolvable()
    anchor = trainer.climbed(anchor)
    return Fit(anchor, None, find_rivals(anchor, anchor) if fit.rivals else ())


def as_plain(fit: Fit, losses: Sequence[float]) -> State:
    anchor, other = fit.anchor, fit.other
    return {
        "anchor": storage.to_plain(anchor),
        "other": storage.to_plain(other) if other else None,
        "can_grow": bool(other and other.output.network.size > anchor.output.network.size),
        "rivals": [{"z": rival.z, "axes": rival.axes, "log_posterior": rival.log_posterior} for rival in fit.rivals],
        "losses": np.array(losses),
    }
