import io
from dataclasses import dataclass

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest
import torch
from torchvision import tv_tensors
from torchvision.ops import box_convert
from torchvision.transforms.v2 import functional as tvf

import gpuaug
from gpuaug import transforms as T
from gpuaug.diagnosis.drawing import colour_of
from gpuaug.diagnosis.entries import caption_of, samples_of
from gpuaug.samples.tags import latest_looks

HEIGHT, WIDTH, GAP = 128, 160, 6  # A size that is shown unscaled, and the sheet's margin.
PIXELS = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), dtype=np.uint8)
BLACK = np.zeros_like(PIXELS)
MEAN, STD = (0.2, 0.6, 0.4), (0.1, 0.3, 0.2)
NORMALIZE = T.Normalize(MEAN, STD)


@pytest.fixture(autouse=True)
def _no_earlier_batches():
    latest_looks.clear()


def batch_of(sample, count=2, **options):
    options = {"device": "cpu", "transform": NORMALIZE, **options}
    (batch,) = gpuaug.DataLoader([sample] * count, count, **options)
    return batch


def tile(picture, left=0):
    return np.array(picture, int)[GAP : GAP + HEIGHT, GAP + left : GAP + left + WIDTH]


def extent(shown, colour):
    rows, columns = np.nonzero((shown == colour).all(-1))
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def test_normalization_is_undone_on_every_backend(backend):
    assert (tile(gpuaug.show(batch_of(gpuaug.Image(PIXELS), **backend))) == PIXELS).all()


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.float16},
        {"dtype": torch.bfloat16, "memory_format": torch.channels_last},
        {"dtype": torch.uint8, "transform": None},
        {"transform": None},
        {"transform": T.ToDtype(torch.float32)},
        {"transform": T.Compose([T.ToDtype(torch.float32), T.Normalize([100], [60])])},
        {"collate_fn": list},
        {"collate_fn": lambda samples: tuple(zip(*samples, strict=True))},
        {"collate_fn": torch.utils.data.dataloader._utils.collate.default_collate},
        {"collate_fn": lambda samples: torch.stack([image for image, _ in samples])},
        {"collate_fn": gpuaug.pad_collate(-9, 50)},
        {"batch_transform": T.MixUp(num_classes=3)},
    ],
)
def test_every_form_of_batch_shows_the_source(options):
    picture = gpuaug.show(batch_of((gpuaug.Image(PIXELS), 1), **options))
    # bfloat16 keeps eight bits, which can round to the next level.
    assert np.abs(tile(picture) - PIXELS).max() <= (options.get("dtype") == torch.bfloat16)
    assert picture.width > 2 * WIDTH


@pytest.mark.parametrize(("channels", "shown"), [(1, [0, 0, 0]), (2, [0, 0, 0]), (7, [0, 1, 2])])
def test_grey_and_many_channels(channels, shown):
    pixels = np.tile(PIXELS, 3)[..., :channels]
    batch = batch_of(gpuaug.Image(pixels), transform=T.Normalize([0.3], [0.2]))
    assert (tile(gpuaug.show(batch)) == pixels[..., shown]).all()


def test_arithmetic_is_undone_only_where_all_samples_share_it():
    samples = [(gpuaug.Image(PIXELS) / 255 * gain - 0.3) / 0.2 for gain in (0.5, 1.5)]
    (batch,) = gpuaug.DataLoader(samples, 2, device="cpu")
    assert np.abs(tile(gpuaug.show(batch)) - PIXELS / 2).max() <= 0.5


def test_a_saved_batch_is_plain_and_shows_the_same():
    batch = batch_of((gpuaug.Image(PIXELS), gpuaug.Boxes([[9, 9, 30, 30]], format="xywh")))
    before, file = gpuaug.show(batch), io.BytesIO()
    torch.save(batch, file)
    latest_looks.clear()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert type(loaded[0]) is torch.Tensor
    assert gpuaug.show(loaded) == before


