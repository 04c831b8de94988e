import numpy as np
import pytest
import torch
from torch.testing import assert_close

import gpuaug
from gpuaug import transforms as T
from tests.transforms.pictures import load, picture


def test_the_function_gets_the_type_and_units_of_its_step(backend):
    seen = []

    def halve(image):
        seen.append((image.dtype, image.shape, image.device.type))
        return image // 2 if image.dtype == torch.uint8 else image.div_(2)

    steps = T.Compose([T.Lambda(halve), T.Normalize([0.5], [0.1]), T.Lambda(halve)])
    result = load([picture()], steps, backend)
    assert_close(result[0], ((picture() // 2) / 255 - 0.5) / 0.2, atol=1e-5, rtol=0)
    assert seen == [
        (dtype, (3, 40, 52), backend["device"]) for dtype in (torch.uint8, torch.float32)
    ]


def test_changing_its_argument_leaves_the_source_alone(backend):
    pixels = picture() / 255
    assert not load([pixels], T.Lambda(torch.Tensor.zero_), backend).any()
    assert torch.equal(pixels, picture() / 255)


def test_its_draws_follow_the_seed_and_differ_by_sample(backend):
    step = T.Lambda(lambda image: image + gpuaug.rng().random())
    samples = [torch.zeros(1, 4, 4)] * 3
    result = load(samples, step, backend)
    assert torch.equal(result, load(samples, step))
    assert len(result.unique()) == 3
    assert not torch.equal(result, load(samples, step, seed=1))


class Recorded(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return T.Lambda(lambda image: image + index)(gpuaug.Image(np.zeros((4, 4), np.float32)))


def test_a_closure_travels_from_a_worker():
    (batch,) = gpuaug.DataLoader(Recorded(), 2, num_workers=1, device="cpu")
    assert batch[:, 0, 0, 0].tolist() == [0, 1]


def fail_on_grey(image):
    if image.shape[0] == 1:  # Reading its values would wait for a card.
        raise ZeroDivisionError("no colour")
    return image


def test_an_error_names_the_sample_and_the_function(backend):
    samples = [picture(), picture(), picture()[:1], picture()]
    with pytest.raises(gpuaug.SampleError, match=r"fail_on_grey.*no colour") as caught:
        load(samples, T.Lambda(fail_on_grey), backend)
    assert caught.value.index == 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda image: image[:1], r"shape \(3, 40, 52\)"),
        (lambda image: None, "NoneType"),
        (lambda image: image / 255, "put ToDtype"),
    ],
)
def test_a_wrong_result_is_refused(backend, function, message):
    with pytest.raises(gpuaug.SampleError, match=message):
        load([picture()], T.Lambda(function), backend)
