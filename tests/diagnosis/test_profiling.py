import json
import sys
import time

import cv2
import numpy as np
import PIL.Image
import pytest
import torch
import torchvision
from skimage import io, transform
from torchvision.transforms import v2

import gpuaug
from gpuaug.diagnosis import profiling


class Calling(torch.utils.data.Dataset):
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.function(index)


def replacements_in(dataset):
    return {call.name: call.replacement for call in gpuaug.profile(dataset, 3).calls}


@pytest.fixture
def photo(tmp_path):
    (tmp_path / "cat").mkdir()
    PIL.Image.effect_noise((64, 48), 50).convert("RGB").save(path := tmp_path / "cat" / "0.jpg")
    return path


def test_only_the_outermost_calls_are_named(photo):
    def helper(image):
        return transform.rescale(transform.rotate(image, 10), 0.5, channel_axis=-1)

    found = replacements_in(Calling(lambda _: helper(io.imread(photo))))

    assert {name: ours for name, ours in found.items() if ".py:" not in name} == {
        "skimage.io.imread": "gpuaug.skimage.imread",
        "skimage.transform.rotate": "gpuaug.skimage.rotate",
        "skimage.transform.rescale": "gpuaug.skimage.rescale",
    }


def test_pillow_and_c_functions(photo):
    def fetch(_):
        pixels = np.array(PIL.Image.open(photo))
        PIL.Image.open(photo).convert("RGB").rotate(5)
        return torch.from_numpy(cv2.resize(pixels, (8, 8)).astype(np.float32))

    assert replacements_in(Calling(fetch)).items() >= {
        ("PIL.Image.open", "gpuaug.Image(path)"),
        ("numpy.array", "gpuaug.Image(path)"),  # Pillow decodes only when it is asked for pixels.
        ("PIL.Image.rotate", "gpuaug.transforms.RandomRotation"),
        ("cv2.resize", "gpuaug.transforms.Resize"),
        ("numpy.ndarray.astype", None),
        ("torch.from_numpy", None),
    }


@pytest.mark.parametrize("module", [v2, torchvision.transforms])
def test_installed_datasets_and_compose_are_seen_through(photo, module):
    steps = module.Compose([module.RandomResizedCrop(16), module.ColorJitter(0.4)])
    dataset = torchvision.datasets.ImageFolder(photo.parents[1], steps)

    found = replacements_in(torch.utils.data.DataLoader(torch.utils.data.Subset(dataset, [0])))

    for name in ("RandomResizedCrop", "ColorJitter"):
        assert found[f"{module.__name__}.{name}"] == f"gpuaug.transforms.{name}"
    assert found["PIL.Image.convert"] == "gpuaug.Image(path)"


def test_shares_leave_out_imports_and_set_up(tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("import select\nselect.select([], [], [], 0.5)")
    monkeypatch.syspath_prepend(tmp_path)
    calls = []

    def fetch(index):
        calls.append(index)
        if len(calls) == 1:
            sum(range(100))
        if len(calls) == 3:
            import slow_to_import  # noqa: F401
        time.sleep(0.05)

    report = gpuaug.profile(Calling(fetch), 4)

    del sys.modules["slow_to_import"]
    assert report.calls[0].name == "time.sleep"
    assert not {"sum", "select.select"} & {call.name for call in report.calls}
    assert sum(call.share for call in report.calls) == pytest.approx(1)
    assert json.loads(json.dumps(report.as_dict()))["samples"] == 4


def test_operators_are_charged_to_their_line_which_stays_text():
    def fetch(_):
        big = np.ones((900, 900))
        return (big**1.7 < big) * big, "<b>"

    report = gpuaug.profile(Calling(fetch), 4)

    assert "return (big**1.7 < big)" in repr(report)
    assert "&lt;b&gt;" in report._repr_html_()


def test_streams_errors_and_hooks():
    def stream():
        for _ in range(3):
            yield time.sleep(0.02)

    hooks = sys.gettrace(), sys.getprofile()
    report = gpuaug.profile(stream())
    assert (report.samples, report.calls[0].name) == (2, "time.sleep")
    divisors = iter([1, 0])
    with pytest.raises(ZeroDivisionError):
        gpuaug.profile(Calling(lambda _: 1 / next(divisors)))
    assert (sys.gettrace(), sys.getprofile()) == hooks
    with pytest.raises(ValueError, match="too few samples"):
        gpuaug.profile([])
    with pytest.raises(TypeError, match="dataset or a loader"):
        gpuaug.profile(3)


def test_every_replacement_exists():
    assert set(profiling._STEPS.values()) <= set(gpuaug.transforms.__all__)
