"""Turns the loader's `backend` and `device` into something that runs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from gpuaug._errors import BackendUnavailable, warn_once
from gpuaug.backends import routes
from gpuaug.backends.base import Backend, gist
from gpuaug.backends.selfcheck.verdicts import TIMING, Verdict, absence, passed_in, verdicts_on

if TYPE_CHECKING:
    from gpuaug.backends.kornia import KorniaBackend

BACKENDS = ("auto", "dali", "kornia", "cpu")
PATHS_OF_AUTO = {"cuda": ("kornia", "triton", "dali", TIMING)}
_DALI_ERRORS = (ImportError, OSError, RuntimeError)


def resolve_device(device: str | int | torch.device) -> torch.device:
    """A device that exists, with its index if it is a CUDA one."""
    if isinstance(device, str) and device == "auto":
        if torch.cuda.is_available():
            return torch.device("cuda", _card_of_this_rank())
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda":
        return _existing_card(device)
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise BackendUnavailable('device="mps" needs a Mac with Apple silicon. Use device="auto".')
    return torch.device("cpu") if device.type == "cpu" else device


def _card_of_this_rank() -> int:
    current = torch.cuda.current_device()
    rank = os.environ.get("LOCAL_RANK", "")
    if current or not rank.isdigit():
        return current
    own = int(rank) % torch.cuda.device_count()
    # Card 0 is current by default too, so only tensors on it show that the user chose it.
    chose_first = torch.cuda.memory_allocated(0) and not torch.cuda.memory_allocated(own)
    return 0 if chose_first else own


def _existing_card(device: torch.device) -> torch.device:
    if not torch.cuda.is_available():
        cause = "finds no NVIDIA card and driver" if torch.version.cuda else "is built without CUDA"
        raise BackendUnavailable(
            f'device="{device}" cannot be used: torch {cause}. On Colab, choose a GPU under '
            'Runtime > Change runtime type. Or use device="auto".'
        )
    if device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    if device.index >= (count := torch.cuda.device_count()):
        raise BackendUnavailable(
            f'device="{device}" cannot be used: torch sees {count} card(s). Choose a lower index, '
            "or check CUDA_VISIBLE_DEVICES."
        )
    return device


def open_backend(name: str, device: torch.device, memory_format: torch.memory_format) -> Backend:
    """A named backend runs or raises. Only "auto" falls back, and it says why."""
    if name not in BACKENDS:
        raise ValueError(f"backend is {name!r}. Choose one of {', '.join(map(repr, BACKENDS))}.")
    if name == "cpu" or (name == "auto" and device.type == "cpu"):
        return routes.on_the_cpu(device, memory_format)
    if name == "auto":
        return _best(device, memory_format)
    if name == "dali":
        return _dali(device, memory_format)
    return _kornia(device, memory_format)


def _best(device: torch.device, memory_format: torch.memory_format) -> Backend:
    verdicts = _verdicts(PATHS_OF_AUTO.get(device.type, ("kornia",)), device)
    timing = verdicts.pop(TIMING, None)
    reasons = [str(verdict) for verdict in verdicts.values() if verdict.status != "ok"]
    passed, timings = passed_in(verdicts), timing.timings if timing else ()
    # Plain torch needs no proof: a card that admits only one process can give none.
    if verdicts["kornia"].status == "failed":
        backend, timing = routes.on_the_cpu(device, memory_format), None
    else:
        host_decoded = _kornia(device, memory_format)
        try:
            backend = _routed(host_decoded, passed, timings)
        except _DALI_ERRORS as error:
            reasons.append(str(Verdict("dali", "failed", gist(error))))
            passed.remove("dali")
            backend = _routed(host_decoded, passed, timings)
    backend.notes[:] = dict.fromkeys([*reasons, *backend.notes])
    if timing is not None:
        backend.notes.append(account_of(passed, timing))
    if reasons:
        warn_once(
            f'backend="auto" is using "{backend.name}" on {device}, without what did not pass '
            f"its check. {' '.join(reasons)} Run `gpuaug check` to try again."
        )
    return backend


def _routed(
    host_decoded: KorniaBackend, passed: Sequence[str], timings: Sequence[routes.Timing]
) -> Backend:
    small, large = (routes.choose(passed, timings, size) for size in routes.SIZES)
    if (small, large) == ("dali-card", "dali"):  # They treat a large file alike.
        large = small
    backends = {route: routes.open_route(route, host_decoded) for route in {small, large}}
    if small == large != "cpu":  # It passes on to `host_decoded` whatever it does not take.
        return backends[small]
    return routes.RoutedBackend(backends[small], backends[large], host_decoded)


def account_of(passed: Sequence[str], timing: Verdict) -> str:
    """Which routes "auto" takes, and why."""
    untimed = [f"The routes could not be timed ({timing.detail or 'none ran'})."]
    return "\n".join([*untimed * (not timing.timings), *routes.account(passed, timing.timings)])


def _verdicts(paths: Sequence[str], device: torch.device) -> dict[str, Verdict]:
    paths = turned_on(paths)
    if _is_off("GPUAUG_SELF_CHECK"):
        return {path: absence(path) or Verdict(path, "ok", "not checked") for path in paths}
    return verdicts_on(paths, device)


def turned_on(paths: Sequence[str]) -> list[str]:
    return [path for path in paths if path != "triton" or not _is_off("GPUAUG_TRITON")]


def _is_off(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("0", "false", "no", "off")


def _kornia(device: torch.device, memory_format: torch.memory_format) -> KorniaBackend:
    from gpuaug.backends.kornia import KorniaBackend

    triton = _verdicts(["triton"], device).get("triton") if device.type == "cuda" else None
    backend = KorniaBackend(device, memory_format, triton is not None and triton.status == "ok")
    if triton is not None and not backend.use_triton:
        backend.notes.append(str(triton))
    return backend


def _dali(device: torch.device, memory_format: torch.memory_format) -> Backend:
    otherwise = 'Or use backend="auto".'
    if device.type not in ("cuda", "cpu"):
        raise BackendUnavailable(f'backend="dali" needs CUDA, and cannot use {device}. {otherwise}')
    if missing := absence("dali"):
        raise BackendUnavailable(f'backend="dali" cannot run. {missing} {otherwise}')
    try:
        from gpuaug.backends.dali import DaliBackend

        # Triton takes the device cache's pixels, and so those too that did not fit there.
        rest = _kornia(device, memory_format)
        backend = DaliBackend(device, memory_format, rest, takes_pixels=not rest.use_triton)
        backend.try_device()
    except _DALI_ERRORS as error:
        verdict = Verdict("dali", "failed", gist(error))
        raise BackendUnavailable(f'backend="dali" cannot run. {verdict} {otherwise}') from error
    return backend
