"""What a stage's process tells the command: lines of JSON in a file, which outlast a crash."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import time
from pathlib import Path
from typing import Any, Literal

from gpuaug.bench.workloads import missing_package

FILE_VARIABLE = "GPUAUG_CARD_PROGRESS"
DEADLINE_VARIABLE = "GPUAUG_CARD_DEADLINE"

Status = Literal["passed", "failed", "skipped", "unfinished", "not reached"]


@dataclasses.dataclass
class Item:
    """A test or a benchmark's row. `result` has the fields of a row's `Result`."""

    name: str
    status: Status
    detail: str = ""
    result: dict[str, Any] | None = None
    route: str = ""


def announce(*items: Item) -> None:
    """A later item takes the place of an earlier one of its name."""
    with open(os.environ[FILE_VARIABLE], "a") as file:
        file.writelines(json.dumps(vars(item)) + "\n" for item in items)


def read(path: Path) -> list[Item]:
    *whole_lines, _ = path.read_text().split("\n")  # A kill may have cut the last one short.
    items = [Item(**json.loads(line)) for line in whole_lines]
    return list({item.name: item for item in items}.values())


def seconds_left() -> float:
    return float(os.environ[DEADLINE_VARIABLE]) - time.time()


def judge_error(text: str) -> tuple[Status, str]:
    """An error is a failure, unless it only says that a package is not installed."""
    modules = re.findall(r"No module named '([\w.]+)'", text)
    ours = ("gpuaug", "benchmarks", "tests")
    missing = missing_package(name for name in modules if not name.startswith(ours))
    return ("skipped", missing) if missing else ("failed", text)
