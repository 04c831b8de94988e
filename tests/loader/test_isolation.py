"""Running ahead of the training loop changes nothing that the loop can see."""

import random
import time

import numpy as np
import pytest
import torch

import gpuaug
from tests.loader.helpers import NOISE, Calls, Stream, run

pytestmark = pytest.mark.filterwarnings("ignore:.*has no translation")


@pytest.mark.parametrize("kind", [Calls, Stream])
@pytest.mark.parametrize("options", [{}, {"timeout": 120}, {"num_workers": 1}])
def test_entries_that_the_dataset_writes_to_again_keep_their_values(kind, options):
    array, tensor, nested = np.zeros(1, int), torch.zeros(1, dtype=int), {"ids": [0]}

    def sample(index):
        array[0] = tensor[0] = nested["ids"][0] = index
        return {"image": gpuaug.Image(NOISE), "rest": (array, tensor, nested), "view": array[:]}

    seen = []
    for batch in gpuaug.DataLoader(kind(sample, 6), **options):
        first, second, third = batch["rest"]
        seen.append([one.item() for one in (first, second, third["ids"][0], batch["view"])])
    assert seen == [[index] * 4 for index in range(6)]


@pytest.mark.parametrize("hook", ["batch_transform", "collate_fn"])
@pytest.mark.parametrize("sample", [0, gpuaug.Image(NOISE)], ids=["plain", "leaf"])
def test_stop_iteration_in_the_users_code_is_an_error(hook, sample):
    two = iter("ab")
    with pytest.raises(RuntimeError, match=f"{hook}.*raised StopIteration") as caught:
        list(gpuaug.DataLoader([sample] * 5, **{hook: lambda batch: next(two)}))
    assert isinstance(caught.value.__cause__, StopIteration)


def global_draws():
    return random.random(), np.random.rand()


def lingers(image):
    time.sleep(0.003)
    return image


def lingers_and_draws(image):
    return lingers(image) * 0 + sum(global_draws())


@pytest.mark.parametrize("step", [lingers, lingers_and_draws])
def test_an_untranslated_step_and_the_users_code_each_keep_their_draws(step):
    def make(sample):
        dataset = Calls(lambda _: (gpuaug.Image(torch.zeros(1, 2, 2)), sample()), 24)
        return gpuaug.DataLoader(dataset, 2, transform=step, seed=0)

    random.seed(1)
    np.random.seed(1)
    drawn, images = [], []
    for batch, _ in make(lambda: drawn.append(global_draws()) or 0):
        time.sleep(0.002)
        drawn.append(global_draws())
        images.append(batch)
    python, numpy = random.Random(1), np.random.RandomState(1)
    assert drawn == [(python.random(), numpy.rand()) for _ in range(36)]
    assert run(images) == run(batch for batch, _ in make(int))


@pytest.mark.timeout(25)  # A fork gives up on a busy thread after 30 s.
def test_a_step_that_waits_for_the_loop_holds_up_neither_a_fork_nor_a_close(leftovers):
    samples = [gpuaug.Image(NOISE)] * 12
    with gpuaug.DataLoader(samples, transform=lingers) as loader:
        batches = iter(loader)
        next(batches)
        assert len(list(gpuaug.DataLoader(samples, 4, num_workers=1, transform=lingers))) == 3
    assert not leftovers.settled()
