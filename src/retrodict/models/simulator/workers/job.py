"""The work that is sent to a worker, and what comes back. Workers import little beyond this module."""

import pickle
import signal
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

MAX_NOTE_CHARACTERS = 2000
TRACEBACKS_PER_CHUNK = 2
MAX_CHUNK_SECONDS = 0.3
"""A chunk that turns out slower than expected is cut short, so that its finished runs are stored."""
TIMED_OUT = "it ran past the timeout"
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGKILL") if hasattr(signal, name)]

SLOW_SECONDS = 0.02
"""A run that takes longer is always kept, and makes its function count as slow."""
QUICK_SECONDS = 0.001


class RunFailure(Exception):
    """A run gave no usable output, for the reason in the message."""


class Stopped(RunFailure):
    """A run was ended from outside, perhaps only because the whole fit is being stopped."""


@dataclass(frozen=True, eq=False)
class Request:
    """All that some runs have in common. Each run adds a row of numbers, one for each of `names`."""

    names: tuple[str, ...]
    constants: Mapping[str, Any]
    columns: Mapping[str, np.ndarray]
    outputs: tuple[str, ...]

    @property
    def shape(self) -> tuple[int, int]:
        """(output, condition). With no columns there is one condition."""
        return len(self.outputs), max(map(len, self.columns.values()), default=1)


class Caution(Enum):
    """How a run is kept from the files of other runs."""

    NONE = auto()
    """It has a folder of its own."""
    TRUST = auto()
    """It locks only the files that Python overwrites."""
    WATCH_PROGRAMS = auto()
    """As TRUST until it starts a program, and as WATCH from then on."""
    WATCH = auto()
    """It locks the working folder, and reports its footprint."""
    LOCK = auto()
    """It locks the working folder."""


@dataclass(frozen=True)
class Footprint:
    """The paths that a run made, overwrote or removed. Appending does not count."""

    changed: frozenset[str]
    guarded: frozenset[str]
    """Those, left out of `changed`, that were locked as Python overwrote them."""
    spawned: bool
    """Whether it started another process."""


@dataclass(frozen=True, eq=False)
class Outcomes:
    values: np.ndarray
    """(run, output, condition), NaN for a failed run."""
    notes: dict[int, str]
    """For failed runs: a line on what went wrong, empty if it only gave NaN, then what it printed."""
    seconds: float
    """The mean time of a run."""
    footprints: dict[int, Footprint] = field(default_factory=dict)
    """Of the runs that were watched."""


Call: TypeAlias = Callable[[dict[str, float], Request, np.ndarray], None]
"""Makes one run and writes it into the (output, condition) array."""


class Code(ABC):
    """The user's function or program, in a form that can be sent to another process or machine."""

    timeout: float | None = None
    shares_folder = True
    """Whether all its runs have the same working folder."""

    @abstractmethod
    def start(self, scratch: Path) -> Call:
        """Get ready to run in a worker, which owns the empty folder `scratch`."""

    def pickled(self) -> bytes:
        return pickle.dumps(self)

    def scope(self) -> AbstractContextManager[Any]:
        """The settings under which runs are made."""
        return nullcontext()


def attempt(call: Call, request: Request, row: list[float], out: np.ndarray, *, in_full: bool) -> str | None:
    """Make one run, and say what went wrong, if anything."""
    try:
        call(dict(zip(request.names, row, strict=True)), request, out)
    except Stopped:
        raise
    except (Exception, SystemExit) as error:
        out[:] = np.nan
        return explain(error, in_full=in_full)
    return None


def explain(error: BaseException, *, in_full: bool = True) -> str:
    if isinstance(error, RunFailure):
        return str(error)
    headline = f"it raised {traceback.format_exception_only(error)[-1].strip()[:300]}"
    if not in_full:
        return headline
    here = str(Path(__file__).parents[1])
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(here)]
    return f"{headline}\n{''.join(traceback.format_list(frames))[-MAX_NOTE_CHARACTERS:]}".rstrip()


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"it exited with status {status}"
    return f"it was killed by signal {-status} ({signal.strsignal(-status)})"


def run_here(code: Code, call: Call, request: Request, rows: np.ndarray) -> Outcomes:
    """Make runs in this process, with no guard against a crash or a hang."""
    values, notes = np.empty((len(rows), *request.shape)), dict[int, str]()
    with code.scope(), np.errstate(all="ignore"):
        start = time.perf_counter()
        for index, row in enumerate(rows.tolist()):
            if note := attempt(call, request, row, values[index], in_full=len(notes) < TRACEBACKS_PER_CHUNK):
                notes[index] = note
            if (seconds := time.perf_counter() - start) > MAX_CHUNK_SECONDS:
                break
    return Outcomes(values[: index + 1], notes, seconds / (index + 1))