@pytest.mark.parametrize("fill", [255, -100, 19])
@pytest.mark.parametrize("collate_fn", [None, list, gpuaug.pad_collate()])
def test_classes_are_tinted_and_the_ignore_index_is_striped(fill, collate_fn):
    ids = np.ones((HEIGHT, WIDTH), np.int32)
    ids[:, 50:100], ids[:, 100:] = 2, fill
    batch = batch_of((gpuaug.Image(BLACK), gpuaug.Mask(ids, fill=fill)), collate_fn=collate_fn)
    shown = tile(gpuaug.show(batch))
    assert extent(shown, colour_of(2)) == (50, 0, 100, HEIGHT)
    assert shown[60, 20].any()
    assert (shown[60, 20] != shown[60, 70]).any()
    ignored = shown[:, 100:]
    assert np.ptp(ignored, axis=-1).max() == 0
    assert np.ptp(ignored) > 100


@pytest.mark.parametrize("collate_fn", [None, list, gpuaug.pad_collate(multiple=100)])
@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize(
    ("coords", "format", "relative"),
    [
        ([40, 32, 120, 96], "xyxy", False),
        ([40, 32, 80, 64], "xywh", False),
        ([0.5, 0.5, 0.5, 0.5], "cxcywh", True),
    ],
)
def test_boxes_are_read_in_their_own_format(coords, format, relative, stack, collate_fn):
    boxes = gpuaug.Boxes([coords], format=format, relative=relative, stack=stack)
    batch = batch_of((gpuaug.Image(BLACK), boxes), collate_fn=collate_fn)
    assert extent(tile(gpuaug.show(batch)), colour_of(1)) == (40, 32, 120, 96)


@dataclass
class Target:
    boxes: gpuaug.Boxes
    iscrowd: list
    labels: list
    masks: gpuaug.Masks
    keypoints: gpuaug.Keypoints


@pytest.mark.parametrize("count", [1, 2, 3])
def test_each_view_gets_its_own_boxes_labels_instances_and_points(count):
    instance = np.zeros((1, HEIGHT, WIDTH), np.uint8)
    instance[0, 50:70, 20:40] = 1
    points = gpuaug.Keypoints([[[30, 110, 2], [60, 110, 0]]])
    target = Target(gpuaug.Boxes([[10, 40, 60, 90]]), [0], [7], gpuaug.Masks(instance), points)
    views = T.Views(NORMALIZE, T.RandomHorizontalFlip(1))
    batch = batch_of((gpuaug.Image(BLACK), target), count, transform=views)

    picture = gpuaug.show(batch)

    plain, flipped = tile(picture), tile(picture, WIDTH + 2)
    assert extent(plain, colour_of(7)) == (10, 26, 60, 90)  # The label sits above its box.
    assert extent(flipped, colour_of(7)) == (100, 26, 150, 90)
    assert extent(flipped, colour_of(1)) == (120, 50, 140, 70)
    assert tuple(plain[110, 30]) == tuple(flipped[110, 130]) == colour_of(0)
    assert not plain[110, 60].any()
    assert gpuaug.show(batch, classes={7: "zebra"}) != picture


def test_annotations_stay_off_an_image_with_another_geometry():
    sample = gpuaug.Image(BLACK), gpuaug.Group(gpuaug.Image(BLACK)), gpuaug.Boxes([[5, 5, 50, 50]])
    picture = gpuaug.show(batch_of(sample))
    assert tile(picture).any()
    assert not tile(picture, WIDTH + 2).any()


def test_a_prediction_is_drawn_beside_its_target_in_the_same_colours():
    ids = (PIXELS[..., 0] > 200).astype(np.uint8)
    images, masks = batch_of((gpuaug.Image(BLACK), gpuaug.Mask(ids, fill=255)))
    picture = gpuaug.show((images, masks, masks.clone()))
    assert (tile(picture) == tile(picture, WIDTH + 2)).all()


