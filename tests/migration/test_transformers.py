"""Hugging Face's image processors against themselves. None needs a download."""

import pickle

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from datasets import Dataset

import gpuaug
from gpuaug.pil import Image
from gpuaug.translation.transformers import MODELS
from tests.loading import blocks, load
from tests.migration.test_timm import photos

pytestmark = pytest.mark.filterwarnings("error::gpuaug.GpuaugWarning")

SQUARE = {"height": 64, "width": 64}
KINDS = ["", "Pil"]


def make(model, kind="", **options):
    if not hasattr(transformers, name := f"{model}ImageProcessor{kind}"):
        pytest.skip(f"this transformers has no {name}")
    return getattr(transformers, name)(**options)


def assert_close(found, processor, images, **options):
    expected = processor(list(images), return_tensors="pt", **options)["pixel_values"]
    assert found.shape == expected.shape
    assert ((found - expected).abs().mean((1, 2, 3)) * 255 / np.ptp(expected.numpy())).max() < 1


def label_maps():
    maps = [blocks(photo.height, photo.width, 9) - 1 for photo in photos()]
    for ids in maps:
        ids[:20, :30], ids[-9:] = 255, 254
    return list(map(PIL.Image.fromarray, maps))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("model", MODELS)
def test_each_processor_as_the_loaders_transform(model, kind):
    processor = make(model, kind)
    found = load(list(map(gpuaug.Image, photos())), gpuaug.translate(processor, strict=True))
    assert_close(found, processor, photos())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options",
    [
        {"size": {"shortest_edge": 71}, "crop_size": {"height": 60, "width": 64}},
        {"size": {"shortest_edge": 50}, "crop_size": {"height": 61, "width": 61}},
        {"do_resize": False, "crop_size": SQUARE, "image_mean": 0.3, "image_std": 2.0},
        {"size": SQUARE, "do_center_crop": False, "do_normalize": False, "resample": 0},
        {"size": SQUARE, "crop_size": SQUARE, "do_rescale": False, "resample": 1},
    ],
    ids=str,
)
def test_options_given_at_first_or_in_the_call(kind, options):
    if options.get("resample") == 1 and not kind and torch.__version__ < "2.12":
        pytest.skip("with no Lanczos filter in torch, the processor takes the bicubic one")
    processor = make("Bit", kind, **options)
    assert_close(load(list(map(gpuaug.Image, photos())), processor), processor, photos())
    plain = gpuaug.translate(make("Bit", kind))
    assert_close(load(plain(photos(), **options)["pixel_values"]), processor, photos())


@pytest.mark.parametrize("through_translation", [False, True])
def test_a_processor_may_be_changed_after_its_translation(through_translation):
    translation = gpuaug.translate(processor := make("Segformer"))
    changed = translation if through_translation else processor
    changed.size, changed.do_reduce_labels = SQUARE, True
    assert_close(load(list(map(gpuaug.Image, photos())), translation), processor, photos())
    ids = np.arange(64 * 64).reshape(64, 64).astype(np.uint8)
    found, expected = (p(photos()[0], ids)["labels"][0] for p in (translation, processor))
    assert torch.equal(load([found])[0], expected)
    assert not np.array_equal(expected, ids)


def test_a_stack_is_several_images():
    processor, stack = make("ViT", size=SQUARE), np.stack([p.resize((50, 40)) for p in photos()])
    assert_close(load(gpuaug.translate(processor)(stack)["pixel_values"]), processor, stack)


CALLS = {
    "[0]": lambda p, x: p(images=x, return_tensors="pt")["pixel_values"][0],
    "squeeze": lambda p, x: p(x, return_tensors="pt").pixel_values.squeeze(),
    "squeeze(0)": lambda p, x: p.preprocess([x], return_tensors="pt")["pixel_values"].squeeze(0),
    "list": lambda p, x: p(x)["pixel_values"][0],
    "array": lambda p, x: p(np.array(x))["pixel_values"][0],
    "channels first": lambda p, x: p(np.array(x).transpose(2, 0, 1))["pixel_values"][0],
    "tensor": lambda p, x: p(torch.tensor(np.array(x)).permute(2, 0, 1))["pixel_values"][0],
    "floats": lambda p, x: p(np.float32(x) / 255, do_rescale=False)["pixel_values"][0],
    "grey": lambda p, x: p(x.convert("L"), do_convert_rgb=True)["pixel_values"][0],
}


