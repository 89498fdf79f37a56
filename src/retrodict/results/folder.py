"""The output folder: one fit at a time, and files that are complete or absent."""

import errno
import hashlib
import io
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from retrodict.core.plain import replacing
from retrodict.errors import ProblemError
from retrodict.results.result import Result
from retrodict.results.storage import POSTERIOR_FILE, encode
from retrodict.tables import write_csv

SUMMARY_FILE, REPORT_FILE, NEXT_RUNS_FILE = "summary.json", "report.html", "next_runs.csv"
CHECKPOINT_FILE, RUNS_FILE = "checkpoint.npz", "runs.sqlite"


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold the folder against other fits. The system drops the lock when the process ends, however it ends."""
    from filelock import FileLock, Timeout

    is_new = not os.path.lexists(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock")
        lock.acquire(blocking=False)
    except Timeout:
        raise ProblemError(f"Another fit is using {folder}. Wait for it, or give this one its own --out.") from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise ProblemError(f"Cannot write to the folder {folder}: {error.strerror}. Choose another --out.") from None
    try:
        yield
    except ProblemError:
        if is_new and {path.name for path in folder.iterdir()} <= {".lock"}:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    finally:
        lock.release()


def write_result(result: Result, folder: Path) -> None:
    """Every file is written in full before any earlier one is replaced, and none is left from an earlier result."""
    contents = {POSTERIOR_FILE: encode(result)}
    if result.next_runs:
        write_csv(table := io.StringIO(), result.next_runs)
        contents[NEXT_RUNS_FILE] = table.getvalue().encode()
    contents[SUMMARY_FILE] = (json.dumps(result.summary, indent=1, allow_nan=False) + "\n").encode()
    with ExitStack() as files:
        for name, content in contents.items():
            files.enter_context(replacing(folder / name)).write_bytes(content)
        _keep_edited_runs(folder, contents.get(NEXT_RUNS_FILE))
        for name in {REPORT_FILE, NEXT_RUNS_FILE} - set(contents):
            (folder / name).unlink(missing_ok=True)


def _keep_edited_runs(folder: Path, new: bytes | None) -> None:
    """Results typed into next_runs.csv may be their only copy, so an edited file is set aside, not replaced."""
    listed, stamp = folder / NEXT_RUNS_FILE, folder / f".{NEXT_RUNS_FILE}.sha256"
    if listed.exists() and (not stamp.exists() or stamp.read_bytes() != hashlib.sha256(listed.read_bytes()).digest()):
        names = (folder / f"next_runs.edited-{number}.csv" for number in itertools.count(1))
        listed.rename(next(name for name in names if not name.exists()))
    if new:
        stamp.write_bytes(hashlib.sha256(new).digest())
