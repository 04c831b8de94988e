"""Installs the stand-in card in a child process, which then fails if it has made a fault."""

import atexit
import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3]))

from tests.standin import installed


def _report_faults():
    _installation.__exit__(None, None, None)  # Later, torch could no longer leave its modes.
    if _ledger.faults:
        print(*_ledger.faults, sep="\n", file=sys.stderr, flush=True)
        os._exit(os.EX_SOFTWARE)


_installation = installed()
_ledger = _installation.__enter__()
atexit.register(_report_faults)
