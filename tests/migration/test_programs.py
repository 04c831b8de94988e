"""Twenty programs in the manner of public repositories, before and after their move to gpuaug."""

import functools
import linecache
import random
import warnings

import numpy as np
import PIL.ImageFile
import pytest
import torch

import gpuaug
from gpuaug.samples import nest
from gpuaug.samples.jobs import Job
from tests.migration import data, edits
from tests.migration.distributions import assert_alike

pytestmark = pytest.mark.filterwarnings("ignore:ShiftScaleRotate")

# Their training pipelines are translated, and so draw from the loader's seed and not from theirs.
DRAWN_BY_GPUAUG = [
    *(name for name in edits.NAMES if name.startswith("albumentations")),
    *("timm_deit", "torchvision_classes", "torchvision_detection"),
]
# Hugging Face's `datasets` decodes each file before the user's code sees it.
COMPUTES_PIXELS = ["transformers_vit"]
# These meet the two differences in the manual: a resize and a turn are sampled once, and Pillow
# breaks exact ties both ways within one row.
MOVES_MASK_EDGES = ["torchvision_joint", "torchvision_segmentation"]
PASSES = 25


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return data.write(tmp_path_factory.mktemp("scenes"))


@functools.cache
def program(name, version):
    source, file = version(name), f"{version.__name__}/{name}.py"
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    exec(compile(source, file, "exec"), names := {"__name__": name})
    return names["get_loader"]


def batches(root, name, version, train, count=1):
    """Each as a dict from an entry's path to its value."""
    loader = program(name, version)(root, train)
    assert (type(loader) is gpuaug.DataLoader) == (version is edits.migrated)
    for value in vars(loader.dataset).values():
        getattr(value, "set_random_seed", int)(0)  # Albumentations keeps generators of its own.
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", gpuaug.GpuaugWarning)
        warnings.filterwarnings("ignore", "__getitem__ takes")  # That depends on the machine.
        found = [dict(nest.ends(batch)) for _ in range(count) for batch in loader]
    assert len(found) == count
    return found


def is_pixels(value):
    return torch.is_tensor(value) and value.ndim >= 3 and min(value.shape[-2:]) > 40


def is_image(value):
    """As against a label map. No program has masks of more than twenty ids."""
    return is_pixels(value) and len(value.unique()) > 20


def in_unit_range(image):
    """gpuaug batches uint8 pixels as floats."""
    return image / 255 if image.dtype == torch.uint8 else image.float()


def assert_only_edges_differ(found, expected):
    """Each id is the library's there or a pixel away, and no shift of its mask would fit better."""
    height, width = expected.shape[-2:]
    padded = torch.nn.functional.pad(expected, (1, 1, 1, 1), mode="replicate")
    shifts = [padded[:, y : y + height, x : x + width] for y in range(3) for x in range(3)]
    matches = torch.stack(shifts) == found
    assert matches.any(0)[:, 1:-1, 1:-1].all()
    assert (matches.sum((2, 3)).argmax(0) == 4).all()


@pytest.mark.parametrize(
    ("name", "train"),
    [(n, t) for n in edits.NAMES for t in (False, True) if not (t and n in DRAWN_BY_GPUAUG)],
)
def test_the_same_draws_give_the_same_batch(root, name, train):
    (before,), (after,) = (batches(root, name, v, train) for v in (edits.original, edits.migrated))
    assert list(after) == list(before)
    for path, expected in before.items():
        found = after[path]
        if is_image(expected):
            expected = in_unit_range(expected)
            assert found.shape == expected.shape
            # The pictures span about all 255 levels, whatever the program scales them to.
            levels = (found - expected).abs() * 255 / (expected.max() - expected.min())
            assert levels.mean((-3, -2, -1)).max() < 2, path
        elif is_pixels(expected):
            assert found.shape == expected.shape
            if name in MOVES_MASK_EDGES:
                assert_only_edges_differ(found, expected)
            else:
                assert torch.equal(found.double(), expected.double()), path
            assert found.dtype == (torch.float32 if expected.is_floating_point() else torch.int64)
        elif torch.is_tensor(expected):
            torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-5)
        else:
            assert found == expected


def by_sample(found):
    """For each entry of the nest, every sample's tensor. A `collate_fn` may have left a tuple."""
    columns = {}
    for path, value in (item for batch in found for item in batch.items()):
        if torch.is_tensor(value):
            is_apart = path[1:] and isinstance(path[1], int)
            columns.setdefault(path[:1] + path[2:], []).extend([value] if is_apart else value)
    return columns


def statistics(columns):
    """Numbers that wrong draws would shift, or a target that had come away from its image."""
    images = next(iter(columns.values()))
    greys = [image.mean(0) - image.mean() for image in images]
    for column in columns.values():
        yield [value.double().sum().item() for value in column]
        if min(column[0].shape[-2:], default=0) > 40:
            maps = [value.float().reshape(-1, *value.shape[-2:]).mean(0) for value in column]
            yield [each.std().item() for each in maps]
            yield [(each[:, :20].mean() - each[:20].mean()).item() for each in maps]
            yield [(each * grey).mean().item() for each, grey in zip(maps, greys, strict=True)]
        elif column[0].shape[1:] == (4,):
            yield list(map(len, column))
            yield [under(boxes, grey) for boxes, grey in zip(column, greys, strict=True)]


def under(boxes, grey):
    return sum(grey[y0:y1, x0:x1].sum().item() for x0, y0, x1, y1 in boxes.round().int().tolist())


@pytest.mark.parametrize("name", DRAWN_BY_GPUAUG)
def test_translated_draws_give_the_same_kind_of_batch(root, name):
    before, after = (
        by_sample(batches(root, name, version, True, PASSES))
        for version in (edits.original, edits.migrated)
    )
    assert list(after) == list(before)
    for path, (expected, *_) in before.items():
        assert after[path][0].dtype == expected.dtype
        assert after[path][0].shape[1:] == expected.shape[1:]
    for found, expected in zip(statistics(after), statistics(before), strict=True):
        assert_alike(found, expected, slack=0.05 * np.std(expected))


def test_at_least_eighteen_compute_no_pixel():
    assert len(edits.NAMES) == 20
    assert len(COMPUTES_PIXELS) <= 2


@pytest.mark.parametrize("name", edits.NAMES)
def test_getitem_computes_no_pixel(root, name, monkeypatch):
    """Each way to pixels is watched: gpuaug's own, and Pillow's, which scikit-image reads with."""
    computed = []

    def watch(owner, method):
        real = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *a, **k: computed.append(method) or real(*a, **k))

    watch(Job, "render_now")
    watch(PIL.ImageFile.ImageFile, "load")
    watch(pytest.importorskip("cv2"), "imread")
    for train in (False, True):
        dataset = program(name, edits.migrated)(root, train).dataset
        for index in range(16):
            sample = dataset[index % 8]
            assert not any(is_pixels(value) for _, value in nest.ends(sample))
    assert bool(computed) == (name in COMPUTES_PIXELS), computed
