"""Who is measured in each stage, in order.

Those that fork workers come first, since a forked child hangs on a DALI pipeline. DALI's own come
last, since a fault on the card spoils all that follows it in the process.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from benchmarks.contenders import (
    CONTENDERS,
    albumentations,
    dali,
    kornia,
    ours,
    ours_compact,
    torchvision,
)
from gpuaug.bench.workloads import Contender

MODEL_ALONE = Contender("model alone", "benchmarks.card.training:fixed_batch", "cuda")


class Row(NamedTuple):
    contender: Contender
    environment: Mapping[str, str] = {}


def training_rows(workload: str) -> list[Row]:
    on_host = dataclasses.replace(ours("cpu", "cuda"), name="gpuaug-cpu")
    return [Row(MODEL_ALONE), Row(torchvision("cuda")), Row(on_host), *_routes(workload)]


def throughput_rows(workload: str) -> list[Row]:
    first = [torchvision("cpu"), albumentations(), ours("auto", "cpu")]
    if workload in ("photos", "streets"):
        first.append(kornia("cuda", cached=True))
        compact = [Row(ours_compact("cuda"))] if workload == "streets" else []
        return [*map(Row, first), *_routes(workload), *compact, Row(dali("cuda"))]
    if workload == "small-cached":
        first.append(ours("auto", "cpu", "ram"))
    fewer = [*first, ours("auto", "cuda"), ours("auto", "cuda", "device"), dali("cuda")]
    return [Row(contender) for contender in fewer if contender in CONTENDERS[workload]]


def _routes(workload: str) -> list[Row]:
    routes = [ours("kornia", "cuda"), ours("auto", "cuda"), ours("auto", "cuda", "device")]
    rows = [*map(Row, routes), Row(ours("dali", "cuda"))]
    if workload != "streets":  # The threshold bears on JPEGs alone.
        on_card = dataclasses.replace(ours("dali", "cuda"), name="gpuaug-dali-card")
        rows.append(Row(on_card, {"GPUAUG_DALI_HUFFMAN_THRESHOLD": "0"}))
    return rows
