"""Fits a program's first pass to pixels that were decoded in part, or at a lower resolution."""

from __future__ import annotations

from gpuaug.plan.geometry import Size, compose
from gpuaug.plan.program import Resample

# A JPEG decoder's own scaling is a box filter, which aliases. Leaving at least this much of the
# shrink to the real filter keeps the result close to that of a full decode.
_SHRINK_LEFT_TO_FILTER = 1.5


def coarsest_reduction(step: Resample) -> int:
    """By how much (1, 2, 4 or 8) a decoder may shrink this pass's input."""
    if step.filter is None or step.filter == "gaussian":
        return 1
    left, top, right, bottom = step.region
    shrink = min(abs(right - left) / step.middle[1], abs(bottom - top) / step.middle[0])
    spare = shrink / _SHRINK_LEFT_TO_FILTER
    return 1 if spare < 2 else 2 if spare < 4 else 4 if spare < 8 else 8


def on_patch(
    step: Resample, size: Size, left: float, top: float, step_x: float, step_y: float
) -> Resample:
    """`step` for an input of `size` whose point (x, y) is (left + x * step_x, top + y * step_y)."""
    x0, y0, x1, y1 = step.window
    if step_x == 1 == step_y:
        if not (left or top):
            return step
        across, down = int(left), int(top)
        return Resample((x0 - across, y0 - down, x1 - across, y1 - down), *step[1:])
    first_x, last_x = _nearest_span((x0 - left) / step_x, (x1 - left) / step_x, size[1])
    first_y, last_y = _nearest_span((y0 - top) / step_y, (y1 - top) / step_y, size[0])
    window = (first_x, first_y, last_x, last_y)
    x, y = (x0 - left) / step_x - first_x, (y0 - top) / step_y - first_y
    a, b, c, d = step.region
    region = (x + a / step_x, y + b / step_y, x + c / step_x, y + d / step_y)
    if step.filter or step.colour:
        return step._replace(window=window, region=region, filter=step.filter or "bilinear")
    # Labels must not be blended, so the matrix takes the change of scale.
    scale_x, scale_y = (c - a) / step.middle[1] / step_x, (d - b) / step.middle[0] / step_y
    matrix = (scale_x, 0.0, region[0], 0.0, scale_y, region[1])
    width, height = last_x - first_x, last_y - first_y
    return step._replace(
        window=window,
        region=(0, 0, width, height),
        middle=(height, width),
        matrix=compose(matrix, step.matrix) if step.matrix else matrix,
    )


def _nearest_span(start: float, stop: float, limit: int) -> tuple[int, int]:
    first = min(max(round(start), 0), limit - 1)
    return first, max(min(round(stop), limit), first + 1)
