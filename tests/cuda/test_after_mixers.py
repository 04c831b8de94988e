"""Steps after a mixer, on a batch that lies on a card."""

import pytest
from torch.testing import assert_close

import gpuaug
from gpuaug import transforms as T
from tests.loading import load
from tests.transforms.test_after_mixers import NORMALIZE, SCENES, TURN

pytestmark = pytest.mark.gpu


def test_the_recipe_stays_on_the_card(backend_name, no_hidden_waits, card):
    samples, last = SCENES, [NORMALIZE]
    if backend_name == "kornia":  # MixUp takes no maps, which the other backends try.
        samples = [
            {k: v for k, v in each.items() if k not in ("ids", "planes", "depth")}
            for each in SCENES
        ]
        last.insert(0, T.MixUp())
    steps = T.Compose([T.Mosaic(scale=(0.6, 1.4)), TURN, T.ColorJitter(0.3), *last])
    options = {"batch_transform": steps, "seed": 0}
    loader = gpuaug.DataLoader(samples, 3, backend=backend_name, **options)
    with loader, no_hidden_waits():
        (found,) = loader
    assert all(tensor.is_cuda for tensor in (found["image"], *found["masks"]))
    expected = load(samples, **options)
    assert_close(found.pop("image").cpu(), expected.pop("image"), atol=1e-3, rtol=0)
    assert_close(found, expected, check_device=False)
    assert card is None or backend_name == "cpu" or card.count("triton images") >= 4
