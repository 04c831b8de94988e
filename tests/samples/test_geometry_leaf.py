"""Predictions taken back to their sources' frames."""

import pickle

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
import torch.nn.functional as F

import gpuaug
from gpuaug import Boxes, Geometry, Image, Mask
from gpuaug import transforms as T
from tests.loading import blocks, load, waves

SIZES = [(90, 140), (131, 77), (64, 64)]
BOXES = torch.tensor([[3.5, 4, 40, 30.25], [20, 10, 64, 64]])
FLIP = T.RandomHorizontalFlip(1)


def samples():
    return [
        (Image(waves(*size)), Mask(blocks(*size, 24)), Boxes(BOXES), Geometry()) for size in SIZES
    ]


def assert_comes_back(geometry, masks, boxes, least=0.98):
    for size, mask in zip(SIZES, geometry.restore(masks), strict=True):
        assert (mask.shape, mask.dtype) == (size, torch.int64)
        assert (mask.numpy() == blocks(*size, 24)).mean() >= least
    for own in geometry.restore_boxes(boxes):
        torch.testing.assert_close(own, BOXES, atol=1e-3, rtol=0)


def test_masks_and_boxes_come_back(backend):
    steps = [
        T.Resize(120),
        T.Letterbox((160, 192)),
        T.RandomHorizontalFlip(),
        T.RandomVerticalFlip(),
    ]
    _, masks, boxes, geometry = load(samples(), T.Compose(steps), backend)
    assert_comes_back(geometry, masks, boxes)


@pytest.mark.parametrize(
    "step",
    [T.Pad((3, 0, 9, 4), padding_mode="reflect"), FLIP, T.RandomRotation((90, 90), expand=True)],
    ids=["pad", "flip", "turn"],
)
def test_whole_pixels_come_back_exactly_through_pad_collate(step):
    (images, masks, boxes, geometry), _ = load(
        samples(), step, collate_fn=gpuaug.pad_collate(9, 32)
    )
    assert_comes_back(geometry, masks, boxes, least=1)
    for size, image in zip(SIZES, geometry.restore(images * 255), strict=True):
        assert np.abs(image.permute(1, 2, 0).numpy() - waves(*size)).max() < 0.01


def test_scores_are_what_cutting_and_interpolating_gives():
    _, geometry = load([(Image(waves(100, 200)), Geometry())], T.Compose([T.Letterbox(64), FLIP]))
    scores = torch.randn(1, 5, 64, 64, generator=torch.Generator().manual_seed(0))
    expected = F.interpolate(scores[:, :, 16:48].flip(-1), (100, 200), mode="bilinear")[0]
    torch.testing.assert_close(geometry.restore(scores)[0], expected, atol=1e-4, rtol=0)
    assert geometry.restore(scores.bfloat16())[0].dtype == torch.bfloat16


def test_each_view_has_its_own_way_back():
    views = T.Views(T.Resize((192, 192)), T.Compose([T.Letterbox(256), FLIP]))
    _, masks, boxes, geometries = load(samples(), views)
    for view in zip(geometries, masks, boxes, strict=True):
        assert_comes_back(*view)


def test_steps_in_getitem_count_whether_or_not_they_were_given_the_leaf():
    resize = T.Resize((200, 150))
    for made in (
        [resize(*sample) for sample in samples()],
        [(*resize(*sample[:3]), Geometry()) for sample in samples()],
    ):
        _, masks, boxes, geometry = load(made, FLIP)
        assert_comes_back(geometry, masks, boxes)


@pytest.mark.parametrize("orient", [True, False])
def test_the_frame_of_a_turned_photo_is_that_of_its_targets(tmp_path, orient):
    paths = [tmp_path / f"{code}.png" for code in range(1, 9)]
    for code, path in enumerate(paths, 1):
        exif = PIL.Image.Exif()
        exif[0x0112] = code
        PIL.Image.fromarray(waves(20, 30)).save(path, exif=exif)
    made = [(Image(path, orient=orient), Geometry()) for path in paths]
    images, geometry = load(made, T.Compose([T.PadToSize(32), FLIP]), dtype=torch.uint8)
    for path, image in zip(paths, geometry.restore(images), strict=True):
        with PIL.Image.open(path) as photo:
            expected = np.asarray(PIL.ImageOps.exif_transpose(photo) if orient else photo)
        assert np.array_equal(image.permute(1, 2, 0), expected)


@pytest.mark.parametrize(
    "step", [T.RandomRotation((25, 25), expand=True), T.RandomPerspective(0.3, p=1)], ids=repr
)
def test_a_slant_that_keeps_everything_is_undone(step):
    _, masks, _, geometry = load(samples(), T.Compose([T.Resize((300, 300)), step]))
    for size, mask in zip(SIZES, geometry.restore(masks), strict=True):
        assert (mask.numpy() == blocks(*size, 24)).mean() >= 0.98


@pytest.mark.parametrize("format", ["xywh", "cxcywh"])
def test_boxes_keep_their_format_and_stay_in_the_source(format):
    given = torch.tensor([[20.0, 20, 10, 6]])
    sample = Image(waves(50, 100)), Boxes(given, format=format), Geometry()
    _, boxes, geometry = load([sample], T.Compose([T.Letterbox(64), FLIP]))
    torch.testing.assert_close(geometry.restore_boxes(boxes, format)[0], given)
    assert geometry.restore_boxes([[[0, 0, 64, 64]]])[0].tolist() == [[0, 0, 100, 50]]
    assert geometry.restore_boxes([torch.zeros(0)])[0].shape == (0, 4)


