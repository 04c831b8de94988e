"""Decides where `np.clip`, `np.pad`, `.mean()` and their kin give real values, and record nothing.

Programs for release 0.2 and earlier count on that, and may hand the result to code that takes no
leaf. It is foreseen where the caller makes a tensor of it, and is otherwise learnt from a failure.
"""

from __future__ import annotations

import dis
import functools
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from types import CodeType
from typing import Any

from gpuaug.samples.calls import Computed, collecting_computed, use_here

_TENSOR_MAKERS = {"from_numpy", "as_tensor", "tensor", "Tensor"}
_TENSOR_MAKERS |= {f"{kind}Tensor" for kind in ("Float", "Double", "Long", "Int", "Byte")}
_is_real_at: dict[Computed, bool] = {}
"""For each of the user's lines that has made such a call."""


def must_be_real() -> bool:
    return _is_real_at.setdefault(use_here(""), False) or goes_to_torch()


def again_with_real_values(fetch: Callable[[], Any], refusal: Exception) -> Any:
    """What `fetch` gives once those calls compute, which they then go on doing; or `refusal`."""
    lines = [line for line, is_real in _is_real_at.items() if not is_real]
    _is_real_at.update(dict.fromkeys(lines, True))
    used: set[Computed] = set()
    try:
        with suppress(Exception), collecting_computed() as computed:
            if lines:
                sample = fetch()
                used = {each._replace(use="") for each in computed}
                return sample
    finally:
        _is_real_at.update({line: line in used for line in lines})
    raise refusal


def goes_to_torch() -> bool:
    """Whether the caller makes a tensor of this call's result, for which it must be real."""
    frame: Any = sys._getframe(1)
    while frame and not frame.f_globals.get("__name__", "").startswith("gpuaug.loader"):
        code = frame.f_code
        if not _TENSOR_MAKERS.isdisjoint(code.co_names) and _reaches_maker(code, frame.f_lasti):
            return True
        frame = None if code.co_name == "__getitem__" else frame.f_back
    return False


@functools.lru_cache(maxsize=256)
def _reaches_maker(code: CodeType, offset: float) -> bool:
    """Follows the value that is made at `offset` through the function's variables."""
    holders, maker, is_held = set[str](), None, False
    steps: Any = list(dis.get_instructions(code))
    calls = {step.positions[::2] for step in steps if step.opname.startswith("CALL")}
    for step, following in pairwise(steps):
        names = set(step.argval) if type(step.argval) is tuple else {step.argrepr}
        is_read = "LOAD_FAST" in step.opname and following.argval not in ("shape", "size")
        if step.offset >= offset or (is_read and names & holders):
            if maker:
                return True
            offset, is_held = math.inf, True
        if step.opcode in dis.hasname and step.argval in _TENSOR_MAKERS:
            maker = step.positions[::2] if step.positions[::2] in calls else maker
        elif step.opname.startswith("CALL") and step.positions[::2] == maker:
            maker = None
        elif step.opname.startswith("STORE_FAST"):
            holders, is_held = holders | names if is_held else holders - names, False
    return False
