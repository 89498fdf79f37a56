"""Runs that report a failure with a number, such as -9999 or zero, which an interpolant would bend to follow."""

import numpy as np

from retrodict.errors import Finding, listing
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.surrogate.interpolant import lengths, succeeded

JUMP = 5.0
"""A sentinel lies so many times farther from the nearest run than the runs about it can explain."""
WORSE = 1.5  # A run is set aside only if its misfit is this much above the best, so no mass is lost with it.
MAX_TESTED = 200  # Runs, best first. The others are only matched with the sentinels that those show.
_NINES = np.array([power - last for power in 10.0 ** np.arange(2, 11) for last in (1, 0.1, 0.01, 0.001)])
_HUGE = 1e19  # Fill values of single and double precision lie beyond.


def find_sentinels(target: Target, z: Floats, x: Floats, predictions: Floats) -> dict[int, float]:
    """The sentinel of each run that has one. `x` are the runs' coordinates for interpolation.

    A suspect value may be the model's own, as zero is below a threshold. So it counts only if the outputs jump.
    """
    runs = np.flatnonzero(succeeded(predictions))
    outputs, x = predictions[runs], x[runs]
    written = _as_written(target, outputs)
    if len(runs) < 4 or not (suspect := _suspect(written)).any():
        return {}
    misfits = lengths(target.residuals(np.zeros_like(z[:1]), outputs))
    poor = suspect.any(1) & (misfits > WORSE * misfits.min())
    distances = lengths(x - x[misfits.argmin()])
    found: dict[int, float] = {}
    for run in np.flatnonzero(poor)[np.argsort(distances[poor], kind="stable")][:MAX_TESTED]:
        cells = suspect[run]
        if runs[run] in found or not _jumps(
            x - x[run], outputs[:, cells], run, np.flatnonzero(~suspect[:, cells].any(1))
        ):
            continue
        values = written[run, cells]
        alike = runs[poor & (written[:, cells] == values).all(1)]
        found |= dict.fromkeys(alike.tolist(), float(values[np.abs(values).argmax()]))
    return found


def set_aside(predictions: Floats, sentinels: dict[int, float]) -> Floats:
    """With those runs failed."""
    if not sentinels:
        return predictions
    return np.where(np.isin(np.arange(len(predictions)), list(sentinels))[:, None], np.nan, predictions)


def sentinel_findings(target: Target, z: Floats, sentinels: dict[int, float]) -> list[Finding]:
    if not sentinels:
        return []
    values = target.prior.reported(target.prior.values(z[[min(sentinels)]]))
    names = [name for name in values if name.partition("[")[0] in target.likelihood.model_parameters]
    given = listing(dict.fromkeys(f"{value:g}" for value in sentinels.values()))
    message = (
        f"{len(sentinels):,} of {len(z):,} runs gave {given} where the runs about them give nothing like it, as at "
        f"{', '.join(f'{name} = {values[name][0]:.6g}' for name in names)}. They were set aside as failed runs. Find "
        "out why the model fails there, and have it give NaN or an empty cell when it does."
    )
    return [Finding("sentinels", message)]


def _as_written(target: Target, predictions: Floats) -> Floats:
    """Lognormal noise is given the logarithms of the outputs."""
    written = predictions.copy()
    for observation, terms in target.likelihood.term_slices.items():
        if observation.spec.name == "lognormal":
            written[:, terms[0]] = np.exp(np.minimum(predictions[:, terms[0]], 700))
    return written


def _suspect(outputs: Floats) -> np.ndarray:
    """(run, term): the values that programs write for a failure, and extremes that come again exactly."""
    sizes = np.abs(outputs)
    nearest = _NINES[np.minimum(np.searchsorted(_NINES, sizes * (1 - 1e-12)), len(_NINES) - 1)]
    suspect = (sizes == 0) | (sizes > _HUGE) | (np.abs(sizes - nearest) < 1e-12 * nearest)
    for extreme in (outputs == outputs.min(0), outputs == outputs.max(0)):
        suspect |= extreme & (extreme.sum(0) > 1)
    return suspect & ~suspect.all(0)


def _jumps(offsets: Floats, outputs: Floats, run: int, sound: np.ndarray) -> bool:
    """Whether neither the slope nor the scatter of the nearest `sound` runs accounts for the run's outputs."""
    near = sound[np.argsort(lengths(offsets[sound]), kind="stable")[: 2 * offsets.shape[1] + 3]]
    if len(near) < 3:
        return False
    changes = outputs[near] - outputs[near[0]]
    slope = np.linalg.lstsq(offsets[near] - offsets[near[0]], changes)[0]
    explained = lengths(offsets[near[0]] @ slope) + lengths(changes).max()
    return bool(lengths(outputs[run] - outputs[near[0]]) > JUMP * explained > 0)
