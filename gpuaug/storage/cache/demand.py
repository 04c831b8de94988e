"""How much room a dataset would take in a plain cache, judged by the files seen so far."""

from __future__ import annotations

from collections.abc import Sequence

from gpuaug.codecs.types import Reading


class Demand:
    """Threads share it with no lock: a lost file does no harm.

    Files are tallied by their reading, so that a sample's image and mask each get their own mean.
    """

    def __init__(self) -> None:
        self.is_unmet = False
        """Whether a file was turned away. A forecast would be misled by repeated files."""
        self._seen: dict[Reading, tuple[int, int]] = {}

    def add(self, reading: Reading, size: int, is_kept: bool) -> None:
        total, count = self._seen.get(reading, (0, 0))
        self._seen[reading] = total + size, count + 1
        if not is_kept:
            self.is_unmet = True

    def per_sample(self, samples: Sequence[Sequence[Reading]]) -> float:
        """The bytes that a sample like these takes. Each is given as its files' readings."""
        tallies = (self._seen.get(reading, (0, 1)) for sample in samples for reading in sample)
        return sum(total / count for total, count in tallies) / len(samples)
