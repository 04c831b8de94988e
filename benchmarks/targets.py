"""The ratios that gpuaug is meant to reach, and how a run stands against them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpuaug.bench import report
from gpuaug.bench.comparison import Result

PEER = "albumentations, cpu"
FLOOR = "decode-alone, cpu"
_GEOMETRY = ("photos", "eval", "streets", "camera")
_TARGETS: dict[tuple[str, str], dict[str, float]] = {
    ("gpuaug, cpu", PEER): {
        "photos": 1.9,
        "eval": 1.7,
        "streets": 3,
        "camera": 2.8,
        "tiny": 2.5,
        "tiny-step": 1,
        "simclr": 2.5,
    },
    ("gpuaug, cpu, cached", "turboloader, cpu, cached"): {"small-cached": 1.4},
    ("gpuaug, cpu, cached", PEER): {"photos": 5, "eval": 5.5, "streets": 15},
    ("gpuaug, cpu, cached", f"{PEER}, cached"): {"photos": 2, "eval": 2, "streets": 2},
    ("gpuaug-compact, cpu, cached", "gpuaug, cpu"): {"streets": 1.3},
    ("gpuaug, cpu", "torchvision, cpu"): {"randaugment": 3.3},
    ("gpuaug, cpu", "scikit-image, cpu"): {"photos": 12},
    ("gpuaug, cuda", "dali, cuda"): dict.fromkeys(_GEOMETRY, 0.95),
    ("gpuaug, cuda, cached", "dali, cuda"): dict.fromkeys(_GEOMETRY, 2),
    ("gpuaug, cuda, cached", "kornia, cuda, cached"): dict.fromkeys(_GEOMETRY, 3),
}


def find(results: Sequence[Result], workload: str, label: str) -> Result | None:
    return next((r for r in results if (r.workload, r.label) == (workload, label)), None)


def assess(results: Sequence[Result]) -> list[dict[str, Any]]:
    """A row for each target of the workloads that were run."""
    rows = []
    for (ours, theirs), targets in _TARGETS.items():
        for workload in dict.fromkeys(r.workload for r in results if r.workload in targets):
            result, peer, floor = (find(results, workload, who) for who in (ours, theirs, FLOOR))
            ratio = report.ratio(result, peer)
            rows.append(
                {
                    "workload": workload,
                    "ours": ours,
                    "against": theirs,
                    "ratio": ratio,
                    "target": targets[workload],
                    "met": None if ratio is None else ratio >= targets[workload],
                    "share_of_floor": report.ratio(result, floor),
                }
            )
    return rows


def table(rows: Sequence[dict[str, Any]]) -> str:
    cells = [
        [
            f"{row['workload']}: {row['ours']}",
            row["against"],
            report.NOT_MEASURED if row["ratio"] is None else f"{row['ratio']:.2f}",
            f"{row['target']:g}",
            {True: "yes", False: "NO", None: ""}[row["met"]],
            f"{row['share_of_floor']:.0%}" if row["share_of_floor"] else "",
        ]
        for row in rows
    ]
    return report.table(["ours", "against", "ratio", "target", "met", "of floor"], cells)
