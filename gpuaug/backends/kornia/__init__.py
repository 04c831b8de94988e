"""Decodes on the host, uploads the stored pixels, and runs like rows' passes in one call each."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from gpuaug._errors import BadSample, warn_once
from gpuaug.backends import triton
from gpuaug.backends.base import Outputs, PartedWork, by_column, gist, stages_of, write
from gpuaug.backends.kornia.resample import middles, paint, picks_pixels, warp
from gpuaug.device import TORCH_TYPES, DeviceStream, upload, upload_all
from gpuaug.plan.passes import COPY, Passes
from gpuaug.plan.rows import groups, picked, take
from gpuaug.plan.steps import beside
from gpuaug.plan.steps.function import Call
from gpuaug.plan.steps.mixture import Accumulate
from gpuaug.samples.jobs import Job
from gpuaug.samples.tags import FUSED

_WIDER = {"b1": "u1", "u2": "i4", "u4": "i8", "u8": "i8"}


class KorniaBackend:
    """With `use_triton`, the fused kernels run each pass and step that they can."""

    name = "kornia"
    part_bytes = 128 * 2**20

    def __init__(
        self, device: torch.device, memory_format: torch.memory_format, use_triton: bool = False
    ) -> None:
        self.device, self.memory_format, self.use_triton = device, memory_format, use_triton
        self.waiting_threads = 0 if device.type == "cpu" else 1
        self.notes: list[str] = []
        self.stream = DeviceStream(device)

    def begin(self) -> PartedWork:
        return PartedWork(self)

    def route(self, job: Job) -> list[tuple[str, str]]:
        passes = job.programs.passes[0, : job.programs.counts[0]]
        first = TORCH_TYPES.get(_travelling_type(job.sources[0].dtype, job.dtype))
        fuses_pass = triton.takes_passes(job, passes, [first] + [torch.float32] * (len(passes) - 1))
        fuses_step = triton.step_records(job, passes)[0]
        # Each pass is a stage, and so is the step that follows it.
        is_stage = np.column_stack([np.ones(len(passes), bool), passes.then >= 0])
        fused = np.column_stack([fuses_pass, fuses_step])[is_stage] & self.use_triton
        runners = [f"{'the fused Triton kernel' if x else 'torch'} on {self.device}" for x in fused]
        return [("decode", "the host"), *zip(stages_of(job), runners, strict=True)]

    def close(self) -> None:
        self.stream.close()

    def prepare(self, job: Job) -> list[Job]:
        return [job.load()]

    def run(self, jobs: list[Job], outputs: Outputs) -> None:
        jobs = [job for whole in by_column(jobs) if (job := outputs.place(whole))]
        _upload_windows(jobs, self.device)
        for job in jobs:
            try:
                run_rounds(job, self.use_triton)
            except triton.LaunchFailed as failed:
                self.use_triton = False
                cause = gist(failed.args[0])
                note = f"The fused Triton kernel failed, so torch does its work: {cause}"
                self.notes.append(note)
                warn_once(note, key="Triton failed")
                run_rounds(job, use_triton=False)
        for batch in outputs.tensors if self.use_triton else ():
            setattr(batch, FUSED, True)


def _upload_windows(jobs: list[Job], device: torch.device) -> None:
    """Put on the device, in one copy, what the jobs read of the pictures that are on the host."""
    places, cuts, dtypes = [], [], []
    for job in jobs:
        at = [at for at, pixels in enumerate(job.sources) if type(pixels) is np.ndarray]
        windows = job.programs.first.window
        for position, ((left, top), (right, bottom)) in zip(
            at, windows[at].astype(int).tolist(), strict=True
        ):
            places.append((job.sources, position))
            cuts.append(job.sources[position][top:bottom, left:right])
            dtypes.append(_travelling_type(cuts[-1].dtype, job.dtype))
        windows[at] -= windows[at, :1]
    for (sources, position), pixels in zip(places, upload_all(cuts, device, dtypes), strict=True):
        sources[position] = pixels


def _travelling_type(stored: np.dtype, wanted: torch.dtype) -> np.dtype:
    if stored.kind == "f" and stored.itemsize > 4:
        return np.dtype("f8" if wanted == torch.float64 else "f4")
    code = stored.str[1:]
    return np.dtype(_WIDER.get(code, code))


# Output pixels in one batched call, which bound its temporaries. The CPU's should stay in cache.
_PIXELS_AT_ONCE = 2**22
_PIXELS_AT_ONCE_ON_CPU = 2**18
# torch can store these types, but do little else with them.
_STORAGE_ONLY = (torch.uint16, torch.uint32, torch.uint64)


def run_rounds(job: Job, use_triton: bool) -> None:
    """Take every row through its program and into its place. Its sources are HWC tensors."""
    pictures, counts, at = list(job.sources), job.programs.counts, np.arange(len(job))
    held: list[tuple[Tensor, ...]] = [()] * len(job)
    for stage in range(counts.max()):
        fused = triton.Round(job, stage, pictures) if use_triton and len(at) else None
        if len(left := fused.add_passes(at) if fused else at):
            _run_passes(job, stage, left, pictures)
        at = left = at[counts[at] > stage + 1]
        if fused:
            left = fused.add_steps(at)
            fused.launch()
        if len(left):
            at = np.setdiff1d(at, _run_steps(job, stage, left, pictures, held))


def _calls(kinds: Iterable[Hashable], shapes: ndarray, like: Tensor) -> Iterator[ndarray]:
    """Positions of one kind, as many at a time as make a call. `shapes` are (C, H, W)."""
    most = _PIXELS_AT_ONCE_ON_CPU if like.is_cpu else _PIXELS_AT_ONCE
    for alike in groups(kinds).values():
        channels, height, width = shapes[alike[0]].tolist()
        count = max(1, int(most // (height * width * -(-channels // 4))))
        yield from (np.array(alike[start : start + count]) for start in range(0, len(alike), count))


def _keep(pictures: list[Tensor], at: ndarray, results: Tensor) -> None:
    for position, pixels in zip(at.tolist(), results.permute(0, 2, 3, 1).unbind(), strict=True):
        pictures[position] = pixels


def _run_passes(job: Job, stage: int, at: ndarray, pictures: list[Tensor]) -> None:
    passes, is_last = job.programs.passes[at, stage], job.programs.counts[at] == stage + 1
    shapes = np.column_stack([passes.outputs, passes.size])
    # Affine maps are kept apart from perspective ones, which are computed less exactly.
    traits = np.column_stack([
        shapes, is_last, passes.inputs, passes.filter > 0, passes.sampling, passes.edge,
        picks_pixels(passes), passes.ceiling, passes.is_affine(), passes.mixed,
    ])  # fmt: skip
    inputs = picked(pictures, at)
    kinds = zip(map(tuple, traits.tolist()), (picture.dtype for picture in inputs), strict=True)
    label_type = torch.int64 if job.dtype in _STORAGE_ONLY else job.dtype
    for alike in _calls(kinds, shapes, inputs[0]):
        results = _resample(
            picked(inputs, alike), passes[alike], job.programs.labels and label_type
        )
        if is_last[alike[0]]:
            write(job, job.rows[at[alike]], results)
        else:
            _keep(pictures, at[alike], results)


def _run_steps(
    job: Job, stage: int, at: ndarray, pictures: list[Tensor], held: list[tuple[Tensor, ...]]
) -> ndarray:
    """Run what follows each of these passes. Returns the positions that have failed."""
    passes = job.programs.passes[at, stage]
    steps, thens = job.programs.steps, passes.then.astype(int).tolist()
    shapes, is_sound = np.column_stack([passes.outputs, passes.size]), np.ones(len(at), bool)
    # A user's function may fail, and must fail only its own sample.
    kinds = (
        (then, *shape, number * (then >= 0 and isinstance(steps[then], Call)))
        for number, (then, shape) in enumerate(zip(thens, shapes.tolist(), strict=True))
    )
    for alike in _calls(kinds, shapes, pictures[0]):
        if (then := thens[alike[0]]) >= 0:
            step = take(steps[then], passes.then_row[alike].astype(int))
            pixels = torch.stack(
                [picture.permute(2, 0, 1) for picture in picked(pictures, at[alike])]
            )
            try:
                if isinstance(step, Accumulate):
                    _keep(pictures, at[alike], _accumulate(step, pixels, at[alike], held))
                else:
                    _keep(pictures, at[alike], step.run(pixels))
            except BadSample as problem:
                job.results.failures.setdefault(int(job.rows[at[alike[0]]]), problem)
                is_sound[alike] = False
    return at[~is_sound]


def _accumulate(
    step: Accumulate, pixels: Tensor, at: ndarray, held: list[tuple[Tensor, ...]]
) -> Tensor:
    before = tuple(map(torch.stack, zip(*picked(held, at), strict=True)))
    pixels, after = step.add(pixels, beside(pixels, step.weights), before)
    for row, position in enumerate(at.tolist()):
        held[position] = tuple(batch[row] for batch in after)
    return pixels


def _resample(pictures: list[Tensor], passes: Passes, label_type: torch.dtype | bool) -> Tensor:
    finite = not pictures[0].is_floating_point()
    resized = middles(pictures, passes)
    pixels = torch.stack(resized) if passes.sampling[0] == COPY else warp(resized, passes, finite)
    pixels = pixels.to(label_type) if label_type else _recolour(pixels.float(), passes)
    paint(pixels, passes, finite)
    return pixels


def _recolour(pixels: Tensor, passes: Passes) -> Tensor:
    inputs, outputs = pixels.shape[1], int(passes.outputs[0])
    scale, offset = passes.scale[:, :outputs, None], passes.offset[:, :outputs, None]
    weights = passes.mix[:, :outputs, :inputs] * scale if passes.mixed[0] else scale
    table = upload(np.concatenate([weights, offset], 2), np.float32, pixels.device)
    *shares, mixed = table[..., None, None].unbind(2)
    if not passes.mixed[0]:
        return pixels.mul_(shares[0]).add_(mixed)
    # A matrix product would be subject to the user's TF32 setting.
    for share, plane in zip(shares, pixels.split(1, dim=1), strict=True):
        mixed = torch.addcmul(mixed, share, plane)
    return mixed
