"""Check a dataset before training: its files, sizes, mask ids and boxes.

The exit status is 0 if all is well, 1 if there are problems, and 2 if PATH is no dataset.
"""

from __future__ import annotations

import argparse
import ast
import json
import os
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from gpuaug._errors import BadSample, GpuaugWarning
from gpuaug._machine import usable_cores
from gpuaug.datasets import layouts
from gpuaug.datasets.findings import Finding, collecting, collecting_warnings, fault, reading, shown
from gpuaug.datasets.inspection import MaskIds, inspect, unlike_samples
from gpuaug.datasets.lists.dataset import KINDS
from gpuaug.datasets.reading import files
from gpuaug.datasets.reading.text import decoded
from gpuaug.samples.maps import Mask
from gpuaug.storage import name_of, read_bytes
from gpuaug.storage.sources.archives import ArchiveWarning

_MOST_SHOWN = 20
_UNENDED_PAIR = re.compile(r"(?m)(: *-?\d+)(?=[ \t\r]*(#.*)?$)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_arguments(parser)
    add = parser.add_argument
    add("--classes", type=positive, metavar="N", help="mask ids must be from 0 to N - 1")
    add("--ignore", type=int, action="append", metavar="ID", help="also allowed (default: 255)")
    add(
        "--remap",
        type=_remap,
        metavar="MAP",
        help="ids or colours to ids, as in '7: 0, (128, 64, 128): 1', or a file of that or JSON",
    )
    add("--default", type=int, metavar="ID", help="the id for what --remap lacks")
    add("--json", action="store_true", help="print the report as JSON, with every problem")


def add_dataset_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "path",
        help="a folder, archive, URL, pattern of shards, list file, COCO file or YOLO YAML file",
    )
    add("second", nargs="?", help="the masks, annotation file or list's root, if they lie apart")
    add("--layout", choices=layouts.LAYOUTS, help="what PATH holds (default: detected)")
    add("--threshold", type=float, metavar="LEVEL", help="read masks as 1 above it, and else 0")
    add("--labels", choices=KINDS, help="what a list's labels are (default: detected)")
    add("--no-orient", action="store_true", help="labels are in the stored frame, not the EXIF one")
    add("--channel-axis", type=int, choices=(0, -1), help="where the channels lie in .npy files")
    add("--threads", type=positive, metavar="N", help="files to read and decode at once")


def thread_count(arguments: argparse.Namespace) -> int:
    # More threads than cores, since some wait for storage.
    return arguments.threads or min(4 * usable_cores(), 32)


def find_dataset(arguments: argparse.Namespace) -> tuple[str, str, Iterator[layouts.Part]]:
    """The path, its layout and its parts."""
    path, second = arguments.path, arguments.second and files.as_name(arguments.second)
    layout = arguments.layout or ("shards" if layouts.names_shards(path) else None)
    if layout != "shards":
        root = files.dataset_root(path)
        layout = layout or layouts.detect(root, second)
        path = path if layout == "shards" else root
    options: dict[str, Any] = {"orient": not arguments.no_orient}
    options["channel_axis"] = arguments.channel_axis
    if layout == "list":
        options["labels"] = arguments.labels
    elif layout == "segmentation":
        options["threshold"] = arguments.threshold
    return path, layout, layouts.parts(layout, path, second, **options)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number above 0, not {text!r}")
    return int(text)


