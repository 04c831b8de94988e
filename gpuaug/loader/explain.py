"""`loader.explain()`: plans one sample, and says what would run where."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sized
from typing import TYPE_CHECKING, Any

from torch.utils import data

from gpuaug.backends.base import Backend
from gpuaug.loader import randomness
from gpuaug.loader.display import Text
from gpuaug.loader.failures import failure_of
from gpuaug.loader.fetching import NO_ROW, Fetched, Fetcher, Task
from gpuaug.loader.iteration import recipe_of
from gpuaug.loader.order import generators_of
from gpuaug.plan.colour import Colour
from gpuaug.plan.draws import Draws
from gpuaug.plan.ops import Barrier, Cast, Form, Op, Warp
from gpuaug.plan.program import Resample, Step
from gpuaug.samples import nest
from gpuaug.samples.jobs import Job
from gpuaug.samples.leaves import Leaf
from gpuaug.samples.marking import Slot
from gpuaug.samples.planning import plan_sample
from gpuaug.samples.tracks import Plan, Resolver
from gpuaug.transforms.containers import as_transform

if TYPE_CHECKING:
    from gpuaug.loader.loader import DataLoader

_MOST_TRIED = 8


class _Witness:
    """Stands in for the transform, and keeps each leaf's operations, view by view."""

    def __init__(self, transform: Any) -> None:
        self._transform = transform
        self.ops: dict[int, list[list[Op]]] = {}

    def _extend(self, plan: Plan, draws: Draws) -> None:
        leaves = [track.leaf for track in plan.tracks]
        as_transform(self._transform)._extend(plan, draws)
        for view in plan.branches():
            for leaf, track in zip(leaves, view.settled(), strict=False):
                self.ops.setdefault(id(leaf), []).append(track.ops)

    def ops_of(self, leaf: Leaf, view: int) -> list[Op]:
        return self.ops[id(leaf)][view] if self.ops else Resolver({}).track(leaf).ops


def explain(loader: DataLoader) -> Text:
    workers = loader.num_workers
    lines = [f"__getitem__ runs in {f'{workers} worker(s)' if workers else 'this process'}."]
    with _generators_kept(loader):
        fetched = _one_sample(loader)
        if fetched is None:
            lines.append("The dataset is empty.")
        elif not fetched.has_leaves:
            lines.append("Its samples have no leaves, so no backend runs: batches are torch's.")
        else:
            lines += _rendering(loader, fetched)
    return Text("\n".join(lines))


@contextlib.contextmanager
def _generators_kept(loader: DataLoader) -> Iterator[None]:
    """Looking at a sample must not change the run."""
    sources = (randomness.GLOBAL_SOURCES | generators_of(loader)).values()
    states = [source.read() for source in sources]
    try:
        yield
    finally:
        for source, state in zip(sources, states, strict=True):
            source.write(state)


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
    fetcher = Fetcher(recipe_of(loader)._replace(drop_last=False), [NO_ROW])
    fetched = None
    for index in _candidates(loader):
        fetched = fetcher.fetch(Task([index], b"explain/", is_spare=True))
        if fetched.error is not None:
            raise fetched.error
        if not fetched.failures:
            return None if fetched.is_end else fetched
    if fetched is not None:
        raise fetched.failures[0].error(fetched.indices[0]) from fetched.failures[0].cause
    return None


def _rendering(loader: DataLoader, fetched: Fetched) -> Iterator[str]:
    backend = loader._session.open(loader)
    sample, index = fetched.samples[0], fetched.indices[0]
    witness = _Witness(loader.transform)
    transform = None if loader.transform is None else witness
    try:
        plan_sample(sample, {}, transform, fetched.keys[0], loader.dtype)
    except Exception as error:
        raise failure_of(error, "a transform").error(index) from error
    threads = loader._session.threads
    yield f"The {backend.name} backend runs on {backend.device}, with {threads} thread(s)."
    if loader.transform is not None:
        yield f"Transform: {loader.transform!r}"
    yield f"One draw for dataset[{index!r}]:"
    for slot in sample.slots:
        yield from _slot(slot, witness, backend)
    yield from (f"Note: {note}" for note in backend.notes)


def _slot(slot: Slot, witness: _Witness, backend: Backend) -> Iterator[str]:
    for view, result in enumerate(slot.results if slot.leaf is not None else ()):
        assert slot.leaf is not None
        name = nest.describe(slot.path) + (f", view {view}" if slot.viewed else "")
        if not isinstance(result, Job):
            yield f"  {name}: {type(slot.leaf).__name__}, moved on the host"
            continue
        header, program = result.source.header, result.program
        yield (
            f"  {name}: {slot.leaf!r}, {header.format} {_size((header.height, header.width))} to "
            f"{(program.channels, *program.size)} {result.dtype}"
        )
        ops = witness.ops_of(slot.leaf, view)
        ops = [op for op in ops if isinstance(op, Warp) or not program.labels]
        ops = [op for op in ops if not isinstance(op, Form | Barrier)]
        yield f"    steps: {', '.join(map(_op, ops)) or 'none'}"
        passes = list(map(_step, program.steps))
        yield f"    fused into {len(passes)} pass(es): {'; '.join(passes)}"
        yield from (f"    {stage}: {runner}" for stage, runner in backend.route(result))


def _size(size: Any) -> str:
    return f"({size[0]}, {size[1]})"


def _op(op: Op) -> str:
    if isinstance(op, Cast):
        return "cast to float" if op.peak is None else f"cast to 0..{op.peak}"
    if isinstance(op, Colour):
        return "scale and shift values"
    if not isinstance(op, Warp):
        return type(op).__name__
    along_x, skew_x, _, skew_y, along_y, *perspective = op.backward
    if skew_x or skew_y or len(perspective) > 1:
        kind = "warp"
    elif abs(along_x) != 1 or abs(along_y) != 1:
        kind = "resize"
    else:
        kind = (
            "flip" if min(along_x, along_y) < 0 else "crop" if op.fill is None else "shift or pad"
        )
    return f"{kind} to {_size(op.size)}"


def _step(step: Step) -> str:
    if not isinstance(step, Resample):
        return type(step).__name__
    left, top, right, bottom = step.window
    parts = [f"cut {_size((bottom - top, right - left))}"]
    if step.filter is not None:
        parts.append(f"antialiased resize to {_size(step.middle)}")
    if step.region[0] > step.region[2] or step.region[1] > step.region[3]:
        parts.append("flip")
    if step.matrix is not None:
        parts.append(f"{step.interpolation} warp to {_size(step.size)}")
    if step.colour is not None:
        parts.append("colour matrix")
    return " + ".join(parts + ["fill"] * bool(step.borders))