def test_what_was_cropped_away_is_an_error_or_the_fill():
    _, masks, boxes, geometry = load(samples()[:1], T.Compose([T.CenterCrop((88, 138)), T.Pad(5)]))
    with pytest.raises(ValueError, match=r"cannot be undone: a crop.*fill="):
        geometry.restore(masks)
    expected = np.pad(blocks(90, 140, 24)[1:-1, 1:-1], 1, constant_values=255)
    assert np.array_equal(geometry.restore(masks, fill=255)[0], expected)
    torch.testing.assert_close(geometry.restore_boxes(boxes)[0], BOXES)


def test_other_geometry_that_cannot_be_undone():
    _, masks, boxes, geometry = load(samples()[:1], T.ElasticTransform())
    for call in (lambda: geometry.restore(masks, 0), lambda: geometry.restore_boxes(boxes)):
        with pytest.raises(ValueError, match="cannot be undone: it went through an elastic"):
            call()
    with pytest.warns(gpuaug.GpuaugWarning, match="no translation"):
        mirrored = T.Compose([lambda image: image[:, ::-1].copy()])(Image(waves(8, 8)))
    images, geometry = load([(mirrored, Geometry())])
    with pytest.raises(ValueError, match=r"cannot be undone.*run on its pixels"):
        geometry.restore(images)
    own = type("Own", (pytest.importorskip("torchvision.transforms.v2").Identity,), {})()
    with pytest.raises(gpuaug.SampleError, match="Geometry"), pytest.warns(gpuaug.GpuaugWarning):
        load(samples(), own)
    with pytest.raises(gpuaug.SampleError, match="no image beside it"):
        load([(Image(waves(8, 8)), gpuaug.Group(Geometry()))])


def test_predictions_of_the_wrong_shape():
    _, masks, boxes, geometry = load(samples(), T.Resize((32, 48)))
    for wrong in (masks[:, ::2, ::2], masks[..., None], masks[:, None, None], masks[:, 0]):
        with pytest.raises(ValueError, match=r"has the shape.*has the size \(32, 48\)"):
            geometry.restore(wrong)
    with pytest.raises(ValueError, match=r"2 maps, in the shape \(2, 32, 48\).*3 sample"):
        geometry.restore(masks[:2])
    with pytest.raises(ValueError, match=r"have the shape \(2, 6\)"):
        geometry.restore_boxes([F.pad(own, (0, 2)) for own in boxes])
    with pytest.raises(TypeError, match="not dict"):
        geometry.restore({"out": masks})


def test_it_survives_workers_pickling_and_trainers():
    from accelerate.utils import send_to_device
    from lightning.fabric.utilities import move_data_to_device

    batch = load(samples(), T.Letterbox(256), num_workers=1)
    for move in (send_to_device, move_data_to_device, lambda x, _: pickle.loads(pickle.dumps(x))):
        _, masks, boxes, geometry = move(batch, "cpu")
        assert_comes_back(geometry, masks, boxes)


@pytest.mark.gpu
def test_predictions_stay_on_the_card():
    steps = T.Compose([T.Letterbox(200), FLIP, T.CenterCrop(190)])
    options = {"device": "cuda", "backend": "kornia", "pin_memory": True}
    ((_, masks, boxes, geometry),) = gpuaug.DataLoader(samples(), 3, transform=steps, **options)
    scores = torch.stack([masks, -masks], 1).float()
    for restore, given in (
        (lambda maps: geometry.restore(maps, fill=7), masks),
        (lambda maps: geometry.restore(maps, fill=7), scores),
        (geometry.restore_boxes, torch.stack(boxes).cuda()),
    ):
        for found, expected in zip(restore(given), restore(given.cpu()), strict=True):
            assert found.is_cuda
            torch.testing.assert_close(found.cpu(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("format", "box"),
    [
        ("cxcywhr", [50, 25, 30, 12, 20]),
        ("xywhr", [40, 30, 12, 9, -70]),
        ("xyxyxyxy", [40, 10, 56, 22, 50, 30, 34, 18]),
    ],
)
def test_rotated_boxes_come_back(format, box):
    sample = Image(waves(50, 100)), Boxes([box], format=format), Geometry()
    steps = T.Compose([T.Letterbox(64), FLIP, T.RandomRotation((15, 15))])
    _, boxes, geometry = load([sample], steps)
    (found,) = geometry.restore_boxes(boxes, format)
    torch.testing.assert_close(found, torch.tensor([box]).float(), atol=1e-3, rtol=0)
    assert geometry.restore_boxes([[]], format)[0].shape == (0, len(box))
    with pytest.raises(TypeError, match=r"not dict\. Take the maps or boxes out"):
        geometry.restore_boxes([{"boxes": found}], format)


@pytest.mark.gpu
def test_rotated_boxes_come_back_on_their_device():
    sample = gpuaug.Image(np.zeros((60, 100, 3), np.uint8)), gpuaug.Geometry()
    ((_, geometry),) = gpuaug.DataLoader([sample], transform=T.Resize((30, 50)), device="cpu")
    predicted = (
        torch.tensor([[[50.0, 30, 20, 12, 40]]]).cuda() / 2
    )  # Still queued, as a model's are.
    (restored,) = geometry.restore_boxes(predicted, "cxcywhr")
    assert restored.device == predicted.device
    torch.testing.assert_close(restored.cpu(), torch.tensor([[50.0, 30, 20, 12, 20]]))
