"""`loader.explain()`: plans one sample, and says what would run where."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sized
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch.utils import data

from gpuaug._redaction import safe_cause
from gpuaug.backends.base import Backend
from gpuaug.loader.failures import failure_of
from gpuaug.loader.monitor.display import Text
from gpuaug.loader.resume import randomness
from gpuaug.loader.resume.order import generators_of
from gpuaug.loader.workers.fetching import NO_ROW, Fetched, Fetcher, FetchRequest
from gpuaug.loader.workers.reuse import ReuseGuard
from gpuaug.plan.ops import ArrayForm, Barrier, Cast, Colour, Displace, Op, Present, Warp
from gpuaug.plan.passes import COPY, SAMPLINGS, Programs
from gpuaug.plan.steps.noise import EraseMaps
from gpuaug.samples import nest
from gpuaug.samples.calls import collecting_computed
from gpuaug.samples.columns import Table
from gpuaug.samples.jobs import Job, Results
from gpuaug.samples.planning import Planner
from gpuaug.samples.tracks import History, Track
from gpuaug.storage.cache.settings import as_cache
from gpuaug.storage.store import Store
from gpuaug.transforms.base import Transform
from gpuaug.transforms.containers import as_transform
from gpuaug.translation.foreign import Foreign
from gpuaug.translation.libraries import steps_in

if TYPE_CHECKING:
    from gpuaug.loader import DataLoader

_MOST_TRIED = 8
_UNSEEN_IN_IMAGES = ArrayForm, Barrier, EraseMaps, Present


def explain(loader: DataLoader) -> Text:
    workers = loader.num_workers
    lines = [f"__getitem__ runs in {f'{workers} worker(s)' if workers else 'this process'}."]
    # Looking at a sample must not change the run.
    with randomness.preserved((randomness.GLOBAL_SOURCES | generators_of(loader)).values()):
        with collecting_computed() as computed:
            fetched = _one_sample(loader)
        lines += [f"Pixels are computed there for: {each}" for each in dict.fromkeys(computed)]
        if fetched is None:
            lines.append("The dataset is empty.")
        elif not fetched.has_leaves:
            lines.append("Its samples have no leaves, so no backend runs: batches are torch's.")
        else:
            lines += _rendering(loader, fetched)
    return Text("\n".join(lines))


def _candidates(loader: DataLoader) -> Iterator[Any]:
    if isinstance(loader.dataset, data.IterableDataset):
        yield None
        return
    # The sampler comes last, since drawing from one may change it.
    if isinstance(loader.dataset, Sized):
        yield from range(min(len(loader.dataset), _MOST_TRIED))
    for entry in itertools.islice(loader._index_sampler, 1):
        yield from entry if loader._auto_collation else [entry]


def _one_sample(loader: DataLoader) -> Fetched | None:
    """The first sample that can be fetched."""
    options = loader._fetch_options()._replace(drop_last=False, guard=ReuseGuard())
    fetcher = Fetcher(options, [NO_ROW])
    fetched = None
    for index in _candidates(loader):
        fetched = fetcher.fetch(FetchRequest([index], b"explain/", is_spare=True))
        if fetched.error is not None:
            raise fetched.error
        if not fetched.failures:
            return None if fetched.is_end else fetched
    if fetched is not None:
        failure = fetched.failures[0]
        raise failure.error(fetched.indices[0]) from safe_cause(failure.cause)
    return None


def _rendering(loader: DataLoader, fetched: Fetched) -> Iterator[str]:
    backend = loader._session.open(loader)
    table, index = fetched.tables[0], fetched.indices[0]
    table.results = Results(1)
    # A cache decides who decodes. The loader's own must not count or keep this look.
    cache = as_cache(loader.cache)
    store = Store(cache and replace(cache, dir=None, disk=None), backend.device)
    transform = None if loader.transform is None else as_transform(loader.transform)
    try:
        files = {key: store.request(*file).open() for key, file in table.files(0).items()}
        planner = Planner(table, [0], [fetched.keys[0]], [files])
        jobs = {
            job.column: job for job in planner.jobs(transform and transform._extend, loader.dtype)
        }
    except Exception as error:
        raise failure_of(error, "a transform").error(index) from safe_cause(error)
    threads = loader._session.recorder.threads
    yield f"The {backend.name} backend runs on {backend.device}, with {threads} thread(s)."
    if transform is not None:
        yield f"Transform: {transform!r}"
    yield from _steps(loader, table, transform)
    yield f"One draw for dataset[{index!r}]:"
    for column in table.leaves:
        for view in range(column.views or 1):
            name = nest.describe(column.path) + (f", view {view}" if column.views else "")
            if job := jobs.get(key := (column.path, view)):
                yield from _pixels(f"{name}: {column.leaf!r}", job, planner.tracks[key], backend)
            else:
                yield f"  {name}: {type(column.leaf).__name__}, moved on the host"
    yield from (f"Note: {note}" for note in backend.notes)


def _steps(loader: DataLoader, table: Table, transform: Transform | None) -> Iterator[str]:
    places = {
        f"in __getitem__, on {nest.describe(column.path)}": [
            *_recorded(column.leaf._history, transform)
        ]
        for column in table.leaves
    }
    places["from transform="] = [*steps_in(transform)] if transform else []
    foreign = dict[str, None]()
    for place, steps in places.items():
        foreign |= {step.name: None for step in steps if isinstance(step, Foreign)}
        if names := [_name(step) for step in steps if not isinstance(step, Foreign)]:
            yield f"Recorded {place}: {', '.join(names)}"
    if foreign:
        where = "the workers" if loader.num_workers else "this process, which workers would relieve"
        yield f"Run as they are, in {where}: {', '.join(foreign)}"


def _recorded(history: History | None, transform: Transform | None) -> Iterator[Any]:
    """The user's calls. A pipeline of Albumentations also leaves marks, and may record early."""
    if history is not None:
        history = getattr(history.recording.step, "replaces", history)
        step = history.recording.step
        yield from _recorded(history.recording.inputs[history.position]._history, transform)
        if step is not transform and getattr(step, "name", None) != "mark":
            yield from steps_in(step)


