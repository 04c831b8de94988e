"""Code that takes an image or a mask through several libraries, against the same on real pixels."""

import json
import warnings
from types import SimpleNamespace

import cv2 as real_cv2
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import skimage
import torch
import torchvision

import gpuaug
from gpuaug import cv2, pil
from gpuaug import skimage as our_skimage
from gpuaug import transforms as T
from gpuaug.bench.loaders import Mapped
from gpuaug.plan.draws import nested_scope
from gpuaug.samples.arrays import eager
from gpuaug.samples.calls import collecting_computed
from tests.libraries.comparing import pixels, recorded
from tests.loading import load

pytestmark = pytest.mark.filterwarnings("ignore:.*needs pixels")


def same(value):
    return value


def libraries(T, pil, **others):
    return SimpleNamespace(T=T, F=T.functional, open=pil.Image.open, Ops=pil.ImageOps, **others)


THEIRS = libraries(
    torchvision.transforms, PIL, cv2=real_cv2, sk=skimage, Mask=same, array=np.array,
    tensor=torch.from_numpy,
)  # fmt: skip
OURS = libraries(T, pil, cv2=cv2, sk=our_skimage, Mask=gpuaug.Mask, array=same, tensor=same)
NEAREST = torchvision.transforms.InterpolationMode.NEAREST


def ids(lib, files):
    return lib.Mask(lib.cv2.imread(files["ids"], 0))


def opened(lib, files):
    return lib.Mask(lib.open(files["ids"]))


def drawn_on(lib, files):
    lib.cv2.circle(mask := ids(lib, files), (40, 40), 9, 77, -1)
    return mask


