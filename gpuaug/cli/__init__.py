"""The `gpuaug` command."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from gpuaug import __version__
from gpuaug._errors import BadSample, SampleError
from gpuaug._redaction import redact

_COMMANDS = ("check", "bench", "verify", "pack", "cache")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gpuaug", description="Tools for gpuaug's DataLoader.")
    parser.add_argument("--version", action="version", version=f"gpuaug {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name in _COMMANDS:
        module = importlib.import_module(f"gpuaug.cli.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (BadSample, SampleError, OSError) as error:
        print(redact(f"gpuaug {arguments.command}: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