@pytest.mark.parametrize("call", CALLS)
def test_the_originals_ways_of_calling(call):
    processor = make("ViT", size=SQUARE)
    translated = pickle.loads(pickle.dumps(gpuaug.translate(processor)))
    leaves = [CALLS[call](translated, photo) for photo in photos()]
    expected = torch.stack([CALLS[call](processor, photo) for photo in photos()])
    assert isinstance(leaves[0], gpuaug.Image)
    assert leaves[0].shape == expected.shape[1:]
    assert (load(leaves) - expected).abs().mean() * 127.5 < 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reduces", [False, True])
def test_segformers_labels_are_equal(kind, reduces):
    processor = make("Segformer", kind, size={"height": 77, "width": 301}, do_reduce_labels=reduces)
    expected = processor(list(photos()), label_maps(), return_tensors="pt")["labels"]
    translated, pairs = gpuaug.translate(processor), list(zip(photos(), label_maps(), strict=True))
    called = [translated(images=x, segmentation_maps=y, return_tensors="pt") for x, y in pairs]
    for found in (
        load([{key: value[0] for key, value in each.items()} for each in called]).values(),
        load([(gpuaug.Image(x), gpuaug.Mask(y)) for x, y in pairs], processor),
    ):
        images, labels = found
        assert_close(images, processor, photos())
        assert labels.dtype == torch.int64
        assert torch.equal(labels, expected)


def test_labels_are_reduced_with_the_fill_of_earlier_steps():
    pipeline = gpuaug.transforms.Compose(
        [gpuaug.transforms.Pad(2), make("Segformer", do_resize=False, do_reduce_labels=True)]
    )
    _, (labels,) = load([(gpuaug.Image(photos()[0]), gpuaug.Mask(label_maps()[0]))], pipeline)
    assert labels[0].unique().tolist() == [255]


@pytest.mark.parametrize("batch_size", [1, 2])
def test_lists_of_images_in_a_datasets_transform(batch_size):
    processor = make("Segformer", size=SQUARE, do_reduce_labels=True)
    rows = Dataset.from_dict({"image": photos(), "label": label_maps()})

    def prepared(p):
        return rows.with_transform(lambda b: p(b["image"], b["label"], return_tensors="pt"))

    before = torch.utils.data.DataLoader(prepared(processor), batch_size)
    after = gpuaug.DataLoader(prepared(gpuaug.translate(processor)), batch_size)
    for found, expected in zip(after, before, strict=True):
        assert torch.equal(found["labels"], expected["labels"])
        assert (found["pixel_values"] - expected["pixel_values"]).abs().mean() * 58 < 1


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "LA", "CMYK"])
def test_conversion_to_rgb(mode):
    processor, images = make("Bit"), [photos()[0].convert(mode), photos()[1]]
    if "A" in mode:
        images[0].putalpha(100)
    assert_close(load(gpuaug.translate(processor)(images)["pixel_values"]), processor, images)


def test_files_opened_with_pillows_meanings(tmp_path):
    processor, paths = make("Bit"), [tmp_path / "palette.png", tmp_path / "grey.png"]
    for path, mode in zip(paths, "PL", strict=True):
        photos()[0].convert(mode).save(path)
    leaves = list(map(Image.open, paths))
    found = load(gpuaug.translate(processor)(leaves)["pixel_values"])
    assert_close(found, processor, map(PIL.Image.open, paths))
    with pytest.raises(gpuaug.SampleError, match="palette's indices"):
        load(leaves, processor)


def test_it_still_answers_as_the_processor(tmp_path):
    translated = gpuaug.translate(make("Segformer", size=SQUARE))
    translated.save_pretrained(tmp_path)
    assert transformers.SegformerImageProcessor.from_pretrained(tmp_path).size == translated.size
    assert translated.size["height"] == 64


def test_what_it_cannot_honour_is_refused():
    translated = gpuaug.translate(make("ViT"))
    with pytest.raises(ValueError, match="takes no segmentation_maps"):
        translated(photos()[0], label_maps()[0])
    with pytest.raises(ValueError, match="do_rezise"):
        translated(photos()[0], do_rezise=False)


def test_any_other_processor_runs_as_it_is():
    processor, leaves = make("ConvNext", size={"shortest_edge": 64}), map(gpuaug.Image, photos())
    with pytest.raises(ValueError, match="ConvNextImageProcessor has no translation"):
        gpuaug.translate(processor, strict=True)
    with pytest.warns(gpuaug.GpuaugWarning, match="ConvNextImageProcessor"):
        translated = gpuaug.translate(processor)
    assert_close(load(leaves := list(leaves), translated), processor, photos())
    with pytest.warns(gpuaug.GpuaugWarning, match="needs pixels"):
        assert_close(translated(leaves, return_tensors="pt").pixel_values, processor, photos())
