"""Show, warm or clear the disk cache."""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from tqdm import tqdm

from gpuaug._errors import BadSample, StorageFailure
from gpuaug.datasets.reading.files import as_name, image_files, join
from gpuaug.storage.cache.disk import DiskCache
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
    cache = DiskCache(arguments.dir, arguments.size)
    try:
        if arguments.action == "warm":
            return _warm(cache, arguments.paths)
        return _clear(cache) if arguments.action == "clear" else _show(cache)
    except (BadSample, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    finally:
        close_idle_connections()


def _show(cache: DiskCache) -> int:
    files, size = cache.usage()
    print(f"Folder  {cache.root.parent}")
    print(f"Files   {files:,}")
    print(f"Size    {format_size(size)}")
    print(f"Budget  {format_size(cache.budget(size))}")
    return 0


def _clear(cache: DiskCache) -> int:
    files, size = cache.clear()
    print(f"Removed {files:,} files ({format_size(size)}) from {cache.root.parent}")
    return 0


def _warm(cache: DiskCache, roots: list[str]) -> int:
    sources = [join(root, name) for root in map(as_name, roots) for name in image_files(root)]
    if not sources:
        raise BadSample("no image files were found. Name the folder that holds them.")
    held = copied = failed = 0
    for read in tqdm(_read_all(cache, sources), total=len(sources), unit="file"):
        try:
            was_held = read.result()
        except StorageFailure:
            raise
        except BadSample as error:
            failed += 1
            tqdm.write(str(error), file=sys.stderr)
        else:
            held, copied = held + was_held, copied + (not was_held)
    copied -= cache.not_kept
    print(f"Copied {copied:,} files to {cache.root.parent}; {held:,} were already there.")
    if failed:
        print(f"{failed:,} could not be read.", file=sys.stderr)
    if left := len(sources) - held - copied - failed:
        print(f"{left:,} did not fit. Raise --size, or free some space.", file=sys.stderr)
    return 1 if failed or left else 0


def _read_all(cache: DiskCache, sources: list[str]) -> Iterator[Future[bool]]:
    """Finished reads, each saying whether the cache held its file. It ends early once full."""
    waiting = iter(sources)
    running: set[Future[bool]] = set()
    with ThreadPoolExecutor(_READS_IN_FLIGHT) as pool:
        while True:
            room = 0 if cache.not_kept else _READS_IN_FLIGHT - len(running)
            for source in itertools.islice(waiting, room):
                running.add(pool.submit(lambda name: cache.read(name)[1], source))
            if not running:
                return
            done, running = wait(running, return_when=FIRST_COMPLETED)
            yield from done
