"""Puts a sample's annotations on its images, paints these panels, and lays them out on a sheet."""

from __future__ import annotations

import colorsys
import functools
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from gpuaug.diagnosis.entries import Classes, Entry, class_name
from gpuaug.samples.annotations import to_corners

_NO_LABELS = ("iscrowd", "area", "difficult", "id", "ids")
_SHORTEST_TILE, _LONGEST_TILE, _SHEET_WIDTH = 128, 384, 1200
_GAP, _LINE = 6, 16
_TINT = 0.35
_FARTHEST = 1e4
_USUAL_IGNORE = 255
_GOLDEN_RATIO = 0.618034
_SHADES = ((0.85, 1.0), (1.0, 0.65), (0.4, 1.0))
_MOST_IN_LEGEND, _LONGEST_NAME = 60, 200

Legend = dict[float, Any]
"""The colour of each id that was drawn. The ignored ones are all under infinity."""


@dataclass
class Panel:
    """An image or depth map, or None for a blank, with what is drawn over it."""

    base: Entry | None
    size: tuple[int, int]
    overlays: list[Entry] = field(default_factory=list)


def panels_of(sample: Sequence[Entry]) -> list[Panel]:
    panels = [Panel(entry, _size(entry)) for entry in sample if entry.kind == "image"]
    panels += [Panel(entry, _size(entry)) for entry in sample if entry.kind == "depth"]
    for entry in sample:
        if entry.kind in ("mask", "masks"):
            fitting = [panel for panel in panels if panel.size == _size(entry)]
            home = _home(entry, fitting, sample)
            if home is None or any(other.kind in ("mask", "masks") for other in home.overlays):
                panels.append(home := Panel(home.base if home else None, _size(entry)))
            home.overlays.append(entry)
    for entry in sample:
        if entry.kind in ("boxes", "points") and (home := _home(entry, panels, sample)):
            home.overlays.append(entry)
    return panels


def _size(entry: Entry) -> tuple[int, int]:
    return entry.value.shape[-2], entry.value.shape[-1]


def _home(entry: Entry, panels: list[Panel], sample: Sequence[Entry]) -> Panel | None:
    def closeness(panel: Panel) -> tuple[int, ...]:
        if panel.base is None:
            return (-1,)
        return (panel.base.kind == "image", *_kinship(entry, panel.base, sample))

    return max(panels, key=closeness, default=None)


def _kinship(entry: Entry, other: Entry, sample: Sequence[Entry]) -> tuple[int, ...]:
    """Higher for the same geometry, then a nearer place in the nest, then the same view."""
    geometries = entry.look[1], other.look[1]
    pairs = zip(entry.path, other.path, strict=False)
    paths = [one.path for one in sample]
    ahead = paths.index(entry.path) - paths.index(other.path)
    return (
        None in geometries or geometries[0] == geometries[1],
        len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))),
        entry.path[-1:] == other.path[-1:],
        ahead > 0,
        -abs(ahead),
    )


def _labels_of(boxes: Entry, sample: Sequence[Entry]) -> list[Any] | None:
    """The nearest entry with a whole number or a name for each box."""
    count = boxes.value.numel() // max(boxes.value.shape[-1], 1)
    found = []
    for entry in sample:
        rows = None if entry.kind else entry.value
        if isinstance(rows, torch.Tensor) and rows.ndim == 1 and not rows.is_floating_point():
            rows = rows.tolist()
        is_excluded = entry.name in _NO_LABELS or entry.name.endswith("image_id")
        if isinstance(rows, list) and len(rows) == count and not is_excluded:
            _, nearness, same_view, *order = _kinship(entry, boxes, sample)
            found.append(((nearness, entry.is_label, same_view, order), rows))
    return max(found, key=lambda one: one[0])[1] if found else None


