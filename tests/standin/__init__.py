"""A stand-in for CUDA cards, on which the code that is written for one runs with none.

Tensors on "cuda" hold real values in host memory, and every operation runs at once. Each stream
keeps a vector clock, which tells whether a real card would have been bound to keep that order.

| Module | Job |
|---|---|
| `ledger` | what a run did, and its faults |
| `streams` | streams, events, and what the host has waited for |
| `memory` | allocations, and the races and stale addresses in them |
| `operations` | the tensors, and torch's operations on them |
| `calls` | keeps torch's bindings from the driver |
| `kernels`, `dali` | Triton's interpreter, and DALI's CPU twin |

It has no clock: `Event.elapsed_time` raises. docs/backends.md lists all that it cannot show.
"""

import contextlib
import os
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from tests.standin import dali, kernels, ledger, memory, streams
from tests.standin.calls import DriverlessCalls
from tests.standin.operations import CardOperations

CARDS = 2
STARTUP = Path(__file__).with_name("startup")
"""A process that has this folder on its PYTHONPATH starts with the stand-in installed."""

_PROPERTIES = SimpleNamespace(name="Stand-in card", major=7, minor=5, total_memory=16 * 2**30)


@contextlib.contextmanager
def installed():
    """Gives this process and its children new cards, and yields their `Ledger`."""
    book = ledger.current = ledger.Ledger()
    streams.reset(CARDS)
    memory.reset()
    with contextlib.ExitStack() as stack:
        for patch in (*_torch_patches(), *kernels.patches(), *dali.patches(), *_inheritance()):
            stack.enter_context(patch)
        with _modes():
            yield book


@contextlib.contextmanager
def _modes():
    with DriverlessCalls(), CardOperations():
        yield


def _inheritance():
    """torch's modes belong to one thread, and all of this to one process."""
    start = threading.Thread.start

    def start_in_modes(thread):
        def run():
            del thread.run  # The class's own again, and no cycle is left.
            with _modes():
                thread.run()

        thread.run = run
        start(thread)

    yield mock.patch.object(threading.Thread, "start", start_in_modes)
    places = [str(STARTUP), *filter(None, [os.environ.get("PYTHONPATH")])]
    yield mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(places))
    yield mock.patch.object(sys, "path", [str(STARTUP), *sys.path])


def _torch_patches():
    total = _PROPERTIES.total_memory
    yield mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        is_initialized=ledger.is_first_process,
        device_count=lambda: CARDS,
        current_device=streams.card_index,
        set_device=streams.set_card,
        device=streams.on_card,
        Stream=streams.Stream,
        Event=streams.Event,
        stream=streams.on_stream,
        current_stream=streams.current,
        default_stream=streams.default,
        synchronize=streams.synchronize,
        set_sync_debug_mode=ledger.set_sync_debug_mode,
        memory_allocated=memory.allocated,
        mem_get_info=lambda device=None: (total - memory.allocated(device), total),
        get_device_name=lambda device=None: _PROPERTIES.name,
        get_device_properties=lambda device=None: _PROPERTIES,
        is_current_stream_capturing=lambda: False,
        empty_cache=lambda: None,
        manual_seed_all=lambda seed: None,
        _sleep=lambda cycles: streams.current().launch("sleep"),
    )
    yield mock.patch.multiple(
        torch.accelerator,
        is_available=lambda: True,
        current_accelerator=lambda check_available=False: torch.device("cuda"),
        current_device_index=streams.card_index,
        set_device_index=streams.set_card,
        current_stream=streams.current,
        synchronize=streams.synchronize,
    )
