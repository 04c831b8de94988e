"""A pytest plugin that announces each test as it begins and ends."""

from __future__ import annotations

import pytest

from benchmarks.card.progress import Item, announce, judge_error

_failed: set[str] = set()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    # Time may run out, and a sweep only repeats a test of the CPU.
    items.sort(key=lambda item: item.get_closest_marker("sweep") is not None)
    announce(*(Item(item.nodeid, "not reached") for item in items))


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        _announce_error(report)


def pytest_runtest_logstart(nodeid: str) -> None:
    announce(Item(nodeid, "unfinished"))


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.failed:
        _announce_error(report)
    elif report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
        announce(Item(report.nodeid, "skipped", reason.removeprefix("Skipped: ")))
    elif report.when == "call":
        announce(Item(report.nodeid, "passed"))


def pytest_sessionfinish(session: pytest.Session, exitstatus: int) -> None:
    if exitstatus == pytest.ExitCode.TESTS_FAILED and not _failed:  # Only packages were missing.
        session.exitstatus = pytest.ExitCode.OK


def _announce_error(report: pytest.CollectReport | pytest.TestReport) -> None:
    if report.nodeid in _failed:
        return
    text = report.longreprtext
    errors = [line[1:].strip() for line in text.splitlines() if line.startswith("E ")]
    status, detail = judge_error(" ".join(errors) or text)
    announce(Item(report.nodeid, status, detail[:400]))
    if status == "failed":
        _failed.add(report.nodeid)
        print(f"\n{report.nodeid}\n{text}")  # pytest's own summary is lost if time runs out.
