"""Seeded programs and pictures, and a way to put them through a backend as the loader does."""

import io
import math

import numpy as np
import PIL.Image
import torch

from gpuaug.codecs.types import Reading
from gpuaug.plan import geometry
from gpuaug.plan import ops as operations
from gpuaug.plan.fuse import fuse_images, fuse_maps, peak_of
from gpuaug.plan.ops import Colour, Displace, Fill, Warp
from gpuaug.plan.passes import FILTERS, Programs
from gpuaug.plan.rows import objects
from gpuaug.plan.steps.tones import Quantize
from gpuaug.samples.jobs import Job, Results
from gpuaug.samples.sources import InMemory
from gpuaug.storage.opened import EncodedImage

FILL = Fill((90.0,), mask=255)
AFFINE = ("crop", "flip", "resize", "rotate", "pad")
EVERY_KIND = (*AFFINE, "perspective", "reflect", "elastic", "mix", "quantize")


def picture(rng, size, channels=3):
    """Waves a few pixels long, so that a shift of a tenth of a pixel shows."""
    y, x = np.mgrid[: size[0], : size[1]]
    planes = [
        np.sin(x * rng.uniform(0.2, 0.6) + c) * np.cos(y * rng.uniform(0.2, 0.6))
        for c in range(channels)
    ]
    return (127.5 + 127 * np.stack(planes, axis=2)).astype(np.uint8)


def encoded(pixels, format="JPEG", **options):
    file = io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, format, **options)
    return file.getvalue()


def opened(source, name="picture"):
    if isinstance(source, bytes):
        return EncodedImage(name, source, Reading("RGB"))
    return InMemory(source, name)


def _table_of_one(file, ops):
    sizes = np.array([(file.header.height, file.header.width)])
    return [(np.arange(1), op) for op in ops], sizes, np.array([file.channels])


def _job(programs, file, dtype, column):
    """Of one row, in a batch of its own until it is seated. With no column, it does not stack."""
    return Job(programs, [file], np.arange(1), dtype, Results(1), column, column is not None)


def image_job(source, ops=(), dtype=torch.float32, column="images", name="picture"):
    """Its output counts in the source's own units."""
    file = opened(source, name)
    peaks = np.array([peak_of(file.dtype) or 0])
    return _job(fuse_images(*_table_of_one(file, ops), peaks, "own"), file, dtype, column)


def mask_job(ids, ops=(), dtype=torch.int64, column="masks", fill=255, labels=True):
    file = opened(ids)
    return _job(fuse_maps(*_table_of_one(file, ops), fill, labels), file, dtype, column)


def followed_by(job, step, last):
    """`job`'s one pass, then `step` as it stands, which fusion might fold away, then `last`'s."""
    passes = Programs.joined([job.programs, last.programs]).first
    passes.then[0] = 0
    job.programs = Programs(passes[None], np.array([2]), [step], labels=False)
    return job


def warp(entries, size, *options, **named):
    return Warp(geometry.affine(1, *entries), np.array([size]), *options, **named)


def crop(top, left, size):
    return operations.crop(np.array([(left, top)]), np.array([size]))


def orientation(code, size):
    return operations.orientation(code, np.array([size]))


def resize(size, to, filter="bilinear"):
    interpolation = "bicubic" if filter in ("bicubic", "lanczos") else "bilinear"
    return warp((size[1] / to[1], 0, 0, 0, size[0] / to[0], 0), to, interpolation, filter)


def rotate(size, degrees, interpolation="bilinear", zoom=1.0, edge="constant", fill=FILL):
    cos, sin = math.cos(math.radians(degrees)) / zoom, math.sin(math.radians(degrees)) / zoom
    x, y = size[1] / 2, size[0] / 2
    backward = (cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y)
    return warp(backward, size, interpolation, "bilinear", fill, edge)


def random_op(rng, kind, size, plain):
    """`plain` keeps to bilinear steps."""
    height, width = size
    interpolation = "bilinear" if plain else str(rng.choice(["nearest", "bilinear", "bicubic"]))
    if kind == "crop":
        to = tuple(int(rng.integers(n // 2 + 1, n + 1)) for n in size)
        return crop(int(rng.integers(height - to[0] + 1)), int(rng.integers(width - to[1] + 1)), to)
    if kind == "flip":
        return orientation(int(rng.integers(2, 9)), size)
    if kind == "resize":
        filter = "bilinear" if plain else str(rng.choice(FILTERS[1:]))
        return resize(size, tuple(rng.integers(8, 60, 2).tolist()), filter)
    if kind == "pad":
        return warp((1, 0, -3, 0, 1, -2), (height + 5, width + 4), fill=FILL)
    if kind in ("rotate", "reflect"):
        edges = ["edge", "reflect", "symmetric", "wrap"] if kind == "reflect" else ["constant"]
        turn, zoom = rng.uniform(-180, 180), rng.uniform(0.5, 1.6)
        return rotate(size, turn, interpolation, zoom, str(rng.choice(edges)))
    if kind == "perspective":
        tilt = rng.uniform(-0.5, 0.5, 2) / (width, height)
        return warp((1.1, 0.1, -2, -0.1, 1, 1, *tilt.tolist(), 1), size, interpolation, None, FILL)
    if kind == "elastic":
        offsets = rng.uniform(-2, 2, (*size, 2)).astype(np.float32)
        return Displace(objects([offsets]), interpolation, FILL)
    if kind == "mix":
        return Colour((1.0,), (3.0,), tuple(map(tuple, rng.dirichlet([1, 1, 1], 3).tolist())))
    return Quantize(255)


def random_case(rng, kinds=EVERY_KIND, plain=False):
    """A size, and up to four operations for a picture of that size."""
    start = size = tuple(rng.integers(12, 80, 2).tolist())
    ops = []
    for kind in rng.choice(kinds, rng.integers(1, 5)):
        ops.append(random_op(rng, kind, size, plain))
        size = tuple(ops[-1].sizes[0].tolist()) if isinstance(ops[-1], Warp) else size
    return start, ops


def seat(samples):
    """Make each sample's jobs one row of a new batch, and return that batch's results."""
    results = Results(len(samples))
    for row, jobs in enumerate(samples):
        for job in jobs:
            job.rows, job.results = np.array([row]), results
    return results


def add(work, jobs):
    for job in jobs:
        work.add(job)


def run(backend, samples):
    """Add each sample's jobs in a shuffled order of rows, finish, and return the failures."""
    results, work = seat(samples), backend.begin()
    for row in np.random.default_rng(0).permutation(len(samples)).tolist():
        add(work, samples[row])
    work.finish()
    work.hand_over()
    return results.failures


def holder(job):
    return job.results.column(job.column)[job.rows[0]]


def output(job):
    return job.results.picture(job.column, int(job.rows[0])).cpu()


def rendered(backend, jobs):
    assert run(backend, [[job] for job in jobs]) == {}
    return [output(job) for job in jobs]


def reference(jobs):
    return [job.render_now()[0] for job in jobs]


def random_jobs(kind, count, seed=0, **case):
    """The same jobs at each call."""
    rng = np.random.default_rng(seed)
    jobs = []
    for _ in range(count):
        size, ops = random_case(rng, **case)
        pixels = picture(rng, size)
        if kind == "mask":
            jobs.append(mask_job(rng.integers(0, 200, (*size, 1), np.uint8), ops))
        else:
            sources = {"uint8": pixels, "float": pixels.astype(np.float32), "jpeg": encoded(pixels)}
            jobs.append(image_job(sources[kind], ops))
    return jobs
