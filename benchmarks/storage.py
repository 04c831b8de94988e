"""Slow storage, the RAM cache, and large images under a cap on memory.

python -m benchmarks.storage --photos FOLDER
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import io
import itertools
import json
import multiprocessing
import re
import resource
import selectors
import socket
import statistics
import struct
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import PIL.Image

import gpuaug
from gpuaug import transforms as T

CAP_BYTES = 4 * 10**9
SPAWN = multiprocessing.get_context("spawn")


class Photos:
    def __init__(self, sources: Sequence[str]) -> None:
        self.sources = sources

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, index: int) -> tuple[gpuaug.Image, int]:
        return gpuaug.Image(self.sources[index]), index


def photos_loader(sources: Sequence[str], batch_size: int = 32, **options: Any) -> Any:
    transform = T.Compose(
        [
            T.RandomResizedCrop(224),
            T.RandomRotation(30),
            T.RandomHorizontalFlip(),
            T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    return gpuaug.DataLoader(
        Photos(sources), batch_size, shuffle=True, transform=transform, **options
    )


def images_per_second(loader: Any) -> float:
    began = time.perf_counter()
    count = sum(len(images) for images, _ in loader)
    return count / (time.perf_counter() - began)


def serve(listener: socket.socket, paths: list[str], delay: float, served: Any) -> None:
    """Answer `GET /N` with file N after `delay`. It is lean, since it shares the loader's cores."""
    answers = []
    for path in paths:
        body = Path(path).read_bytes()
        answers.append(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
    selector = selectors.DefaultSelector()
    selector.register(listener, selectors.EVENT_READ)
    due: collections.deque[tuple[float, socket.socket, bytes]] = collections.deque()
    while True:
        for key, _ in selector.select(max(0, due[0][0] - time.monotonic()) if due else None):
            connection: Any = key.fileobj
            if connection is listener:
                selector.register(listener.accept()[0], selectors.EVENT_READ)
            elif request := _receive(connection):
                answer = answers[int(request.split(b" ", 2)[1][1:])]
                due.append((time.monotonic() + delay, connection, answer))
            else:
                selector.unregister(connection)
                connection.close()
        while due and due[0][0] <= time.monotonic():
            _, connection, answer = due.popleft()
            served.value += 1
            with contextlib.suppress(OSError):
                connection.sendall(answer)


def _receive(connection: socket.socket) -> bytes:
    try:
        return connection.recv(4096)
    except ConnectionError:
        return b""


@contextlib.contextmanager
def slow_server(paths: list[str], delay: float) -> Iterator[tuple[list[str], Any]]:
    """The files' URLs on a server in its own process, and its count of answers."""
    served = SPAWN.RawValue("q")
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = SPAWN.Process(target=serve, args=(listener, paths, delay, served), daemon=True)
        server.start()
        port = listener.getsockname()[1]
    try:
        # The server is ready once it has answered.
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(b"GET /0 HTTP/1.1\r\n\r\n")
            connection.recv(1)
        yield [f"http://127.0.0.1:{port}/{number}" for number in range(len(paths))], served
    finally:
        server.kill()
        server.join()


def compare_with_local(paths: list[str], urls: list[str], images: int, rounds: int) -> dict:
    """Each run is a new loader with default arguments, so it must find the latency itself."""
    speeds: dict[str, list[float]] = {"local": [], "http": []}
    for _ in range(rounds + 1):
        for name, sources in (("local", paths), ("http", urls)):
            with photos_loader(list(itertools.islice(itertools.cycle(sources), images))) as loader:
                speeds[name].append(images_per_second(loader))
    # The first round compiles kernels and fills the page cache.
    local, http = speeds["local"][1:], speeds["http"][1:]
    shares = [slow / fast for slow, fast in zip(http, local, strict=True)]
    return {
        "local images/s": round(statistics.median(local)),
        "HTTP images/s": round(statistics.median(http)),
        "share of local speed": round(statistics.median(shares), 3),
        "range of that share": [round(min(shares), 3), round(max(shares), 3)],
    }


def count_cached_reads(urls: list[str], served: Any) -> dict:
    reads = {}
    with photos_loader(urls, cache="ram") as loader:
        for epoch in ("first", "second"):
            before = served.value
            images_per_second(loader)
            reads[f"reads in the {epoch} epoch"] = served.value - before
    return reads


def refuse_huge_header(path: str) -> dict:
    began = time.perf_counter()
    try:
        images_per_second(photos_loader([path]))
    except gpuaug.SampleError as error:
        return {"refused after (s)": round(time.perf_counter() - began, 3), "message": str(error)}
    raise AssertionError("the header was accepted")


def load_one_batch(paths: list[str]) -> dict:
    began = time.perf_counter()
    ((images, _),) = photos_loader(paths, len(paths))
    return {"batch": list(images.shape), "seconds": round(time.perf_counter() - began, 1)}


def _capped(case: Callable[[Any], dict], argument: Any) -> dict:
    # RLIMIT_AS would count the gigabytes of CUDA libraries that torch maps and never touches.
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
    result = case(argument)
    peak = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]
    cap = "RLIMIT_DATA (heap and private writable mappings) in a new process"
    return result | {"cap": cap, "peak RSS (MB)": round(int(peak) * 1024 / 1e6)}


