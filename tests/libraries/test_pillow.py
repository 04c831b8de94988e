"""The same code on Pillow and on gpuaug.pil."""

import pickle
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
import torch
from PIL import ImageDraw, ImageEnhance, ImageFilter, ImageOps, ImageStat
from torchvision import transforms as tv

import gpuaug
from gpuaug import pil
from gpuaug import transforms as T
from tests.libraries.comparing import assert_alike, pixels, recorded
from tests.loading import load

REAL = SimpleNamespace(
    Image=PIL.Image, ImageOps=ImageOps, ImageEnhance=ImageEnhance, ImageStat=ImageStat
)

EXACT = {
    "crop": lambda p, x: x.crop((3, 4.6, 50, 41)),
    "crop outside": lambda p, x: x.crop((-5, 60, 200, 400)),
    **{f"transpose {m.name}": lambda p, x, m=m: x.transpose(m) for m in PIL.Image.Transpose},
    "mirror": lambda p, x: p.ImageOps.flip(p.ImageOps.mirror(x)),
    "expand": lambda p, x: p.ImageOps.expand(x, (0, 1, 7, 9), fill=255),
    "expand by name": lambda p, x: p.ImageOps.expand(x.convert("RGB"), (2, 3), "teal"),
    "nearest": lambda p, x: x.resize((77, 143), p.Image.NEAREST),
    "quarter turn": lambda p, x: x.rotate(270, expand=True),
    "shift": lambda p, x: x.transform((60, 50), p.Image.AFFINE, (1, 0, -4, 0, 1, 9), fillcolor=7),
}
RESAMPLED = {
    "resize": lambda p, x: x.resize((64, 200)),
    "bilinear": lambda p, x: x.resize((41, 33), p.Image.BILINEAR),
    "lanczos": lambda p, x: x.resize((41, 133), p.Image.Resampling.LANCZOS),
    "box": lambda p, x: x.resize((40, 40), p.Image.BILINEAR, box=(5.5, 3, 80, 70)),
    "rotate": lambda p, x: x.rotate(17, fillcolor="white"),
    "rotate, expand": lambda p, x: x.rotate(-40, p.Image.BICUBIC, expand=True),
    "rotate about": lambda p, x: x.rotate(9, p.Image.BILINEAR, 1, (20, 5), (3, -8), fillcolor=90),
    "perspective": lambda p, x: x.transform((80, 70), 2, (1, 0.1, 2, 0, 1, 3, 1e-3, 0), 2),
    "blur": lambda p, x: x.filter(ImageFilter.GaussianBlur(1.3)),
    **{
        name: lambda p, x, name=name: getattr(p.ImageEnhance, name)(x).enhance(1.4)
        for name in ("Brightness", "Color", "Contrast", "Sharpness")
    },
    "grey and back": lambda p, x: p.ImageOps.grayscale(x.crop((0, 0, 50, 50))).convert("RGB"),
}


def both(code, path, mode=None):
    def run(library):
        image = library.Image.open(path)
        return code(library, image.convert(mode) if mode else image)

    leaf, expected = recorded(run, pil), run(REAL)
    assert (leaf.size, leaf.mode) == (expected.size, expected.mode)
    return leaf, expected


@pytest.mark.parametrize("file", ["rgb", "grey", "rgba"])
@pytest.mark.parametrize("name", EXACT)
def test_moving_whole_pixels_is_exact(files, name, file):
    assert_alike(*both(EXACT[name], files[file]))


@pytest.mark.parametrize("name", RESAMPLED)
def test_resampling_matches(files, name):
    assert_alike(*both(RESAMPLED[name], files["rgb"]), mean=2)
    assert_alike(*both(RESAMPLED[name], files["rgb"], "L"), mean=2)


@pytest.mark.parametrize("name", RESAMPLED)
def test_resampling_matches_on_photos(photos, name):
    for path in photos:
        assert_alike(*both(RESAMPLED[name], path, "RGB"), mean=2)


@pytest.mark.parametrize("mode", [None, "RGB", "L"])
@pytest.mark.parametrize("file", ["rgb", "grey", "rgba", "deep", "bits", "palette", "turned"])
def test_each_kind_of_file_opens_as_in_pillow(files, file, mode):
    assert_alike(*both(lambda p, x: x, files[file], mode), mean=1 if file == "turned" else 0)


def test_exif_is_applied_only_when_asked(files):
    leaf, expected = both(lambda p, x: p.ImageOps.exif_transpose(x), files["turned"], "RGB")
    assert leaf.size == (90, 121)
    assert_alike(leaf, expected)


@pytest.mark.parametrize("marks_first", [True, False])
@pytest.mark.parametrize("file", ["ids", "palette"])
@pytest.mark.parametrize(
    "resampled", [lambda x: x.resize((150, 101), 0), lambda x: x.rotate(12, fillcolor=251)]
)
def test_a_mask_keeps_its_ids_and_its_fills(backend, files, resampled, file, marks_first):
    def steps(p, x):
        x = p.ImageOps.expand(resampled(x.transpose(p.Image.FLIP_LEFT_RIGHT)), 4, fill=250)
        return x.crop((-3, 0, x.size[0], x.height + 2))

    mark = gpuaug.Mask if marks_first else lambda x: x
    leaf = recorded(lambda: gpuaug.Mask(steps(pil, mark(pil.Image.open(files[file])))))
    expected = np.array(steps(REAL, PIL.Image.open(files[file])))
    # Pillow turns in 16-bit fixed point, which moves a few samples across a pixel's edge.
    assert (load([leaf], None, backend)[0].cpu().numpy() != expected).mean() < 5e-4


