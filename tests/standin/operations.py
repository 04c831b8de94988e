"""Tensors on a stand-in card, and ATen's operations on them, with the checks of a real one.

To torch's C++ side they are on "meta:N": on a true CUDA device, even indexing calls the driver.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.standin import ledger, memory, streams

_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_POISON = 0xFF  # A NaN in every float type, so that a pixel which nothing wrote shows.


class CardTensor(torch.Tensor):
    is_cuda, is_meta = True, False

    def __new__(cls, values, lease):
        disguise = torch.device("meta", lease.block.owner.device.index)
        layout = values.shape, values.stride(), values.storage_offset()
        with torch.inference_mode(values.is_inference()):
            self = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=disguise)
        self.host_values, self.lease = values, lease
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _dispatch(function, args, kwargs or {})

    @property
    def device(self):
        return self.lease.block.owner.device

    def data_ptr(self):
        return self.host_values.data_ptr()

    def record_stream(self, stream):
        self.lease.block.recorded_streams.add(stream)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if force:
            return self.detach().cpu().numpy()
        raise TypeError(f"can't convert {self.device} device type tensor to numpy")

    def __repr__(self):
        return f"CardTensor({self.host_values}, {self.device})"

    def __format__(self, spec):
        return format(self.host_values, spec)


class CardOperations(TorchDispatchMode):
    """Catches factories and uploads too, whose arguments are all on the host."""

    @classmethod
    def _should_skip_dynamo(cls):  # Spares importing torch's compiler.
        return False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if CardTensor in types or is_disguised_card(kwargs.get("device")):
            return _dispatch(function, args, kwargs)
        return function(*args, **kwargs)


def is_disguised_card(device):
    return isinstance(device, torch.device) and device.type == "meta" and device.index is not None


def tensors_in(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def on_host(nest):
    return tree_map_only(CardTensor, lambda tensor: tensor.host_values, nest)


def _dispatch(function, args, kwargs):
    ledger.refuse_forked_child()
    with CardOperations():  # Inference mode lets composite operations through whole.
        result = function.decompose(*args, **kwargs)
    return _Operation(function, args, kwargs).run() if result is NotImplemented else result


class _Operation:
    def __init__(self, function, args, kwargs):
        self.function, self.args, self.kwargs = function, args, kwargs
        self.name = function.overloadpacket.__name__
        parameters = function._schema.arguments
        self.named = {p.name: value for p, value in zip(parameters, args, strict=False)} | kwargs
        self.written = tensors_in(
            [self.named.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
        )
        self.given = tensors_in((args, kwargs))
        self.on_card = [tensor for tensor in self.given if tensor.is_cuda]
        self.indices = tensors_in(args[1]) if self.name in _INDEXING and args[0].is_cuda else []
        self.made = []
        target = kwargs.get("device")
        goes_to_card = is_disguised_card(target)
        self.stays = goes_to_card if target else all(t.is_cuda for t in self.written)
        self.stream = streams.current(target if goes_to_card else self.on_card[0].device)

    def run(self):
        self._refuse_mixed_devices()
        args, kwargs = on_host((self.args, self.kwargs))
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        result = tree_map_only(torch.Tensor, self._placed, self.function(*args, **kwargs))
        if any(t.is_cuda and t.shape != t.host_values.shape for t in self.written):
            raise NotImplementedError(f"{self.name} reshapes in place, which the stand-in cannot")
        if "empty" in self.name:
            for tensor in self.made:
                tensor.host_values.untyped_storage().fill_(_POISON)
        elif self.made or self.written or self._needs_values() or self.name == "_to_copy":
            self._launch(result)  # Whatever is left is a view.
        return result

    def _refuse_mixed_devices(self):
        if self.name == "copy_" or self.kwargs.get("device"):
            return
        # A scalar on the host may join any operation, and indices on the host an indexing one.
        free = [t for t in self.given if t.is_cpu and (not t.ndim or _is_among(t, self.indices))]
        devices = sorted({str(t.device) for t in self.given if not _is_among(t, free)})
        if len(devices) > 1:
            ledger.fail(f"Mixed devices: {self.name} got {' and '.join(devices)}")

    def _placed(self, values):
        for tensor in self.written:
            if on_host(tensor) is values:
                return tensor
        if not self.stays:
            return values
        storage = values.untyped_storage()
        if lease := memory.lease_of(storage):
            return CardTensor(values, lease)
        self.made.append(CardTensor(values, memory.allocate(storage, self.stream)))
        return self.made[-1]

    def _needs_values(self):
        if self.name in _INDEXING:
            return any(index.is_cpu or index.dtype == torch.bool for index in self.indices)
        return not _NEEDS_VALUES.isdisjoint(self.function.tags)

    def _launch(self, result):
        is_copy = self.name in ("_to_copy", "copy_")
        source, copy = (self.args[1], self.args[0]) if self.name == "copy_" else (None, result)
        source = self.args[0] if self.name == "_to_copy" else source
        crosses = is_copy and source.is_cuda != copy.is_cuda
        self.stream.launch(("upload" if copy.is_cuda else "download") if crosses else self.name)
        reads_inputs = not (self.name.endswith("_like") or self.name.startswith("new_"))
        for tensor in (*(self.on_card if reads_inputs else ()), *self.made):
            writes = _is_among(tensor, self.written + self.made)
            tensor.lease.block.use(streams.current(tensor.device), writes)
        if crosses:
            self._cross(source, copy)
        elif self._needs_values():
            self.stream.block_host(f"{self.name} needs values from the card")

    def _cross(self, source, copy):
        if not self.named.get("non_blocking"):
            self.stream.block_host("a blocking copy")
        elif copy.is_cuda and memory.is_pinned(source):
            memory.note_queued_upload(source, self.stream)
        elif copy.is_cuda:  # The driver may wait or may not, so this orders nothing.
            ledger.note_hidden_wait("an upload from pageable memory")


def _is_among(tensor, tensors):
    return any(tensor is other for other in tensors)
