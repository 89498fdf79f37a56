"""Runs of a function have one working folder, and must never read each other's files there."""

import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from simulator_kit import calls, function_file, line_at, predict, problem, target_of

Z = np.random.default_rng(4).standard_normal((9, 2))
IMPORTS = "import ctypes, pathlib, shutil, subprocess, tempfile, uuid\n"
SHELL = "subprocess.run(['sh', '-c', f'{}'], capture_output=True{}).stdout"
READ = "\ntime.sleep(0.05)\na = float(open('slope.txt').read())"
WRITE = SHELL.format("echo {a!r} > slope.txt", "")

CLASHES = {
    "a program writes": WRITE + READ,
    "os.system writes": "os.system(f'echo {a!r} > slope.txt')" + READ,
    "a library writes": "c = ctypes.CDLL(None); file = c.creat(b'slope.txt', 0o600); text = repr(a).encode()\n"
    "c.write(file, text, len(text)); c.close(file)" + READ,
    "Python removes it": WRITE + READ + "\nos.remove('slope.txt')",
    "Python renames it": WRITE + READ + "\nos.rename('slope.txt', f'kept{a}')",
    "Python empties it": WRITE + READ + "\nopen('slope.txt', 'w').close()",
    "the program removes it": f"a = float({SHELL.format('echo {a!r} > s; sleep 0.05; cat s; rm s', '')})",
    "in a subfolder": "os.makedirs('w/x', exist_ok=True)\n" + (WRITE + READ).replace("slope.txt", "w/x/slope.txt"),
    "not in the first runs": "if b < 0: " + (WRITE + READ).replace("\n", "; "),
    "after early failures": "if b > 0: return x * float('nan')\n" + WRITE + READ,
}


@pytest.mark.parametrize("name", CLASHES)
def test_no_run_reads_the_file_of_another(tmp_path, name):
    z = np.column_stack([Z[:, 0], -np.abs(Z[:, 1])])
    with target_of(problem(function_file(tmp_path, IMPORTS + CLASHES[name]), tmp_path), workers=3) as target:
        if name in ("not in the first runs", "after early failures"):
            target.predict(np.abs(Z[:4]))
        np.testing.assert_array_equal(target.predict(z), line_at(z))


def test_a_program_is_watched_where_it_is_started(tmp_path):
    def elsewhere(x, a, b):
        subprocess.run(["sh", "-c", f"echo {a!r} > slope.txt"], cwd=tmp_path)
        time.sleep(0.1)
        return float((tmp_path / "slope.txt").read_text()) * x + b

    np.testing.assert_array_equal(predict(problem(elsewhere), Z, workers=3), line_at(Z))


def test_two_fits_in_one_folder_take_turns(tmp_path):
    stated = problem(function_file(tmp_path, IMPORTS + WRITE + READ), tmp_path)
    with target_of(stated) as one, target_of(stated) as other, ThreadPoolExecutor(2) as threads:
        found = [threads.submit(one.predict, Z), threads.submit(other.predict, -Z)]
        np.testing.assert_array_equal([each.result() for each in found], [line_at(Z), line_at(-Z)])


HARMLESS = {
    "reads": "open('table.txt').read()",
    "a program appends": SHELL.format("echo {a} >> table.txt; echo {a} >> new.log", ""),
    "a temporary folder": "with tempfile.TemporaryDirectory(dir='.') as own: "
    + SHELL.format("echo 1 > s", ", cwd=own"),
    "a folder of its own": "os.mkdir(own := uuid.uuid4().hex)\n"
    + SHELL.format("echo 1 > s", ", cwd=own")
    + "\nshutil.rmtree(own)",
    "a file for each process": SHELL.format("echo 1 > out{os.getpid()}", ""),
    "a folder for each process": "if not hasattr(line, 'own'): line.own = tempfile.mkdtemp(dir='.')\n"
    + SHELL.format("echo 1 > s", ", cwd=line.own"),
    "a file of its own": SHELL.format("echo 1 > out{a}", ""),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_runs_that_share_no_file_stay_side_by_side(tmp_path, name):
    (folder := tmp_path / "problem").mkdir()
    (room := tmp_path / "room").mkdir()
    (folder / "table.txt").write_text("1\n")
    meet = f"if b > 50: open(f'{room}/{{a}}', 'w')\nwhile b > 50 and len(os.listdir('{room}')) < 2: time.sleep(0.02)"
    model = function_file(folder, f"{IMPORTS}{HARMLESS[name]}\ntime.sleep(0.01)\n{meet}", timeout=20)
    with target_of(problem(model, folder), workers=2) as target:
        for z in (Z[:4], Z[4:6] + 100):
            np.testing.assert_array_equal(target.predict(z), line_at(z))
    assert len(calls(folder)) == 6


def test_a_counter_and_an_existing_deck_stay_in_the_problems_folder(tmp_path):
    for name in ("count", "slope.txt"):
        (tmp_path / name).write_text("0")
    extra = "print(repr(a), file=open('slope.txt', 'w'), flush=True)" + READ
    extra += "\ncount = pathlib.Path('count'); count.write_text(str(int(count.read_text()) + 1))"
    found = predict(problem(function_file(tmp_path, IMPORTS + extra), tmp_path), Z, workers=3)
    np.testing.assert_array_equal(found, line_at(Z))
    assert (tmp_path / "count").read_text() == "9"
    assert os.path.getsize(tmp_path / "slope.txt") > 1
