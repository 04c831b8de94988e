"""The same code on scikit-image and on gpuaug.skimage."""

import pickle
import warnings

import numpy as np
import PIL.Image
import pytest
import skimage.io
import skimage.transform
import torch

import gpuaug
from gpuaug import skimage as ours
from gpuaug import transforms as T
from gpuaug.storage import known_headers
from tests.loading import blocks, load, noise, waves

pytestmark = pytest.mark.filterwarnings("ignore::gpuaug.GpuaugWarning")

MODES = ["constant", "edge", "symmetric", "reflect", "wrap"]
SHEAR = skimage.transform.AffineTransform(
    scale=(1.2, 0.7), rotation=0.2, shear=0.1, translation=(4, -3)
)
TILT = np.array([[1, 0.1, 2], [0.05, 0.9, -1], [0.002, -0.001, 1]])
MEAN, STD = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.3, 0.4])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("skimage")
    rgb = noise(37, 52).permute(1, 2, 0).numpy()
    arrays = {"rgb": rgb, "grey": rgb[..., 0], "deep": rgb[..., 1].astype(np.uint16) * 257}
    arrays |= {"smooth": waves(90, 120), "ids": blocks(37, 52, 6)}
    for name, array in arrays.items():
        PIL.Image.fromarray(array).save(folder / f"{name}.png")
    return {name: folder / f"{name}.png" for name in arrays}


