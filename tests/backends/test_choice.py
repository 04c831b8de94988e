import subprocess
import sys
import warnings

import pytest
import torch

from gpuaug import GpuaugWarning
from gpuaug._errors import BackendUnavailable
from gpuaug.backends import choice
from gpuaug.backends.choice import open_backend, resolve_device
from gpuaug.backends.selfcheck.verdicts import Verdict

CPU, CARD = torch.device("cpu"), torch.device("cuda", 0)
PLANAR = torch.contiguous_format
without_a_card = pytest.mark.skipif(
    torch.cuda.is_available(), reason="needs a machine with no card"
)


def pretend_cards(monkeypatch, count, current=0, holding=()):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda card: 512 * (card in holding))


@pytest.mark.parametrize(
    ("rank", "count", "current", "holding", "expected"),
    [
        ("", 4, 2, (), 2),
        ("3", 4, 0, (), 3),
        ("3", 4, 1, (), 1),  # The user called set_device.
        ("3", 4, 0, (0,), 0),  # The user's model is on card 0.
        ("3", 4, 0, (0, 3), 3),
        ("3", 1, 0, (), 0),  # Each rank sees only its own card.
    ],
)
def test_auto_takes_this_ranks_card(monkeypatch, rank, count, current, holding, expected):
    pretend_cards(monkeypatch, count, current, holding)
    monkeypatch.setenv("LOCAL_RANK", rank)
    assert resolve_device("auto") == torch.device("cuda", expected)


@pytest.mark.parametrize("expected", ["mps", "cpu"])
def test_auto_without_a_card(monkeypatch, expected):
    pretend_cards(monkeypatch, 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: expected == "mps")
    assert resolve_device("auto") == torch.device(expected)


def test_a_named_card_must_exist(monkeypatch):
    pretend_cards(monkeypatch, 2, current=1)
    assert resolve_device("cuda") == resolve_device(1) == torch.device("cuda", 1)
    with pytest.raises(BackendUnavailable, match="sees 2 card"):
        resolve_device("cuda:2")
    pretend_cards(monkeypatch, 0)
    with pytest.raises(BackendUnavailable, match="Change runtime type"):
        resolve_device("cuda")


@pytest.mark.parametrize(("name", "expected"), [("auto", "cpu"), ("kornia", "kornia")])
def test_the_cpu_needs_no_subprocess(monkeypatch, name, expected):
    monkeypatch.setattr(subprocess, "run", None)
    assert open_backend(name, CPU, PLANAR).name == expected


def test_a_named_backend_that_cannot_run_says_why(monkeypatch):
    with pytest.raises(ValueError, match="'dali', 'kornia', 'cpu'"):
        open_backend("opencv", CPU, PLANAR)
    with pytest.raises(BackendUnavailable, match="needs CUDA"):
        open_backend("dali", torch.device("mps"), PLANAR)
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    with pytest.raises(BackendUnavailable, match=r"not installed.*pip install"):
        open_backend("dali", CPU, PLANAR)


@pytest.fixture
def failing(monkeypatch):
    """The paths that the self-check is to report as failed."""
    paths = set()

    def verdicts_on(wanted, device):
        return {p: Verdict(p, "failed" if p in paths else "ok", f"{p} broke") for p in wanted}

    monkeypatch.setattr(choice, "verdicts_on", verdicts_on)
    return paths


@pytest.mark.parametrize(
    ("broken", "expected", "use_triton"),
    [({"dali"}, "kornia", True), ({"dali", "triton"}, "kornia", False), ({"kornia"}, "cpu", None)],
)
def test_auto_falls_back_and_says_why_once(failing, broken, expected, use_triton):
    failing |= broken
    with pytest.warns(GpuaugWarning) as said:
        backend, _ = (open_backend("auto", CARD, PLANAR) for _ in range(2))
    assert (backend.name, getattr(backend, "use_triton", None)) == (expected, use_triton)
    assert len(said) == 1
    assert all(f"{path} broke" in " ".join(backend.notes) for path in broken)
    assert all(f"{path} broke" in str(said[0].message) for path in broken)


def test_auto_takes_dali_for_files_and_triton_for_pixels(failing, monkeypatch):
    pytest.importorskip("nvidia.dali")
    monkeypatch.setattr("gpuaug.backends.dali.DaliBackend.try_device", lambda self: None)
    with warnings.catch_warnings(action="error", category=GpuaugWarning):
        backend = open_backend("auto", CARD, PLANAR)
    assert (backend.name, backend._takes_pixels, backend._rest.use_triton) == ("dali", False, True)


@without_a_card
def test_dali_without_a_driver_raises_if_named_and_else_gives_way(failing):
    pytest.importorskip("nvidia.dali")
    with pytest.raises(BackendUnavailable, match="driver"):
        open_backend("dali", CARD, PLANAR)
    with pytest.warns(GpuaugWarning, match="driver"):
        assert open_backend("auto", CARD, PLANAR).name == "kornia"


def test_the_check_and_the_kernels_can_be_turned_off(failing, monkeypatch):
    pytest.importorskip("triton")
    failing.add("triton")
    assert "triton broke" in open_backend("kornia", CARD, PLANAR).notes[0]
    monkeypatch.setenv("GPUAUG_SELF_CHECK", "0")
    assert open_backend("kornia", CARD, PLANAR).use_triton
    monkeypatch.setenv("GPUAUG_TRITON", "0")
    assert not open_backend("kornia", CARD, PLANAR).use_triton
