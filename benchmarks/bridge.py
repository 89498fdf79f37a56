"""The decay of `problems.decay`, served by the `umbridge` package on a loopback socket."""

import socket
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from functools import partial

import numpy as np
import tomli_w


@contextmanager
def serving(folder):
    """Starts the server, and makes it the model of the folder's problem."""
    with socket.create_server(("127.0.0.1", 0)) as own:
        stated = tomllib.loads((folder / "problem.toml").read_text())
        del stated["define"]
        stated["model"] = {"url": f"http://127.0.0.1:{own.getsockname()[1]}", "outputs": ["u"], "conditions": ["t"]}
        (folder / "problem.toml").write_text(tomli_w.dumps(stated))
        words = [sys.executable, __file__, str(own.fileno())]
        with subprocess.Popen(words, pass_fds=[own.fileno()], stdout=subprocess.PIPE) as server:
            try:
                server.stdout.readline()  # Its start is no part of a fit's time.
                yield
            finally:
                server.kill()


def _serve(descriptor):
    import umbridge
    from aiohttp import web

    class Decay(umbridge.Model):
        def get_input_sizes(self, config):
            return [2]

        def get_output_sizes(self, config):
            return [len(config["t"])]

        def supports_evaluate(self):
            return True

        def __call__(self, parameters, config):
            a, k = parameters[0]
            return [(a * np.exp(-k * np.array(config["t"]))).tolist()]

    run = partial(web.run_app, sock=socket.socket(fileno=descriptor), print=partial(print, flush=True))
    web.run_app = lambda app, port: run(app)  # Given the port, it would listen on every interface.
    umbridge.serve_models([Decay("forward")])


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