def both(code, path):
    """Our leaf, which must have been recorded without computing, and scikit-image's array."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", gpuaug.GpuaugWarning)
        leaf = code(ours.transform, ours.imread(path))
    assert isinstance(leaf, gpuaug.Image)
    return leaf, code(skimage.transform, skimage.io.imread(path))


GEOMETRY = {
    "rotate": lambda sk, x: sk.rotate(x, 23),
    "rotate, resize": lambda sk, x: sk.rotate(x, -50, resize=True, cval=0.5),
    "rotate 90, resize": lambda sk, x: sk.rotate(x, 90, resize=True),
    "rotate about": lambda sk, x: sk.rotate(x, 70, center=(10, 25), preserve_range=True, cval=9),
    **{f"rotate {m}": lambda sk, x, m=m: sk.rotate(x, 33, mode=m) for m in MODES[1:]},
    **{
        f"shrink {m}": lambda sk, x, m=m: sk.resize(x, (11, 20), mode=m, cval=0.5, clip=False)
        for m in MODES
    },
    **{
        f"enlarge {m}": lambda sk, x, m=m: sk.resize(x, (80, 77), mode=m, cval=0.5, clip=False)
        for m in MODES
    },
    "squash": lambda sk, x: sk.resize(x, (9, 90)),
    "aliased": lambda sk, x: sk.resize(x, (11, 20), anti_aliasing=False),
    "rescale": lambda sk, x: sk.rescale(x, 0.43, channel_axis=-1 if x.ndim == 3 else None),
    "rescale two": lambda sk, x: sk.rescale(x, (1.3, 0.6), channel_axis=2 if x.ndim == 3 else None),
    "warp object": lambda sk, x: sk.warp(x, SHEAR, output_shape=(30, 60)),
    "warp inverse": lambda sk, x: sk.warp(x, SHEAR.inverse),
    "warp matrix": lambda sk, x: sk.warp(x, TILT),
}


@pytest.mark.parametrize("file", ["rgb", "grey", "deep"])
@pytest.mark.parametrize("name", GEOMETRY)
def test_geometry_matches(backend, files, name, file):
    leaf, expected = both(GEOMETRY[name], files[file])
    assert (leaf.shape, leaf.dtype) == (expected.shape, expected.dtype)
    found = load([leaf], None, backend)[0].permute(1, 2, 0).numpy()
    # uint8 may be rounded once on the way.
    np.testing.assert_allclose(found, np.atleast_3d(expected), atol=max(expected.max(), 1) / 255)


def in_place(sk, x):
    x = sk.rotate(x, 5).astype(np.float32)
    x -= MEAN
    x /= STD
    return x


AFTERWARDS = {
    "slice": lambda sk, x: x[3:-5, 10:400],
    "steps": lambda sk, x: x[::-1, 40:3:-3],
    "bgr": lambda sk, x: x[..., ::-1],
    "one channel": lambda sk, x: x[:, :, 1],
    "listed channels": lambda sk, x: x[:, :, [2, 0]],
    "new axis": lambda sk, x: x[..., 0][np.newaxis],
    "flips": lambda sk, x: np.flip(np.fliplr(np.flipud(x)), 1).copy(),
    **{f"rot90 {k}": lambda sk, x, k=k: np.rot90(x, k) for k in (-1, 1, 2, 4)},
    "channels first": lambda sk, x: x.transpose((2, 0, 1))[:2, 5:9, ::-1],
    "moveaxis": lambda sk, x: np.moveaxis(x, -1, 0) / 255.0 - MEAN[:, None, None],
    "swap": lambda sk, x: np.transpose(x, (1, 0, 2)),
    "T": lambda sk, x: x[..., 0].T,
    "normalize": lambda sk, x: (
        ((sk.rotate(x, 10) - MEAN) / STD).astype("float32").transpose(2, 0, 1)
    ),
    "from the left": lambda sk, x: 1 - 2 * -sk.rotate(x, 10),
    "fill after arithmetic": lambda sk, x: sk.rotate(x / 127.5 - 1, 30, cval=-1),
    "back to bytes": lambda sk, x: (sk.rotate(x, 10) * 255).astype(np.uint8),
    "truncated": lambda sk, x: (x / 100).astype(np.int64),
    "by shape": lambda sk, x: x[: x.shape[0] // 2, : len(x)],
    "in place": in_place,
}


@pytest.mark.parametrize("name", AFTERWARDS)
def test_what_follows_is_recorded_too(files, name):
    leaf, expected = both(AFTERWARDS[name], files["rgb"])
    found = np.asarray(pickle.loads(pickle.dumps(leaf)))
    assert (leaf.shape, found.shape, found.dtype) == (
        expected.shape,
        expected.shape,
        expected.dtype,
    )
    # float32 coordinates cost 1e-3 on noise. A cast to bytes rounds where NumPy truncates.
    np.testing.assert_allclose(found * 1.0, expected, atol=1 if name == "back to bytes" else 1e-3)


def test_a_whole_getitem_is_the_same_picture(backend, files):
    def code(sk, x):
        x = sk.rescale(sk.rotate(x, 12), 0.6, channel_axis=-1)
        return x[4:50, 10:60].transpose(2, 0, 1).astype(np.float32)

    leaf, expected = both(code, files["smooth"])
    # One resampling replaces two, which shows along the fill's edge.
    assert np.abs(load([leaf], None, backend)[0].numpy() - expected).mean() < 1 / 255


def assigned(sk, x):
    x = sk.rotate(x, 10)
    before = x * 1.0
    x[5:9] = 0
    return x - before


COMPUTED = {
    "mean": lambda sk, x: x.mean(axis=0),
    "root": lambda sk, x: np.sqrt(sk.rotate(x, 9)),
    "compare": lambda sk, x: x > 100,
    "wrap around": lambda sk, x: x + 200,
    "two images": lambda sk, x: np.concatenate([x, x[::-1]]),
    "row": lambda sk, x: x[3],
    "picked": lambda sk, x: x[x[..., 0] > 128],
    "assigned": assigned,
    "cubic": lambda sk, x: sk.rotate(x, 9, order=3),
    "sigma": lambda sk, x: sk.resize(x, (9, 9), anti_aliasing_sigma=(2, 2, 0)),
    "function": lambda sk, x: sk.warp(x, lambda xy: xy[:, ::-1] * 0.7),
    "channels first": lambda sk, x: sk.resize(x.transpose(2, 0, 1), (3, 20, 20)),
}


@pytest.mark.parametrize("name", COMPUTED)
def test_any_other_use_is_computed_and_says_so_once(files, name):
    with pytest.warns(gpuaug.GpuaugWarning, match="on the CPU"):
        found = np.asarray(COMPUTED[name](ours, ours.imread(files["rgb"])))
    expected = COMPUTED[name](skimage.transform, skimage.io.imread(files["rgb"]))
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found * 1.0, expected * 1.0, atol=1e-4)
    with warnings.catch_warnings():
        warnings.simplefilter("error", gpuaug.GpuaugWarning)
        np.asarray(COMPUTED[name](ours, ours.imread(files["rgb"])))


def through_a_channel(x):
    red = x[:, :, 0]
    red -= 100


def through_rows(x):
    for row in x.transpose(2, 0, 1):
        row *= 2


WRITES = [
    through_a_channel,
    through_rows,
    lambda x: x[:20][:, 5:9].__setitem__(..., 0),
    lambda x: np.rot90(x)[..., 1].__setitem__(np.rot90(x)[..., 1] > 100, 0),
    lambda x: np.clip(x, 0, 10, out=x),
    lambda x: np.asarray(x).fill(3),
    lambda x: x[:, :, [0, 1]].fill(3),
    lambda x: x.copy().fill(3),
]


@pytest.mark.parametrize("write", WRITES)
def test_writes_reach_what_shares_their_memory_and_nothing_else(files, write):
    def code(imread):
        image = imread(files["rgb"]).astype(np.float32)
        view, computed = image[::-1, 3:], image * 2.0
        write(image)
        return image, view, computed, view * 2.0

    found = load([tuple(map(gpuaug.Group, code(ours.imread)))])
    for batch, expected in zip(found, code(skimage.io.imread), strict=True):
        np.testing.assert_array_equal(batch[0].permute(1, 2, 0), expected)


def test_what_is_left_of_torch_and_pillow_code_runs(files):
    expected = skimage.io.imread(files["rgb"])
    np.testing.assert_array_equal(PIL.Image.fromarray(ours.imread(files["rgb"])), expected)

    def code(x):
        return x.permute(2, 0, 1).type(torch.FloatTensor).div_(255).sub(0.5).to(torch.float64)

    found = np.asarray(code(ours.imread(files["rgb"])))
    np.testing.assert_allclose(found, code(torch.from_numpy(expected)), atol=1e-6)


def test_a_one_bit_file_is_boolean(tmp_path):
    PIL.Image.fromarray(blocks(20, 20, 4) > 9).save(path := tmp_path / "bits.png")
    for code in (lambda sk, x: x.astype(np.float32), lambda sk, x: sk.resize(x, (30, 50))):
        leaf, expected = both(code, path)
        np.testing.assert_array_equal(np.asarray(leaf), expected, strict=True)
        assert load([gpuaug.Mask(leaf)])[0].tolist() == expected.astype(int).tolist()


def test_a_binary_target_that_was_scaled_stays_scaled(tmp_path):
    PIL.Image.fromarray(np.uint8([[0, 255]])).save(path := tmp_path / "target.png")
    scaled = ours.resize(ours.imread(path), (1, 4))
    masks = [
        gpuaug.Mask(scaled, dtype=torch.float32),
        gpuaug.Mask(scaled, threshold=0.5),
        gpuaug.Mask(scaled.astype(np.int64)),
    ]
    assert [mask.tolist() for mask in load([masks])] == [[[[0, 0, 1, 1]]]] * 3


def test_recording_reads_nothing(tmp_path):
    leaf = ours.rescale(ours.rotate(ours.imread(tmp_path / "later.png"), 5), 0.5, channel_axis=-1)
    leaf = ((leaf[2:, :, ::-1] - MEAN) * 2).astype(np.float32).transpose(2, 0, 1)
    PIL.Image.new("RGB", (20, 16)).save(tmp_path / "later.png")
    assert leaf.shape == (3, 6, 10)


def test_shape_reads_a_file_once_and_again_when_it_changes(tmp_path, monkeypatch):
    reads, read = [], known_headers.read_or_open
    monkeypatch.setattr(
        known_headers, "read_or_open", lambda path, **how: reads.append(1) or read(path, **how)
    )
    PIL.Image.new("L", (5, 4), 9).save(path := tmp_path / "a.png")
    assert [ours.imread(path).shape for _ in range(3)] == [(4, 5)] * 3
    assert len(reads) == 1
    assert np.asarray(ours.imread(path)).tolist() == [[9] * 5] * 4
    PIL.Image.new("RGB", (70, 60)).save(path)
    assert ours.imread(path).shape == (60, 70, 3)


def test_as_gray_and_arrays_as_input(files):
    expected = skimage.io.imread(files["rgb"], as_gray=True)
    np.testing.assert_allclose(ours.imread(files["rgb"], as_gray=True), expected, atol=1e-6)
    for array in (expected - 3, (expected * 999 - 500).astype(np.int16), expected > 0.5):
        found, wanted = (np.asarray(sk.rotate(array, 20)) for sk in (ours, skimage.transform))
        assert found.dtype == wanted.dtype
        np.testing.assert_allclose(found * 1.0, wanted * 1.0, atol=1e-4)


@pytest.mark.parametrize(
    ("code", "fill"),
    [
        (lambda sk, x: sk.rotate(x, 20, order=0, preserve_range=True, cval=255), 255),
        (lambda sk, x: sk.rotate(x, 20, order=0), 0),
        (lambda sk, x: sk.rotate(x, 20, cval=1.0), 255),
        (lambda sk, x: (sk.rotate(x, 20, cval=1.0) * 255).astype(np.uint8), 255),
        (lambda sk, x: sk.rotate(x, 20, preserve_range=True, cval=-1).astype(np.int64), -1),
    ],
)
def test_a_result_marked_as_a_mask_keeps_its_ids_and_cval(backend, files, code, fill):
    masks = load([gpuaug.Mask(code(ours, ours.imread(files["ids"])), fill=77)], None, backend)
    ids = skimage.io.imread(files["ids"]).astype(np.int64)
    expected = skimage.transform.rotate(ids, 20, order=0, cval=fill)
    assert (masks[0].numpy() == expected).mean() > 0.995
    assert set(masks.unique().tolist()) == set(np.unique(expected))


def test_arithmetic_and_channels_reach_a_mask(files):
    ids, rgb = (skimage.io.imread(files[name]) for name in ("ids", "rgb"))
    shifted = gpuaug.Mask(ours.imread(files["ids"])[::-1] - 1.0)
    red = gpuaug.Mask(ours.imread(files["rgb"])[..., 0])
    found = load([(shifted, red)], T.RandomHorizontalFlip(1))
    assert torch.equal(found[0][0], torch.from_numpy(ids[::-1, ::-1] - 1).long())
    assert torch.equal(found[1][0], torch.from_numpy(rgb[:, ::-1, 0].copy()).long())


def test_nearest_resize_of_a_mask_matches(backend, files):
    leaf, expected = both(lambda sk, x: sk.resize(x, (20, 75), order=0), files["ids"])
    assert (load([gpuaug.Mask(leaf)], None, backend)[0].numpy() == expected).all()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (lambda x: ours.rescale(x, 0.5), "channel_axis=-1"),
        (lambda x: x[50:60], "leaves nothing"),
        (lambda x: x.transpose(2, 0, 1) - MEAN, "line up"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(files, code, message):
    with pytest.raises(gpuaug.SampleError, match=rf"rgb\.png.*{message}"):
        load([code(ours.imread(files["rgb"]))])
