"""However a pass ends, nothing is left behind."""

import copy
import gc
import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref

import pytest
import torch

import gpuaug
from tests.loader.helpers import AUGMENT, NOISE, Calls, Files, Noise, grey_files, run

STARTS_AND_ENDS_THREADS = tuple(
    f"gpuaug.loader.{name}"
    for name in ("iteration", "pipeline", "threads", "monitor.watchdog", "workers.feeds")
)
FEEDS = pytest.mark.parametrize(
    "feed",
    [{}, {"timeout": 120}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=["inline", "thread", "workers", "persistent"],
)


def make(**options):
    return gpuaug.DataLoader(Noise(), 2, True, transform=AUGMENT, seed=0, **options)


@pytest.fixture
def _no_collector():
    gc.disable()
    yield
    gc.enable()


@FEEDS
@pytest.mark.usefixtures("_no_collector")
def test_break_and_start_again(tmp_path, leftovers, feed):
    loader = gpuaug.DataLoader(Files(grey_files(tmp_path, 20)), 2, **feed)
    for _ in range(2):
        for _ in loader:
            break
        assert "persistent_workers" in feed or not leftovers.settled()
    assert torch.cat([indices for _, indices in loader]).tolist() == list(range(20))
    del loader
    assert not leftovers.settled()


@FEEDS
def test_two_iterators_of_one_loader_are_two_passes(feed):
    reference, loader = make(), make(**feed)
    expected = list(zip(run(reference), run(reference), strict=True))
    assert run(zip(loader, loader, strict=True)) == expected


def test_zipped_loaders_keep_to_themselves():
    assert run(zip(make(), make(num_workers=1), strict=True)) == [(b, b) for b in run(make())]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_change_to_the_dataset_reaches_the_whole_next_pass(workers):
    dataset = Calls(lambda _: (gpuaug.Image(NOISE), dataset.view))
    loader = gpuaug.DataLoader(dataset, 2, num_workers=workers)
    for loader.dataset.view in (1, 2):
        assert torch.cat([views for _, views in loader]).tolist() == [dataset.view] * 12


def test_persistent_workers_serve_every_pass():
    dataset = Calls(lambda _: os.getpid(), 4)
    with gpuaug.DataLoader(dataset, num_workers=2, persistent_workers=True) as loader:
        assert run(loader) == run(loader)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_of_a_running_loader_gives_its_next_pass(clone):
    loader = make(num_workers=1, persistent_workers=True, memory_format=torch.channels_last)
    running = iter(loader)
    next(running)
    twin = clone(loader)
    assert twin.memory_format == torch.channels_last
    assert run(twin) == run(loader)
    with pytest.raises(TypeError, match="state_dict"):
        clone(running)


@FEEDS
def test_close_ends_a_pass_loudly_and_the_loader_still_works(leftovers, feed):
    with make(**feed) as loader:
        batches = iter(loader)
        next(batches)
    loader.close()
    assert not leftovers.settled()
    with pytest.raises(RuntimeError, match="closed before its end"):
        next(batches)
    assert len(run(loader)) == 6


def test_an_object_that_holds_its_own_pass_is_collected(leftovers):
    class Trainer:
        def __init__(self):
            self.batches = iter(make(batch_transform=self.mix))
            next(self.batches)

        def mix(self, batch):
            return batch

    Trainer()
    gc.collect()
    assert not leftovers.settled()


@pytest.mark.usefixtures("_no_collector")
def test_a_batch_is_freed_when_the_user_drops_it():
    batches = iter(make())
    images = weakref.ref(next(batches)[0])
    next(batches), next(batches), next(batches)
    assert images() is None


@pytest.mark.parametrize("stage", ["fetching", "rendering", "failing to render"])
@pytest.mark.usefixtures("_no_collector")
def test_work_that_outlasts_its_pass_keeps_nothing_alive(leftovers, stage):
    arrays, is_busy = [], threading.Event()

    def linger(pixels):
        if pixels.any():
            is_busy.set()
            time.sleep(0.3)
            assert stage == "rendering"
        return pixels

    def sample(index):
        pixels = NOISE * (index > 0)
        arrays.append(weakref.ref(pixels))
        if stage == "fetching":
            return gpuaug.Image(linger(pixels))
        return gpuaug.transforms.Lambda(linger)(gpuaug.Image(pixels))

    # With a timeout, fetching has a thread of its own.
    batches = iter(gpuaug.DataLoader(Calls(sample), timeout=120 * (stage == "fetching")))
    next(batches)
    assert is_busy.wait(60)
    del batches
    assert not leftovers.settled()
    assert [array() is None for array in arrays] == [True] * len(arrays)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("bad", ["missing.png", "empty.png", ".", None])
@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.usefixtures("_no_collector")
def test_a_skipped_sample_keeps_no_other_alive(tmp_path, bad, workers):
    (tmp_path / "empty.png").touch()
    arrays = []

    def sample(index):
        if index % 2:
            return gpuaug.Image(tmp_path / bad), 0
        arrays.append(weakref.ref(pixels := NOISE.copy()))
        return gpuaug.Image(pixels), sum(array() is not None for array in arrays)

    loader = gpuaug.DataLoader(Calls(sample, 200), 2, num_workers=workers, on_error="skip")
    # Only the batches under way are alive, of a hundred.
    assert max(alive.item() for _, alive in loader) < 50


@pytest.mark.usefixtures("_no_collector")
def test_a_pass_that_raised_goes_with_its_error(leftovers):
    dataset = Calls(lambda index: (gpuaug.Image(NOISE), 1 / (index - 11)))
    try:  # noqa: SIM105
        list(gpuaug.DataLoader(dataset, 2))
    except gpuaug.SampleError:
        pass
    assert not leftovers.settled()


@FEEDS
def test_ctrl_c_leaves_nothing_even_while_its_traceback_is_kept(leftovers, feed, request):
    # A shell starts its background jobs with this signal ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    main = os.getpid()

    def sample(index):
        if index == 8:
            os.kill(main, signal.SIGINT)
        time.sleep(0.05 * (index >= 8))
        return gpuaug.Image(NOISE)

    batches = iter(gpuaug.DataLoader(Calls(sample, 100), 8, **feed))
    with pytest.raises(KeyboardInterrupt):
        list(batches)
    assert not leftovers.settled()


EXITS_MID_PASS = """
import multiprocessing, numpy, gpuaug
samples = [gpuaug.Image(numpy.zeros((64, 64, 3), "uint8"))] * 999
passes = [iter(gpuaug.DataLoader(samples, 8, num_workers=count)) for count in (2, 0)]
for batches in passes:
    next(batches)
print(*(child.pid for child in multiprocessing.active_children()))
"""


def test_the_interpreter_exits_cleanly_in_mid_pass():
    command = [sys.executable, "-c", EXITS_MID_PASS]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Traceback" not in result.stderr
    assert [os.path.exists(f"/proc/{pid}") for pid in result.stdout.split()] == [False, False]


@pytest.mark.parametrize("feed", [{}, {"timeout": 120}], ids=["inline", "thread"])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_call_leaves_no_thread_after_close(leftovers, feed):
    kept = []

    def is_interrupted(place):
        calls = itertools.count()

        def interrupt(frame, event, argument):
            name = frame.f_globals.get("__name__", "")
            is_watched = name in ("threading", "gpuaug._threads") or name.startswith(
                STARTS_AND_ENDS_THREADS
            )
            if is_watched and event in ("call", "c_return") and next(calls) == place:
                raise KeyboardInterrupt

        with gpuaug.DataLoader(Noise(1), transform=AUGMENT, **feed) as loader:
            try:
                sys.setprofile(interrupt)
                list(loader)
            except KeyboardInterrupt as error:
                kept.append(error)
            finally:
                sys.setprofile(None)
        assert not leftovers.settled(), place
        return next(calls) > place

    assert sum(1 for _ in itertools.takewhile(is_interrupted, itertools.count())) > 100
