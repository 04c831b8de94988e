import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from torchvision.transforms import v2

import gpuaug
from gpuaug import transforms as T
from gpuaug.plan.ops import Warp
from gpuaug.transforms.policies import STEPS
from tests.transforms.pictures import (
    assert_same_distribution,
    drawn_ops,
    load,
    pass_counts,
    picture,
)

BILINEAR = v2.InterpolationMode.BILINEAR
POLICIES = ["RandAugment", "TrivialAugmentWide", "AutoAugment"]


class OneStep(T.Transform):
    """One of a policy's steps, whose direction is the only draw that it makes."""

    def __init__(self, policy, name, strength, negative):
        self.policy, self.name, self.strength, self.negative = policy, name, strength, negative

    def random(self, rows):
        return np.full(len(rows), 0.0 if self.negative else 0.9)

    def _extend(self, plan):
        plan.draws = self
        steps = np.full(len(plan), STEPS.index(self.name))
        self.policy._step(plan, steps, np.full(len(plan), self.strength))


@pytest.mark.parametrize("kind", POLICIES)
def test_every_step_matches_torchvision_at_fixed_strengths(backend, kind):
    ours, theirs = getattr(T, kind)(), getattr(v2, kind)()
    bins, pixels = (10 if kind == "AutoAugment" else 31), picture() / 255
    cases, samples, expected = [], [], []
    for name, (magnitudes_of, signed) in theirs._AUGMENTATION_SPACE.items():
        magnitudes = magnitudes_of(bins, *pixels.shape[1:])
        for level, negative in ((2, False), (7, True), (bins - 1, False)):
            magnitude = 0.0 if magnitudes is None else float(magnitudes[level])
            magnitude *= -1 if negative and signed else 1
            cases.append((name, level))
            samples.append(OneStep(ours, name, level / (bins - 1), negative)(gpuaug.Image(pixels)))
            apply = theirs._apply_image_or_video_transform
            expected.append(apply(pixels, name, magnitude, BILINEAR, {"others": None}))
    for case, result, wanted in zip(cases, load(samples, None, backend), expected, strict=True):
        if case[0].startswith("Shear"):
            # gpuaug spreads a slanted edge over a whole pixel, so the picture's rim is left out.
            outside = F.pad(wanted[:1] < 0.03, (1, 1, 1, 1), value=True).float()
            rim = F.max_pool2d(outside, 5, 1, 1) * F.max_pool2d(1 - outside, 5, 1, 1)
            assert rim.mean() < 0.3
            result, wanted = result * (1 - rim), wanted * (1 - rim)
        # Sampling positions are float32 on both sides.
        assert_close(
            result, wanted, atol=1e-4, rtol=0, msg=lambda text, case=case: f"{case}: {text}"
        )


@pytest.mark.parametrize("level", range(31))
def test_solarize_and_posterize_match_on_every_level_of_uint8(level):
    ramp = torch.arange(256, dtype=torch.uint8).view(1, 16, 16)
    theirs = v2.TrivialAugmentWide()
    for name in ("Solarize", "Posterize"):
        magnitude = float(theirs._AUGMENTATION_SPACE[name][0](31, 16, 16)[level])
        wanted = theirs._apply_image_or_video_transform(
            ramp, name, magnitude, BILINEAR, theirs._fill
        )
        step = OneStep(T.TrivialAugmentWide(), name, level / 30, False)
        wrong = ramp[0][torch.from_numpy(np.asarray(step(gpuaug.Image(ramp)))) != wanted[0]]
        # torchvision's float32 threshold falls on either side of a level that it should equal.
        assert wrong.tolist() in ([], [255 - 8.5 * level] if name == "Solarize" else [])


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [("RandAugment", (3, 20)), ("TrivialAugmentWide", ())]
    + [("AutoAugment", (policy,)) for policy in v2.AutoAugmentPolicy],
)
def test_pictures_are_distributed_as_torchvisions(kind, arguments):
    pixels, count = picture(size=(20, 24)) / 255, 500
    torch.manual_seed(0)
    policy = getattr(v2, kind)(*arguments, interpolation=BILINEAR)
    theirs = torch.stack([policy(pixels) for _ in range(count)])
    ours = load([pixels] * count, getattr(T, kind)(*arguments))
    for measure in (
        lambda batch: batch.mean((1, 2, 3)),
        lambda batch: batch.std((1, 2, 3)),
        lambda batch: (batch - pixels).abs().mean((1, 2, 3)),
        lambda batch: batch[..., :4].mean((1, 2, 3)),
    ):
        # Rounded, since many draws give one picture and float error would order those ties.
        assert_same_distribution(*(measure(batch).round(decimals=3) for batch in (ours, theirs)))


def test_geometry_moves_masks_and_boxes_with_the_image(backend):
    image = torch.zeros(1, 64, 80, dtype=torch.uint8)
    image[:, 20:40, 30:55] = 255
    sample = gpuaug.Image(image), gpuaug.Mask(image > 0), gpuaug.Boxes([[30, 20, 55, 40]])
    names = ["ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"]
    samples = [OneStep(T.RandAugment(), name, 0.5, False)(sample) for name in names]
    for image, mask, (box,) in zip(*load(samples, None, backend), strict=True):
        assert ((image[0] > 0.5) != mask).sum() <= 8  # Pixels that an edge cuts in half.
        ys, xs = torch.nonzero(mask.cpu()).T
        drawn = torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]).float()
        assert_close(box, drawn, atol=1.3, rtol=0)
        assert not torch.equal(box, torch.tensor([30.0, 20, 55, 40]))


def test_geometry_fuses_with_the_crop_before_it():
    steps = T.Compose([T.RandomResizedCrop(32), T.RandAugment()])
    ops = drawn_ops(steps, 100)
    warps = np.bincount(np.concatenate([rows for rows, op in ops if type(op) is Warp]))
    geometric = warps == 4  # The crop, its resize, and both of the policy's steps.
    assert geometric.any()
    assert (pass_counts(ops, 100)[geometric] == 1).all()


@pytest.mark.parametrize(
    "make",
    [
        lambda: T.RandAugment(-1),
        lambda: T.RandAugment(magnitude=31),
        lambda: T.TrivialAugmentWide(1),
        lambda: T.AutoAugment("mnist"),
    ],
)
def test_bad_arguments_are_refused_at_construction(make):
    with pytest.raises(ValueError, match=r"must be|not a valid"):
        make()
