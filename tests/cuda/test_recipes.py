"""The README's example and `streets`, from the loader's arguments to a batch on the card."""

import contextlib
import re
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch

import gpuaug
from gpuaug import transforms as T
from gpuaug.backends import routes
from gpuaug.backends.selfcheck.verdicts import absence
from tests.loading import blocks, waves

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::gpuaug.GpuaugWarning")]
# Triton's interpreter may be that slow.
pytestmark.append(pytest.mark.filterwarnings("ignore:No batch has arrived"))
pytest.importorskip("triton", minversion="3.6")

README = Path(__file__).parents[2] / "README.md"


def mean_levels(found, expected):
    return 255 * (found.cpu() - expected).abs().flatten(1).mean(1).max()


@pytest.fixture
def without_dali(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)


@pytest.mark.usefixtures("without_dali")
def test_the_readmes_example_gives_the_right_batch_through_the_kernel(
    shared_data, tmp_path, monkeypatch, card
):
    (folder := tmp_path / "photos" / "all").mkdir(parents=True)
    for photo in sorted(shared_data.glob("photos/*/*"))[::12]:
        (folder / f"{photo.stem}.jpg").symlink_to(photo)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GPUAUG_SELF_CHECK")
    # A real card's timings might favour the cpu backend.
    monkeypatch.setattr(
        routes, "choose", lambda passed, _, size: routes.candidates(passed, size)[0]
    )
    example = re.search(r"```python\n(.*?)```", README.read_text(), re.DOTALL)[1]
    names = {"__name__": "example"}
    torch.manual_seed(0)
    with pytest.warns(gpuaug.GpuaugWarning, match="nvidia.dali is not installed"):
        exec(example, names)
    with names["loader"] as loader:
        assert "resample: the fused Triton kernel on cuda:0" in loader.explain()
    torch.manual_seed(0)
    options = {"shuffle": True, "transform": names["transform"], "device": "cpu"}
    expected, labels = next(iter(gpuaug.DataLoader(loader.dataset, 8, **options)))
    images = names["images"]
    assert (images.device, images.shape) == (torch.device("cuda:0"), (8, 3, 224, 224))
    assert names["labels"] == labels
    assert mean_levels(images, expected) < 0.5  # The CPU rounds after a resize.
    assert card is None or card.count("triton images")


@pytest.fixture
def readme(photos):
    """Its steps, on smaller pictures."""
    samples = [(photo, index) for index, photo in enumerate(photos[:4])]
    return samples, T.Compose([T.RandomRotation(30), T.Resize((32, 32))])


@pytest.fixture
def streets(tmp_path):
    samples = []
    for number in range(4):
        image, mask = (tmp_path / f"{number}.{kind}.png" for kind in ("image", "mask"))
        PIL.Image.fromarray(np.roll(waves(32, 64), 9 * number, 1)).save(image)
        PIL.Image.fromarray(blocks(32, 64, 4) + number).save(mask)
        samples.append((gpuaug.Image(image), gpuaug.Mask(mask)))
    geometry = [T.RandomRotation(10), T.RandomZoom((0.5, 2)), T.RandomCrop((16, 32))]
    return samples, T.Compose([*geometry, T.RandomHorizontalFlip(), T.Normalize(0.45, 1.0)])


@pytest.mark.parametrize("setting", ["plain", "workers", "side stream", "second card", "break"])
@pytest.mark.parametrize("cache", [None, "device"])
@pytest.mark.parametrize("recipe", ["readme", "streets"])
def test_a_later_pass_neither_waits_nor_races_nor_leaks(
    request, recipe, cache, setting, card, no_hidden_waits, bytes_gained, monkeypatch
):
    if setting == "second card" and torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    if recipe == "streets" or setting != "plain":
        monkeypatch.setattr(routes, "choose", lambda *_: "triton")  # The plain one may take DALI.
    samples, transform = request.getfixturevalue(recipe)
    device = torch.device("cuda", int(setting == "second card"))
    options = {"transform": transform, "seed": 3, "shuffle": True, "cache": cache}
    with gpuaug.DataLoader(samples, 2, device="cpu", **options) as loader:
        list(loader)
        expected = list(loader)
    stream = torch.cuda.Stream(device) if setting == "side stream" else None
    options |= {"device": device, "num_workers": 2 * (setting == "workers")}
    found = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(pytest.warns() if absence("dali") else contextlib.nullcontext())
        loader = stack.enter_context(gpuaug.DataLoader(samples, 2, **options))
        stack.enter_context(torch.cuda.stream(stream))
        list(loader)
        with no_hidden_waits():
            for batch in loader:
                assert batch[0].device == device
                found.append([part.clone() for part in batch])
                if setting == "break":
                    break
        found = [[part.cpu() for part in batch] for batch in found]
        del batch
    assert len(found) == (1 if setting == "break" else 2)
    for (images, targets), (right_images, right_targets) in zip(found, expected, strict=False):
        assert mean_levels(images, right_images) < 2
        assert torch.equal(targets, right_targets)
    assert bytes_gained() == 0
    if card is not None:
        assert {launch.stream.device for launch in card.launches} == {device}
