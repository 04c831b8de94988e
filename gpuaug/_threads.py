"""Starting a thread in a way that Ctrl-C cannot break."""

from __future__ import annotations

import _thread
import contextlib
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

_GRACE_SECONDS = 0.3


def start_thread(
    name: str, target: Callable[[], object], keep: Callable[[threading.Thread], object]
) -> None:
    """Run `target` on a new thread, which is given to `keep` even if this call is interrupted."""
    # A daemon, so that code which never returns cannot keep the interpreter from exiting.
    thread = threading.Thread(target=target, name=f"gpuaug-{name}", daemon=True)
    outcome: SimpleQueue[Exception | None] = SimpleQueue()

    def start() -> None:
        try:
            thread.start()
            keep(thread)
            outcome.put(None)
        except Exception as error:
            outcome.put(error)

    # Ctrl-C inside Thread.start can leave it stuck for good, but reaches only the main thread.
    try:
        _thread.start_new_thread(start, ())
        if error := outcome.get():
            raise error
    except KeyboardInterrupt:
        with contextlib.suppress(Empty):
            outcome.get(timeout=_GRACE_SECONDS)
        raise
