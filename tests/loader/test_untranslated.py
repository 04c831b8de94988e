"""Steps with no translation run in the workers, and give what they give without any."""

import multiprocessing
import os
import random
import signal
import threading
import time

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import gpuaug
from gpuaug import transforms as T
from tests.loader.helpers import NOISE, Calls, Files, grey_files, run

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*has no translation"),
    pytest.mark.usefixtures("_first_use"),
]
BLANK = torch.zeros(1, 2, 2)


def make(dataset, batch_size=4, **options):
    return gpuaug.DataLoader(dataset, batch_size, seed=0, device="cpu", **options)


def draws(image):
    dropped = torch.nn.functional.dropout(torch.ones(64)).sum()
    return image + random.random() + np.random.rand() + torch.rand(()) + dropped


def process_id(image):
    return image * 0 + os.getpid()


class Held:
    """Calls its transform inside `__getitem__`."""

    def __init__(self, *steps):
        self.transform = T.Compose(steps)

    def __call__(self, index):
        return self.transform(gpuaug.Image(BLANK))


class Unpicklable:
    def __init__(self, step):
        self.step, self.lock = step, threading.Lock()

    def __call__(self, image):
        return self.step(image)


PLACES = {
    "transform": lambda step: ([gpuaug.Image(BLANK)] * 12, step),
    "held": lambda step: (Calls(Held(step)), None),
    "built anew": lambda step: (Calls(lambda index: Held(lambda x: step(x))(index)), None),
    "unpicklable": lambda step: ([gpuaug.Image(BLANK)] * 12, Unpicklable(step)),
    "held, unpicklable": lambda step: (Calls(Held(Unpicklable(step))), None),
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_workers_run_the_step_with_the_draws_that_it_has_without_them(place, leftovers):
    def values(workers):
        dataset, transform = place(lambda x: torch.cat([draws(x), process_id(x)]))
        batches = torch.cat(list(make(dataset, transform=transform, num_workers=workers)))
        return batches[:, 0, 0, 0].tolist(), set(batches[:, 1, 0, 0].tolist())

    (alone, here), (helped, there) = values(0), values(2)
    assert alone == helped
    assert len(set(alone)) == 12
    assert here == {os.getpid()}
    assert len(there - here) == 2
    assert not leftovers.settled()


def test_spawned_workers_get_lambdas_and_leave_what_cannot_be_pickled():
    def values(**options):
        dataset = Calls(Held(lambda x: draws(x)))
        steps = [lambda x: torch.cat([draws(x), process_id(x)]), Unpicklable(torch.neg)]
        return -torch.cat(list(make(dataset, transform=T.Compose(steps), **options)))[:, :, 0, 0]

    with pytest.warns(gpuaug.GpuaugWarning, match="Unpicklable cannot be pickled"):
        spawned = values(num_workers=1, multiprocessing_context="spawn")
    assert torch.equal(spawned[:, 0], values()[:, 0])
    assert os.getpid() not in spawned[:, 1]


def test_persistent_workers_take_a_new_transform():
    with make([gpuaug.Image(BLANK)], num_workers=1, persistent_workers=True) as loader:
        for value in (1, 2):
            loader.transform = lambda image, value=value: image + value
            assert next(iter(loader)).unique() == value


class Mirror(v2.Transform):
    def transform(self, inpt, params):
        return v2.functional.horizontal_flip(inpt)


def test_targets_go_to_the_worker_and_back():
    boxes = gpuaug.Boxes([[1, 2, 5, 6]], format="xywh")
    sample = gpuaug.Image(NOISE), gpuaug.Mask(NOISE[..., 0]), boxes, gpuaug.Keypoints([[3, 4]])
    ((images, masks, boxes, points),) = make([sample], transform=Mirror(), num_workers=1)
    assert np.array_equal((images[0] * 255).round().permute(1, 2, 0), NOISE[:, ::-1])
    assert np.array_equal(masks[0], NOISE[:, ::-1, 0])
    assert (boxes[0].tolist(), points[0].tolist()) == ([[26, 2, 5, 6]], [[28, 4]])


def test_the_step_runs_while_the_loop_is_away():
    calls = multiprocessing.Semaphore(0)
    loader = make(
        [gpuaug.Image(BLANK)] * 12, transform=lambda x: calls.release() or x, num_workers=1
    )
    batches = iter(loader)
    next(batches)
    assert all(calls.acquire(timeout=60) for _ in range(8))


def test_the_cache_serves_the_steps_before_it(tmp_path):
    dataset = Files(grey_files(tmp_path, 6))
    with make(dataset, transform=lambda x: x.rotate(90), num_workers=1, cache="ram") as loader:
        assert run(loader) == run(loader) == run(make(dataset))
        assert (loader.stats().files_read, loader.stats().cache_hits) == (6, 6)


def reseeds(image):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    return draws(image)


@pytest.mark.parametrize("options", [{}, {"timeout": 120}, {"num_workers": 1}])
def test_the_datasets_own_draws_are_those_under_torchs_loader(options):
    def drawn(_):
        time.sleep(0.002)
        return float(draws(0))

    def lingers(image):
        time.sleep(0.002)
        return reseeds(image)

    reseeds(0)
    workers = options.get("num_workers", 0)
    expected = list(torch.utils.data.DataLoader(Calls(drawn, 24), 2, num_workers=workers))
    reseeds(0)
    dataset = Calls(lambda index: (gpuaug.Image(BLANK), drawn(index)), 24)
    found = [values for _, values in gpuaug.DataLoader(dataset, 2, transform=lingers, **options)]
    assert run(found) == run(expected)


def at_the_third(tmp_path, act, **options):
    def step(image):
        if image.getpixel((0, 0))[0] == 20:
            act()
        return image

    return make(Files(grey_files(tmp_path, 6)), 6, transform=step, num_workers=2, **options)


def test_an_error_names_the_sample_and_only_it_is_skipped(tmp_path):
    with pytest.raises(gpuaug.SampleError, match=r"\[2\].*2\.png.*step raised KeyError") as caught:
        list(at_the_third(tmp_path, {}.popitem))
    assert "in step" in caught.value.__cause__.__notes__[0]
    with pytest.warns(gpuaug.GpuaugWarning, match="Skipped"):
        ((_, indices),) = at_the_third(tmp_path, {}.popitem, on_error="skip")
    assert indices.tolist() == [0, 1, 3, 4, 5]
    with pytest.raises(gpuaug.SampleError, match="out of memory"):
        list(at_the_third(tmp_path, lambda: bytearray(2**60), on_error="skip"))


def test_a_worker_that_dies_in_the_step_is_reported(tmp_path, leftovers):
    loader = at_the_third(tmp_path, lambda: os.kill(os.getpid(), signal.SIGKILL), on_error="skip")
    with pytest.raises(RuntimeError, match=r"SIGKILL while running step on .*2\.png"):
        list(loader)
    assert not leftovers.settled()


def test_a_stuck_step_is_named_and_ended(tmp_path, leftovers):
    def ponder():
        time.sleep(120)

    with pytest.raises(gpuaug.StallError, match=r"(?s)worker \d.*step on .*2\.png.*ponder"):
        list(at_the_third(tmp_path, ponder, timeout=3))
    assert not leftovers.settled()


def test_a_pass_left_early_leaves_persistent_workers_fit_for_the_next(leftovers):
    def second_pass(**options):
        with make([gpuaug.Image(BLANK)] * 32, transform=draws, **options) as loader:
            next(iter(loader))
            return run(loader)

    assert second_pass(num_workers=2, persistent_workers=True) == second_pass()
    assert not leftovers.settled()
