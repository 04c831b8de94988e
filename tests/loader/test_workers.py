"""What crosses from a worker, and what happens when one is lost."""

import dataclasses
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch

import gpuaug
from gpuaug import transforms as T
from tests.loader.helpers import AUGMENT, NOISE, Calls, Noise, run


@dataclasses.dataclass
class Record:
    image: object
    label: torch.Tensor


@pytest.mark.parametrize("context", ["fork", "forkserver", "spawn"])
def test_every_start_method_gives_the_batches_of_no_workers(context):
    def batches(**workers):
        leaves = {0: lambda image: gpuaug.Mask(np.asarray(image)[..., 0])}
        options = {"transform": AUGMENT, "leaves": leaves, "collate_fn": lambda samples: samples}
        return run(gpuaug.DataLoader(Noise(6), 2, seed=0, **options, **workers))

    assert batches(num_workers=1, multiprocessing_context=context) == batches()


def test_recorded_lambdas_and_the_users_classes_cross():
    def sample(index):
        brighten = T.Compose([AUGMENT, T.Lambda(lambda pixels: pixels * 0 + index)])
        return Record(brighten(gpuaug.Image(NOISE)), torch.arange(8)[index::4])

    options = {"num_workers": 1, "dtype": torch.uint8}
    (batch,) = gpuaug.DataLoader(Calls(sample, 3), 3, **options)
    assert type(batch) is Record
    assert batch.image[:, 0, 0, 0].tolist() == [0, 1, 2]
    assert batch.label.tolist() == [[0, 4], [1, 5], [2, 6]]


def test_large_arrays_cross_with_a_descriptor_for_each_batch_at_most(leftovers):
    pixels = torch.rand(40, 3, 64, 64)
    dataset = Calls(lambda index: (gpuaug.Image(pixels[index]), pixels[index, :, ::2]), 40)
    for number, (images, halves) in enumerate(gpuaug.DataLoader(dataset, 20, num_workers=1)):
        assert torch.equal(images.cpu(), pixels[20 * number :][:20])
        assert torch.equal(halves, images.cpu()[:, :, ::2])
        assert len(leftovers.now()) < 20


def test_what_cannot_be_sent_is_an_error_and_no_hang():
    dataset = Calls(lambda _: (gpuaug.Image(NOISE), (index for index in ())))
    with pytest.raises(TypeError, match=r"(?s)generator.*samples \[0\]"):
        list(gpuaug.DataLoader(dataset, num_workers=1))


def test_out_of_order_a_slow_batch_holds_up_no_other():
    released = multiprocessing.Event()

    def sample(index):
        assert index or released.wait(60)
        return gpuaug.Image(NOISE), index

    batches = iter(gpuaug.DataLoader(Calls(sample), num_workers=2, in_order=False))
    early = [int(next(batches)[1]) for _ in range(3)]
    released.set()
    assert 0 not in early
    assert sorted(early + [int(index) for _, index in batches]) == list(range(12))


@pytest.mark.parametrize(
    ("die", "said"),
    [
        (lambda: os._exit(3), "status 3 while fetching dataset.5.*num_workers=0"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL.*dataset.5.*lack of memory"),
    ],
)
@pytest.mark.parametrize("persistent", [False, True])
def test_a_lost_worker_is_an_error_with_its_sample(leftovers, die, said, persistent):
    dataset = Calls(lambda index: die() if index == 5 else index)
    loader = gpuaug.DataLoader(dataset, 2, num_workers=2, persistent_workers=persistent)
    with pytest.raises(RuntimeError, match=f"exited unexpectedly.*{said}"):
        list(loader)
    assert not leftovers.settled()
    dataset.function = int
    assert len(list(loader)) == 6


SMALL_SHARED_MEMORY = """
    import torch, gpuaug
    pixels = torch.zeros(128, 3, 224, 224)
    for samples in (list(pixels), list(map(gpuaug.Image, pixels))):
        try:
            list(gpuaug.DataLoader(samples, 128, num_workers=1))
        except RuntimeError as error:
            print(error)
"""


def test_exhausted_shared_memory_names_the_remedy():
    # The mount is seen by this command alone, in namespaces of its own.
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    confined = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if sys.platform != "linux" or subprocess.run([*confined, "true"], check=False).returncode:
        pytest.skip("needs user namespaces")
    command = [*confined, sys.executable, "-c", textwrap.dedent(SMALL_SHARED_MEMORY)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert ["shared memory" in line and "--shm-size" in line for line in lines] == [True, True]


def test_forking_beside_a_running_loader():
    running = iter(gpuaug.DataLoader(Noise(400), 8, transform=AUGMENT))
    dataset = Calls(lambda _: np.asarray(AUGMENT(gpuaug.Image(NOISE))), 2)
    for _ in range(5):
        next(running)
        assert len(list(gpuaug.DataLoader(dataset, num_workers=1, timeout=120))) == 2
