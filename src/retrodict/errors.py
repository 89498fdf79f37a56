"""Errors that are the user's to fix, findings that the user should read, and the hints that go with them."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


class ProblemError(ValueError):
    """The input cannot be used. The message names the place, the fault and the remedy."""


@dataclass(frozen=True)
class Finding:
    """Something the user should know about a fit."""

    kind: str
    """One word for programs, such as "misfit" or "failed_runs"."""
    message: str
    """Plain sentences: what was found, and the remedy."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the closest known name; empty if none is close."""
    folded = {option.casefold(): option for option in sorted(known)}
    close = difflib.get_close_matches(name.casefold(), folded, n=1)
    return f" Did you mean {folded[close[0]]!r}?" if close else ""


def choices(name: str, known: Collection[str]) -> str:
    """As `did_you_mean`, but it lists the known names if none is close."""
    return did_you_mean(name, known) or f" Use one of {listing(known)}."


def listing(names: Iterable[str], most: int = 12) -> str:
    """Names for a message, cut short where there are many."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put the place in front of any ProblemError raised inside."""
    try:
        yield
    except ProblemError as error:
        raise ProblemError(f"{place}: {error}") from None


def printable(text: str) -> str:
    """Users' text on one line, without the control codes that would act on a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", encodable(text))


def encodable(text: str) -> str:
    """With each lone surrogate spelt as an escape, since neither UTF-8 nor a font can take one."""
    return text.encode(errors="backslashreplace").decode()
