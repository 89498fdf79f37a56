"""A worker for systems that cannot fork, such as Windows. It makes the runs itself, so it cannot enforce a timeout."""

import os
import pickle
import signal
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

from retrodict.models.simulator.workers.job import run_in_process


def main() -> None:
    """Serve the fit at the other ends of standard input and output, which the model must not touch."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with (
        suppress(EOFError, BrokenPipeError),
        open(os.dup(0), "rb") as requests,
        open(os.dup(1), "wb") as replies,
        tempfile.TemporaryDirectory(prefix="retrodict-", ignore_cleanup_errors=True) as scratch,
        chdir("."),  # Windows cannot remove the folder that a process is in.
    ):
        for stream in (0, 1):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        # All is sent by the fit that started this process, and never read from disk.
        code = pickle.loads(pickle.load(requests).pickled)  # noqa: S301
        call = code.start(Path(scratch))
        while True:
            job = pickle.load(requests)  # noqa: S301
            pickle.dump(run_in_process(code, call, job.spec, job.rows), replies)
            replies.flush()