def test_depth_has_its_own_panel_and_no_boxes_is_fine():
    depth = np.tile(np.linspace(5, 80, WIDTH, dtype=np.float32), (HEIGHT, 1))
    picture = gpuaug.show(batch_of((gpuaug.Image(PIXELS), gpuaug.Depth(depth), gpuaug.Boxes([]))))
    assert (tile(picture) == PIXELS).all()
    assert tile(picture, WIDTH + 2)[0, [0, -1], 0].tolist() == [0, 255]


UNIT = torch.from_numpy(PIXELS).permute(2, 0, 1)[None] / 255


@pytest.mark.parametrize(
    ("batch", "options"),
    [
        (tvf.normalize(UNIT, MEAN, STD), {"mean": MEAN, "std": STD}),
        (tvf.normalize(UNIT, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), {}),
        (UNIT * 2 - 1, {}),
        (UNIT * 255, {}),
        ({"pixel_values": UNIT.double().requires_grad_(), "name": ["a"]}, {}),
        (UNIT[0], {}),
        (PIXELS[None], {}),
        ([PIL.Image.fromarray(PIXELS)] * 2, {}),
    ],
)
def test_foreign_batches(batch, options):
    assert (tile(gpuaug.show(batch, **options)) == PIXELS).all()


def test_unknown_values_are_stretched_and_the_guess_is_said():
    odd = UNIT * 4000 - 1000
    odd[0, 0, 0, 0] = float("nan")
    picture = gpuaug.show(odd)
    # The stretch leaves out half a percent at each end, which is over one level.
    assert np.abs(tile(picture) - PIXELS)[1:].max() <= 2
    assert picture.height > gpuaug.show(UNIT).height


def test_torchvision_detection_batch():
    boxes = tv_tensors.BoundingBoxes([[40, 32, 80, 64]], format="XYWH", canvas_size=(HEIGHT, WIDTH))
    batch = (UNIT[0] * 0,) * 2, ({"boxes": boxes, "labels": torch.tensor([4])},) * 2
    assert extent(tile(gpuaug.show(batch)), colour_of(4)) == (40, 18, 120, 96)


