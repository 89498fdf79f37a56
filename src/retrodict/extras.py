"""Libraries that only some problems need, and the one message for when they are missing."""

import importlib.util
import re

from retrodict.errors import ProblemError

EXTRAS = {
    "distributed": "dask",
    "jax": "jax",
    "libsbml": "petab",
    "meshio": "mesh",
    "numpyro": "jax",
    "openpyxl": "excel",
    "pyarrow": "parquet",
    "yaml": "petab",
}
"""The extra that brings each library."""
NUTS_LIBRARIES = ("jax", "numpyro")
OLDEST = {"jax": (0, 10, 2), "numpyro": (0, 22), "openpyxl": (3, 1, 3)}
"""As in pyproject.toml. Without the extra, pip leaves an older one in place, which would fail or misread."""


def is_installed(*libraries: str) -> bool:
    """None of them is imported, which can take longer than a fit."""
    return all(map(_is_usable, libraries))


def require(purpose: str, *libraries: str) -> None:
    """Call before importing them. `purpose` starts a sentence: "Reading a.xlsx"."""
    if message := why_missing(purpose, *libraries):
        raise ProblemError(message)


def why_missing(purpose: str, *libraries: str) -> str | None:
    for library in libraries:
        if not is_installed(library):
            release = f" {'.'.join(map(str, OLDEST[library]))} or later" if library in OLDEST else ""
            return f'{purpose} needs {library}{release}. Install it with: pip install "retrodict[{EXTRAS[library]}]"'
    return None


def _is_usable(library: str) -> bool:
    spec = importlib.util.find_spec(library)
    if not (spec and spec.origin):  # A mere folder of that name has no origin.
        return False
    if library not in OLDEST:
        return True
    from importlib.metadata import distributions  # Slow to import.

    version = next((each.version for each in distributions(name=library)), "0")
    return tuple(map(int, re.findall(r"\d+", version))) >= OLDEST[library]
