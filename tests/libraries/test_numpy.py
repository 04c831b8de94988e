"""The same NumPy and scikit-image code on arrays and on leaves."""

import pickle

import cv2 as real_cv2
import numpy as np
import PIL.Image
import pytest
import skimage
import torch

import gpuaug
from gpuaug import cv2, pil
from gpuaug import skimage as ours
from gpuaug import transforms as T
from tests.libraries.comparing import assert_alike, pixels, recorded
from tests.loading import load


def shifted_then_scaled(sk, x):
    x = x.astype(np.float32)
    x -= x.min()
    x /= x.max()
    return x


STEPS = {
    "pad": lambda sk, x: np.pad(x, ((1, 2), (30, 0), (0, 0)), constant_values=7),
    **{
        f"pad {m}": lambda sk, x, m=m: np.pad(x[..., 0], (3, 5), m)
        for m in ("edge", "reflect", "symmetric", "wrap")
    },
    "pad channels first": lambda sk, x: np.pad(x.transpose(2, 0, 1) / 2, ((0,), (2,), (4,))),
    "clip": lambda sk, x: np.clip(x, 50, 200),
    "clip by floats": lambda sk, x: x.clip(50.5, None),
    "clip and cast": lambda sk, x: np.minimum(np.maximum(x * 1.5 - 20, 0), 255) / 255,
    "by the maximum": lambda sk, x: x / np.max(x),
    "by the range": lambda sk, x: (x - x.min()) / (x.max() - x.min() + 1e-8),
    "in place": shifted_then_scaled,
    "standardized": lambda sk, x: (x - x.mean()) / (2 * np.std(x)),
    "by channel": lambda sk, x: (x - x.mean(axis=(0, 1))) / x.std((0, 1), keepdims=True),
    "grey": lambda sk, x: sk.color.gray2rgb(sk.color.rgb2gray(x)),
    "as float": lambda sk, x: sk.img_as_float(x),
    "as float32": lambda sk, x: sk.util.img_as_float32(x),
    "as bytes": lambda sk, x: sk.img_as_ubyte(sk.img_as_float(x)),
    "gamma": lambda sk, x: sk.exposure.adjust_gamma(x, 0.6, 1.1),
    "gamma of floats": lambda sk, x: sk.exposure.adjust_gamma(x / 255, 1.8),
    "gaussian": lambda sk, x: sk.filters.gaussian(x, 1.7, channel_axis=-1),
    "gaussian across channels": lambda sk, x: sk.filters.gaussian(x, sigma=0.8, mode="mirror"),
    "a class": lambda sk, x: sk.transform.warp(x, sk.transform.SimilarityTransform(rotation=0.2)),
    "an added channel": lambda sk, x: sk.transform.resize(x[..., 0][..., None], (30, 40)),
    "squeezed": lambda sk, x: np.squeeze(x[None, ..., :1]),
}


@pytest.mark.parametrize("name", STEPS)
def test_it_is_recorded_and_matches(backend, files, name):
    leaf = recorded(STEPS[name], ours, ours.imread(files["rgb"]))
    expected = STEPS[name](skimage, skimage.io.imread(files["rgb"]))
    is_bytes = expected.dtype == np.uint8
    assert_alike(leaf, expected, mean=0.01 if is_bytes else 2e-3)
    found = load([leaf, leaf], None, backend)[1].cpu().double()
    assert found.mean() == pytest.approx(expected.mean() / (255 if is_bytes else 1), abs=2e-3)


@pytest.mark.filterwarnings("ignore::gpuaug.GpuaugWarning")
def test_a_statistic_is_a_number_for_any_other_use(files):
    leaf, array = ours.imread(files["rgb"]), skimage.io.imread(files["rgb"])

    def uses(x):
        top, total = x.max(), x.min()
        total += 1
        numbers = float(x.mean()), int(top), f"{x.std():.1f}", top > 1, top.item(), top.dtype
        return *numbers, round(x.mean(), 2), int(total), np.sqrt(top), x.mean((0, 1))[1]

    assert uses(leaf) == uses(array)
    assert pickle.loads(pickle.dumps(leaf.max())) == array.max()
    assert load([(leaf, leaf.mean())] * 2)[1].tolist() == [array.mean()] * 2
    assert_alike(leaf[5:] / leaf.max(), array[5:] / array.max(), mean=1e-6)
    np.testing.assert_array_equal(leaf - leaf.max(), array - array.max())