def test_captions_and_limit():
    name = "<b>$x^{$\n\udcff猫.jpg"
    batch = batch_of((name, 0, gpuaug.Image(BLACK), 1), 3)
    assert caption_of(samples_of(batch)[2], ["cat", "dog"]) == f"{name}  0  dog"
    assert gpuaug.show(batch, limit=1).width == WIDTH + 2 * GAP
    assert gpuaug.show(batch)._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        ([torch.arange(4)], {}, "no image"),
        (UNIT[:0], {}, "no image"),
        (gpuaug.Image(PIXELS), {}, "gpuaug.preview"),
        (UNIT, {"mean": (0.5, 0.5)}, "1 or 3 values"),
        (UNIT, {"std": 0}, "std must not"),
        (UNIT, {"limit": 0}, "limit"),
    ],
)
def test_bad_arguments(batch, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gpuaug.show(batch, **options)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter([gpuaug.Image(BLACK), gpuaug.Image(PIXELS)])


def test_preview_shows_the_original_and_several_draws_of_any_source(tmp_path):
    PIL.Image.fromarray(PIXELS).save(path := tmp_path / "a.png")
    flip = T.Compose([T.RandomHorizontalFlip(), NORMALIZE])
    dataset = [gpuaug.Image(BLACK), gpuaug.Image(path)]
    loader = gpuaug.DataLoader(dataset, 2, shuffle=True, transform=flip, device="cpu")
    state, generator = loader.state_dict(), torch.get_rng_state()

    picture = gpuaug.preview(loader, index=1, draws=6)

    original, *draws = (tile(picture, at * (WIDTH + GAP)) for at in range(7))
    assert (original == PIXELS).all()
    sides = {((draw == PIXELS).all(), (draw == PIXELS[:, ::-1]).all()) for draw in draws}
    assert sides == {(True, False), (False, True)}
    assert loader.state_dict() == state
    assert torch.equal(torch.get_rng_state(), generator)
    for source in (dataset, Stream(), path, PIXELS, {"image": dataset[1]}, PIL.Image.open(path)):
        assert gpuaug.preview(source, transform=flip, index=1, draws=6) == picture


@pytest.fixture
def written(monkeypatch):
    """The texts that are drawn, each with the colour just left of it."""
    texts, draw = {}, PIL.ImageDraw.ImageDraw.text

    def spy(self, place, text, *rest):
        texts[text] = text and self.im.getpixel((max(0, int(place[0]) - 10), int(place[1]) + 4))
        draw(self, place, text, *rest)

    monkeypatch.setattr(PIL.ImageDraw.ImageDraw, "text", spy)
    return texts


@pytest.mark.parametrize(("fill", "ground"), [(0, (255, 255, 255)), (255, colour_of(0))])
def test_the_legend_names_the_ids_that_show_in_their_colours(written, fill, ground):
    ids = np.zeros((HEIGHT, WIDTH), np.uint8)
    ids[:, 40:], ids[:, 80:], ids[:, 120:] = 2, 7, 255
    batch = batch_of((gpuaug.Image(BLACK), gpuaug.Mask(ids, fill=fill)))
    gpuaug.show(batch, classes=["ground", "absent", "car"])
    assert written.keys() - {""} == {"ground", "car", "7", "ignored"}
    assert [written[name] for name in ("ground", "car", "7")] == [ground, *map(colour_of, (2, 7))]


def test_a_long_legend_wraps_and_ends(written):
    ids = np.arange(WIDTH, dtype=np.uint8)[None].repeat(HEIGHT, 0)
    picture = gpuaug.show(batch_of((gpuaug.Image(BLACK), gpuaug.Mask(ids)), 1))
    assert picture.width == WIDTH + 2 * GAP
    assert {"59", "and 100 more"} <= written.keys()
    assert written["59"] == colour_of(59)


def test_cityscapes_has_no_two_colours_alike():
    colours = np.array([colour_of(label) for label in range(21)])
    assert np.sort(np.abs(colours[:, None] - colours).max(2))[:, 1].min() > 50


@pytest.mark.parametrize("marked", ["leaf", "torchvision", "plain"])
@pytest.mark.parametrize("format", ["cxcywhr", "xywhr", "xyxyxyxy"])
def test_rotated_boxes_are_drawn_along_their_sides(written, format, marked):
    turned = torch.tensor([[80.0, 70, 90, 30, 30]])
    corners, boxes = (box_convert(turned, "cxcywhr", name) for name in ("xyxyxyxy", format))
    image, labels = torch.zeros(1, 3, HEIGHT, WIDTH), torch.tensor([1])
    if marked == "leaf":
        batch = batch_of(
            (gpuaug.Image(BLACK), {"boxes": gpuaug.Boxes(boxes, format=format), "labels": labels})
        )
    else:
        boxes = tv_tensors.BoundingBoxes(boxes, format=format.upper(), canvas_size=(HEIGHT, WIDTH))
        batch = image, {"boxes": [corners if marked == "plain" else boxes], "labels": [labels]}
    shown, points = tile(gpuaug.show(batch, classes=["cat", "dog"])), corners.view(4, 2)
    for x, y in ((points + points.roll(1, 0)) / 2).round().int().tolist():
        assert (shown[y - 1 : y + 1, x - 1 : x + 1] == colour_of(1)).all(-1).any()
    left, top = points.min(0).values.int().tolist()
    assert not shown[top : top + 20, left : left + 20].any()
    assert "dog" in written


def test_each_channel_of_a_mask_is_a_class_and_a_geometry_is_passed_over(written):
    planes = np.zeros((3, HEIGHT, WIDTH), np.uint8)
    planes[0, :50, :60] = planes[2, 70:, 90:] = 1
    sample = gpuaug.Image(BLACK), gpuaug.Mask(planes, channel_axis=0), gpuaug.Geometry()
    shown = tile(gpuaug.show(batch_of(sample), classes=["road", "absent", "car"]))
    assert extent(shown, colour_of(0)) == (0, 0, 60, 50)
    assert extent(shown, colour_of(2)) == (90, 70, WIDTH, HEIGHT)
    assert written.keys() - {""} == {"road", "car"}
