"""Torch's resampling of a batch whose pictures differ in size."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from gpuaug.backends.kornia.resample import _bilinear


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_shift_by_whole_pixels_is_a_slice_of_each_picture(device):
    generator = torch.Generator().manual_seed(0)
    pictures = [torch.rand(3, *size, generator=generator) for size in ((9, 12), (14, 10))]
    shift = np.array([[1.0, 0, 2], [0, 1, 1], [0, 0, 1]])
    got = _bilinear([one.to(device) for one in pictures], np.stack([shift, shift]), (6, 7))
    assert_close(got.cpu(), torch.stack([one[:, 1:7, 2:9] for one in pictures]))