def test_other_names_are_scikit_images_on_computed_pixels(files):
    from gpuaug.skimage.morphology import dilation

    leaf, array = ours.imread(files["grey"]), skimage.io.imread(files["grey"])
    with pytest.warns(gpuaug.GpuaugWarning, match="skimage.filters.sobel needs pixels"):
        assert_alike(
            ours.filters.sobel(dilation(leaf)), skimage.filters.sobel(dilation(array)), 1e-6
        )
    assert ours.transform.AffineTransform is skimage.transform.AffineTransform
    assert type(recorded(ours.img_as_float, array)) is np.ndarray


def assigned(x):
    x = x.astype(np.float32)
    x[x == 255.0] = 0.0
    x[(x == 1) | (x > 6)] = 1.0
    return x


def encoded(x):
    ids = np.full_like(x, 255)
    for new, old in enumerate(range(0, 300, 2)):
        ids[x == old] = new
    return ids


FORMULAS = {
    "assigned": assigned,
    "encoded": encoded,
    "compared": lambda x: (x > 3).astype(np.uint8),
    "divided": lambda x: x // 255,
    "scaled": lambda x: (x / 255.0).astype(np.int64),
    "shifted": lambda x: x.astype(np.int64) - 1,
    "chosen": lambda x: np.where(np.isin(x, [2, 255]), 9, x),
}


@pytest.mark.parametrize("marks_first", [True, False])
@pytest.mark.parametrize("name", FORMULAS)
def test_pointwise_code_on_a_mask_reaches_its_fill_too(backend, files, name, marks_first):
    def steps(cv, x):
        return FORMULAS[name](cv.copyMakeBorder(x, 3, 0, 0, 2, 0, value=255))

    mark = gpuaug.Mask if marks_first else lambda x: x
    leaf = recorded(lambda: gpuaug.Mask(steps(cv2, mark(cv2.imread(files["ids"], 0)))))
    expected = steps(real_cv2, real_cv2.imread(files["ids"], 0))
    found = load([pickle.loads(pickle.dumps(leaf))], None, backend)[0].cpu()
    np.testing.assert_array_equal(found, expected)


