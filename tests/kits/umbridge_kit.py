"""A real UM-Bridge server, from the `umbridge` package, on a loopback socket that the test holds."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

TIMES = np.linspace(0.2, 2, 8)


@contextmanager
def listening():
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        yield own, f"http://127.0.0.1:{own.getsockname()[1]}"


@contextmanager
def serving(log):
    """Yields the address, the process and its socket. Each run adds a line to the file `log`."""
    with listening() as (own, url):
        own.listen()
        words = [sys.executable, __file__, str(own.fileno()), str(log)]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(words, pass_fds=[own.fileno()], **quiet) as server:
            try:
                yield url, server, own
            finally:
                server.kill()


def _serve(descriptor, log):
    import umbridge
    from aiohttp import web

    class Served(umbridge.Model):
        def __init__(self, name, input_sizes, output_sizes, function):
            super().__init__(name)
            self.get_input_sizes, self.get_output_sizes = (lambda config: input_sizes), output_sizes
            self.function = function

        def supports_evaluate(self):
            return True

        def __call__(self, parameters, config):
            with Path(log).open("a") as file:
                print(self.name, file=file)
            return [np.ravel(x).tolist() for x in self.function(*np.concatenate(parameters), **config)]

    def line(a, b, scale=1, fault=None, **ignored):
        if b > 1.4 and fault == "raise":
            raise ValueError
        if b > 3 and fault == "hang":
            time.sleep(60)
        return [scale * (a + b * TIMES) * (np.nan if b > 1.4 and fault == "nan" else 1)]

    models = [
        Served("decay", [1], lambda config: [len(config["t"])], lambda k, t: [np.exp(-k * np.array(t))]),
        Served("line", [1, 1], lambda config: [8], line),
        Served("pair", [2], lambda config: [2], lambda a, b: [[a + b, a - b]]),
    ]
    run = partial(web.run_app, sock=socket.socket(fileno=descriptor))
    web.run_app = lambda app, port: run(app)  # Given the port, it would listen on every interface.
    umbridge.serve_models(models, max_workers=64)


if __name__ == "__main__":
    _serve(int(sys.argv[1]), sys.argv[2])
