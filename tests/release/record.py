"""Records what a release promises, in a folder of `records` that is named after its version.

    python -m tests.release.record

Run it once, at the commit to be released, after giving each new transform a case in `programs.py`.
The tests then hold every later commit to every record. A record is never written again: a test that
fails against one has found a broken promise.
"""

import json
import tempfile
from pathlib import Path

import gpuaug
from tests.release import bucket, states, surface
from tests.release.programs import PROGRAMS
from tests.release.summaries import as_table

RECORDS = Path(__file__).with_name("records")
RELEASES = sorted(path.name for path in RECORDS.glob("*") if path.is_dir())


def read(release, part):
    return json.loads((RECORDS / release / f"{part}.json").read_text())


def recorded_draws():
    """The tables of all releases. Each holds only the programs that were new in it."""
    return {name: table for one in RELEASES for name, table in read(one, "draws").items()}


def record(folder):
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        names = surface.describe(Path(scratch))
    earlier = recorded_draws()
    draws = {name: as_table(one.run()) for name, one in PROGRAMS.items() if name not in earlier}
    saved = {name: states.interrupt(run) for name, run in states.RUNS.items()}
    states.pack_shards(folder / "shards")
    shards = states.interrupt(states.over_shards(folder / "shards"))
    parts = {"surface": names, "draws": draws, "states": saved, "shards": shards}
    for part, content in parts.items():
        (folder / f"{part}.json").write_text(_as_lines(content) + "\n")
    bucket.fill_bucket([0, 1])
    bucket.load_through_cache(bucket.URLS, folder / "cache")
    bucket.load_through_cache(bucket.URLS, folder / "compact", quality=100)


def _as_lines(value):
    """JSON with a line for each entry of a dict and each row of a table."""
    if isinstance(value, dict) and value:
        lines = (f"{json.dumps(key)}: {_as_lines(entry)}" for key, entry in value.items())
        return "{\n" + ",\n".join(lines) + "\n}"
    if isinstance(value, list) and value and isinstance(value[0], list):
        return "[\n" + ",\n".join(json.dumps(row, separators=(",", ":")) for row in value) + "\n]"
    return json.dumps(value)


if __name__ == "__main__":
    if gpuaug.__version__ in RELEASES:
        raise SystemExit(f"{gpuaug.__version__} has its record. Raise gpuaug.__version__ first.")
    record(RECORDS / gpuaug.__version__)
