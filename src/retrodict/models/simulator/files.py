"""The model's files as they were when the fit began, so that edits and other machines cannot change a run."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from retrodict.errors import ProblemError, did_you_mean

MAX_BYTES = 1_000_000_000


@dataclass(frozen=True)
class Snapshot:
    contents: Mapping[str, tuple[bytes, int]]
    """The bytes and permissions of each file, by its relative path."""

    @classmethod
    def take(cls, paths: Iterable[Path], root: Path, place: str) -> "Snapshot":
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
                if (
                    file.is_file()
                    and "__pycache__" not in file.parts
                    and not found.setdefault(inner, file).samefile(file)
                ):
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
