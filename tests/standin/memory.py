"""The cards' memory, as torch's caching allocator lends it, and pinned memory on the host."""

import bisect
import weakref
from collections import deque
from typing import NamedTuple

import torch

from tests.standin import ledger, streams

# Freed bytes are kept from the host's allocator for a while, so that a stale address stays stale.
_QUARANTINE_BYTES = 256 * 2**20


class _Use(NamedTuple):
    launches: int
    place: str


class Block:
    """One allocation, made on the stream `owner`, with each stream's latest use of it."""

    def __init__(self, storage, owner):
        self.storage, self.owner = storage, owner
        self.start, self.size = storage.data_ptr(), storage.nbytes()
        self.uses, self.writes, self.recorded_streams = {}, {}, {owner}

    def use(self, stream, writes):
        """Note the latest launch of `stream` as reading or writing here."""
        with ledger.lock:
            for other, use in (self.uses if writes else self.writes).items():
                if not stream.comes_after(other, use.launches):
                    ledger.fail(f"A race with another stream's work from {use.place}")
            self.uses[stream] = _Use(stream.clock[stream], ledger.place())
            if writes:
                self.writes = {stream: self.uses[stream]}


class Lease:
    """Every tensor on a block holds its lease. When the last has gone, the block is free."""

    def __init__(self, block):
        self.block = block
        weakref.finalize(self, _memory.dropped.append, block).atexit = False


class _Memory:
    def __init__(self):
        self.blocks = []  # The live ones, by address.
        self.leases = weakref.WeakValueDictionary()
        self.dropped = deque()  # Finalizers may run anywhere, so they only add to this.
        self.quarantine, self.quarantined_bytes = deque(), 0
        self.reusable = {}
        self.uploads = []

    def live_blocks(self):
        while self.dropped:
            block = self.dropped.popleft()
            if block.size:
                del self.blocks[bisect.bisect_left(self.blocks, block.start, key=_start)]
                self._retire(block)
        return self.blocks

    def _retire(self, block):
        unknown = block.uses.keys() - block.recorded_streams
        self.reusable.setdefault(block.owner, []).extend((s, block.uses[s]) for s in unknown)
        self.quarantine.append(block)
        self.quarantined_bytes += block.size
        while self.quarantined_bytes > _QUARANTINE_BYTES:
            self.quarantined_bytes -= self.quarantine.popleft().size


def _start(block):
    return block.start


def reset():
    global _memory
    _memory = _Memory()


def allocate(storage, stream):
    """The allocator may give a stream any freed block of its own, whoever is still using it."""
    with ledger.lock:
        blocks = _memory.live_blocks()
        for other, use in _memory.reusable.pop(stream, ()):
            if not stream.comes_after(other, use.launches):
                ledger.fail(f"A freed buffer may be reused while {use.place} still uses it")
        lease = Lease(Block(storage, stream))
        if storage.nbytes():
            bisect.insort(blocks, lease.block, key=_start)
            _memory.leases[storage.data_ptr()] = lease
        return lease


def lease_of(storage):
    return _memory.leases.get(storage.data_ptr())


def block_at(address):
    with ledger.lock:
        blocks = _memory.live_blocks()
        at = bisect.bisect_right(blocks, address, key=_start) - 1
        if at < 0 or address >= blocks[at].start + blocks[at].size:
            ledger.fail("An address in a freed buffer, or in none")
        return blocks[at]


def allocated(device=None):
    with ledger.lock:
        card = streams.card_index(device)
        return sum(b.size for b in _memory.live_blocks() if b.owner.device.index == card)


def pin(tensor):
    tensor.untyped_storage().is_pinned_for_stand_in = True
    return tensor


def is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "is_pinned_for_stand_in")


def _bytes_of(tensor):
    return tensor.detach().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()


def note_queued_upload(pinned, stream):
    with ledger.lock:
        _memory.uploads.append((stream, stream.clock[stream], pinned, _bytes_of(pinned)))


def _check_finished_uploads():
    queued, _memory.uploads = _memory.uploads, []
    for upload in queued:
        stream, launches, pinned, sent = upload
        if not streams.is_over(stream, launches):
            _memory.uploads.append(upload)
        elif _bytes_of(pinned) != sent:
            ledger.fail("A race: pinned memory changed while its upload was queued")


streams.after_each_wait.append(_check_finished_uploads)
