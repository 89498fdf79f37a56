"""Runs one command, and turns each way of ending into a message and an exit status."""

import errno
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from retrodict.cli.arguments import parser
from retrodict.errors import ProblemError, printable

CONVERGED, FAILED, BAD_INPUT, NOT_CONVERGED = 0, 1, 2, 3


def main(argv: Sequence[str] | None = None) -> int:
    status = _run(argv)
    if argv is None and status == FAILED:
        _leave_native_calls()
    return status


def _run(argv: Sequence[str] | None) -> int:
    arguments = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # A scheduler's SIGTERM is handled as Ctrl-C is: the checkpoint is written and workers are stopped.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    module, name = arguments.handler
    try:
        handler = getattr(importlib.import_module(f"retrodict.cli.{module}"), name)
        if argv is None:  # Collecting what the libraries hold, at exit above all, is a tenth of a quick fit.
            gc.freeze()
        return handler(arguments)
    except ProblemError as error:
        return _stop(str(error), BAD_INPUT)
    except KeyboardInterrupt as interrupt:
        lines = ["Stopped. The same command resumes the fit.", *getattr(interrupt, "__notes__", ())]
        return _stop("\n".join(lines) if name in ("fit", "update") else "Stopped.", FAILED)
    except MemoryError:
        return _stop("Out of memory. Use fewer rows, a smaller network or a lower --ess.", FAILED)
    except BrokenPipeError:
        return FAILED
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return _stop(
                "The disk is full. Earlier results are intact; free some space and repeat the command.", FAILED
            )
        # Ours have no number, and name their own remedy.
        return _stop(f"{error}. Check the path and its permissions." if error.errno else str(error), FAILED)
    finally:
        signal.signal(signal.SIGTERM, before)


def _leave_native_calls() -> None:
    """Python's own exit would wait for a compilation or a chain. Files and workers have been seen to by now."""
    from retrodict.runtime.threads import has_abandoned_calls

    if has_abandoned_calls():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(FAILED)


def _stop(message: str, status: int) -> int:
    shown = "\n".join(map(printable, message.splitlines()))
    print(f"retrodict: {shown}", file=sys.stderr)
    return status
