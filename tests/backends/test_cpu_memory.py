"""The CPU kernels use raw addresses, so they run here beside pages that fault when touched."""

import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, mmap
import numpy as np, torch
import gpuaug
from gpuaug import transforms as T

page = mmap.PAGESIZE
memory = np.frombuffer(mmap.mmap(-1, 6 * page), np.uint8)
for guard in (0, 5 * page):
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + guard), page, 0) == 0
room = memory[page : 5 * page]
room[:] = 200

torch.manual_seed(0)
rng = np.random.default_rng(0)
steps = [
    T.RandomRotation(180, fill=200), T.RandomRotation(180, padding_mode="edge"), T.Pad(9, 200),
    T.RandomZoom((0.05, 30), fill=200), T.Resize((9, 17)), T.RandomResizedCrop(11),
    T.RandomHorizontalFlip(), T.RandomVerticalFlip(), T.RandomAffine(0, (1, 1), fill=200),
]
for _ in range(1500):
    shape = (*rng.choice([1, 2, 3, 8, 9, 40], 2), rng.choice([1, 3, 3, 3]))
    size = np.prod(shape)
    pixels = (room[:size] if rng.random() < 0.5 else room[-size:]).reshape(shape)
    chain = T.Compose([steps[at] for at in rng.integers(len(steps), size=rng.integers(1, 4))])
    ids = room[-shape[0] * shape[1] :].reshape(shape[:2])
    image, mask = chain(gpuaug.Image(pixels), gpuaug.Mask(ids, fill=200))
    assert (np.asarray(image) == 200).all() and (np.asarray(mask) == 200).all(), (shape, chain)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_no_kernel_reads_outside_its_source():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