MASKS = {
    "cv2": lambda x, f: x.cv2.medianBlur(ids(x, f), 5),
    "cv2 tuple": lambda x, f: x.cv2.threshold(ids(x, f), 3, 1, x.cv2.THRESH_BINARY)[1],
    "cv2 in place": drawn_on,
    "grey again": lambda x, f: x.cv2.cvtColor(x.Mask(x.cv2.imread(f["ids"])), 6),
    "grey colours": lambda x, f: x.Mask(x.cv2.cvtColor(x.cv2.imread(f["palette"]), 6)),
    "skimage": lambda x, f: x.sk.img_as_float(ids(x, f)),
    "ImageOps": lambda x, f: x.Ops.invert(opened(x, f)),
    "bits": lambda x, f: x.Mask(x.open(f["binary"]).convert("1")),
    "functional": lambda x, f: x.F.invert(opened(x, f)),
    "erase": lambda x, f: x.F.erase(x.F.pil_to_tensor(opened(x, f)), 3, 4, 20, 30, 255),
    "torch": lambda x, f: torch.roll(x.tensor(ids(x, f)), 3, 0),
    "[0] of a mask": lambda x, f: x.T.PILToTensor()(opened(x, f))[0],
    "[0] before marking": lambda x, f: x.Mask(x.T.PILToTensor()(x.open(f["palette"]))[0]),
    "resized as a tensor": lambda x, f: x.F.resize(x.tensor(ids(x, f))[None], (37, 50), NEAREST),
    "bytes are scaled": lambda x, f: x.F.to_tensor(ids(x, f)[..., None] // 2),
    "others are not": lambda x, f: x.F.to_tensor(ids(x, f).astype(np.int64)),
    "nor are bits": lambda x, f: x.F.to_tensor(x.Mask(x.open(f["bits"]))),
    "and back": lambda x, f: x.F.to_pil_image(x.F.to_tensor(x.Mask(x.cv2.imread(f["binary"], 0)))),
    "scaled fill": lambda x, f: x.Mask(x.F.pad(x.F.to_tensor(x.open(f["ids"])), 5, 1.0)[0] > 0.5),
    "palette": lambda x, f: x.Mask(x.F.resize(x.open(f["palette"]), (37, 50)).convert("L")),
    "off centre": lambda x, f: x.F.rotate(opened(x, f), 90, expand=True, center=(9, 21), fill=7),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_stays_one_and_is_the_librarys(files, name):
    mask, expected = MASKS[name](OURS, files), np.asarray(MASKS[name](THEIRS, files))
    assert isinstance(mask, gpuaug.Mask)
    (found,) = load([mask])
    np.testing.assert_allclose(found.numpy(), expected.astype(float), atol=1e-6, strict=False)
    assert found.shape == expected.shape


def test_a_computed_mask_shares_a_batch_with_recorded_ones(files):
    masks = ids(OURS, files), MASKS["cv2"](OURS, files), MASKS["ImageOps"](OURS, files)
    assert load(masks).dtype is torch.int64


@pytest.mark.parametrize(("file", "end"), [("palette", same), ("ids", lambda x: x.long())])
def test_a_mask_that_was_not_marked_is_pointed_out(files, file, end):
    with pytest.warns(gpuaug.GpuaugWarning, match=rf"{file}\.png.*wrap it in gpuaug\.Mask"):
        load([end(OURS.F.pil_to_tensor(OURS.open(files[file])))])


def test_undoing_a_scaling_that_a_mask_skipped_is_refused(files):
    with pytest.raises(gpuaug.SampleError, match=r"ids\.png.*`\* 255` has nothing to undo"):
        load([T.ToTensor()(opened(OURS, files)) * 255])


def tensor(lib, files, name="rgb"):
    return lib.F.to_tensor(lib.open(files[name]))


def normalized_in_place(lib, files):
    image = lib.tensor(lib.cv2.imread(files["rgb"])).permute(2, 0, 1).float()
    for plane, mean in zip(image, (100, 110, 120), strict=True):
        plane.sub_(mean).div_(255)
    return image


IMAGES = {
    "repeat": lambda x, f: tensor(x, f, "grey").repeat(3, 1, 1),
    "cat": lambda x, f: torch.cat([tensor(x, f, "grey")] * 3),
    "pad": lambda x, f: torch.nn.functional.pad(tensor(x, f), (0, 3, 1, 2)),
    "mean": lambda x, f: tensor(x, f, "grey").mean(0, keepdim=True),
    "planes": normalized_in_place,
    "stack": lambda x, f: np.stack([x.cv2.imread(f["rgb"], 0)] * 3, -1).transpose(2, 0, 1) / 255,
    "16 bits": lambda x, f: tensor(x, f, "deep") / 765,
    "palette": lambda x, f: x.F.to_tensor(x.F.to_grayscale(x.open(f["palette"]))),
}


@pytest.mark.parametrize("name", IMAGES)
def test_an_image_stays_one_and_is_the_librarys(files, name):
    image, expected = IMAGES[name](OURS, files), np.asarray(IMAGES[name](THEIRS, files))
    assert isinstance(image, gpuaug.Image)
    np.testing.assert_allclose(load([image])[0].numpy(), expected, atol=1.01 / 255)


def test_a_tensors_methods_mean_what_they_do_in_torch(files):
    ours, theirs = tensor(OURS, files), tensor(THEIRS, files)
    torch.testing.assert_close(ours.max(0)[0], theirs.max(0)[0])
    np.testing.assert_allclose(pixels(ours.numpy().max(0)), theirs.numpy().max(0), atol=1e-6)

    def code(image):
        return torch.tensor([1.0, 2, 3]).view(3, 1, 1) * torch.flip(image.detach(), dims=[2])

    torch.testing.assert_close(load([recorded(code, ours)])[0], code(theirs))


def test_torch_takes_a_mask_whole(files):
    with collecting_computed() as computed, nested_scope(b""):
        found = torch.as_tensor(ids(OURS, files))
    assert [each.use for each in computed] == ["Conversion to an array"]
    assert torch.equal(found, torch.LongTensor(ids(OURS, files)))
    assert np.array_equal(found, ids(THEIRS, files))


def clipped_earlier(x):
    clipped = np.clip(x, 20, 200)
    planes = clipped.transpose(2, 0, 1)
    return torch.from_numpy(planes)


@pytest.mark.parametrize(
    "code",
    [
        clipped_earlier,
        lambda x: torch.from_numpy(np.pad(x[..., 0], 2)),
        lambda x: torch.from_numpy(np.flip(x, (0, 1)).copy()),
        lambda x: torch.from_numpy(x[..., :1].squeeze()),
        lambda x: torch.from_numpy(x - x.min()),
        lambda x: torch.tensor([x.mean(), x.std()]),
    ],
)
def test_what_gave_an_array_in_release_0_2_still_does_for_torch(files, code):
    expected = code(skimage.io.imread(files["rgb"]))
    torch.testing.assert_close(code(our_skimage.io.imread(files["rgb"])), expected)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("first", "then"),
    [
        (lambda x: np.clip(x, 20, 200), torch.from_numpy),
        (lambda x: np.pad(x[..., 0], 2), torchvision.transforms.ToTensor()),
        (lambda x: x.mean(), lambda mean: torch.full((2,), mean)),
        (lambda x: x.mean(), lambda mean: round(json.loads(json.dumps(mean)), 6)),
    ],
)
def test_or_for_any_code_that_refuses_a_leaf(files, first, then, workers, monkeypatch):
    monkeypatch.setattr(eager, "_is_real_at", {})
    dataset = Mapped([(files["rgb"],)] * 3, lambda file: then(first(our_skimage.io.imread(file))))
    with warnings.catch_warnings(action="ignore"):
        (found,) = gpuaug.DataLoader(dataset, 3, num_workers=workers)
    expected = torch.utils.data.default_collate([then(first(skimage.io.imread(files["rgb"])))] * 3)
    torch.testing.assert_close(found, expected)


def test_a_refusal_that_real_values_do_not_mend_leaves_the_calls_recorded(files):
    def clipped(is_misused):
        image = our_skimage.io.imread(files["rgb"])
        result = np.clip(image, 20, 200)
        return torchvision.transforms.ToTensor()(image) if is_misused else result

    with pytest.raises(gpuaug.SampleError, match="holds no pixels"):
        list(gpuaug.DataLoader(Mapped([(True,)], clipped)))
    assert isinstance(clipped(False), gpuaug.Image)


def test_a_tensor_of_something_else_computes_nothing(files):
    def code(x):
        x = np.clip(x, 20, 200)
        height, width = x.shape[:2]
        if not isinstance(x, torch.Tensor):
            torch.tensor([height, width])
        return x

    assert isinstance(recorded(code, our_skimage.io.imread(files["rgb"])), gpuaug.Image)


def test_a_subclass_reads_its_arguments_as_in_torchvision(files):
    def cropped(lib):
        class Joint(lib.T.RandomResizedCrop):
            def __call__(self, image):
                window = self.get_params(image, self.scale, self.ratio)
                options = self.size, self.interpolation, self.antialias
                return lib.F.resized_crop(image, *window, *options)

        torch.manual_seed(0)
        step = Joint(20, interpolation=lib.T.InterpolationMode.BICUBIC)
        return lib.F.to_tensor(step(lib.open(files["rgb"])))

    assert (load([cropped(OURS)])[0] - cropped(THEIRS)).abs().mean() < 1 / 255
    assert T.Pad(1, (1, 2, 3)).fill == [1, 2, 3]


def test_a_get_params_that_nothing_would_call_is_pointed_out():
    with pytest.warns(gpuaug.GpuaugWarning, match="Mine overrides get_params"):
        type("Mine", (T.RandomResizedCrop,), {"get_params": staticmethod(same)})
