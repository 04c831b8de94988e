"""Lists what a program can name, and finds what a later list has lost.

A name maps to its parameters if it can be called, to its value as text if it is a setting, and else
to None. A command's arguments are listed as a function's, with its flags as keywords.
"""

import argparse
import contextlib
import dataclasses
import enum
import inspect
import io
import json
import runpy
import sys
import typing
from unittest import mock

import numpy as np
import PIL.Image
import torch

import gpuaug
from gpuaug import datasets
from tests.release.programs import CASES, CROP, MIXERS, loader_of
from tests.release.samples import Samples, picture

_PROTOCOLS = (
    "call", "len", "iter", "next", "getitem", "setitem", "enter", "exit", "array", "array_ufunc",
    "array_function", "add", "sub", "mul", "truediv", "neg",
)  # fmt: skip
_FOREIGN_BASES = (
    RuntimeError,
    UserWarning,
    enum.Enum,
    torch.utils.data.DataLoader,
    torch.utils.data.Dataset,
)


def describe(folder):
    """The surface of the gpuaug that is imported. It writes small datasets in `folder`."""
    named = dict(_exported("gpuaug", gpuaug))
    classes = {name: value for name, value in named.items() if inspect.isclass(value)}
    bases = classes | {base.__name__: base for base in _FOREIGN_BASES}
    surface = {name: _parameters(value) for name, value in named.items()}
    for name, kind in classes.items():
        surface |= _members(name, kind)
        parents = (base for base in bases if kind is not bases[base])
        surface |= {
            f"{name} is a {base}": None for base in parents if issubclass(kind, bases[base])
        }
    for name, instance in _instances(folder):
        surface |= _members(name, type(instance)) | _attributes(name, instance)
    for field in dataclasses.fields(gpuaug.limits):
        surface[f"gpuaug.limits.{field.name}"] = _as_text(getattr(gpuaug.limits, field.name))
    return dict(sorted((surface | _commands("gpuaug", _parser())).items()))


def _exported(prefix, module):
    # A module with no list of its own exports those of its names that its package does.
    names = getattr(module, "__all__", None) or [
        name for name in sys.modules[module.__package__].__all__ if hasattr(module, name)
    ]
    for name in [*names, *(["__version__", "cv2"] if module is gpuaug else [])]:
        yield f"{prefix}.{name}", (value := getattr(module, name))
        if inspect.ismodule(value):
            yield from _exported(f"{prefix}.{name}", value)


def _as_text(value):
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    return value.__name__ if callable(value) else repr(value)


def _is_ours(value):
    return (getattr(value, "__module__", None) or "").partition(".")[0] == "gpuaug"


def _parameters(value, is_method=False):
    """As in a `def`: positional ones, then "*" or "*args", then keywords."""
    function = value.__init__ if inspect.isclass(value) else value
    if not (inspect.isfunction(function) and _is_ours(function)):
        return None
    takes_self = is_method or inspect.isclass(value)
    found = list(inspect.signature(function).parameters.values())[takes_self:]
    if inspect.isclass(value) and found and found[-1].kind is found[-1].VAR_KEYWORD:
        found[-1:] = _passed_on(value, found[-1])
    words = [_as_word(parameter) for parameter in found]
    keywords = sum(parameter.kind >= parameter.KEYWORD_ONLY for parameter in found)
    if keywords and not any(parameter.kind is parameter.VAR_POSITIONAL for parameter in found):
        words.insert(-keywords, "*")
    return words


def _as_word(parameter):
    stars = {parameter.VAR_POSITIONAL: "*args", parameter.VAR_KEYWORD: "**kwargs"}
    default = "" if parameter.default is parameter.empty else f"={_as_text(parameter.default)}"
    return stars.get(parameter.kind, parameter.name + default)


