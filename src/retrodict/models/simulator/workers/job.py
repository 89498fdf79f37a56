"""The work that is sent to a worker, and what comes back. Workers import little beyond this module."""

import pickle
import signal
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from retrodict.models.simulator.workers.isolation import FileChanges, Isolation

SLOW_SECONDS = 0.02
"""A run that takes longer is always stored, and makes its function count as slow."""
QUICK_SECONDS = 0.001
"""A run that takes less is cheaper to make again than to send away or to store without limit."""
MAX_CHUNK_SECONDS = 0.3
"""A chunk that turns out slower than expected is cut short, so that its finished runs are stored."""
MAX_NOTE_CHARACTERS, TRACEBACKS_PER_CHUNK = 2000, 2
"""Notes are stored with the runs, and a traceback takes longer to format than a quick run to make."""
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGKILL") if hasattr(signal, name)]


class RunFailure(Exception):
    """A run gave no usable output, for the reason in the message."""


class Stopped(RunFailure):
    """A run was ended from outside, perhaps only because the whole fit is being stopped."""


@dataclass(frozen=True, eq=False)
class RunSpec:
    """All that some runs have in common. Each run adds a row of numbers, one for each of `names`."""

    names: tuple[str, ...]
    constants: Mapping[str, Any]
    columns: Mapping[str, np.ndarray]
    outputs: tuple[str, ...]
    arrays: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The shape of each. Its elements are among `names`, side by side."""
    wholes: Sequence[str] = ()
    """The numbers and arrays that are passed as integers."""

    @property
    def shape(self) -> tuple[int, int]:
        """(output, condition). With no columns there is one condition."""
        return len(self.outputs), max(map(len, self.columns.values()), default=1)

    def named(self, row: Iterable[Any], xp: Any = np) -> dict[str, Any]:
        """What one run is given of its row. `xp` is NumPy or JAX."""
        given = dict(zip(self.names, row, strict=True))
        for name, shape in self.arrays.items():
            elements = [given.pop(label) for label in self.names if label.startswith(f"{name}[")]
            given[name] = xp.array(elements).reshape(shape)
        for name in self.wholes:
            given[name] = given[name].astype(int) if name in self.arrays else round(given[name])
        return given

    def assignments(self, row: Iterable[float]) -> list[str]:
        """For messages."""
        return [f"{name} = {value:.6g}" for name, value in zip(self.names, row, strict=True)]


@dataclass(frozen=True, eq=False)
class Job:
    """A chunk of runs for one worker."""

    spec: RunSpec
    rows: np.ndarray
    isolation: Isolation


@dataclass(frozen=True)
class Payload:
    """A pickled `Code`. Only the process that runs it unpickles it."""

    token: str
    pickled: bytes
    timeout: float | None
    search_path: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class RunResults:
    values: np.ndarray
    """(run, output, condition), NaN for a failed run."""
    notes: dict[int, str]
    """For failed runs: a line on what went wrong, empty if it only gave NaN, then what it printed."""
    seconds: float
    """The mean time of a run."""
    file_changes: FileChanges | None = None
    """Of the last run, if it was tracked."""


Call: TypeAlias = Callable[[dict[str, Any], RunSpec, np.ndarray], None]
"""Makes one run and writes it into the (output, condition) array."""


@dataclass(frozen=True, kw_only=True)
class Code(ABC):
    """The user's function or program, in a form that can be sent to another process or machine."""

    digest: str
    """Of its text, its files and its version. Repeating runs shows whether anything else has changed."""
    timeout: float | None
    shares_folder = True
    """Whether all its runs have the same working folder."""
    is_always_slow = False
    """If not, its runs are timed."""

    @abstractmethod
    def start(self, scratch: Path) -> Call:
        """Get ready to run in a worker, which owns the empty folder `scratch`."""

    def in_process(self) -> Call | None:
        """How to make a run in the fit's own process, if it may be made there."""
        return None

    def pickled(self) -> bytes:
        return pickle.dumps(self)

    def scope(self) -> AbstractContextManager[Any]:
        """The settings under which runs are made."""
        return nullcontext()


def attempt(call: Call, spec: RunSpec, row: list[float], out: np.ndarray, *, in_full: bool) -> str | None:
    """Make one run, and say what went wrong, if anything."""
    try:
        call(spec.named(row), spec, out)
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


def run_in_process(code: Code, call: Call, spec: RunSpec, rows: np.ndarray) -> RunResults:
    """Make runs in this process, with no guard against a crash or a hang."""
    values, notes = np.empty((len(rows), *spec.shape)), dict[int, str]()
    with code.scope(), np.errstate(all="ignore"):
        start = time.perf_counter()
        for index, row in enumerate(rows.tolist()):
            if note := attempt(call, spec, row, values[index], in_full=len(notes) < TRACEBACKS_PER_CHUNK):
                notes[index] = note
            if (seconds := time.perf_counter() - start) > MAX_CHUNK_SECONDS:
                break
    return RunResults(values[: index + 1], notes, seconds / (index + 1))
