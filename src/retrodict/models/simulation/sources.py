"""Which files a Python file needs, read from its imports without running it."""

import ast
from collections.abc import Iterator
from pathlib import Path

from retrodict.errors import ProblemError

JAX_PACKAGES = frozenset({"jax", "jaxlib", "diffrax", "equinox", "flax"})


def imported_files(path: Path) -> tuple[list[Path], set[str]]:
    """The file with every module beside it that it imports, directly or not, and the names of the other packages."""
    found, packages = [path], set[str]()
    for file in found:
        for folder, parts in _imports(file, path.parent):
            stems = [folder.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1)]
            files = [f for stem in stems for f in (Path(f"{stem}.py"), stem / "__init__.py") if f.is_file()]
            files += [f for stem in stems for f in sorted(stem.parent.glob(f"{stem.name}.*so")) if stem.name != "*"]
            found += [file for file in dict.fromkeys(files) if file not in found]
            packages |= set() if files else set(parts[:1])
    return found, packages


def _imports(file: Path, top: Path) -> Iterator[tuple[Path, list[str]]]:
    try:
        tree = ast.parse(file.read_bytes() if file.suffix == ".py" else b"", str(file))
    except (SyntaxError, ValueError) as error:
        raise ProblemError(f"[model] function: {file} is not valid Python: {error}. Correct it.") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((top, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            folder = file.parents[node.level - 1] if node.level else top
            yield from ((folder, [*filter(None, (node.module or "").split(".")), alias.name]) for alias in node.names)
