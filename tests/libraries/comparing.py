import warnings

import numpy as np

import gpuaug


def recorded(code, *arguments):
    """What `code` gives, which must have computed no pixel."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", gpuaug.GpuaugWarning)
        leaf = code(*arguments)
        return leaf.copy()  # A formula on an image would be computed here.


def pixels(leaf):
    with warnings.catch_warnings(action="ignore"):
        return np.asarray(leaf)


def assert_alike(leaf, expected, mean=0.0):
    found, expected = pixels(leaf), np.asarray(expected)
    assert (leaf.shape, found.shape, found.dtype) == (
        expected.shape,
        expected.shape,
        expected.dtype,
    )
    assert abs(found.astype(float) - expected).mean() <= mean
