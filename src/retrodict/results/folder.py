"""The output folder: files that are complete or absent, and never in place of the user's own."""

import hashlib
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from retrodict.errors import ProblemError
from retrodict.results.result import Result
from retrodict.results.storage import POSTERIOR_FILE, encode
from retrodict.runtime.serialisation import replacing
from retrodict.tables import write_csv

SUMMARY_FILE, REPORT_FILE, NEXT_RUNS_FILE = "summary.json", "report.html", "next_runs.csv"
CHECKPOINT_FILE, RUNS_FILE = "checkpoint.npz", "runs.sqlite"
_DIGESTS = ".retrodict.sha256"

# What every release has written in each kind of file. Going by content, a folder may be copied in part or renamed.
SIGNATURES = {
    POSTERIOR_FILE: rb"(?s)\x89HDF.{,4096}retrodict_format_version",
    SUMMARY_FILE: rb'(?s)\{\s*"format_version":.*"versions":\s*\{[^}]*"retrodict":',
    REPORT_FILE: rb"(?s)<!doctype html>.{,400}default-src 'none'; img-src data:;[^>]*>\s*<link rel=.icon. href=.data:,",
}
MAX_READ_BYTES = 2**26


def is_replaceable(path: Path, signature: bytes | None) -> bool:
    """Whether nothing is there, or only an earlier output, which begins with a match of `signature`."""
    if not path.is_file():
        return not os.path.lexists(path)
    with path.open("rb") as file:
        start = file.read(MAX_READ_BYTES)
    return not start or bool(signature and re.match(signature, start))


def check_replaceable(path: Path, signature: bytes | None) -> None:
    if not is_replaceable(path, signature):
        raise ProblemError(
            f"{path} exists, and is not an earlier output of this kind. Move it, or choose another --out."
        )


def check_folder(folder: Path, *, with_report: bool = False) -> None:
    for name in SIGNATURES if with_report else (POSTERIOR_FILE, SUMMARY_FILE):
        check_replaceable(folder / name, SIGNATURES[name])


def write_result(result: Result, folder: Path, brief: bool = False) -> None:
    """Every file is written in full before any earlier one is replaced, and none is left from an earlier result."""
    contents = {POSTERIOR_FILE: encode(result, brief)}
    if result.next_runs:
        table = io.StringIO()
        write_csv(table, result.next_runs)
        contents[NEXT_RUNS_FILE] = table.getvalue().encode()
    contents[SUMMARY_FILE] = (json.dumps(result.summary, indent=1, allow_nan=False) + "\n").encode()
    check_folder(folder)
    with ExitStack() as files:
        for name, content in contents.items():
            files.enter_context(replacing(folder / name)).write_bytes(content)
        _clear_next_runs(folder, contents.get(NEXT_RUNS_FILE))
        if is_replaceable(folder / REPORT_FILE, SIGNATURES[REPORT_FILE]):
            (folder / REPORT_FILE).unlink(missing_ok=True)


def check_own(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Refuses to replace a file that is not as `write_own` left it, as after an edit. Returns the digests on record."""
    if folder.exists() and not folder.is_dir():
        raise ProblemError(f"{folder} is a file, but a folder is needed. Choose another name.")
    lines = (folder / _DIGESTS).read_text(errors="replace").splitlines() if (folder / _DIGESTS).is_file() else []
    digests = {name: digest for digest, _, name in (line.partition(" ") for line in lines)}
    for path in [folder / name for name in names if os.path.lexists(folder / name)]:
        if not path.is_file() or hashlib.sha256(path.read_bytes()).hexdigest() != digests.get(path.name):
            raise ProblemError(
                f"{path} has been edited, or is not an earlier output. Move it, or choose another --out."
            )
    return digests


def write_own(folder: Path, contents: Mapping[str, bytes]) -> list[Path]:
    """For files that users go on to edit, such as figures, whose content cannot show that they are ours to replace."""
    digests = check_own(folder, contents) | {name: hashlib.sha256(x).hexdigest() for name, x in contents.items()}
    record = "".join(f"{digest} {name}\n" for name, digest in digests.items()).encode()
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as files:
        for name, content in {_DIGESTS: record, **contents}.items():
            files.enter_context(replacing(folder / name)).write_bytes(content)
    return [folder / name for name in contents]


def _clear_next_runs(folder: Path, new: bytes | None) -> None:
    """Results typed into next_runs.csv may be their only copy, so an edited file is set aside, not replaced."""
    listed, stamp = folder / NEXT_RUNS_FILE, folder / f".{NEXT_RUNS_FILE}.sha256"
    if listed.is_file() and stamp.exists() and stamp.read_bytes() == hashlib.sha256(listed.read_bytes()).digest():
        listed.unlink()
    elif listed.exists() and (new or stamp.exists()):
        names = (folder / f"next_runs.edited-{number}.csv" for number in itertools.count(1))
        listed.rename(next(name for name in names if not name.exists()))
    if new:
        stamp.write_bytes(hashlib.sha256(new).digest())
    else:
        stamp.unlink(missing_ok=True)
