"""An outside program as the model."""

import os
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from retrodict.errors import ProblemError, did_you_mean
from retrodict.inference.model import Model
from retrodict.likelihood.signature import Signature
from retrodict.models.simulator.arguments import Arguments
from retrodict.models.simulator.files import FileSnapshot, relative_name
from retrodict.models.simulator.model import SimulatorModel, SimulatorSettings
from retrodict.models.simulator.program import PATHS, PLACEHOLDER, ExternalProgram, decode
from retrodict.problem.problem import Problem
from retrodict.problem.settings import as_tuple, from_mapping
from retrodict.runtime.serialisation import fingerprint

_SHELL_WORDS = {"|", "||", "&&", ";", "<", ">", ">>", "2>", "2>&1"}


@dataclass(frozen=True, kw_only=True)
class CommandSettings(SimulatorSettings):
    command: str | Sequence[str]
    outputs: str | Sequence[str]
    templates: str | Sequence[str | os.PathLike] = ()


def command_model(problem: Problem, stored: Signature | None) -> Model:
    """It is run without a shell, in a fresh folder that holds copies of its files."""
    settings = from_mapping(CommandSettings, problem.model, "[model]")
    outputs, conditions = as_tuple(settings.outputs), as_tuple(settings.conditions)
    settings.check(outputs)
    words = _words(settings.command)
    templates = FileSnapshot.take(map(problem.path, as_tuple(settings.templates)), problem.folder, "[model] templates")
    # A script beside the problem file is part of the model, listed or not.
    named = [word for word in words if not os.path.isabs(word) and os.path.isfile(problem.folder / word)]
    files = FileSnapshot.take(map(problem.path, [*as_tuple(settings.files), *named]), problem.folder, "[model] files")
    copies = {word: relative_name(problem.folder / word, problem.folder).as_posix() for word in named}
    # The digest is of the bare names, under which runs have always been stored.
    bare = [copies.get(word, word) for word in words]
    # Without its ./ a program would be sought on the PATH.
    words = tuple(f"./{new}" if "/" in old and "/" not in new else new for old, new in zip(words, bare, strict=True))
    decks = [decode(content) for content, _ in templates.contents.values()]
    used = dict.fromkeys(match[1] for text in (*words, *decks) for match in PLACEHOLDER.finditer(text))
    known = [*problem.parameters, *problem.define, *conditions]
    _check_placeholders(words, known, conditions, used)
    single = [name for name in used if name in known and name not in PATHS]
    arguments = Arguments(problem, outputs, conditions, single)
    if stray := [name for name in conditions if name in arguments.numbers]:
        raise ProblemError(f"[model] conditions lists the unknown {stray[0]}. Pass it as {{{stray[0]}}} instead.")
    digest = fingerprint([bare, conditions, files.digests, templates.digests, str(settings.version)])
    code = ExternalProgram(words, files, templates, "output" in used, digest=digest, timeout=settings.timeout)
    return SimulatorModel(signature=arguments.signature, code=code, arguments=arguments, rows=settings.rows)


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