def _remap(given: str) -> dict[Any, int]:
    def key(node: Any) -> Any:
        if isinstance(written := ast.literal_eval(node), str):  # JSON's keys are text.
            is_hex = written.startswith("#")
            written = tuple(bytes.fromhex(written[1:])) if is_hex else ast.literal_eval(written)
        return tuple(written) if isinstance(written, list) else written

    try:
        text = decoded(read_bytes(given)) if os.path.isfile(given) else given
        text = _UNENDED_PAIR.sub(r"\1,", text.strip().strip("{}").replace("=", ":"))
        written = ast.parse(f"{{{text}\n}}", "the map", "eval").body
        if not (isinstance(written, ast.Dict) and written.keys):
            raise ValueError("it has no pairs")
        remap: dict[Any, int] = {}
        for old, new in zip(map(key, written.keys), map(key, written.values), strict=True):
            if np.shape(old) not in ((), (3,)) or remap.setdefault(old, new) != new:
                raise ValueError(f"{old} must be an id or a colour, with one new id")
        return dict(Mask("", remap=remap)._reading.remap or ())
    except (ValueError, TypeError, SyntaxError, OSError) as error:
        cause = re.sub(": <ast.*", "", str(error)).replace("malformed node or string", "no number")
        raise argparse.ArgumentTypeError(
            f"{shown(given)} is no map of whole numbers, such as '7: 0, (128, 64, 128): 1', nor a "
            f"file that holds one ({cause})"
        ) from None


def run(arguments: argparse.Namespace) -> int:
    try:
        with collecting_warnings():
            warnings.filterwarnings("ignore", ".*mask.*JPEG", GpuaugWarning)  # It is in the report.
            warnings.simplefilter("error", ArchiveWarning)
            report = _verify(arguments)
    except (BadSample, ArchiveWarning) as error:
        print(printable(f"gpuaug verify: {error}"), file=sys.stderr)
        return 2
    lines = [json.dumps(report, indent=2)] if arguments.json else map(printable, _lines(report))
    print(*lines, sep="\n")
    return 0 if report["ok"] else 1


def _verify(arguments: argparse.Namespace) -> dict[str, Any]:
    datasets = []
    with collecting(arguments.path) as findings:
        path, layout, parts = find_dataset(arguments)
        for _, build in parts:
            with reading(path):
                datasets.append(build())
    ids, threads = MaskIds(), thread_count(arguments)
    given = {name: getattr(arguments, name) for name in ("remap", "default", "threshold")}
    of_masks = Mask("", **given)._reading if any(v is not None for v in given.values()) else None
    for dataset in datasets:
        findings += unlike_samples(dataset) if layout == "shards" else ()
        check, indices = partial(inspect, dataset, of_masks), range(len(dataset))
        for done in files.in_threads(check, indices, "Verifying", threads, 0):
            found, mask, held = done.result()
            findings += found
            if mask is not None:
                ids.add(mask, held)
    if arguments.remap and not (ids.counts or findings):
        raise fault(f"--remap is for masks, but its {layout} layout has none. Drop it.", path)
    findings += ids.unexpected(arguments.classes, arguments.ignore or [255])
    return {
        "path": name_of(path),
        "layout": layout,
        "samples": sum(map(len, datasets)),
        "mask_ids": {str(value): count for value, count in sorted(ids.counts.items())},
        "problems": [finding._asdict() for finding in dict.fromkeys(findings)],
        "ok": not findings,
    }


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"{report['path']}: {report['layout']} layout, {report['samples']:,} sample(s)"
    if ids := list(report["mask_ids"]):
        yield f"Mask ids: {', '.join(ids[:60])}{' and more' * (len(ids) > 60)}"
    if ids == ["0", "255"]:
        yield "If 255 is the foreground, pass threshold=127 to read these masks as 0 and 1."
    problems = [Finding(**problem) for problem in report["problems"]]
    for kind, count in Counter(problem.kind for problem in problems).items():
        yield ""
        yield f"{kind} ({count:,})"
        of_kind = [problem for problem in problems if problem.kind == kind]
        yield from (f"  {problem.file}: {problem.message}" for problem in of_kind[:_MOST_SHOWN])
        if count > _MOST_SHOWN:
            yield f"  and {count - _MOST_SHOWN:,} more, which --json lists"
    yield ""
    yield f"{len(problems):,} problem(s) found." if problems else "No problems found."


def printable(text: str) -> str:
    """Text that cannot command a terminal, and that its encoding can show."""
    escaped = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    encoding = sys.stdout.encoding or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)
