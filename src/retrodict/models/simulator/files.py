"""The model's files as they were when the fit began, so that edits and other machines cannot change a run."""

import ast
import hashlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from retrodict.errors import ProblemError, did_you_mean

MAX_BYTES = 1_000_000_000
"""The files are held in memory, and sent to each worker."""


@dataclass(frozen=True)
class FileSnapshot:
    contents: Mapping[str, tuple[bytes, int]]
    """The bytes and permissions of each file, by its relative path."""

    @classmethod
    def take(cls, paths: Iterable[Path], root: Path, place: str) -> "FileSnapshot":
        """Folders are taken whole. What lies outside `root` goes by its last name."""
        found: dict[str, Path] = {}
        for path in paths:
            name = relative_name(path, root)
            if not path.exists():
                near = os.listdir(path.parent) if path.parent.is_dir() else []
                raise ProblemError(
                    f"{place}: {path} does not exist.{did_you_mean(path.name, near) or ' Check the path.'}"
                )
            for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
                inner = (name / file.relative_to(path)).as_posix()
                is_copied = file.is_file() and "__pycache__" not in file.parts
                if is_copied and not found.setdefault(inner, file).samefile(file):
                    raise ProblemError(
                        f"{place}: {file} and {found[inner]} would both be copied to {inner}. Rename one."
                    )
        if (size := sum(file.stat().st_size for file in found.values())) > MAX_BYTES:
            raise ProblemError(
                f"{place} hold {size / 1e9:.1f} GB, past the limit of 1 GB. Have the model read large files by their "
                "full path, and change `version` when they change."
            )
        return cls({name: (file.read_bytes(), file.stat().st_mode & 0o777) for name, file in sorted(found.items())})

    @property
    def digests(self) -> dict[str, str]:
        return {name: hashlib.sha256(content).hexdigest() for name, (content, _) in self.contents.items()}

    def matches(self, root: Path) -> bool:
        return all(
            (root / name).is_file() and (root / name).read_bytes() == content
            for name, (content, _) in self.contents.items()
        )

    def write(self, root: Path) -> None:
        for name, (content, mode) in self.contents.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content)
            (root / name).chmod(mode | 0o600)


def relative_name(path: Path, root: Path) -> Path:
    path, root = Path(os.path.normpath(path)), Path(os.path.normpath(root))
    return path.relative_to(root) if path.is_relative_to(root) else Path(path.name)


@dataclass(frozen=True)
class SourceFile:
    """A function in a file, with the files that it needs. All paths are relative to `root`."""

    root: Path
    folder: str
    """The problem's folder, in which the function is run."""
    file: str
    name: str
    snapshot: FileSnapshot
    packages: frozenset[str]
    """The libraries that it imports."""

    @classmethod
    def find(cls, path: Path, name: str, files: Sequence[Path], folder: Path) -> "SourceFile":
        path, folder, *files = (Path(os.path.normpath(each)) for each in (path, folder, *files))
        modules, packages = imported_files(path) if path.is_file() else ([path], set())
        root = Path(os.path.commonpath([folder, *modules, *files]))
        snapshot = FileSnapshot.take([*modules, *files], root, "[model] function and files")
        relative_folder, file = os.path.relpath(folder, root), os.path.relpath(path, root)
        return cls(root, relative_folder, file, name, snapshot, frozenset(packages))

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
            if not files:
                packages.update(parts[:1])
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
