"""Small inputs that break other loaders, through the loader on every backend."""

import io
import os
from types import MappingProxyType

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
from torch.testing import assert_close

import gpuaug
from gpuaug import transforms as T
from tests.loading import blocks, levels, load, noise, waves


def saved(path, image, **options):
    (image if isinstance(image, PIL.Image.Image) else PIL.Image.fromarray(image)).save(
        path, **options
    )
    return path


def test_nearest_resize_does_not_shift_a_mask(backend):
    masks = load([gpuaug.Mask(np.arange(9)[None])], T.Resize((1, 3)), backend)
    assert masks.tolist() == [[[1, 4, 7]]]


def test_quarter_turn_is_rot90_with_no_fill(backend):
    pixels = torch.arange(1, 17, dtype=torch.uint8).reshape(1, 4, 4)
    batch = load([gpuaug.Image(pixels)], T.RandomRotation((90, 90)), backend, dtype=torch.uint8)
    assert torch.equal(batch[0], pixels.rot90(1, (1, 2)))


def test_image_and_mask_stay_together(backend):
    square = np.zeros((64, 64), np.uint8)
    square[10:30, 28:48] = 255
    sample = gpuaug.Image(square), gpuaug.Mask(square, threshold=0)
    images, masks = load([sample] * 8, T.RandomRotation(180), backend)
    # The nearest pixel has at least a quarter of a bilinear sample's weight.
    assert images[:, 0][masks == 1].min() >= 0.25 - 1 / 255
    assert images[:, 0][masks == 0].max() <= 0.75 + 1 / 255


def test_rotation_invents_no_label(backend):
    mask = gpuaug.Mask((blocks(30, 30, 4) % 2 * 3).astype(np.uint8), fill=255)
    assert load([mask], T.RandomRotation((17, 17)), backend).unique().tolist() == [0, 3, 255]


def test_padding_is_not_a_class(backend):
    masks = load([gpuaug.Mask(np.ones((4, 4), np.uint8), fill=255)], T.Pad(2), backend)
    assert ((masks == 1).sum(), (masks == 255).sum()) == (16, 48)


def test_palette_gives_a_mask_indices_and_an_image_colours(backend, tmp_path):
    picture = PIL.Image.fromarray(np.uint8([[0, 1, 255]]))
    picture.putpalette([9, 8, 7, 200, 0, 0, *[0] * 759, 1, 2, 3])
    path = saved(tmp_path / "a.png", picture)
    for source in (path, PIL.Image.open(path)):
        sample = gpuaug.Image(source), gpuaug.Mask(source)
        images, masks = load([sample], None, backend, dtype=torch.uint8)
        assert masks.tolist() == [[[0, 1, 255]]]
        assert images[0, :, 0].T.tolist() == [[9, 8, 7], [200, 0, 0], [1, 2, 3]]


def test_colour_mask_needs_a_remap(backend, tmp_path):
    path = saved(tmp_path / "colours.png", np.uint8([[[255, 0, 0], [0, 255, 0]]]))
    remap = {(255, 0, 0): 4, (0, 255, 0): 700}
    assert load([gpuaug.Mask(path, remap=remap)], None, backend).tolist() == [[[4, 700]]]
    with pytest.raises(gpuaug.SampleError, match=r"colours\.png.*remap"):
        load([gpuaug.Mask(path)], None, backend)