@pytest.mark.parametrize("file", ["palette", "binary", "bits"])
def test_a_mask_that_was_made_grey_holds_the_greys(files, file):
    leaf = recorded(lambda: gpuaug.Mask(pil.Image.open(files[file]).convert("L")))
    np.testing.assert_array_equal(pixels(leaf), PIL.Image.open(files[file]).convert("L"))


def test_it_acts_as_its_array_once_numpy_is_dropped(files):
    def steps(x):
        x = x.astype(np.float32)
        x /= 255
        return x[5:, ::-1].transpose(2, 0, 1)

    with open(files["rgb"], "rb") as file, pil.Image.open(file) as image:
        leaf = recorded(steps, image)
    assert_alike(leaf, steps(np.array(PIL.Image.open(files["rgb"]))), mean=1e-6)
    assert leaf.size == 3 * 85 * 121


def test_after_to_tensor_it_acts_as_the_tensor(files):
    def steps(transforms, image):
        tensor = transforms.ToTensor()(image.convert("RGB"))
        return tensor[1:, 2 : tensor.size(1) // 2, :30]

    leaf = recorded(steps, T, pil.Image.open(files["rgb"]))
    assert_alike(leaf, steps(tv, PIL.Image.open(files["rgb"])), mean=1e-6)
    target = gpuaug.Mask(T.ToTensor()(pil.Image.open(files["bits"]).convert("L")), dtype=torch.half)
    assert load([target]).unique().tolist() == [0, 1]


def drawn_on(p, x):
    x = x.resize((60, 60), 0)
    draw = ImageDraw.Draw(x)
    draw.rectangle((5, 5, 20, 20), fill="red")
    before = x.copy()
    draw.line((0, 0, 50, 50))
    return p.Image.blend(before, x, 0.5).crop((0, 0, 40, 40))


def pasted(p, x):
    canvas = p.Image.new("RGB", (130, 130), (9, 8, 7))
    canvas.paste(x, (4, 20))
    return canvas.transpose(0)


def thumbnail(p, x):
    x.thumbnail((50, 50))
    return x


def accessed(p, x):
    access = x.load()
    access[1, 2] = access[30, 30]
    return x


COMPUTED = {
    "drawn on": drawn_on,
    "pasted": pasted,
    "thumbnail": thumbnail,
    "accessed": accessed,
    "enhanced": lambda p, x: p.ImageEnhance.Contrast(x.convert("RGBA")).enhance(1.5),
    "measured": lambda p, x: x.point(lambda v: v * 99 / p.ImageStat.Stat(x).mean[0]),
    "other filter": lambda p, x: x.filter(ImageFilter.SHARPEN).resize((9, 9), p.Image.BOX),
    "other space": lambda p, x: x.convert("HSV").crop((1, 1, 30, 30)).convert("RGB"),
    "split": lambda p, x: p.Image.merge("RGB", x.split()[::-1]),
    "other function": lambda p, x: p.ImageOps.autocontrast(p.ImageOps.fit(x, (30, 30))),
}


@pytest.mark.parametrize("name", COMPUTED)
def test_any_other_name_is_pillows_on_computed_pixels(files, name):
    with pytest.warns(gpuaug.GpuaugWarning, match=r"needs pixels.*test_pillow\.py:\d+"):
        leaf = COMPUTED[name](pil, pil.Image.open(files["rgb"]))
    expected = np.array(COMPUTED[name](REAL, PIL.Image.open(files["rgb"])))
    found = load([pickle.loads(pickle.dumps(leaf))], dtype=torch.uint8)[0].permute(1, 2, 0)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.filterwarnings("ignore::gpuaug.GpuaugWarning")
def test_a_palette_outlives_recorded_steps(files):
    def steps(p):
        return p.Image.open(files["palette"]).resize((50, 41)).convert("RGB")

    assert_alike(steps(pil), steps(REAL))


def test_what_describes_the_file_computes_nothing(files):
    def facts(p):
        image = p.Image.open(Path(files["turned"]))
        image.load()
        return (
            image.format,
            image.getexif()[0x112],
            image.getbands(),
            isinstance(image, p.Image.Image),
        )

    assert recorded(lambda: [*facts(pil)]) == [*facts(REAL)]
    assert pil.ImageFilter is ImageFilter
    assert pil.UnidentifiedImageError is PIL.UnidentifiedImageError


def test_the_warning_for_an_array_shows_the_line_without_it(files):
    image = pil.Image.open(files["rgb"])
    with pytest.warns(gpuaug.GpuaugWarning, match=re.escape("`found = image.astype('f') / 255`")):
        found = np.array(image, dtype="f") / 255
    np.testing.assert_allclose(found * 255, PIL.Image.open(files["rgb"]), atol=1e-4)


def test_a_missing_file_is_named_by_the_loader(tmp_path):
    with pytest.raises(gpuaug.SampleError, match=r"gone\.png"):
        load([pil.Image.open(tmp_path / "gone.png").convert("RGB").resize((4, 4))])
