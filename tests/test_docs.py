"""Runs the manual's examples, and holds the manual to the public names."""

import re
import warnings
from dataclasses import asdict
from pathlib import Path

import PIL.Image
import pytest

import gpuaug
from tests.loading import blocks, waves

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"(<!-- not run -->\s*)?^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def examples(page):
    return [code for skipped, code in EXAMPLE.findall(page.read_text()) if not skipped]


@pytest.fixture
def _scratch_folder(tmp_path, monkeypatch):
    pictures = {
        "photos/cat/{}.jpg": waves(240, 320),
        "photos/dog/{}.jpg": 255 - waves(240, 320),
        "streets/images/{}.png": waves(128, 256),
        "streets/masks/{}.png": blocks(128, 256) % 4,
    }
    for name, pixels in pictures.items():
        (tmp_path / name).parent.mkdir(parents=True)
        for number in range(8):
            PIL.Image.fromarray(pixels).save(tmp_path / name.format(number))
    monkeypatch.chdir(tmp_path)
    for limit, value in asdict(gpuaug.limits).items():  # So that an example's change is undone.
        monkeypatch.setattr(gpuaug.limits, limit, value)


@pytest.mark.usefixtures("_scratch_folder")
@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_examples_run(page):
    names = {"__name__": "example"}
    for code in examples(page):
        with warnings.catch_warnings(record=True, action="always") as caught:
            exec(compile(code, str(page), "exec"), names)
        said = [str(w.message) for w in caught if issubclass(w.category, gpuaug.GpuaugWarning)]
        assert bool(said) == ("# Warns" in code), (said, code)
    for value in names.values():
        if isinstance(value, gpuaug.DataLoader):
            value.close()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


@pytest.mark.parametrize("module", [gpuaug, gpuaug.transforms, gpuaug.skimage, gpuaug.datasets])
def test_the_reference_lists_every_public_name(module):
    listed = set(re.findall(r"`(?:gpuaug\.)?(\w+)", (ROOT / "docs" / "reference.md").read_text()))
    assert set(module.__all__) - listed == set()