def test_shrinking_is_antialiased(backend):
    stripes = np.tile(np.uint8([0, 255]), (18, 15))
    inner = levels(stripes, T.Resize((6, 10)), backend)[0, :, 1:-1]
    assert_close(inner, torch.tensor([113.33, 141.67]).repeat(6, 4), atol=1, rtol=0)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(backend, tmp_path, orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    path = saved(tmp_path / "a.jpg", waves(20, 40), exif=exif, subsampling=0)
    stored = PIL.Image.open(path)
    upright = np.array(PIL.ImageOps.exif_transpose(stored))
    for orient, expected in ((True, upright), (False, np.array(stored))):
        sample = gpuaug.Image(path, orient=orient), gpuaug.Mask(expected[..., 0])
        images, masks = load([sample], T.CenterCrop((11, 14)), backend)
        top, left = round((expected.shape[0] - 11) / 2), round((expected.shape[1] - 14) / 2)
        expected = torch.from_numpy(expected[top : top + 11, left : left + 14]).permute(2, 0, 1)
        # JPEG decoders may round their transforms differently.
        assert_close(images[0] * 255, expected.float(), atol=3, rtol=0)
        assert torch.equal(masks[0], expected[0].long())


def test_cmyk(backend, tmp_path):
    path = saved(tmp_path / "a.jpg", PIL.Image.new("RGB", (8, 8), "red").convert("CMYK"))
    assert_close(levels(path, None, backend)[:, 4, 4], torch.tensor([255.0, 0, 0]), atol=2, rtol=0)


def test_mixed_modes_in_a_batch(backend, tmp_path):
    files = [
        saved(tmp_path / "grey.png", PIL.Image.new("L", (4, 4), 128)),
        saved(tmp_path / "grey.jpg", PIL.Image.new("L", (4, 4), 128)),
        saved(tmp_path / "alpha.png", PIL.Image.new("RGBA", (4, 4), (10, 20, 30, 255))),
    ]
    batch = load([gpuaug.Image(path) for path in files], None, backend, dtype=torch.uint8)
    assert batch[:, :, 0, 0].tolist() == [[128] * 3, [128] * 3, [10, 20, 30]]


def test_sixteen_bits(backend, tmp_path):
    path = saved(tmp_path / "a.png", np.full((4, 4), 40000, np.uint16))
    images, masks, depths = load(
        [(gpuaug.Image(path), gpuaug.Mask(path), gpuaug.Depth(path))], None, backend
    )
    assert_close(images, torch.full((1, 3, 4, 4), 0.61036), atol=1e-5, rtol=0)
    assert masks.unique().tolist() == depths.unique().tolist() == [40000]


def test_every_kind_of_source_gives_the_same_pixels(backend, tmp_path):
    pixels = noise(6, 9)
    array = pixels.permute(1, 2, 0).numpy()
    path = saved(tmp_path / "a.JPEG", array, format="PNG")
    data = path.read_bytes()
    sources = [path, str(path), path.as_uri(), data, bytearray(data), array, pixels]
    sources += [{"bytes": data, "path": "x"}, {"bytes": None, "path": str(path)}]
    sources += [PIL.Image.open(io.BytesIO(data)), np.array(array[::-1, ::-1])[::-1, ::-1]]
    batch = load([gpuaug.Image(source) for source in sources], None, backend, dtype=torch.uint8)
    assert torch.equal(batch, pixels.expand(len(sources), -1, -1, -1))


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("damage", ["missing", "empty", "halved", "text"])
def test_a_bad_file_is_named(backend, tmp_path, suffix, damage):
    good = saved(tmp_path / f"good.{suffix}", noise(64, 64).permute(1, 2, 0).numpy())
    data, bad = good.read_bytes(), tmp_path / f"bad.{suffix}"
    if damage != "missing":
        bad.write_bytes({"empty": b"", "halved": data[: len(data) // 2], "text": b"hello"}[damage])
    with pytest.raises(gpuaug.SampleError, match=rf"\[1\].*bad\.{suffix}") as caught:
        load([gpuaug.Image(good), gpuaug.Image(bad)], T.CenterCrop(2), backend)
    assert (caught.value.index, caught.value.source) == (1, str(bad))


def test_sizes_that_do_not_fit_are_named(backend, tmp_path):
    image, mask = saved(tmp_path / "i.png", waves(8, 9)), saved(tmp_path / "m.png", blocks(8, 7))
    with pytest.raises(
        gpuaug.SampleError, match=r"\[0\].*m\.png.*\(8, 7\).*i\.png.*\(8, 9\).*resize"
    ):
        load([(gpuaug.Image(image), gpuaug.Mask(mask))], None, backend)
    with pytest.raises(gpuaug.SampleError, match=r"\[0\].*i\.png.*pad_if_needed"):
        load([gpuaug.Image(image)], T.RandomCrop(9), backend)
    with pytest.raises(gpuaug.SampleError, match=r"\[1\].*m\.png.*pad_collate"):
        load([gpuaug.Image(image), gpuaug.Image(mask)], None, backend)


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int32, torch.bool, torch.float32, torch.float16]
)
def test_mask_type_and_channel(backend, dtype):
    ids = blocks(9, 9, 2) % 2
    masks = load([gpuaug.Mask(ids, dtype=dtype, channel_dim=True)], T.Pad(1), backend)
    assert_close(masks, torch.from_numpy(np.pad(ids, 1)).to(dtype)[None, None])


def test_ids_that_a_type_cannot_hold_are_refused(backend):
    with pytest.raises(gpuaug.SampleError, match="300 does not fit"):
        load([gpuaug.Mask(np.full((2, 2), 300), dtype=torch.uint8)], None, backend)
    with pytest.raises(gpuaug.SampleError, match="fractions"):
        load([gpuaug.Mask(np.full((2, 2), 0.5))], None, backend)
    with pytest.raises(ValueError, match="fill -1 does not fit"):
        gpuaug.Mask("a.png", fill=-1, dtype=torch.uint8)


def test_depth_takes_geometry_and_no_colour(backend):
    depth = noise(20, 20, 1)[0].float() * 30 - 50
    transform = T.Compose([T.RandomVerticalFlip(1), T.RandomInvert(1), T.Normalize([1], [2])])
    _, depths = load([(gpuaug.Image(noise(20, 20)), gpuaug.Depth(depth))], transform, backend)
    assert torch.equal(depths[0, 0], depth.flip(0))


@pytest.mark.parametrize(
    ("pixels", "remedy"),
    [
        (np.zeros((3, 32, 32)), "from_numpy"),
        (torch.zeros(32, 32, 3), r"numpy\(\)"),
        (np.zeros(5), "H, W"),
    ],
)
def test_a_wrong_layout_is_not_misread(pixels, remedy):
    with pytest.raises(ValueError, match=remedy):
        gpuaug.Image(pixels)


def test_every_format_gives_the_same_on_every_backend(backend, shared_data):
    paths = sorted(path for path in (shared_data / "formats").rglob("*") if path.is_file())
    leaves = [
        gpuaug.Image(path, mode="unchanged" if "hyper" in path.name else None) for path in paths
    ]
    expected, found = (load(leaves, None, b, collate_fn=list) for b in (None, backend))
    for path, ours, reference in zip(paths, found, expected, strict=True):
        assert (ours - reference).abs().mean() < 2 / 255, path


@pytest.mark.parametrize(("value", "problem"), [(300, "does not fit"), (1.7, "fractions")])
def test_ids_from_the_device_cache_are_checked_too(backend, tmp_path, value, problem):
    np.save(path := tmp_path / "ids.npy", np.full((4, 4), value))
    loader = gpuaug.DataLoader([gpuaug.Mask(path, dtype=torch.uint8)], cache="device", **backend)
    for _ in range(2):
        with pytest.raises(gpuaug.SampleError, match=problem):
            list(loader)


def test_any_kind_of_name_or_entry_is_read_as_a_file(tmp_path):
    pixels = np.arange(24, dtype=np.uint8).reshape(4, 6)
    PIL.Image.fromarray(pixels).save(path := tmp_path / "grey.png")
    with os.scandir(os.fsencode(tmp_path)) as entries:
        names = [str(path), np.str_(path), path, *entries, MappingProxyType({"path": path})]
    for source in (*names, bytearray(path.read_bytes()), {"bytes": memoryview(path.read_bytes())}):
        assert np.asarray(gpuaug.Image(source)).tolist() == np.dstack([pixels] * 3).tolist()
        assert np.asarray(gpuaug.Mask(source)).tolist() == pixels.tolist()


@pytest.mark.parametrize(
    "key", [slice(1, None), [2, 0], np.array([True, False, True]), torch.tensor([1]), []]
)
def test_instance_masks_are_chosen_as_an_arrays_rows(key):
    stack = np.random.default_rng(0).integers(0, 2, (3, 6, 8), np.uint8)
    masks = gpuaug.transforms.RandomHorizontalFlip(1)(gpuaug.Masks(stack))
    expected = stack[np.asarray(key) if torch.is_tensor(key) else key, :, ::-1]
    assert (type(masks[key]), len(masks[key])) == (gpuaug.Masks, len(expected))
    assert np.array_equal(np.asarray(masks[key]), expected)
    with pytest.warns(gpuaug.GpuaugWarning, match="Indexing instance masks"):
        assert np.array_equal(masks[1], stack[1, :, ::-1])
