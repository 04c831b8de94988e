"""Tells code that refused a leaf from bad data, which raises the same types of error.

What counts is whether a leaf took part in the expression that failed, not the error's wording.
"""

from __future__ import annotations

import builtins
import dis
import inspect
import re
from collections.abc import Iterator
from types import TracebackType
from typing import Any

import torch

from gpuaug._errors import BadSample
from gpuaug.samples import nest
from gpuaug.samples.leaves import Leaf

_USUAL_REMEDY = "Move that step to the loader's transform=, or take it from gpuaug.transforms."
_TRANSLATE = "Wrap the pipeline in gpuaug.translate(...), or pass it as the loader's transform=."
# Libraries that take no leaves. Of several in a traceback, the first here is the one to name.
_REMEDIES = {
    "albumentations": _TRANSLATE,
    "timm": _TRANSLATE,
    "transformers": _TRANSLATE,
    r"torchvision\.transforms(?!.*functional)": _TRANSLATE,
    r"torchvision\.transforms": "Import gpuaug.transforms.functional in place of torchvision's.",
    "PIL": "Import Image and ImageOps from gpuaug.pil, in place of Pillow's.",
    "cv2": "Import gpuaug.cv2 in place of OpenCV's, as in `from gpuaug import cv2`.",
    "torch|kornia": _USUAL_REMEDY,
}
_PILLOWS_NAMES = {"convert", "crop", "filter", "height", "mode", "resize", "size", "width"}
# NumPy has these of torch's methods with other meanings, and refuses by any type of error.
_TORCHS_NAMES = {"flatten", "repeat", "view"}

# These two are for a leaf that no variable holds, as in `torch.from_numpy(self.load(index))`.
_NAMES_A_LEAF = re.compile(
    r"<class 'gpuaug\.|(got |dtype of |')(Image|Masks?|Depth|Boxes|Keypoints)($|[')])"
)
_OPENCV_REFUSES = "is not a numpy array"
_WANTS_PIXELS = re.compile(r"(?i)\b(tensor|ndarray|numpy|PIL)\b")
_TYPE = "__class__"
_REFUSALS = TypeError, AttributeError, NotImplementedError


def leaf_remedy(error: BaseException) -> str | None:
    """What to do, if `error` comes of a leaf given to code that wants pixels."""
    remedy = None if isinstance(error, BadSample | OSError) else _remedy(error)
    return remedy and (
        f"A leaf such as gpuaug.Image holds no pixels yet. {remedy} Or compute the pixels first, "
        "with numpy.asarray(leaf)."
    )


def _remedy(error: BaseException) -> str | None:
    text, calls = str(error), list(_calls(error.__traceback__))
    others = [call for call in calls if not _module(call).startswith("gpuaug.")]
    users = [call for call in others if "-packages" not in call.tb_frame.f_code.co_filename]
    libraries = others[others.index(users[-1]) + 1 :] if users else others
    given = [_module(call) for call in libraries if _is_given_a_leaf(call)]
    if given and libraries[0].tb_frame.f_code.co_name == "get_params":
        return "Take that class from gpuaug.transforms, whose get_params needs no pixels."
    for library, remedy in _REMEDIES.items():
        if any(re.match(rf"({library})\b", module) for module in given):
            return remedy
    if "expected np.ndarray" in text and _NAMES_A_LEAF.search(text):
        return "Delete torch.from_numpy: a leaf has a tensor's methods, and is batched as one."
    is_named = isinstance(error, (*_REFUSALS, RuntimeError)) and _NAMES_A_LEAF.search(text)
    if not others:
        return _USUAL_REMEDY if is_named else None
    call = (users or others)[-1]  # The dataset itself may have been installed.
    uses, is_last, code = set(_uses_of_leaves(call)), call.tb_next is None, call.tb_frame.f_code
    if type(error).__module__ == "cv2":
        return _REMEDIES["cv2"] if _OPENCV_REFUSES in text or (uses and is_last) else None
    is_refusal = isinstance(error, _REFUSALS) and "NoneType" not in text
    if is_refusal and uses & _PILLOWS_NAMES:
        return _REMEDIES["PIL"]
    if code.co_code[call.tb_lasti] == dis.opmap["RAISE_VARARGS"]:
        # A step that checks its argument's type may say so by any error, in any words.
        is_checked = {"isinstance", "is_tensor"} & set(code.co_names) and _WANTS_PIXELS.search(text)
        is_misuse = (is_refusal or is_checked) and _is_given_a_leaf(call)
        is_misuse = is_misuse or _TYPE in _uses_of_leaves(_last_test(call))
    else:
        names = {str(step.argval) for step in _failed_expression(call)}
        is_misuse = bool(uses and (is_refusal or (is_last and names & _TORCHS_NAMES)))
    return _USUAL_REMEDY if is_misuse or is_named or (is_refusal and given) else None


