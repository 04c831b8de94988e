"""The life of a worker process."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import os
import random
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data._utils import worker as torch_worker

from gpuaug.loader.rendering import forget_pools
from gpuaug.loader.threads import start_thread
from gpuaug.loader.workers import datapipes, transport
from gpuaug.loader.workers.fetching import Fetched, Fetcher, FetchOrder, Recipe

STACK_SIGNAL = getattr(signal, "SIGURG", None)
"""Asks a worker for its stack. It is ignored by default, so an early one kills nothing."""

# The columns of a worker's row on the board, which it shares with the main process.
ROW, TICKET, STOP = range(3)
NO_TICKET = -1


class Setup(NamedTuple):
    recipe: Recipe
    worker_init_fn: Callable[[int], None] | None
    base_seed: int
    workers: int
    rank: int
    ranks: int

    def __reduce__(self) -> tuple[Any, ...]:
        # With spawn, `leaves` and collate_fn may still be lambdas.
        recipe = self.recipe
        leaves, collate_fn = transport.ByValue(recipe.leaves), recipe.collate_fn
        if "<" in getattr(collate_fn, "__qualname__", ""):
            collate_fn = transport.ByValue(collate_fn)  # type: ignore[assignment]
        return Setup, (recipe._replace(leaves=leaves, collate_fn=collate_fn), *self[1:])  # type: ignore[arg-type]


class WorkerRequest(NamedTuple):
    """A order of the pass `stream`, or with no order the news that the pass is over."""

    stream: int
    ticket: int = NO_TICKET
    order: FetchOrder | None = None
    pipe_seed: int | None = None


def serve(setup: Setup, worker: int, line: Connection, stacks: Connection, board: Any) -> None:
    _take_over_process(stacks)
    state = memoryview(board[worker].numpy())
    problem = _initialise(setup, worker)
    fetchers: dict[int, Fetcher] = {}
    with contextlib.suppress(EOFError, ConnectionError):  # The main process has gone.
        while (request := line.recv()) is not None and not state[STOP]:
            if request.order is None:
                fetchers.pop(request.stream, None)
                continue
            if request.stream not in fetchers:
                datapipes.seed_pipe(setup.recipe.dataset, request.pipe_seed)
                fetchers[request.stream] = Fetcher(setup.recipe, state, worker)
            state[TICKET] = request.ticket
            fetched = problem or fetchers[request.stream].fetch(request.order)
            line.send_bytes(transport.pack(request.ticket, fetched, worker))
            state[TICKET] = NO_TICKET
            fetched.failures.clear()  # Their tracebacks hold frames that hold them in turn.
            del fetched


def _take_over_process(stacks: Connection) -> None:
    # Collecting what a fork inherited would copy its pages, and close the parent's loaders.
    gc.freeze()
    forget_pools()
    # Ctrl-C reaches the whole process group, and is the main process's to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if STACK_SIGNAL is not None:  # faulthandler answers even while the GIL is held.
        faulthandler.register(STACK_SIGNAL, stacks.fileno(), all_threads=False)
    start_thread("orphan", _exit_with_parent, os.getppid())


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1.0)
    os._exit(1)


def _initialise(setup: Setup, worker: int) -> Fetched | None:
    """Seed and set up as torch's workers do. Returns the answer to every order if that fails."""
    seed, dataset = setup.base_seed + worker, setup.recipe.dataset
    torch.set_num_threads(1)
    random.seed(seed)
    torch.manual_seed(seed)
    np.random.seed(torch_worker._generate_state(setup.base_seed, worker))
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=worker, num_workers=setup.workers, seed=seed, dataset=dataset
    )
    try:
        datapipes.shard(dataset, setup.ranks, setup.rank, setup.workers, worker)
        if setup.worker_init_fn is not None:
            setup.worker_init_fn(worker)
    except Exception as error:
        return Fetched(error=error)
    return None
