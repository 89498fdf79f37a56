"""What an interrupted fit leaves behind: its checkpoint, and its best estimate so far."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from retrodict.priors.prior import Prior
from retrodict.results.text import aligned
from retrodict.runtime.context import Context

_STAGE = "best point"
_MOST_SHOWN = 60


@contextmanager
def interruptible(prior: Prior, context: Context) -> Iterator[None]:
    """A KeyboardInterrupt gains the estimate as a note, and as the dict `best_so_far`."""
    checkpoint, best = context.checkpoint, context.best
    if earlier := checkpoint.stages.get(_STAGE):  # The stages that found it will not run again.
        best.z, best.log_density = earlier["z"], earlier["log_density"]
    try:
        yield
    except KeyboardInterrupt as interrupt:
        reported = {} if best.z is None else prior.reported(prior.values(best.z))
        estimate = {name: float(x) for name, x in reported.items()}
        interrupt.best_so_far = estimate  # type: ignore[attr-defined]
        interrupt.add_note(_note(estimate, prior))
        with suppress(OSError):
            if estimate and checkpoint.stages:
                checkpoint.record(_STAGE, dict(vars(best)))
            checkpoint.write()
        raise


def _note(estimate: dict[str, float], prior: Prior) -> str:
    if not estimate:
        return "UNFINISHED: there is no estimate yet."
    rows = [[name, f"{x:.6g}", prior.unknowns[name.partition("[")[0]].unit] for name, x in estimate.items()]
    more = f"\nand {len(rows) - _MOST_SHOWN:,} more" if len(rows) > _MOST_SHOWN else ""
    heading = "UNFINISHED: this is the best point so far, not a posterior. It has no error bars, and may be far off."
    return f"{heading}\n{aligned(rows[:_MOST_SHOWN])}{more}"
