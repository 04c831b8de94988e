"""Show, warm or clear the disk cache."""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from multiprocessing.pool import ThreadPool

from tqdm import tqdm

from gpuaug._errors import BadSample, StorageFailure
from gpuaug.datasets.reading.files import as_name, image_files, join
from gpuaug.storage.cache.disk import VERSIONS, DiskCache
from gpuaug.storage.cache.settings import format_size, parse_size
from gpuaug.storage.sources.reading import close_idle_connections

_READS_IN_FLIGHT = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        default="show",
        choices=("show", "warm", "clear"),
        help="show what the cache holds (the default), copy files into it, or empty it",
    )
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="folders, URLs or archives to warm"
    )
    parser.add_argument("--dir", help="the cache's folder, as in Cache(dir=...)")
    parser.add_argument(
        "--size", type=_size, help="its budget, such as 20GB, as in Cache(disk=...)"
    )


def _size(text: str) -> int:
    try:
        return parse_size(text, "it")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def run(arguments: argparse.Namespace) -> int:
    if (arguments.action == "warm") != bool(arguments.paths):
        print("Name the data after `warm`, and the cache's own folder with --dir.", file=sys.stderr)
        return 2
    caches = [DiskCache(arguments.dir, arguments.size, version) for version in VERSIONS]
    cache = caches[0]
    try:
        if arguments.action == "warm":
            return _warm(cache, arguments.paths)
        held = [one.clear() if arguments.action == "clear" else one.usage() for one in caches]
        files, size = map(sum, zip(*held, strict=True))
        if arguments.action == "clear":
            print(f"Removed {files:,} files ({format_size(size)}) from {cache.root.parent}")
        else:
            print(f"Folder  {cache.root.parent}")
            print(f"Files   {files:,}")
            print(f"Size    {format_size(size)}")
            print(f"Compact {held[1][0]:,} of the files, in {format_size(held[1][1])}")
            print(f"Budget  {format_size(cache.budget(size))}")
        return 0
    except (BadSample, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    finally:
        close_idle_connections()


def _warm(cache: DiskCache, roots: list[str]) -> int:
    sources = [join(root, name) for root in map(as_name, roots) for name in image_files(root)]
    if not sources:
        raise BadSample("no image files were found. Name the folder that holds them.")

    def copy(source: str) -> str:
        if cache.not_kept:
            return "left"
        try:
            return "held" if cache.read(source)[1] else "read"
        except StorageFailure:
            raise
        except BadSample as error:
            tqdm.write(str(error), file=sys.stderr)
            return "failed"

    with ThreadPool(_READS_IN_FLIGHT) as pool:
        counts = Counter(tqdm(pool.imap_unordered(copy, sources), total=len(sources), unit="file"))
    held, copied, failed = counts["held"], counts["read"] - cache.not_kept, counts["failed"]
    print(f"Copied {copied:,} files to {cache.root.parent}; {held:,} were already there.")
    if failed:
        print(f"{failed:,} could not be read.", file=sys.stderr)
    if left := counts["left"] + cache.not_kept:
        print(f"{left:,} did not fit. Raise --size, or free some space.", file=sys.stderr)
    return 1 if failed or left else 0
