"""Holds the manual's tables of what is recorded to the code."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest

from gpuaug.pil.methods import PillowMethods
from gpuaug.samples.arrays.functions import FUNCTIONS

DOCS = Path(__file__).parents[2] / "docs"
ROWS = {
    title.strip("`"): set(re.findall(r"`(\w+)`", names))
    for page in ("migrate-skimage.md", "migrate-pillow-opencv.md")
    for title, names in re.findall(r"^\| (.*) \| (`.*) \|$", (DOCS / page).read_text(), re.M)
}
MODULES = [
    "cv2",
    *(f"pil.{name}" for name in ("Image", "ImageEnhance", "ImageOps")),
    *(f"skimage.{name}" for name in ("color", "exposure", "filters", "io", "transform", "util")),
]


@pytest.mark.parametrize("name", MODULES)
def test_a_modules_row_lists_what_it_records(name):
    assert ROWS[name] == set(importlib.import_module(f"gpuaug.{name}").__all__) - {"Image", "new"}


def test_the_methods_are_those_that_record():
    recording = {name for name, each in vars(PillowMethods).items() if hasattr(each, "__wrapped__")}
    recording -= {"has"}
    assert ROWS["An image's methods"] == recording


def test_numpys_row_lists_the_functions_of_images():
    of_masks = {np.full_like, np.isin, np.ones_like, np.where, np.zeros_like}
    others = {np.amax, np.amin, np.ndim, np.shape}
    assert {getattr(np, name) for name in ROWS["numpy"]} == FUNCTIONS.keys() - of_masks - others
