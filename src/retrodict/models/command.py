"""An outside program as the model."""

import os
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from retrodict.core import plain
from retrodict.core.context import Context
from retrodict.core.problem import Problem
from retrodict.core.settings import as_tuple, from_mapping
from retrodict.core.setup import Setup
from retrodict.core.target import Target
from retrodict.errors import ProblemError, did_you_mean
from retrodict.models.simulation.arguments import Arguments
from retrodict.models.simulation.files import Snapshot, relative_name
from retrodict.models.simulation.layout import Rows
from retrodict.models.simulation.model import Simulator, check_settings
from retrodict.models.simulation.program import PATHS, PLACEHOLDER, OutsideProgram, decode
from retrodict.models.simulation.target import SimulatorTarget

_SHELL_WORDS = {"|", "||", "&&", ";", "<", ">", ">>", "2>", "2>&1"}


@dataclass(frozen=True, kw_only=True)
class CommandSettings:
    command: str | Sequence[str]
    outputs: str | Sequence[str]
    conditions: str | Sequence[str] = ()
    files: str | Sequence[str | os.PathLike] = ()
    templates: str | Sequence[str | os.PathLike] = ()
    rows: Rows = "auto"
    timeout: float | None = None
    version: str | float = ""


class Command(Simulator):
    """Run without a shell, in a fresh folder that holds copies of its files."""

    def __init__(self, problem: Problem) -> None:
        settings = from_mapping(CommandSettings, problem.model, "[model]")
        outputs, conditions = as_tuple(settings.outputs), as_tuple(settings.conditions)
        check_settings(outputs, settings.timeout)
        words = _words(settings.command)
        templates = Snapshot.take(map(problem.path, as_tuple(settings.templates)), problem.folder, "[model] templates")
        # A script beside the problem file is part of the model, listed or not.
        named = [word for word in words if not os.path.isabs(word) and os.path.isfile(problem.folder / word)]
        files = Snapshot.take(map(problem.path, [*as_tuple(settings.files), *named]), problem.folder, "[model] files")
        copies = {word: relative_name(problem.folder / word, problem.folder).as_posix() for word in named}
        # The digest is of the bare names, under which runs have always been stored.
        bare = [copies.get(word, word) for word in words]
        # Without its ./ a program would be sought on the PATH.
        words = tuple(
            f"./{new}" if "/" in old and "/" not in new else new for old, new in zip(words, bare, strict=True)
        )
        decks = [decode(content) for content, _ in templates.contents.values()]
        used = dict.fromkeys(match[1] for text in (*words, *decks) for match in PLACEHOLDER.finditer(text))
        known = [*problem.parameters, *problem.define, *conditions]
        _check_placeholders(words, known, conditions, used)
        single = [name for name in used if name in known and name not in PATHS]
        super().__init__(Arguments(problem, outputs, conditions, single), settings.rows)
        if stray := [name for name in conditions if name in self.arguments.numbers]:
            raise ProblemError(f"[model] conditions lists the unknown {stray[0]}. Pass it as {{{stray[0]}}} instead.")
        self.code = OutsideProgram(words, files, templates, "output" in used, settings.timeout)
        self._digest = plain.fingerprint([bare, conditions, files.digests, templates.digests, str(settings.version)])

    def digest(self) -> str:
        return self._digest

    def target(self, setup: Setup, context: Context) -> Target:
        return CommandTarget(self, setup, context)


class CommandTarget(SimulatorTarget):
    slow = True


def _words(command: str | Sequence[str]) -> tuple[str, ...]:
    try:
        words = tuple(shlex.split(command) if isinstance(command, str) else command)
    except ValueError as error:
        raise ProblemError(f"[model] command cannot be split into words ({error}). Check its quotes.") from None
    if not words:
        raise ProblemError('[model] command is empty. Write one such as "python3 simulate.py {k} {output}".')
    if isinstance(command, str) and (found := sorted(_SHELL_WORDS.intersection(command.split(), words))):
        raise ProblemError(
            f"[model] command holds {found[0]!r}, but it is run without a shell. Put pipes and redirections in a "
            "script, and run that."
        )
    return words


def _check_placeholders(
    words: Sequence[str], known: Sequence[str], conditions: Sequence[str], used: Collection[str]
) -> None:
    for word in words:
        match = PLACEHOLDER.fullmatch(word.rpartition("=")[2])
        if match and match[1] not in (*known, *PATHS):
            hint = did_you_mean(match[1], [*known, *PATHS]) or " Declare it."
            raise ProblemError(f"[model] command: {match[0]} is not a parameter, a definition or a condition.{hint}")
    if "conditions" in used and not conditions:
        raise ProblemError('[model] uses {conditions} but lists none. Add their columns, as in conditions = ["t"].')