def _calls(call: TracebackType | None) -> Iterator[TracebackType]:
    while call is not None:
        yield call
        call = call.tb_next


def _module(call: TracebackType) -> str:
    return str(call.tb_frame.f_globals.get("__name__"))


def _is_given_a_leaf(call: TracebackType) -> bool:
    names, more, named, values = inspect.getargvalues(call.tb_frame)
    return _holds_a_leaf([values.get(name or "") for name in (*names, more, named)], depth=3)


def _holds_a_leaf(value: Any, depth: int) -> bool:
    if not depth or type(value) not in (dict, list, tuple):  # Others may read files when asked.
        return isinstance(value, Leaf)
    entries = value.values() if type(value) is dict else value
    return any(_holds_a_leaf(entry, depth - 1) for entry in entries)


def _uses_of_leaves(call: TracebackType) -> Iterator[str]:
    """For each leaf in the failed expression, the attribute that it was asked for, or ""."""
    variables = call.tb_frame.f_globals | dict(call.tb_frame.f_locals)
    value = before = None
    for step in _failed_expression(call):
        is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if isinstance(value, type) and issubclass(value, Leaf) and call.tb_next is None:
            yield ""
        elif isinstance(value, Leaf) and before is not len and "SUBSCR" not in step.opname:
            is_tested = any(before is test for test in (isinstance, type, torch.is_tensor))
            name = step.argval if is_attribute else _TYPE * is_tested
            # A leaf's size is NumPy's count of values, where PIL's is a pair and torch's a method.
            if name == "size" or not isinstance(getattr(type(value), name, None), property):
                yield name
        before = value
        if is_attribute:
            value = inspect.getattr_static(value, step.argval, None)
        elif step.opname == "LOAD_CONST" and isinstance(value, dict | tuple | list):
            value = dict(zip(*nest.entries(value) or (), strict=True)).get(step.argval)
        elif step.opname.startswith(("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF")):
            names = step.argval if isinstance(step.argval, tuple) else [step.argval]
            yield from ("" for name in names[:-1] if isinstance(variables.get(name), Leaf))
            value = variables.get(names[-1], getattr(builtins, names[-1], None))
        elif not (isinstance(value, Leaf) and "SUBSCR" in step.opname):
            value = None


def _last_test(call: TracebackType) -> TracebackType:
    """The condition that comes last before a `raise`, or that of an `assert`."""
    steps = dis.get_instructions(call.tb_frame.f_code)
    tests = [s.offset for s in steps if "POP_JUMP" in s.opname and s.offset < call.tb_lasti]
    return TracebackType(None, call.tb_frame, max(tests, default=call.tb_lasti), call.tb_lineno)


def _failed_expression(call: TracebackType) -> list[dis.Instruction]:
    """Its instructions, which need no source file to be found, up to the one that failed."""
    code = call.tb_frame.f_code
    steps: Any = [step for step in dis.get_instructions(code) if step.offset <= call.tb_lasti]
    if None in (place := steps[-1].positions):
        return []
    start, kept = (place.lineno, place.col_offset), list[dis.Instruction]()
    for step in reversed(steps):
        if step.opname.startswith(("STORE", "POP_TOP")) and kept:
            break
        if None not in step.positions and step.positions[::2] < start:
            break
        kept.append(step)
    return [step for step in reversed(kept) if step.opname != "PUSH_NULL"]
