"""Starting, ending and inspecting the loader's threads."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from gpuaug._threads import start_thread

PATIENCE_SECONDS = 2.0
"""How long closing waits for threads and workers to finish what they hold."""

BRIEF_SECONDS = 0.3
"""The same after an interrupt or a stall, when one of them may never finish."""

_COMPILERS = ("numba.core.", "triton.compiler.", "triton.runtime.build")


class Threads(list[threading.Thread]):
    """The threads that one object has started, and must tell to stop before it joins them."""

    def start(self, name: str, target: Callable[..., object], *arguments: Any) -> None:
        start_thread(name, partial(target, *arguments), self.append)

    def join(self, seconds: float = PATIENCE_SECONDS) -> None:
        deadline = time.monotonic() + seconds
        for thread in self:
            # The garbage collector may close a pass on one of the pass's own threads.
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))


def stack_of(thread: int | None) -> str:
    frame = sys._current_frames().get(thread or 0)
    return "".join(traceback.format_stack(frame, limit=12)) if frame else ""


def is_compiling(thread: int | None) -> bool:
    frame = sys._current_frames().get(thread or 0)
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(_COMPILERS):
            return True
        frame = frame.f_back
    return False


class ThreadPause:
    """Keeps background threads back for the moment in which a batch is handed to the user.

    One that woke then would take the GIL, or the core, and the user would wait to get it back.
    """

    SECONDS = 0.002

    def __init__(self) -> None:
        self.until = 0.0

    def begin(self) -> None:
        self.until = time.perf_counter() + self.SECONDS

    def end(self) -> None:
        self.until = 0.0

    def wait(self) -> None:
        if self.until and (early := self.until - time.perf_counter()) > 0:
            time.sleep(early)
