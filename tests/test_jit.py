"""Compiled code is kept on disk, and never outlives the source that it came from."""

import os
import pty
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from gpuaug._jit import address_for_c

FILES = {
    "__init__.py": "",
    "constants.py": "GAIN = 2\n",
    "unrelated.py": "",
    "helpers.py": """
from gpuaug._jit import helper
from made.constants import (
    GAIN,
)

@helper
def scaled(value):
    return GAIN * value
""",
    "kernels.py": """
import ctypes
from gpuaug._jit import address_for_c, kernel
from made import helpers

@kernel
def called_from_python(value):
    return helpers.scaled(value)

def called_from_c(value):
    return helpers.scaled(value)

by_address = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address_for_c(called_from_c))
print(called_from_python(1), by_address(1), len(called_from_python.dispatcher.stats.cache_hits))
""",
}


def test_a_kernel_is_compiled_anew_only_when_something_that_it_imports_changes(tmp_path):
    def run():
        command = [sys.executable, "-B", "-c", "import made.kernels"]
        settings = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output(command, cwd=tmp_path, env=settings, text=True).split()

    (package := tmp_path / "made").mkdir()
    for name, text in FILES.items():
        (package / name).write_text(text)
    assert run() == ["2", "2", "0"]
    (package / "unrelated.py").write_text("NEW = 1\n")
    assert run() == ["2", "2", "1"]
    (package / "constants.py").write_text("GAIN = 3\n")
    assert run() == ["3", "3", "0"]


def test_only_the_first_start_on_a_terminal_says_what_the_wait_is(tmp_path):
    program = (
        "import numba, numpy; from gpuaug.codecs.lookup import drop_alpha;"
        "drop_alpha(numpy.zeros((1, 1, 4), 'u1'), numpy.zeros((1, 1, 3), 'u1'));"
        "assert not numba.config.CACHE_DIR"
    )
    settings = {**os.environ, "GPUAUG_HOME": str(tmp_path), "NUMBA_CACHE_DIR": ""}
    screen, terminal = pty.openpty()
    for _ in range(2):
        subprocess.run([sys.executable, "-c", program], env=settings, stderr=terminal, check=True)
    os.write(terminal, b"end")
    assert os.read(screen, 4096).count(b"compiling its kernels") == 1
    assert list((tmp_path / "kernels").rglob("*drop_alpha*.nbi"))
    os.close(screen)
    os.close(terminal)


def test_threads_that_ask_at_once_share_one_function():
    def double(value):
        return 2 * value

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(address_for_c, [double] * 4))) == 1


DAMAGED = """
import ctypes, itertools, resource
from pathlib import Path
from gpuaug._jit import address_for_c, kernel

def run():
    def double(value):
        return 2 * value
    def triple(value):
        return 3 * value
    made, address = kernel(double), address_for_c(triple)
    assert (made(2), ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)(2)) == (4, 6)
    return len(made.dispatcher.stats.cache_hits)

def code_zeroed(data):
    start = data.index(b"double") + 200
    return data[:start] + bytes(600) + data[start + 600 :]

limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
assert [run(), run()] == [0, 0]
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
assert [run(), run()] == [0, 1]
damages = itertools.product(["*.nbi", "*.nbc"], [lambda _: b"", lambda data: bytes(len(data))])
for files, damage in [*damages, ("*double*.nbc", code_zeroed)]:
    for path in Path("cache").rglob(files):
        path.write_bytes(damage(path.read_bytes()))
    assert [run(), run()] == [0, 1], files
"""


def test_a_full_disk_is_survived_and_a_damaged_cache_is_rebuilt(tmp_path):
    (tmp_path / "program.py").write_text(DAMAGED)
    settings = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-B", "program.py"]
    done = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