def _passed_on(kind, rest):
    """The keywords that `**rest: Unpack[...]` stands for, with the defaults that bases give."""
    if "Unpack" not in str(rest.annotation):
        return [rest]
    (options,) = typing.get_args(typing.get_type_hints(kind.__init__)[rest.name])
    inherited = {}
    for base in filter(_is_ours, reversed(kind.__mro__)):
        inherited |= inspect.signature(base.__init__).parameters
    keyword = inspect.Parameter.KEYWORD_ONLY
    return [inherited[option].replace(kind=keyword) for option in options.__annotations__]


def _members(prefix, kind):
    if issubclass(kind, enum.Enum):
        return {f"{prefix}.{name}": repr(one.value) for name, one in kind.__members__.items()}
    names = {name for base in filter(_is_ours, kind.__mro__) for name in vars(base)}
    members = {name: _parameters(getattr(kind, name), True) for name in names if name[0] != "_"}
    if _is_ours(kind):
        members |= {f"__{name}__": None for name in _PROTOCOLS if f"__{name}__" in dir(kind)}
    if hasattr(kind, "_fields") and issubclass(kind, tuple):
        members["fields"] = " ".join(kind._fields)  # Programs unpack these, so none can be added.
    return {f"{prefix}.{name}": value for name, value in members.items()}


def _attributes(prefix, instance):
    if isinstance(instance, dict):
        return {f"{prefix}[{key}]": None for key in instance}
    names = set(getattr(instance, "__dict__", ()))
    if isinstance(instance, torch.utils.data.DataLoader):
        names -= set(vars(torch.utils.data.DataLoader([])))  # These vary with torch's release.
    return {f"{prefix}.{name}": None for name in names if name[0] != "_"}


def _instances(folder):
    """Objects whose attributes and keys show only once they are made."""
    for case in (*CASES, *MIXERS):
        if _is_ours(case.transform):
            yield f"gpuaug.transforms.{type(case.transform).__name__}", case.transform
    for dataset in _datasets(folder):
        yield f"gpuaug.datasets.{type(dataset).__name__}", dataset
        if isinstance(target := dataset[0][1], dict):
            yield f"gpuaug.datasets.{type(dataset).__name__}[0][1]", target
    yield "gpuaug.Cache", gpuaug.Cache()
    yield "gpuaug.Group", gpuaug.Group(())
    yield "gpuaug.SampleError", gpuaug.SampleError("")
    yield from _results()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        _run_command("verify", str(folder / "classes"), "--json")
    yield "gpuaug verify --json prints ", json.loads(printed.getvalue())


def _results():
    samples = Samples(picture, 16)
    with loader_of(samples, transform=CROP) as loader:
        list(watched := gpuaug.diagnose(loader))
        yield "gpuaug.DataLoader", loader
        yield "gpuaug.DataLoader.state_dict()", loader.state_dict()
        yield "gpuaug.diagnose()", watched
        reports = {
            "gpuaug.DataLoader.stats()": loader.stats(),
            "gpuaug.diagnose().stats()": watched.stats(),
            "gpuaug.profile()": gpuaug.profile(samples, samples=2),
        }
    for name, report in reports.items():
        yield name, report
        yield f"{name}.as_dict()", report.as_dict()
        # A short run leaves some of the records in a report empty, so their types stand in.
        for field, hint in typing.get_type_hints(type(report)).items():
            for kind in filter(_is_ours, typing.get_args(hint)):
                yield f"{name}.{field}", kind._make(kind._fields)


