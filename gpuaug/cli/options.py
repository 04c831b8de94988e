"""Command-line options of the benchmarks, checked before anything is measured."""

from __future__ import annotations

import argparse
import os
from pathlib import Path


def add_timing(parser: argparse.ArgumentParser, seconds: float) -> None:
    parser.add_argument(
        "--rounds", type=count, default=3, help="timed rounds for each row (default: 3)"
    )
    parser.add_argument(
        "--seconds",
        type=duration,
        default=seconds,
        help=f"about how long a round lasts (default: {seconds:g})",
    )


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} must be 1 or more")
    return int(text)


def duration(text: str) -> float:
    if not 0 < float(text) <= 120:
        raise argparse.ArgumentTypeError(f"{text} must be above 0 and at most 120")
    return float(text)


def output_file(text: str) -> Path:
    path = Path(text).expanduser()
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{path} is a folder; name a file")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {path.parent}; create it first")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{path} cannot be written; choose another place")
    return path


def plot_file(text: str) -> Path:
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise argparse.ArgumentTypeError("this needs matplotlib: pip install matplotlib") from None
    path = output_file(text)
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise argparse.ArgumentTypeError(f"{path} must end in a format such as .png, .svg or .pdf")
    return path
