"""The report and the plot of the stages so far."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks import targets
from benchmarks.card.progress import Item
from benchmarks.card.rows import MODEL_ALONE
from benchmarks.card.stages import Outcome, Stage
from gpuaug.bench import report
from gpuaug.bench.comparison import Result
from gpuaug.bench.workloads import missing_package

REHEARSAL = (
    "REHEARSAL on a stand-in card, at tiny sizes. It shows that the stages run, and no speed."
)
_LAST_LINES = 40
_METHOD = (
    "A figure is the median round. A round is a whole epoch, with the wait for its first batch. "
    "A route is the backend, and what resamples the first image."
)


def write(
    folder: Path,
    machine: dict[str, Any],
    stages: Sequence[Stage],
    outcomes: Sequence[Outcome],
    is_rehearsal: bool,
) -> None:
    title = REHEARSAL if is_rehearsal else report.one_line(machine)
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    parts = ["# gpuaug on a card", f"**{title}**", versions, _overview(stages, outcomes)]
    for outcome in outcomes:
        parts += [f"## {outcome.stage.name}", summary(outcome), *_details(outcome)]
    parts += [*_targets(outcomes), *_plot(outcomes, title, folder / "plot.png")]
    (folder / "report.md").write_text("\n\n".join(filter(None, parts)) + "\n", "utf-8")


def summary(outcome: Outcome) -> str:
    counts = collections.Counter(item.status for item in outcome.items)
    tally = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    status = outcome.status.upper() if outcome.is_failure else outcome.status
    return status + f": {outcome.detail}" * bool(outcome.detail) + f" ({tally})" * bool(tally)


def _rows(outcome: Outcome) -> list[tuple[Item, Result]]:
    return [(item, Result(**item.result)) for item in outcome.items if item.result]


def _is_training(outcome: Outcome) -> bool:
    return outcome.stage.name.startswith("training")


def _has_figures(outcomes: Sequence[Outcome]) -> bool:
    """Only a card that keeps time gives any."""
    return any(result.rate for outcome in outcomes for _, result in _rows(outcome))


def _overview(stages: Sequence[Stage], outcomes: Sequence[Outcome]) -> str:
    is_timed = _has_figures(outcomes)
    lines = [
        f"- {outcome.stage.name}: {summary(outcome)}" + f", {outcome.seconds:.0f} s" * is_timed
        for outcome in outcomes
    ]
    return "\n".join(lines + [f"- {stage.name}: not run" for stage in stages[len(outcomes) :]])


def _details(outcome: Outcome) -> Iterator[str]:
    rows = _rows(outcome)
    if rows:
        yield _table(rows)
        yield "\n".join(f"- {item.name}: {item.detail}" for item, _ in rows if item.detail)
    else:
        failed = (item for item in outcome.items if item.status == "failed")
        yield "\n".join(f"- FAILED `{item.name}`: {item.detail}" for item in failed)
        skips = collections.Counter(i.detail for i in outcome.items if i.status == "skipped")
        yield "\n".join(f"- {count} skipped: {reason}" for reason, count in skips.items())
    if outcome.output.strip() and (outcome.is_failure or not outcome.items):
        yield "\n".join(["```", *outcome.output.strip().splitlines()[-_LAST_LINES:], "```"])


def _table(rows: Sequence[tuple[Item, Result]]) -> str:
    results = [result for _, result in rows]
    columns = {
        "row": [item.name for item, _ in rows],
        "outcome": [item.status + ", fell back" * _fell_back(item) for item, _ in rows],
    }
    if any(result.rate for result in results):
        columns["images/s"] = [report.speed(result.rate) for result in results]
        columns["range"] = [report.spread(result) for result in results]
        if alone := next((each for each in results if each.name == MODEL_ALONE.name), None):
            shares = (report.ratio(result, alone) for result in results)
            columns["of the model alone"] = [f"{share:.0%}" if share else "" for share in shares]
        costs = (result.cpu_seconds_per_image for result in results)
        columns["CPU ms/image"] = [f"{1e3 * cost:.2f}" if cost else "" for cost in costs]
    columns["route"] = [item.route for item, _ in rows]
    return report.table(list(columns), list(zip(*columns.values(), strict=True)))


def _fell_back(item: Item) -> bool:
    return item.detail.startswith("fell back")


def _targets(outcomes: Sequence[Outcome]) -> Iterator[str]:
    unloaded = [outcome for outcome in outcomes if not _is_training(outcome)]
    results = [result for outcome in unloaded for _, result in _rows(outcome)]
    if measured := [row for row in targets.assess(results) if row["ratio"]]:
        yield from ("## targets", targets.table(measured))


def _plot(outcomes: Sequence[Outcome], title: str, path: Path) -> Iterator[str]:
    bars = [
        dataclasses.replace(
            result,
            workload=f"{result.workload}: " + ("training" if _is_training(outcome) else "loading"),
            name=result.name + " (fell back)" * _fell_back(item),
        )
        for outcome in outcomes
        for item, result in _rows(outcome)
        if item.status != "skipped"
    ]
    if missing := missing_package(["matplotlib"]):
        yield f"No plot, since matplotlib is {missing}"
    elif bars:
        report.plot(bars, title, path)
        yield from ("## plot", f"![Each row as a bar]({path.name})")
    if _has_figures(outcomes):
        yield _METHOD
