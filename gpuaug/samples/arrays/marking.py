"""What a `Mask` or `Depth` is made from when it marks an image on which steps were recorded.

The steps' geometry is replayed on the map. What they did to the values is retraced as a way of
reading the file and a formula or, failing that, computed.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from gpuaug.codecs.types import Reading
from gpuaug.plan.fuse import fuse_maps
from gpuaug.plan.ops import ArrayForm, Cast, Colour, Ops
from gpuaug.samples.arrays import forms, formulas
from gpuaug.samples.arrays.formulas import Formula
from gpuaug.samples.calls import say_computed
from gpuaug.samples.jobs import Job, Results
from gpuaug.samples.sources import InMemory
from gpuaug.samples.tracks import Track, outline


class Labels(NamedTuple):
    """A leaf or an array, how its ids are read, and what is then made of them."""

    source: Any
    reading: Reading
    formula: Formula = Formula()


class _Linear(NamedTuple):
    """What an image's linear steps make of its stored channels."""

    weights: ndarray
    offset: ndarray

    @classmethod
    def of(cls, track: Track) -> _Linear:
        ops: Ops = [(rows, op) for rows, op in track.ops if isinstance(op, Cast | Colour)]
        if not any(isinstance(op, Colour | Cast) and op.scale is not False for _, op in ops):
            return cls(np.eye(channels := track.sources[0].channels), np.zeros(channels))
        return cls(*track.leaf._fused(replace(track, ops=ops), "own").colour_map())

    def equals(self, weights: ndarray) -> bool:
        is_alike = self.weights.shape == weights.shape and np.allclose(self.weights, weights)
        return is_alike and np.allclose(self.offset, 0)

    @property
    def changes_nothing(self) -> bool:
        return self.equals(np.eye(len(self.weights)))


def as_labels(image: Any, reading: Reading, scaled: bool) -> Labels:
    """A mere conversion to [0, 1], as scikit-image makes, changes the ids only if `scaled`."""
    leaf, pointwise = image._as_formula()
    # Booleans in memory are held as 0 and 255.
    are_bits = isinstance(leaf._source, InMemory) and leaf._stands_in and leaf.dtype == bool
    if leaf._is_inexact or are_bits or (pointwise.terms and reading.remap):
        return Labels(image._computed("A Mask of an image whose values were changed"), reading)
    part = reading.part or (leaf._grey if leaf._reading.mode == "L" else None)
    if not (pointwise.terms or leaf._revalued or (scaled and (leaf._floating or leaf._stands_in))):
        return Labels(leaf, reading._replace(part=part))
    track = outline(leaf)
    linear, formula, channel = _Linear.of(track), Formula(), None
    if linear.equals(np.eye(3)[::-1]) and reading.part is None:
        reading = reading._replace(remap=reading.remap and tuple(map(_from_bgr, reading.remap)))
    elif linear.changes_nothing:
        channel = 0 if pointwise.terms and len(linear.weights) == 1 else None
    elif len(linear.weights) == 1 == np.count_nonzero(linear.weights) and reading.part is None:
        channel, gain = int(linear.weights.any(0).argmax()), linear.weights.sum()
        if not (np.isclose(gain, 1) and np.isclose(linear.offset, 0)):
            formula = formula.then(formulas.scaled, gain, linear.offset[0])
        if formula.terms and reading.remap:
            return Labels(_computed_labels(leaf._track(), linear), reading)
    else:
        return Labels(pointwise(_computed_labels(leaf._track(), linear)), reading)
    if formula.terms or pointwise.terms:
        formula = pointwise.after(formula.then(formulas.converted, forms.form_of(track).dtype))
        if (threshold := reading.threshold) is not None:
            formula, reading = formula.then(np.greater, threshold), reading._replace(threshold=None)
    are_indices = leaf._reading.part and track.sources[0].header.has_palette
    return Labels(leaf, reading._replace(part=part or (None if are_indices else channel)), formula)


def _from_bgr(pair: tuple[Any, int]) -> tuple[Any, int]:
    return pair[0][::-1] if isinstance(pair[0], tuple) else pair[0], pair[1]


def _computed_labels(track: Track, linear: _Linear) -> ndarray:
    """The image's values, but with nearest sampling."""
    say_computed("A Mask whose values were scaled or shifted")
    programs = fuse_maps(track.ops, track.start, track.channels, 0, labels=True)
    (stored,) = Job.of(programs, track, torch.float32, Results(1)).render_now()
    values = formulas.scaled(stored.numpy().transpose(1, 2, 0) @ linear.weights.T, 1, linear.offset)
    if forms.form_of(track).dtype.kind == "f":
        return values
    # A cast of floats cuts them off, and a library that makes integers grey rounds.
    was_float = any(type(op) is ArrayForm and op.dtype.kind == "f" for _, op in track.ops)
    return (values if was_float else np.rint(values)).astype(np.int64)


def as_depths(image: Any) -> Any:
    """The leaf, unless its steps changed its values."""
    leaf = image._copy()
    if not leaf._is_inexact and (not leaf._revalued or _Linear.of(outline(leaf)).changes_nothing):
        return leaf
    pixels = leaf._computed("Depth of an image after arithmetic")
    return forms.channels_last(pixels, leaf._form().axes)
