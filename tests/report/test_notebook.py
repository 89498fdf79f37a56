import re
import sys

import nbclient
import nbformat
import pytest

CELL = """
import retrodict as rd
data = rd.Data({"y": [0.9, 1.1]}, observe="y ~ normal(level, 0.1)")
problem = rd.Problem(parameters={"level": "normal(0, 10)"}, data=data)
rd.fit(problem)
"""


class Watcher(nbclient.NotebookClient):
    def process_message(self, message, cell, index):
        if message["msg_type"].endswith("display_data"):
            self.displayed.append((index, message["content"]["data"]["text/html"]))
        return super().process_message(message, cell, index)


@pytest.mark.skipif(sys.platform == "win32", reason="The kernel is reached through Unix sockets")
def test_a_notebook_shows_a_bar_and_then_the_table_with_its_verdict(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    cells = [CELL, "rd.fit(problem.replace(engine={'max_runs': 60}), progress=None)"]
    client = Watcher(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), timeout=120)
    client.displayed, client.km = [], client.create_kernel_manager()
    client.km.transport, client.km.ip = "ipc", str(tmp_path / "kernel")
    first, second = (cell.outputs for cell in client.execute(cleanup_kc=True).cells)
    assert client.displayed[0][1].startswith("<progress") and {index for index, _ in client.displayed} == {0}
    bar, table = (output.data["text/html"] for output in first)
    assert bar == "" and "Converged:" in table and re.search(r"<th>level</th><td>(0\.99|1\.00)\d</td>", table)
    assert len(second) == 1 and "NOT CONVERGED" in second[0].data["text/html"]
