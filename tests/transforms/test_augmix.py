"""AugMix, against torchvision's."""

import numpy as np
import PIL.Image
import pytest
import torch
from torch.testing import assert_close
from torchvision.transforms import v2

import gpuaug
from gpuaug import transforms as T
from gpuaug.transforms.policies import STEPS, mix_chains
from tests.transforms.pictures import assert_same_distribution, load, picture

pytestmark = pytest.mark.filterwarnings("error::gpuaug.GpuaugWarning")

WEIGHTS = (0.3, 0.1, 0.25, 0.35)
# Each step is at a level from 0 to 9. Between them, the samples take all thirteen.
CHAINS = [
    [[("Rotate", 5), ("Posterize", 3)], [("Equalize", 0)], [("TranslateX", 7), ("Color", 9)]],
    [[("Solarize", 4)], [("ShearX", 8), ("TranslateY", 2), ("Sharpness", 6)], [("Contrast", 5)]],
    [[("AutoContrast", 0)], [("ShearY", 3)], [("Brightness", 2)]],
]


class FixedAugMix(T.AugMix):
    """With the given chains and weights, and every step in its positive direction."""

    def __init__(self, chains):
        super().__init__()
        self.chains = chains

    def random(self, rows):
        return np.full(len(rows), 0.9)

    def _extend(self, plan):
        plan.draws, chains = self, iter(self.chains)

        def record(images):
            for name, level in next(chains):
                steps = np.full(len(images), STEPS.index(name))
                self._step(images, steps, np.full(len(images), level / 9))

        mix_chains(plan, np.tile(WEIGHTS, (len(plan), 1)), record)


def mixed_by_torchvision(pixels, chains):
    policy, total = v2.AugMix(), WEIGHTS[0] * pixels
    for weight, chain in zip(WEIGHTS[1:], chains, strict=True):
        changed = pixels
        for name, level in chain:
            magnitudes = policy._AUGMENTATION_SPACE[name][0](10, *pixels.shape[1:])
            magnitude = 0.0 if magnitudes is None else float(magnitudes[level])
            changed = policy._apply_image_or_video_transform(
                changed, name, magnitude, policy.interpolation, policy._fill
            )
        total += weight * changed
    return total


def errors_in_levels(pixels, backend):
    cases = [chains for chains in CHAINS for _ in range(2)]
    steps = {id(chains): FixedAugMix(chains) for chains in CHAINS}
    images = [pixels, pixels.flip(2)] * len(CHAINS)  # So that each table has two unlike rows.
    leaves = [steps[id(c)](gpuaug.Image(x)) for x, c in zip(images, cases, strict=True)]
    expected = torch.stack(list(map(mixed_by_torchvision, images, cases)))
    return (load(leaves, None, backend) * 255 - expected).abs().mean((1, 2, 3))


def test_fixed_chains_match_on_a_photo(backend, shared_data):
    photo = PIL.Image.open(min((shared_data / "photos").glob("*/*"))).convert("RGB")
    pixels = v2.functional.pil_to_tensor(photo.resize((120, 90)))
    assert errors_in_levels(pixels, backend).max() < 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_drawn_chains_give_the_same_batch_on_the_device(device):
    samples = [picture(seed, size=(16, 24)) for seed in range(4)]
    steps = T.Compose([T.AugMix(6), T.Normalize([0.5], [0.5])])
    found = load(samples, steps, {"backend": "kornia", "device": device})
    # A step that tells levels apart may tip either way on a few pixels.
    assert (found - load(samples, steps)).abs().mean() < 0.5 / 255


@pytest.mark.parametrize("arguments", [(), (9, 2, 2, 0.4, False)])
def test_pictures_are_distributed_as_torchvisions(arguments):
    pixels, count = picture(size=(20, 24)) / 255, 400
    torch.manual_seed(0)
    policy = v2.AugMix(*arguments)
    theirs, ours = (
        torch.stack([policy(pixels) for _ in range(count)]),
        load([pixels] * count, policy),
    )
    for measure in (
        lambda batch: batch.mean((1, 2, 3)),
        lambda batch: batch.std((1, 2, 3)),
        lambda batch: (batch - pixels).abs().mean((1, 2, 3)),
        lambda batch: batch[..., :2].mean((1, 2, 3)),
    ):
        assert_same_distribution(measure(ours), measure(theirs))


def test_targets_stay_and_two_images_are_mixed_alike():
    ids, corners = picture(channels=1)[0] // 40, torch.tensor([[3.0, 4, 20, 30]])
    image = gpuaug.Image(picture())
    sample = image, image, gpuaug.Mask(ids), gpuaug.Boxes(corners)
    first, second, masks, boxes = load([sample] * 4, T.AugMix(10))
    assert torch.equal(first, second)
    assert not torch.equal(first[0], first[1])
    assert_close((masks, boxes), (ids.long().expand(4, -1, -1), [corners] * 4))


@pytest.mark.parametrize("bad", [{"severity": 11}, {"mixture_width": 0}, {"alpha": 0}])
def test_bad_arguments_are_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        T.AugMix(**bad)