def colour_of(label: Any) -> tuple[int, int, int]:
    """A colour far in hue from those of the neighbouring ids. Further ones differ in shade."""
    number = label if isinstance(label, int) else zlib.crc32(str(label).encode(errors="replace"))
    shade = _SHADES[number // 8 % len(_SHADES)]
    red, green, blue = colorsys.hsv_to_rgb(number * _GOLDEN_RATIO % 1, *shade)
    return round(255 * red), round(255 * green), round(255 * blue)


@functools.cache
def _font() -> Any:
    return ImageFont.load_default(12)


def _fitted(text: str, width: float) -> str:
    """One line that fits, cut at the front, since file names differ at the end."""
    text = "".join(letter if letter.isprintable() else " " for letter in text[-200:])
    while len(text) > 4 and _font().getlength(text) > width:
        text = "..." + text[4:]
    return text


def shown_side(side: int) -> int:
    """A small picture is enlarged by a whole factor, and a large one shrunk."""
    return min(_LONGEST_TILE, side * math.ceil(_SHORTEST_TILE / side))


def paint(
    panel: Panel,
    pixels: np.ndarray | None,
    zoom: float,
    sample: Sequence[Entry],
    classes: Classes,
    legend: Legend,
) -> Image.Image:
    """The ids that it draws are added to `legend`."""
    height, width = panel.size
    size = max(1, round(width * zoom)), max(1, round(height * zoom))
    tile = Image.new("RGB", size)
    if pixels is not None:
        smooth = Image.Resampling.BILINEAR if zoom < 1 else Image.Resampling.NEAREST
        tile = Image.fromarray(pixels).resize(size, smooth)
    extent = (panel.base and panel.base.extent) or panel.size
    for entry in panel.overlays:
        if entry.kind in ("mask", "masks"):
            tile = _with_masks(tile, entry, legend)
        elif entry.kind == "points":
            _draw_points(ImageDraw.Draw(tile), entry, zoom)
        else:
            corners = _corners(entry, extent) * zoom
            _draw_boxes(tile, corners, _labels_of(entry, sample), classes)
    return tile


def _with_masks(tile: Image.Image, entry: Entry, legend: Legend) -> Image.Image:
    pixels = np.array(tile)
    planes = entry.value.reshape(-1, *entry.value.shape[-2:]).cpu()
    rows, columns = (
        ((torch.arange(shown) + 0.5) * (stored / shown)).long()
        for shown, stored in zip(pixels.shape[:2], planes.shape[1:], strict=True)
    )
    ids = planes[:, rows[:, None], columns].double().round().nan_to_num(-1).long().numpy()
    if entry.kind == "masks":
        for number, instance in enumerate(ids):
            _tint(pixels, np.where(instance > 0, number + 1, 0), instance > 0)
        return Image.fromarray(pixels)
    fill = entry.look[2] if len(entry.look) > 2 else 0
    ignored = (ids < 0) | ((ids == _USUAL_IGNORE) & (ids.max() <= _USUAL_IGNORE))
    # A fill of 0 makes that id the background. Any other is an ignore index, and 0 is a class.
    ignored = (ignored | ((ids == fill) & bool(fill))).any(0)
    if len(ids) > 1:  # Each channel is a class.
        layers = [(np.where(plane > 0, at, -1), plane > 0) for at, plane in enumerate(ids)]
    else:
        layers = [(ids[0], (ids[0] != 0) | bool(fill))]
        legend |= {0: "white"} if not layers[0][1].all() else {}
    for labels, where in layers:
        legend |= {label: colour_of(label) for label in _tint(pixels, labels, where & ~ignored)}
    legend |= {math.inf: "gray"} if ignored.any() else {}
    stripes = np.indices(ignored.shape).sum(0) // 4 % 2 * 160 + 48
    pixels[ignored] = (pixels[ignored] + 3 * stripes[ignored, None]) // 4
    return Image.fromarray(pixels)


def _tint(pixels: np.ndarray, ids: np.ndarray, where: np.ndarray) -> list[int]:
    """Blend in each id's colour, in full on its outline so that a shift shows. Gives the ids."""
    present, places = np.unique(ids[where], return_inverse=True)
    colours = np.array([colour_of(label) for label in present.tolist()]).reshape(-1, 3)[places]
    around = np.pad(ids, 1, mode="edge")
    sides = around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]
    strength = np.where(np.any([side != ids for side in sides], axis=0), 1.0, _TINT)[where, None]
    pixels[where] = np.rint(pixels[where] * (1 - strength) + colours * strength)
    return present.tolist()