def _name(step: Any) -> str:
    return getattr(step, "name", None) or repr(step).partition("(")[0].strip("_")


def _pixels(title: str, job: Job, track: Track, backend: Backend) -> Iterator[str]:
    header, programs = job.sources[0].header, job.programs
    yield (
        f"  {title}, {header.format} {_size((header.height, header.width))} to "
        f"{tuple(programs.shapes[0].tolist())} {job.dtype}"
    )
    if track.leaf._kind == "image":
        ops = [op for _, op in track.ops if not isinstance(op, _UNSEEN_IN_IMAGES)]
    else:
        ops = [op for _, op in track.ops if isinstance(op, Warp | Displace | EraseMaps)]
    yield f"    steps: {', '.join(map(_op, ops)) or 'none'}"
    passes = list(_passes(programs))
    yield f"    fused into {len(passes)} pass(es): {'; '.join(passes)}"
    yield from (f"    {stage}: {runner}" for stage, runner in backend.route(job))


def _size(size: Any) -> str:
    return f"({size[0]:.0f}, {size[1]:.0f})"


def _op(op: Op) -> str:
    if isinstance(op, Cast):
        return "cast to float" if op.peak is None else f"cast to 0..{op.peak}"
    if isinstance(op, Colour):
        return "scale and shift values"
    if not isinstance(op, Warp):
        return type(op).__name__
    (along_x, skew_x, _), (skew_y, along_y, _), perspective = op.backward[0]
    if skew_x or skew_y or perspective[:2].any():
        kind = "warp"
    elif abs(along_x) != 1 or abs(along_y) != 1:
        kind = "resize" if op.fill is None else "zoom"
    elif min(along_x, along_y) < 0:
        kind = "flip"
    else:
        kind = "crop" if op.fill is None else "shift or pad"
    return f"{kind} to {_size(op.sizes[0])}"


def _passes(programs: Programs) -> Iterator[str]:
    for at in range(programs.counts[0]):
        one = programs.passes[0, at]
        resizes, recolours = one.filter, one.mixed or one.offset.any()
        parts = {
            f"cut {_size((one.window[1] - one.window[0])[::-1])}": True,
            f"antialiased resize to {_size(one.middle)}": resizes,
            "flip": one.step.min() < 0,
            f"{SAMPLINGS[int(one.sampling)]} warp to {_size(one.size)}": one.sampling != COPY,
            "colour matrix": recolours or (one.scale[: int(one.outputs)] != 1).any(),
            "fill": one.border_count,
        }
        yield " + ".join(part for part, is_there in parts.items() if is_there)
        if one.then >= 0:
            yield type(programs.steps[int(one.then)]).__name__
