"""Write a dataset as WebDataset shards, which datasets.Shards reads.

The exit status is 0 if every shard was written, and 2 if none was.
"""

from __future__ import annotations

import argparse
import sys
import warnings
from pathlib import Path

from gpuaug._errors import BadSample, GpuaugWarning
from gpuaug.cli.verify import add_dataset_arguments, find_dataset, positive, printable, thread_count
from gpuaug.datasets.findings import fault
from gpuaug.datasets.shards import packing
from gpuaug.datasets.shards.encoding import Settings
from gpuaug.storage.cache.settings import format_size
from gpuaug.storage.sources.reading import close_idle_connections


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_arguments(parser)
    add = parser.add_argument
    add("out", type=_folder, help="the folder for the shards")
    add("--max-side", type=positive, metavar="N", help="shrink images whose longer side is above N")
    add("--quality", type=_quality, metavar="Q", help="store images as JPEG of this quality")


def _folder(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError("give a local folder, and upload its shards afterwards")
    if (path := Path(text).expanduser()).is_file() or path.suffix == ".tar":
        raise argparse.ArgumentTypeError(f"give a folder, not the file {text}")
    return path


def _quality(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 100:
        raise argparse.ArgumentTypeError(f"give a whole number from 1 to 100, not {text!r}")
    return int(text)


def run(arguments: argparse.Namespace) -> int:
    out, settings = arguments.out, Settings(arguments.max_side, arguments.quality)
    try:
        packing.check_out(out)
        with warnings.catch_warnings():
            # Each split gets shards of its own, and all get the same classes.
            warnings.filterwarnings("ignore", ".*(mixes the splits|split lacks)", GpuaugWarning)
            path, layout, parts = find_dataset(arguments)
            if layout == "shards":
                raise fault("these are shards already. Pack the dataset that they came from.", path)
            splits = packing.splits_of(parts)
        written = packing.pack(splits, out, settings, thread_count(arguments))
    except BadSample as error:
        return _failed(str(error))
    except OSError as error:
        return _failed(f"{out} cannot be written ({error}). Free space, or name another folder.")
    finally:
        close_idle_connections()
    for name, _, indices in splits:
        paths = written[name]
        size = format_size(sum(path.stat().st_size for path in paths))
        pattern = f"{name}-{{000000..{len(paths) - 1:06d}}}.tar" if paths[1:] else paths[0].name
        print(printable(f"{len(indices):,} sample(s), {size}: Shards({str(out / pattern)!r})"))
    return 0


def _failed(problem: str) -> int:
    print(printable(f"gpuaug pack: {problem} No shard was written."), file=sys.stderr)
    return 2
