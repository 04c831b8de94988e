"""Streams and events. A clock maps each stream to how many of its launches are known to be over."""

import contextlib
import threading
from collections import Counter

import torch

from tests.standin import ledger

_streams = []
_host_clock = Counter()
after_each_wait = []
"""Checks to run once the host knows more."""


class _Selection(threading.local):
    def __init__(self):
        self.card, self.streams = 0, {}


def reset(cards):
    global _selected
    _selected = _Selection()
    _streams.clear()
    _host_clock.clear()
    for card in range(cards):
        Stream(card)


def card_index(device=None):
    if device is not None and not isinstance(device, int):
        device = torch.device(device).index
    return _selected.card if device is None else device


def set_card(device):
    _selected.card = card_index(device)


@contextlib.contextmanager
def on_card(device):
    before = card_index()
    set_card(device)
    try:
        yield
    finally:
        set_card(before)


def default(device=None):
    return _streams[card_index(device)]


def current(device=None):
    return _selected.streams.get(card_index(device)) or default(device)


def with_handle(handle):
    return _streams[handle]


@contextlib.contextmanager
def on_stream(stream):
    stream = stream or current()
    card, before = stream.device.index, current(stream.device)
    _selected.streams[card] = stream
    try:
        with on_card(card):
            yield
    finally:
        _selected.streams[card] = before


class Stream:
    def __init__(self, device=None, priority=0):
        ledger.refuse_forked_child()
        self.device, self.clock = torch.device("cuda", card_index(device)), Counter()
        with ledger.lock:
            self.cuda_stream = len(_streams)
            _streams.append(self)

    def launch(self, name):
        ledger.refuse_forked_child()
        with ledger.lock:
            self.clock[self] += 1
            ledger.current.launches.append(ledger.Launch(name, self))

    def comes_after(self, other, launches):
        """Whether what is queued here next must follow that many launches of `other`."""
        return launches <= self.clock[other] or is_over(other, launches)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        with ledger.lock:
            self.clock |= event.clock

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        self.record_event().synchronize()

    def is_capturing(self):
        return False

    def block_host(self, cause):
        """For a call that waits without saying so."""
        ledger.note_hidden_wait(cause)
        self.synchronize()


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.clock = Counter()

    def record(self, stream=None):
        with ledger.lock:
            self.clock = (stream or current()).clock.copy()

    def wait(self, stream=None):
        (stream or current()).wait_event(self)

    def synchronize(self):
        global _host_clock
        with ledger.lock:
            _host_clock |= self.clock
            ledger.current.waiting_threads[threading.current_thread().name] += 1
            for check in after_each_wait:
                check()

    def elapsed_time(self, end):
        raise RuntimeError("this card's events keep no time")


def is_over(stream, launches):
    return launches <= _host_clock[stream]


def synchronize(device=None):
    ledger.note_hidden_wait("the whole device is synchronised")
    for stream in [stream for stream in _streams if stream.device.index == card_index(device)]:
        stream.synchronize()
