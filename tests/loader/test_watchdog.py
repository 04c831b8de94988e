"""Each stall lasts until the test ends it, so a busy machine changes nothing."""

import contextlib
import multiprocessing
import os
import re
import threading
import time
import warnings

import numba
import pytest

import gpuaug
from tests.loader.helpers import NOISE, Calls, Files, grey_files, run

pytestmark = pytest.mark.usefixtures("_first_use")


def stuck_at_three(released):
    def wait_for_the_drive(index):
        if index == 3:
            released.wait(120)
        return index

    return Calls(wait_for_the_drive)


@contextlib.contextmanager
def released_by_warning(released, pattern):
    """Ends the stall when a warning matches, and yields the list of those that did."""
    matched = []

    def show(message, *_):
        if re.search(pattern, str(message), re.DOTALL):
            matched.append(message)
            released.set()

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = show
        yield matched


@pytest.mark.parametrize(("workers", "place"), [(0, "this process"), (1, "worker 0")])
def test_a_warning_names_the_sample_and_the_stuck_code(workers, place):
    released = multiprocessing.Event()
    loader = gpuaug.DataLoader(stuck_at_three(released), 2, num_workers=workers, stall_warning=0.1)
    pattern = rf"dataset stage.*{place}.*dataset\[3\].*wait_for_the_drive"
    with released_by_warning(released, pattern) as matched:
        assert len(run(loader)) == 6
    assert [type(message) for message in matched] == [gpuaug.GpuaugWarning]


def test_a_stuck_batch_transform_is_reported_too():
    released = threading.Event()

    def mix_forever(batch):
        return released.wait(120)

    loader = gpuaug.DataLoader(
        [gpuaug.Image(NOISE)], batch_transform=mix_forever, stall_warning=0.1
    )
    with released_by_warning(released, "batch_transform.*mix_forever"):
        assert list(loader) == [True]


def test_a_long_training_step_is_no_stall():
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in gpuaug.DataLoader([1], stall_warning=0.5, timeout=0.5):
            time.sleep(1.2)
    assert not said


def test_timeout_works_with_no_workers(leftovers):
    released = threading.Event()
    batches = iter(gpuaug.DataLoader(stuck_at_three(released), 2, timeout=1))
    assert next(batches).tolist() == [0, 1]
    with pytest.raises(gpuaug.StallError, match=r"(?s)dataset\[3\].*wait_for_the_drive"):
        next(batches)
    released.set()
    assert not leftovers.settled()


def test_timeout_finds_and_ends_a_worker_that_holds_the_gil(leftovers):
    def backtrack(index):
        return bool(re.match("(a+)+$", "a" * 80 * (index == 3) + "b"))

    loader = gpuaug.DataLoader(Calls(backtrack), 4, num_workers=2, timeout=3)
    with pytest.raises(gpuaug.StallError, match=r"(?s)worker 0.*dataset\[3\].*backtrack"):
        list(loader)
    assert not leftovers.settled()


def test_a_read_that_never_returns_names_its_file(tmp_path, monkeypatch, leftovers):
    paths, released = grey_files(tmp_path, 3), threading.Event()
    list(gpuaug.DataLoader(Files(paths)))
    read = gpuaug.storage.store.read_or_open

    def hang(path, *how):
        assert path != paths[2] or released.wait(120)
        return read(path, *how)

    monkeypatch.setattr("gpuaug.storage.store.read_or_open", hang)
    with pytest.raises(gpuaug.StallError, match=r"storage stage.*dataset\[2\]") as caught:
        list(gpuaug.DataLoader(Files(paths), timeout=1))
    assert os.path.basename(paths[2]) in str(caught.value)
    released.set()
    assert not leftovers.settled()


@pytest.mark.parametrize("workers", [0, 1])
def test_timeout_does_not_count_compiling_that_is_over(workers):
    """A worker's batches go on arriving meanwhile, and each wakes the waiting thread."""

    @numba.extending.intrinsic
    def slow_to_compile(typing_context):
        def emit(context, builder, signature, arguments):
            time.sleep(2.2)
            return context.get_constant(numba.int64, 1)

        return numba.int64(), emit

    def compile_first(pixels):
        began = time.monotonic()
        numba.cfunc("int64()")(lambda: slow_to_compile())
        time.sleep(max(0, began + 3.3 - time.monotonic()))
        return pixels

    def sample(index):
        time.sleep(0.05)
        return gpuaug.Image(NOISE * (index == 0))

    loader = gpuaug.DataLoader(
        Calls(sample, 70),
        num_workers=workers,
        prefetch_factor=70 if workers else None,
        transform=gpuaug.transforms.Lambda(lambda p: compile_first(p) if p.any() else p),
        timeout=3,
    )
    assert next(iter(loader)).any()


def test_a_stuck_transform_names_its_file(tmp_path):
    released = threading.Event()

    def ponder(pixels):
        released.wait(120)
        return pixels

    transform = gpuaug.transforms.Lambda(ponder)
    loader = gpuaug.DataLoader(Files(grey_files(tmp_path, 1)), transform=transform, timeout=1)
    with pytest.raises(gpuaug.StallError, match=r"(?s)augment stage.*\[0\].*0\.png.*ponder"):
        list(loader)
    released.set()