@pytest.mark.gpu
def test_a_formula_reaches_a_mask_in_the_device_cache(files):
    samples = [gpuaug.Mask(files["ids"]) // 2, gpuaug.Mask(files["ids"]) - 1]
    ids = torch.tensor(skimage.io.imread(files["ids"])).long()
    cache = gpuaug.Cache(device="1MB")
    with gpuaug.DataLoader(samples, batch_size=2, device="cuda", cache=cache) as loader:
        for _ in range(3):
            assert next(iter(loader)).cpu().equal(torch.stack([ids // 2, ids - 1]))


@pytest.mark.parametrize(
    ("read", "steps"),
    [
        (lambda p: ours.imread(p["binary"]), lambda x: x[:, :, 0] / 255),
        (lambda p: cv2.imread(p["palette"]), lambda x: x[..., 0]),
        (lambda p: pil.Image.open(p["palette"]), lambda x: x.astype(np.float32) - 1),
        (lambda p: pil.Image.open(p["bits"]), lambda x: x.astype(np.float32) * 3),
        (lambda p: cv2.imread(p["deep"], -1), lambda x: x % 7),
        (lambda p: ours.imread(p["ids"]), lambda x: x[..., None] / 255),
    ],
)
def test_a_channel_and_arithmetic_reach_a_mask_uncomputed(files, read, steps):
    leaf = recorded(lambda: gpuaug.Mask(steps(read(files)), dtype=torch.float32))
    np.testing.assert_allclose(load([leaf])[0], steps(pixels(read(files))).squeeze(), atol=1e-6)


MAP_STEPS = {
    "sliced": lambda x: x[10:50:2, ::-1],
    "turned": lambda x: np.rot90(np.fliplr(x)).copy(),
    "transposed": lambda x: x.T,
    "padded": lambda x: np.pad(x, 2, constant_values=200),
    "there and back": lambda x: x[..., None].transpose(2, 0, 1)[0],
}


@pytest.mark.parametrize("kind", [gpuaug.Mask, gpuaug.Depth])
@pytest.mark.parametrize("name", MAP_STEPS)
def test_a_map_is_sliced_as_an_image_is(backend, files, name, kind):
    leaf = recorded(MAP_STEPS[name], kind(files["palette" if kind is gpuaug.Mask else "ids"]))
    expected = MAP_STEPS[name](skimage.io.imread(files["ids"]))
    assert leaf.shape == expected.shape
    found = load([leaf], None, backend)[0].cpu()
    np.testing.assert_array_equal(found, expected if kind is gpuaug.Mask else expected[None])


@pytest.mark.parametrize(
    "steps",
    [
        lambda x: x.float().unsqueeze(0),
        lambda x: x[None].squeeze_(0).to(torch.uint8).long(),
        lambda x: x.squeeze().int().flip(-1),
        lambda x: (x[None] > 3).half(),
        lambda x: (x / 2).long().bool(),
        lambda x: x.clamp(max=4).div(2),
    ],
)
def test_a_mask_takes_a_tensors_methods(files, steps):
    (found,) = load([recorded(steps, gpuaug.Mask(files["ids"]))])
    torch.testing.assert_close(found, steps(torch.tensor(skimage.io.imread(files["ids"])).long()))


def test_a_write_to_a_masks_pixels_is_kept(files):
    mask, expected = gpuaug.Mask(files["ids"], fill=77), skimage.io.imread(files["ids"])
    with pytest.warns(gpuaug.GpuaugWarning, match="Assignment to pixels"):
        mask[30:40][:, :5] = expected[30:40, :5] = 99
    np.testing.assert_array_equal(
        load([mask], T.Pad(1))[0], np.pad(expected, 1, constant_values=77)
    )


@pytest.mark.parametrize("file", ["ids", "palette", "binary", "deep"])
def test_default_is_the_id_of_what_remap_lacks(files, file):
    stored = np.array(PIL.Image.open(files[file]))
    key = tuple(stored[0, 0].tolist()) if stored.ndim == 3 else int(stored[0, 0])
    is_key = (np.atleast_3d(stored) == key).all(2)
    for default in (255, -100):
        (found,) = load([gpuaug.Mask(files[file], remap={key: 1}, default=default)])
        np.testing.assert_array_equal(found, np.where(is_key, 1, default))
    with pytest.raises(ValueError, match="Give Mask a remap too"):
        gpuaug.Mask(files[file], default=0)


@pytest.mark.parametrize("layout", ["array", "tensor", "npy"])
@pytest.mark.parametrize(("classes", "dtype"), [(2, "f4"), (3, "?"), (4, "u1"), (19, "i8")])
def test_a_mask_of_several_channels_moves_as_its_ids_do(
    backend, files, tmp_path, classes, dtype, layout
):
    ids = skimage.io.imread(files["ids"]) % classes
    planes, options = np.eye(classes, dtype=dtype)[ids], {"dtype": torch.float32}
    if layout == "npy":
        np.save(tmp_path / "planes.npy", planes)
        planes, options["channel_axis"] = tmp_path / "planes.npy", -1
    elif layout == "tensor":
        planes = torch.from_numpy(planes).permute(2, 0, 1)
    transform = T.Compose([T.RandomRotation(30, padding_mode="edge"), T.RandomResizedCrop(24)])
    samples = [(gpuaug.Mask(ids), gpuaug.Mask(planes, **options))] * 2
    moved, found = (each.cpu() for each in load(samples, transform, backend))
    assert found.equal(torch.eye(classes)[moved].permute(0, 3, 1, 2))


def test_alike_channels_are_grey_unless_their_batch_has_several():
    empty, labelled = np.zeros((6, 8, 3), np.float32), np.zeros((6, 8, 3), np.float32)
    labelled[2:, 3:, 1:] = 1
    assert load([gpuaug.Mask(empty)]).shape == (1, 6, 8)
    found = load([gpuaug.Mask(empty), gpuaug.Mask(labelled)]).permute(0, 2, 3, 1)
    np.testing.assert_array_equal(found, [empty, labelled])


def test_each_channel_takes_the_threshold_and_can_be_picked(files):
    colours = skimage.io.imread(files["rgb"])
    mask = gpuaug.Mask(files["rgb"], threshold=127, channel_axis=-1)
    np.testing.assert_array_equal(load([mask[:9]])[0].permute(1, 2, 0), colours[:9] > 127)
    with pytest.warns(gpuaug.GpuaugWarning, match="needs pixels"):
        np.testing.assert_array_equal(mask[..., 1], colours[..., 1] > 127)


@pytest.mark.parametrize(
    ("values", "has_holes"),
    [
        ([-1, 5], True),
        ([-9999, -3], True),
        ([7, 65535], True),
        ([2, np.inf], True),
        ([-2, -1], False),
    ],
)
def test_depth_holes_of_any_usual_mark_are_not_blended_in_silence(values, has_holes, recwarn):
    load([gpuaug.Depth(np.array([values], np.float32).repeat(2, 1))], T.Resize((1, 7)))
    assert any("blends the holes" in str(each.message) for each in recwarn) == has_holes
