import contextlib
import gc
import itertools
import math
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpuaug._errors import BadSample, StorageFailure
from gpuaug.storage import Store, read_ahead
from gpuaug.storage.read_ahead import ReadAhead
from tests.storage.helpers import RGB, eventually, noise, one_pass, read_threads, write_images


@pytest.fixture
def paths(tmp_path):
    return write_images(tmp_path / "drive", 8)


@pytest.fixture
def store():
    store = Store()
    yield store
    store.close()


@pytest.fixture
def quiet_machine(monkeypatch):
    monkeypatch.setattr(read_ahead, "time_to_resume", lambda: 0.00006)


def judged(*runs):
    meter = read_ahead.Latency()
    for seconds in runs:
        for each in seconds:
            meter.record(each, 100_000)
    return meter


FAST, SLOW = [0.00005] * 64, [0.02] * 64


@pytest.mark.parametrize(
    ("runs", "is_slow"),
    [
        ([FAST], False),
        ([SLOW], True),
        ([FAST, SLOW[:32]], True),
        ([SLOW, FAST], False),
        ([[0.002] * 64], True),
        ([[0.00005, 0.00005, 0.004] * 32], True),
        ([([0.00005] * 15 + [0.2]) * 8], True),
        ([([0.00005] * 15 + [0.005]) * 8], False),
    ],
)
@pytest.mark.usefixtures("quiet_machine")
def test_the_verdict_follows_storage_both_ways(runs, is_slow):
    assert judged(*runs).is_slow == is_slow


def test_waiting_for_the_gil_is_not_latency(monkeypatch):
    monkeypatch.setattr(read_ahead, "time_to_resume", lambda: 0.005)
    assert not judged([0.005, 0.01, 0.0001] * 40).is_slow
    assert judged([0.025, 0.03] * 40).is_slow


@pytest.mark.usefixtures("quiet_machine")
def test_slow_storage_gets_dozens_of_reads_in_flight_in_order(store, paths, drive):
    drive.delay = 0.03
    one_pass(store, paths)
    assert store.wanted_ahead >= 48
    drive.gate.clear()
    drive.opened.clear()
    requests = [store.request(path, RGB) for path in paths * 20]
    eventually(lambda: len(drive.opened) == 64)
    assert sorted(drive.opened) == sorted(paths * 8)
    drive.gate.set()
    for number, request in enumerate(requests):
        np.testing.assert_array_equal(request.open().patch().pixels, noise(number % 8))
    assert store.counters().files_read == 168


def test_fast_storage_is_read_where_it_is_opened(store, paths, drive):
    for seconds in FAST:
        store._latency.record(seconds, 0)
    request = store.request(paths[0], RGB)
    assert (store.wanted_ahead, drive.opened) == (0, [])
    assert request.open().name == paths[0]


def test_bytes_ahead_are_bounded_and_never_block_an_open(monkeypatch):
    monkeypatch.setattr(read_ahead, "MOST_BYTES_AHEAD", 10_000)
    begun = []
    ahead = ReadAhead(lambda name: begun.append(name) or name.encode().ljust(1000))
    for _ in range(20):
        ahead.read("size")
    tickets = [ahead.submit(str(number)) for number in range(100)]
    eventually(lambda: len(begun) == 30)
    time.sleep(0.05)
    assert len(begun) == 30
    assert ahead.take(tickets.pop()).strip() == b"99"
    # Cancelled and forgotten reads both make room.
    for ticket in tickets[:5]:
        ahead.drop(ticket)
    del tickets[:10], ticket
    ahead.submit("last")
    eventually(lambda: len(begun) == 41)
    assert [int(ahead.take(ticket)) for ticket in reversed(tickets)] == list(range(98, 9, -1))
    ahead.close()


def test_an_error_belongs_to_its_own_request(store, paths, drive):
    drive.failures = {paths[0]: 2, paths[1]: math.inf}
    retried, failing, missing = (store.request(p, RGB) for p in [*paths[:2], paths[2] + "x"])
    with pytest.raises(BadSample, match="no such file"):
        missing.open()
    with pytest.raises(StorageFailure, match=paths[1]):
        failing.open()
    assert retried.open().header.width == 32
    assert store.counters().retries >= 4


def test_close_releases_whoever_waits_for_a_stuck_read(store, paths, drive):
    drive.gate.clear()
    request = store.request(paths[0], RGB)
    eventually(lambda: drive.opened)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(request.open)
        eventually(lambda: waiting.running())
        time.sleep(0.2)
        store.close()
        try:
            assert isinstance(waiting.exception(10), StorageFailure)
        finally:
            drive.gate.set()


@pytest.mark.parametrize("ending", ["rest", "close", "collect"])
def test_no_thread_outlives_its_use(paths, ending):
    before = read_threads()
    store = Store()
    one_pass(store, paths[:4])
    assert read_threads() - before
    if ending == "collect":
        del store
        gc.collect()
    else:
        getattr(store, ending)()
        getattr(store, ending)()
    # Well short of the time after which idle threads end anyway.
    for thread in read_threads() - before:
        thread.join(2)
    assert not read_threads() - before


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_call_leaves_no_thread_after_close(paths):
    before = read_threads()

    def is_interrupted(place):
        calls, store = itertools.count(), Store()

        def interrupt(frame, event, argument):
            is_watched = frame.f_globals.get("__name__", "").endswith(("threading", "read_ahead"))
            if is_watched and event in ("call", "c_return") and next(calls) == place:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            one_pass(store, paths[:2])
            store.rest()
        sys.setprofile(None)
        store.close()
        for thread in read_threads() - before:
            thread.join(2)
        assert not read_threads() - before, place
        return next(calls) > place

    assert sum(1 for _ in itertools.takewhile(is_interrupted, itertools.count())) > 40


def test_requests_outlive_a_rest(store, paths):
    requests = [store.request(path, RGB) for path in paths * 4]
    store.rest()
    assert [request.open().name for request in requests] == paths * 4
    assert len(one_pass(store, paths)) == 8


def test_reads_go_on_where_no_thread_can_start(store, paths, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    np.testing.assert_array_equal(one_pass(store, paths)[7], noise(7))
