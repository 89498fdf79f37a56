"""Opening users' files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from retrodict.errors import ProblemError, did_you_mean

MAX_TEXT_BYTES = 2 * 10**9


def read_bytes(path: str | os.PathLike[str], most: int = -1) -> bytes:
    """The first `most` bytes of a file, or all of them."""
    file = Path(path)
    try:
        if file.is_dir():
            raise ProblemError(f"{path} is a folder. Give the name of a file in it.")
        if most < 0 and file.stat().st_size > MAX_TEXT_BYTES:
            raise ProblemError(f"{path} is over the limit of 2 GB for text files. Split it, or save it as Parquet.")
        with file.open("rb") as stream:
            return stream.read(most)
    except FileNotFoundError:
        hint = did_you_mean(file.name, (other.name for other in file.parent.glob("*")))
        raise ProblemError(f"There is no file {path}.{hint or ' Check its name and folder.'}") from None
    except OSError as error:
        raise ProblemError(f"{path} cannot be read: {error.strerror}. Check its name and permissions.") from None


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a file in UTF-8, UTF-16 or Windows-1252 (which covers Latin-1), without its byte-order mark."""
    from charset_normalizer import from_bytes

    # Tables look like noise to the library's language statistics. An empty sample turns those off,
    # so that the first encoding that decodes the whole file is taken.
    match = from_bytes(
        read_bytes(path), steps=1, chunk_size=0, cp_isolation=["utf_8", "utf_16", "cp1252"], preemptive_behaviour=False
    ).best()
    if match is None or "\0" in (text := str(match).rstrip("\0\x1a")):
        raise ProblemError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as text in UTF-8.")
    return text


@contextmanager
def reading_as(kind: str, label: str) -> Iterator[None]:
    """Report a damaged binary file. The libraries that parse them raise errors of every type."""
    try:
        yield
    except (ProblemError, MemoryError):
        raise
    except Exception as error:
        raise ProblemError(f"{label} cannot be read as {kind} ({error}). Save it again, or export it as CSV.") from None
