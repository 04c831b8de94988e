"""What a run on the stand-in did. A fault is noted here first, so no `except` can hide it."""

import os
import sys
import threading
from collections import Counter
from typing import NamedTuple

lock = threading.RLock()

_MACHINERY = ("tests.standin.", "torch.", "triton.", "contextlib", "unittest.")
# Their job is to read pixels back, or to time the card.
_MAY_WAIT = (
    "gpuaug.bench.", "gpuaug.cli.", "gpuaug.diagnosis.", "gpuaug.backends.selfcheck.",
    "gpuaug.samples.sources",
)  # fmt: skip


class Fault(RuntimeError):
    """A real card would raise here, or be wrong or slow in silence."""


class Launch(NamedTuple):
    name: str
    stream: object


class Ledger:
    def __init__(self):
        self.process = os.getpid()
        self.faults = []
        self.launches = []
        self.waiting_threads = Counter()
        self.refuses_any_hidden_wait = False

    def count(self, name):
        return sum(launch.name == name for launch in self.launches)


current = Ledger()


def is_first_process():
    return os.getpid() == current.process


def refuse_forked_child():
    if not is_first_process():
        raise Fault("Cannot re-initialize CUDA in forked subprocess")


def _callers():
    frame = sys._getframe()
    while frame := frame.f_back:
        spec = frame.f_globals.get("__spec__")
        yield spec.name if spec else "", frame.f_lineno


def place():
    """The line that asked for what is running now."""
    outside = (caller for caller in _callers() if not caller[0].startswith(_MACHINERY))
    return "{}:{}".format(*next(outside, ("a thread", 0)))


def fail(problem):
    current.faults.append(message := f"{problem}, at {place()}")
    raise Fault(message)


def note_hidden_wait(cause):
    """A fault if it happens under gpuaug's code. Tests may read their results as they like."""
    library = next((name for name, _ in _callers() if name.startswith("gpuaug.")), None)
    if current.refuses_any_hidden_wait or (library and not library.startswith(_MAY_WAIT)):
        fail(f"A hidden wait: {cause}")


def set_sync_debug_mode(mode):
    current.refuses_any_hidden_wait = mode == "error"
