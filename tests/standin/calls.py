"""Rewrites torch's calls before its bindings see "cuda" or pinning, and start the driver."""

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.standin import memory, streams
from tests.standin.operations import is_disguised_card

_FROM_PYTHON_DATA = (torch.tensor, torch.as_tensor, Tensor.new_tensor)


def _disguised(device):
    names_card = isinstance(device, str | torch.device) and torch.device(device).type == "cuda"
    if names_card or type(device) is int:
        return torch.device("meta", streams.card_index(device))
    return device


class DriverlessCalls(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        args, kwargs = list(args), dict(kwargs or {})
        if function is Tensor.is_pinned:
            return memory.is_pinned(args[0])
        if function is Tensor.pin_memory:
            return args[0] if memory.is_pinned(args[0]) else memory.pin(args[0].clone())
        if kwargs.pop("pin_memory", False):
            return memory.pin(function(*args, **kwargs))
        if function is Tensor.cuda:
            card = args.pop(1) if len(args) > 1 else kwargs.pop("device", None)
            function, args = Tensor.to, [args[0], streams.card_index(card), *args[1:]]
        if function is Tensor.to and len(args) > 1:
            args[1] = _disguised(args[1])
        if "device" in kwargs:
            kwargs["device"] = _disguised(kwargs["device"])
        if function in _FROM_PYTHON_DATA:
            return _from_python_data(function, args, kwargs)
        if function in (Tensor.__getitem__, Tensor.__setitem__) and args[0].is_cuda:
            parts = args[1] if isinstance(args[1], tuple) else [args[1]]
            args[1] = tuple(torch.tensor(p) if type(p) in (list, np.ndarray) else p for p in parts)
        return function(*args, **kwargs)


def _from_python_data(function, args, kwargs):
    """torch uploads such data where no mode can see it, so here it goes by way of the host."""
    is_on_card = isinstance(args[0], Tensor) and args[0].is_cuda
    device = kwargs.get("device") or (_disguised(args[0].device) if is_on_card else None)
    if not is_disguised_card(device) or (is_on_card and function is torch.as_tensor):
        return function(*args, **kwargs)
    return function(*args, **kwargs | {"device": "cpu"}).to(device)
