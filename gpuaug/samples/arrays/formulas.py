"""Pointwise NumPy code on a label map, such as `mask[mask == 255] = 0`.

Such code commutes with nearest sampling. So it is kept as a formula, which is applied to the ids as
they are decoded: for bytes, as a table of 256.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from gpuaug.codecs import modes
from gpuaug.codecs.types import Opened, Patch, Window
from gpuaug.device import download
from gpuaug.plan.ops import Displace, Warp
from gpuaug.samples.arrays.forms import current_form
from gpuaug.samples.arrays.torchlike import numpy_dtype
from gpuaug.samples.tracks import Plan

_BYTES = np.arange(256, dtype=np.uint8)


@dataclass(eq=False)
class _Term:
    function: Callable[..., Any]
    operands: tuple[Any, ...]


class Formula(NamedTuple):
    """A function of the ids. Each term follows those that it needs, and the last is the result."""

    terms: tuple[_Term, ...] = ()

    @classmethod
    def of(cls, function: Callable[..., Any], *operands: Any) -> Formula:
        """`operands` are constants, and formulas of the same ids."""
        parts = [each for each in operands if isinstance(each, Formula)]
        lasts = (e.terms[-1] if isinstance(e, Formula) and e.terms else e for e in operands)
        earlier = dict.fromkeys(term for part in parts for term in part.terms)
        return cls((*earlier, _Term(function, tuple(lasts))))

    def then(self, function: Callable[..., Any], *constants: Any) -> Formula:
        return self.of(function, self, *constants)

    def after(self, first: Formula) -> Formula:
        """This function of the result of `first`."""
        return first.then(self.__call__) if self.terms else first

    def multiplies_by(self, factor: float) -> bool:
        products = (term.operands for term in self.terms if term.function is np.multiply)
        return any(np.isscalar(each) and each == factor for pair in products for each in pair)

    def __call__(self, ids: ndarray) -> ndarray:
        found: dict[Any, ndarray] = {}
        result = ids
        for term in self.terms:
            result = found[term] = term.function(
                *(
                    found[each] if type(each) is _Term else ids if type(each) is Formula else each
                    for each in term.operands
                )
            )
        return result


def converted(values: ndarray, dtype: np.dtype) -> ndarray:
    return values.astype(dtype)


def assigned(values: ndarray, where: ndarray, new: Any) -> ndarray:
    """`values[where] = new`, on a copy."""
    if where.dtype != bool:
        raise IndexError("only a comparison, such as mask == 1, can choose the ids to assign to.")
    values = values.copy()
    values[where] = new
    return values


def scaled(values: ndarray, gain: float, shift: float | ndarray) -> ndarray:
    """Rounding must not turn a whole 7 into 6.9999995, which a cast would make 6."""
    values = values * gain + shift
    return np.where(abs(values - (whole := np.rint(values))) < 1e-4, whole, values)


def relabel(plan: Plan, formulas: Formula | Sequence[Formula], own_fill: bool = True) -> None:
    """Apply one formula, or one for each row, to the plan's masks and to their fills so far.

    Without `own_fill`, a step that gave no fill goes on showing the mask's own.
    """
    formulas = [formulas] * len(plan) if isinstance(formulas, Formula) else formulas
    by_row = dict(zip(plan.rows.tolist(), formulas, strict=True))
    for track in (track for track in plan.tracks if track.leaf._look()[0] == "mask"):
        for row, formula in by_row.items():
            track.sources[row] = _Relabelled(track.sources[row], formula)
        ops: Any = track.ops
        for at, (rows, op) in enumerate(ops):
            has_fill = isinstance(op, Warp | Displace) and op.fill is not None
            if has_fill and (op.fill.mask is not None or own_fill):
                given = track.leaf._fill if op.fill.mask is None else op.fill.mask
                fills = np.full(len(rows), given, float)
                for place, row in enumerate(rows.tolist()):
                    fills[place] = _applied(by_row.get(row, Formula()), fills[place, None]).item()
                ops[at] = rows, op._replace(fill=op.fill._replace(mask=fills))


class Relabel(NamedTuple):
    """The recorded step, which also gives the mask a new `dtype`."""

    formula: Formula
    dtype: torch.dtype
    own_fill: bool = True

    def _likeness(self) -> Hashable:
        return bool(self.formula.terms), self.dtype, self.own_fill

    def _replay(self, plan: Plan, steps: Sequence[Relabel]) -> None:
        if self.formula.terms:
            relabel(plan, [step.formula for step in steps], self.own_fill)
        (track,) = plan.tracks
        track.leaves[:] = [leaf._with(_dtype=self.dtype) for leaf in track.leaves]
        plan.add(current_form(plan)._replace(dtype=numpy_dtype(self.dtype)))


def _applied(formula: Formula, ids: ndarray) -> ndarray:
    with np.errstate(all="ignore"):  # A table has entries for ids that the mask does not hold.
        values = formula(ids.astype(np.int64) if (ids == ids // 1).all() else ids)
    return modes.narrowed(values.view(np.uint8) if values.dtype == bool else values)


class _Relabelled:
    encoded = None

    def __init__(self, source: Opened, formula: Formula) -> None:
        self._source, self._formula = source, formula
        self.name, self.header, self.is_decoded = source.name, source.header, source.is_decoded
        self.channels, self.dtype = source.channels, source.dtype

    def patch(self, window: Window | None = None, reduce: int = 1) -> Patch:
        patch = self._source.patch(window, reduce)
        ids = patch.pixels if isinstance(patch.pixels, ndarray) else download(patch.pixels)
        if ids.dtype == np.uint8:
            ids = modes.through_table(ids, _applied(self._formula, _BYTES))
        else:
            ids = _applied(self._formula, ids)
        return patch._replace(pixels=ids, id_range=None)