def under_cap(case: Callable[[Any], dict], argument: Any) -> dict:
    with ProcessPoolExecutor(1, SPAWN) as process:
        return process.submit(_capped, case, argument).result()


def write_huge_header(path: Path) -> str:
    PIL.Image.new("RGB", (16, 16)).save(file := io.BytesIO(), "JPEG")
    data = bytearray(file.getvalue())
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, 60_000, 60_000)
    path.write_bytes(data)
    return str(path)


def write_camera_photos(paths: list[str], folder: Path, count: int) -> list[str]:
    """Twelve-megapixel mosaics of the photos, which have a real photo's detail and file size."""
    mosaic = PIL.Image.new("RGB", (4000, 3000))
    corners = itertools.product(range(0, 4000, 500), range(0, 3000, 375))
    for corner, path in zip(corners, itertools.cycle(paths)):
        with PIL.Image.open(path) as tile:
            mosaic.paste(tile.convert("RGB").resize((500, 375)), corner)
    mosaic.save(folder / "camera.jpg", quality=92)
    names = [folder / f"{number}.jpg" for number in range(count)]
    for name in names:
        name.hardlink_to(folder / "camera.jpg")
    return [str(name) for name in names]


def measure(paths: list[str], options: argparse.Namespace) -> Iterator[tuple[str, dict]]:
    with slow_server(paths, options.latency / 1000) as (urls, served):
        speeds = compare_with_local(paths, urls, options.images, options.rounds)
        yield f"photos with {options.latency:g} ms added to every read", speeds
        yield 'cache="ram", counted by the server', count_cached_reads(urls, served)
    with tempfile.TemporaryDirectory() as folder:
        huge = write_huge_header(Path(folder, "huge.jpg"))
        yield "A header of 60,000 x 60,000, under 4 GB", under_cap(refuse_huge_header, huge)
        camera = write_camera_photos(paths, Path(folder), options.camera_batch)
        yield "One batch of twelve-megapixel photos, under 4 GB", under_cap(load_one_batch, camera)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True, help="a folder of JPEGs")
    parser.add_argument("--latency", type=float, default=20, help="milliseconds added to a read")
    parser.add_argument("--images", type=int, default=3840, help="images in each timed run")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--camera-batch", type=int, default=256)
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()
    files = sorted(options.photos.rglob("*"))
    paths = [str(file) for file in files if file.suffix.lower() in (".jpg", ".jpeg")]
    if not paths:
        parser.error(f"{options.photos} holds no JPEG files")
    results = {}
    for title, result in measure(paths[: options.images], options):
        results[title] = result
        print(
            title, *(f"  {name}: {value}" for name, value in result.items()), sep="\n", flush=True
        )
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