def _datasets(root):
    images = [
        "classes/cat/a.jpg", "classes/dog/a.jpg", "pairs/images/a.jpg", "pairs/masks/a.png",
        "city/leftImg8bit/train/x/x_0_0_leftImg8bit.png",
        "city/gtFine/train/x/x_0_0_gtFine_labelIds.png",
        "voc/JPEGImages/a.jpg", "yolo/images/train/a.jpg",
    ]  # fmt: skip
    shapes = {"bbox": [1, 1, 4, 4], "segmentation": [[1, 1, 5, 1, 5, 5]], "keypoints": [2, 2, 2]}
    coco = {
        "images": [{"id": 1, "file_name": "a.jpg", "height": 8, "width": 8}],
        "categories": [{"id": 1, "name": "cat", "keypoints": ["nose"]}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, **shapes}],
    }
    texts = {
        "list.txt": "classes/cat/a.jpg 0\n",
        "coco.json": json.dumps(coco),
        "voc/Annotations/a.xml": "<annotation><object><name>cat</name><bndbox><xmin>1</xmin>"
        "<ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></object></annotation>",
        "yolo/labels/train/a.txt": "0 0.5 0.5 0.5 0.5\n",
        "yolo/data.yaml": "train: images/train\nnames: [cat]\n",
    }
    for name in (*images, *texts):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if name in texts:
            (root / name).write_text(texts[name])
        else:
            PIL.Image.fromarray(np.zeros((8, 8), np.uint8)).save(root / name)
    return [
        datasets.ImageFolder(root / "classes"),
        datasets.ImageList(root / "list.txt"),
        datasets.SegmentationFolder(root / "pairs"),
        datasets.Cityscapes(root / "city"),
        datasets.Coco(root / "classes/cat", root / "coco.json"),
        datasets.Voc(root / "voc"),
        datasets.Yolo(root / "yolo"),
    ]


def _run_command(*arguments):
    with mock.patch("sys.argv", ["gpuaug", *arguments]), contextlib.suppress(SystemExit):
        runpy.run_module("gpuaug", run_name="__main__")


def _parser():
    """The parser of `python -m gpuaug`, caught as it is about to be used."""
    stop = {"autospec": True, "side_effect": SystemExit}
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", **stop) as parse:
        _run_command()
    return parse.call_args.args[0]


def _commands(prefix, parser):
    surface, positional, flags = {}, [], []
    for action in (action for action in parser._actions if action.dest != "help"):
        default = "" if action.required else f"={_as_text(action.default)}"
        for name in action.option_strings or [action.dest]:
            (flags if action.option_strings else positional).append(name + default)
            repeats = ", repeated" * isinstance(action, argparse._AppendAction)
            surface[f"{prefix} {name}"] = f"nargs={action.nargs}{repeats}"
            surface |= {f"{prefix} {name} {choice}": None for choice in action.choices or ()}
        if isinstance(action.choices, dict):
            for name, command in action.choices.items():
                surface |= _commands(f"{prefix} {name}", command)
    return surface | {f"{prefix} ...": [*positional, "*", *flags]}


def losses(recorded, present):
    """A line for each name in `recorded` that a program could no longer use as it did."""
    found = []
    for name, before in recorded.items():
        now = present.get(name)
        if name not in present:
            found.append(f"{name} is gone")
        elif isinstance(before, list) and isinstance(now, list):
            found += [f"{name}: {problem}" for problem in _broken_calls(before, now)]
        elif before not in (None, now):
            found.append(f"{name} was {before}, and is {now}")
    return found


def _broken_calls(before, now):
    old, new = (dict(word.partition("=")[::2] for word in words) for words in (before, now))
    old_places, new_places = _positional(old), _positional(new)
    # A parameter that is put before *args takes what used to go there.
    if old_places != (new_places if "*args" in old else new_places[: len(old_places)]):
        yield f"the order {old_places} became {new_places}"
    for name, default in old.items():
        if name not in new and name != "*":
            yield f"{name} is gone"
        elif default and new[name] != default:
            yield f"the default of {name} was {default}, and is {new[name] or 'gone'}"
    for name, default in new.items():
        if not (name in old or default or name.startswith("*")):
            yield f"{name} is new, and has no default"


def _positional(parameters):
    names = [*parameters, "*"]
    return names[: next(at for at, name in enumerate(names) if name.startswith("*"))]
