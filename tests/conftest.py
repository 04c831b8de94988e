import contextlib
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from gpuaug import _errors, _machine
from gpuaug.backends.choice import resolve_device
from gpuaug.loader import session
from tests import standin

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
# Tests that move GPUAUG_HOME would otherwise compile every kernel again.
os.environ.setdefault("NUMBA_CACHE_DIR", str(_machine.home() / "kernels"))

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
SWEEP = [pytest.mark.gpu, pytest.mark.sweep]


@pytest.fixture(autouse=True)
def card(request, monkeypatch):
    """For a `gpu` test with no real card: the stand-in's ledger. Any fault fails the test."""
    if not request.node.get_closest_marker("gpu"):
        yield None
        return
    is_real = torch.cuda.is_available() and not request.node.get_closest_marker("standin")
    with contextlib.nullcontext() if is_real else standin.installed() as ledger:
        monkeypatch.setenv("GPUAUG_SELF_CHECK", "0")  # Its own tests turn it on again.
        yield ledger
        monkeypatch.undo()  # It may have patched the stand-in's own patches.
    assert is_real or ledger.faults == []


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs ../shared/data")
    return SHARED_DATA


@pytest.fixture(autouse=True)
def _forget_warnings():
    _errors._already_said.clear()


@pytest.fixture(autouse=True)
def _only_gpu_tests_choose_a_gpu(request, monkeypatch):
    """The others compare batches with tensors on the host, on a machine with a card too."""
    if torch.accelerator.is_available() and not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(
            session, "resolve_device", lambda d: resolve_device("cpu" if d == "auto" else d)
        )


@pytest.fixture(scope="session", autouse=True)
def _private_cache_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUAUG_HOME", str(tmp_path_factory.mktemp("gpuaug-home")))
        yield


@pytest.fixture(
    params=[
        pytest.param(("cpu", "cpu"), id="cpu"),
        pytest.param(("kornia", "cpu"), id="kornia"),
        pytest.param(("dali", "cpu"), id="dali"),
        pytest.param(("kornia", "cuda"), id="kornia-cuda", marks=SWEEP),
        pytest.param(("dali", "cuda"), id="dali-cuda", marks=SWEEP),
    ]
)
def backend(request):
    """Loader arguments for each backend: `DataLoader(..., **backend)`."""
    name, device = request.param
    if name == "dali":
        pytest.importorskip("nvidia.dali")
    return {"backend": name, "device": device}
