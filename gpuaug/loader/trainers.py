"""What Accelerate and Lightning need, so that their users change nothing."""

from __future__ import annotations

import functools
import sys
from types import FrameType
from typing import Any

from torch.utils import data

from gpuaug.loader.resume.order import samplers_of

_ORIGIN = "_gpuaug_origin"


def teach_accelerate() -> None:
    """Make Accelerate rebuild a gpuaug loader as one, and not as torch's.

    It copies the attributes named in a table to a wrapper, which builds a plain loader from them,
    and it offers no hook. So the table gains an entry that only our loaders answer, and the
    wrapper acts on it. Other loaders go through as before.
    """
    module: Any = sys.modules.get("accelerate.data_loader")
    table = getattr(module, "_PYTORCH_DATALOADER_KWARGS", None)
    if table is None or _ORIGIN in table or not hasattr(module, "DataLoaderAdapter"):
        return
    build = module.DataLoaderAdapter.__init__

    @functools.wraps(build)
    def build_ours(wrapper: Any, dataset: Any, *args: Any, **kwargs: Any) -> None:
        origin = kwargs.pop(_ORIGIN, None)
        build(wrapper, dataset, *args, **kwargs)
        if origin is not None:
            kwargs.pop("use_stateful_dataloader", None)
            wrapper.base_dataloader = _rebuilt(origin, dataset, kwargs)
            wrapper.dl_state_dict = wrapper.base_dataloader.state_dict()

    module.DataLoaderAdapter.__init__ = build_ours
    table[_ORIGIN] = None


def _rebuilt(origin: Any, dataset: Any, arguments: dict[str, Any]) -> Any:
    """A loader with `origin`'s own options and place, and other arguments for torch's part."""
    loader = object.__new__(type(origin))
    data.DataLoader.__init__(loader, dataset, **arguments)
    loader.__setstate__(origin.__getstate__() | vars(loader))
    if origin.seed is not None and origin.generator is None:
        # Accelerate lends a random generator so that ranks shuffle alike, which a seed ensures.
        for sampler in samplers_of(loader):
            if type(sampler) is data.RandomSampler:
                sampler.generator = None
    return loader


def is_lightning(frame: FrameType) -> bool:
    """Whether Lightning made a call. Its checkpoints use the plain protocol, with no hook."""
    return str(frame.f_globals.get("__name__")).startswith(("lightning.", "pytorch_lightning."))
