"""A function in a file: the files that it needs, read from its imports, and loading it."""

import ast
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from retrodict.errors import ProblemError
from retrodict.models.simulator.files import Snapshot

JAX_PACKAGES = frozenset({"jax", "jaxlib", "diffrax", "equinox", "flax"})


@dataclass(frozen=True)
class SourceFile:
    """A function in a file, with the files that it needs. All paths are relative to `root`."""

    root: Path
    folder: str
    """The problem's folder, in which the function is run."""
    file: str
    name: str
    snapshot: Snapshot
    packages: frozenset[str]
    """The libraries that it imports."""

    @classmethod
    def find(cls, path: Path, name: str, files: Sequence[Path], folder: Path) -> "SourceFile":
        path, folder, *files = (Path(os.path.normpath(each)) for each in (path, folder, *files))
        modules, packages = imported_files(path) if path.is_file() else ([path], set())
        root = Path(os.path.commonpath([folder, *modules, *files]))
        snapshot = Snapshot.take([*modules, *files], root, "[model] function and files")
        return cls(
            root, os.path.relpath(folder, root), os.path.relpath(path, root), name, snapshot, frozenset(packages)
        )

    def load(self, root: Path) -> Callable[..., Any]:
        """Import the file afresh from under `root`."""
        path = root / self.file
        for source in (name for name in self.snapshot.contents if name.endswith(".py")):
            with suppress(OSError):  # Cached bytecode misses an edit that keeps the size and falls in the same second.
                os.remove(importlib.util.cache_from_source(root / source))
        name = path.stem if path.stem not in sys.modules else f"_retrodict_{path.stem}"
        specification = importlib.util.spec_from_file_location(name, path)
        assert specification
        module = sys.modules[name] = importlib.util.module_from_spec(specification)
        assert specification.loader
        specification.loader.exec_module(module)
        return reduce(getattr, self.name.split("."), module)  # type: ignore[arg-type,return-value]

    @contextmanager
    def importing(self) -> Iterator[None]:
        """Leave no trace of the model's modules, so that an edited one is read again and two models cannot mix."""
        own = {str(self.root / name) for name in self.snapshot.contents}
        siblings = {Path(name).stem for name in own if name.endswith(".py")}
        hidden = _remove_modules(
            lambda name, file: (
                file in own
                or (name in siblings and "site-packages" not in file and not file.startswith(sys.base_prefix))
            )
        )
        search_path = list(sys.path)
        sys.path.insert(0, str((self.root / self.file).parent))
        try:
            with chdir(self.root / self.folder), redirect_stdout(sys.stderr):
                yield
        finally:
            sys.path[:] = search_path
            _remove_modules(lambda name, file: file in own)
            sys.modules.update(hidden)


def _remove_modules(chosen: Callable[[str, str], bool]) -> dict[str, Any]:
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    return {name: sys.modules.pop(name) for name, file in files.items() if isinstance(file, str) and chosen(name, file)}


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
