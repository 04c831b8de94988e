"""Runs a DALI graph that is meant for a card on the CPU, and puts its outputs on the stand-in."""

import importlib.util
import inspect
import math
from unittest import mock

import numpy as np
import torch

from tests.standin import ledger, memory, streams


def patches():
    try:
        is_installed = importlib.util.find_spec("nvidia.dali")
    except (ImportError, ValueError):
        is_installed = False
    if not is_installed:
        return
    from nvidia.dali import Pipeline, backend, fn
    from nvidia.dali.data_node import DataNode

    create, run, from_dlpack = Pipeline.__init__, Pipeline.run, torch.from_dlpack

    def create_twin(pipeline, *args, device_id=None, **options):
        pipeline.stand_in_card = device_id
        create(pipeline, *args, device_id=None, **options)

    create_twin.__signature__ = inspect.signature(create)  # `pipeline_def` reads it.

    def run_twin(pipeline, stream=None, /, **inputs):
        outputs, card = run(pipeline, **inputs), getattr(pipeline, "stand_in_card", None)
        return outputs if card is None else tuple(_Output(each, card) for each in outputs)

    def share(tensor):
        return tensor.shared() if isinstance(tensor, _Output) else from_dlpack(tensor)

    yield mock.patch.multiple(Pipeline, __init__=create_twin, run=run_twin)
    yield mock.patch.object(DataNode, "gpu", lambda node: node)
    yield mock.patch.object(backend, "ReleaseUnusedMemory")
    yield mock.patch.object(torch, "from_dlpack", share)
    for name in ("image", "image_random_crop"):
        yield mock.patch.object(fn.decoders, name, _on_cpu(getattr(fn.decoders, name)))


def _on_cpu(decoder):
    return lambda *inputs, **options: decoder(*inputs, **options | {"device": "cpu"})


class _Output:
    """What gpuaug and the benchmarks' peer use of a `TensorListGPU`."""

    def __init__(self, twin, card):
        self._twin, self._card, self.shape = twin, card, twin.shape

    def copy_to_external(self, address, cuda_stream=None, non_blocking=False):
        stream = streams.with_handle(cuda_stream.value or 0) if cuda_stream else streams.Stream()
        block = memory.block_at(address.value)
        if {stream.device.index, block.owner.device.index} != {self._card}:
            ledger.fail(f"Mixed devices: DALI on card {self._card} got {block.owner.device}")
        size = sum(map(math.prod, self.shape())) * np.asarray(self._twin[0]).itemsize
        if address.value + size > block.start + block.size:
            ledger.fail("DALI writes past the end of a buffer")
        stream.launch("copy from DALI")
        block.use(stream, writes=True)
        self._twin.copy_to_external(address)
        if not non_blocking:
            stream.block_host("a blocking copy from DALI")

    def as_tensor(self):
        return self

    def shared(self):
        ledger.note_hidden_wait("DALI synchronises the device when a shared tensor is dropped")
        staged = torch.from_numpy(np.array(self._twin.as_tensor())).pin_memory()
        return staged.to(self._card, non_blocking=True)