def _corners(boxes: Entry, extent: tuple[int, int]) -> np.ndarray:
    """(N, 2, 2) opposite corners, or (N, 4, 2) for rotated boxes."""
    _, _, written_as, is_relative = boxes.look
    values = boxes.value.reshape(-1, boxes.value.shape[-1]).cpu().double().numpy()
    corners = to_corners(values, written_as)
    return corners.reshape(-1, corners.shape[1] // 2, 2) * (extent[::-1] if is_relative else 1)


def _draw_boxes(
    tile: Image.Image, corners: np.ndarray, labels: list[Any] | None, classes: Classes
) -> None:
    draw = ImageDraw.Draw(tile)
    for row, box in enumerate(corners):
        if not np.isfinite(box).all():
            continue
        colour = colour_of(labels[row] if labels else row + 1)
        if len(box) == 4:
            points = list(map(tuple, box.clip(-_FARTHEST, _FARTHEST).tolist()))
            draw.line([*points, *points[:2]], colour, 2, "curve")
            left, top = min(points, key=lambda point: (round(point[1]), point[0]))
        else:
            box = np.rint(np.sort(box, 0).clip(-4, max(tile.size) + 4)).astype(int)
            left, top, right, bottom = box.ravel().tolist()
            draw.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), None, colour, 2)
        if labels:
            text = _fitted(class_name(labels[row], classes), tile.width - 4)
            length = _font().getlength(text) + 4
            x, y = max(0, min(left, tile.width - length)), max(0, top - _LINE + 2)
            draw.rectangle((x, y, x + length, y + _LINE - 3), colour)
            draw.text((x + 2, y - 1), text, "black" if max(colour) == 255 else "white", _font())


def _draw_points(draw: ImageDraw.ImageDraw, points: Entry, zoom: float) -> None:
    """Each slot has its own colour, so that a left taken for a right shows."""
    values = points.value.cpu().double().numpy()
    for owner in values if values.ndim == 3 else [np.atleast_2d(values)]:
        for slot, (x, y, *visibility) in enumerate(owner.tolist()):
            if all(visibility) and abs(x) + abs(y) < 1e6:
                draw.circle((x * zoom, y * zoom), 3, colour_of(slot), "black")


def sheet(cells: Sequence[tuple[list[Image.Image], str]], footnote: str) -> Image.Image:
    """A grid with a cell for each sample: its tiles side by side, above its caption."""
    strips = [_strip(tiles) for tiles, _ in cells]
    width = max(strip.width for strip in strips) + _GAP
    picture_height = max(strip.height for strip in strips)
    height = picture_height + _GAP + _LINE * any(caption for _, caption in cells)
    rows = math.ceil(len(cells) / max(1, _SHEET_WIDTH // width))
    columns = math.ceil(len(cells) / rows)
    whole_width = max(columns * width, round(_font().getlength(footnote)) + _GAP) + _GAP
    page = Image.new("RGB", (whole_width, rows * height + _GAP + _LINE * bool(footnote)), "white")
    draw = ImageDraw.Draw(page)
    for at, (strip, (_, caption)) in enumerate(zip(strips, cells, strict=True)):
        x, y = _GAP + at % columns * width, _GAP + at // columns * height
        page.paste(strip, (x, y))
        draw.text((x, y + strip.height + 1), _fitted(caption, width - _GAP), "black", _font())
    draw.text((_GAP, rows * height + _GAP), footnote, "dimgray", _font())
    return page


def with_legend(page: Image.Image, legend: Legend, classes: Classes) -> Image.Image:
    """The page, above a swatch and a name for each id."""
    items = [
        (colour, "ignored" if label == math.inf else class_name(label, classes))
        for label, colour in sorted(legend.items())
    ]
    if rest := items[_MOST_IN_LEGEND:]:
        items[_MOST_IN_LEGEND:] = [(None, f"and {len(rest):,} more")]
    places, x, y = list[Any](), _GAP, page.height
    for colour, name in items:
        name = _fitted(name, min(_LONGEST_NAME, page.width - _LINE - 2 * _GAP))
        length = round(_font().getlength(name)) + _LINE + 2 * _GAP
        x, y = (_GAP, y + _LINE) if places and x + length > page.width + _GAP else (x, y)
        places.append((x, y, colour, name))
        x += length
    whole = Image.new("RGB", (page.width, y + _LINE + _GAP), "white")
    whole.paste(page)
    draw = ImageDraw.Draw(whole)
    for x, y, colour, name in places:
        draw.rectangle((x, y + 2, x + 11, y + 13), colour, "black" if colour else "white")
        draw.text((x + _LINE, y), name, "black", _font())
    return whole


def _strip(tiles: list[Image.Image]) -> Image.Image:
    size = sum(tile.width + 2 for tile in tiles) - 2, max(tile.height for tile in tiles)
    strip, left = Image.new("RGB", size, "white"), 0
    for tile in tiles:
        strip.paste(tile, (left, 0))
        left += tile.width + 2
    return strip
