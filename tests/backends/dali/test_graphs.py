"""Checks the graphs for a card with no driver, by defining, serializing and walking them."""

import itertools

import pytest
import torch

pytest.importorskip("nvidia.dali")

from nvidia.dali import fn

from gpuaug.backends.dali import DaliBackend, graph, pool
from gpuaug.backends.dali.graph import read_settings
from tests.backends.programs import random_jobs, rendered

VARIANTS = [
    graph.Variant(True, "cut", True),
    *itertools.starmap(
        graph.Variant, itertools.product((True, False), ("resize", "warp"), (False, True))
    ),
]


def check_for_a_card(variant):
    pipeline = graph.define(variant, 4, read_settings(), on_card=True, device_id=None)
    assert pipeline.serialize()
    assert pipeline.exec_dynamic
    for instance in pipeline._ops:
        name, device = instance._op.schema.Name(), instance._op.device
        assert device in instance._op.schema.GetSupportedBackends(), f"{name} has no {device} form"
        reads_card = any(node.device == "gpu" for node in instance.inputs)
        writes_host = any(node.device == "cpu" for node in instance.outputs)
        assert not (reads_card and writes_host), f"{name} copies to the host"
        # A node's .cpu() adds no operator: it only relabels its source's output.
        for node in instance.inputs:
            made_on = {out.device for out in node.source.outputs if out.name == node.name}
            assert not (node.device == "cpu" and made_on == {"gpu"}), f"{name} copies to the host"
    assert [node.device for node in pipeline._graph_outputs] == ["gpu"]
    return {instance._op.schema.Name(): instance._op.device for instance in pipeline._ops}


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_every_graph_keeps_its_pixels_on_the_card(variant):
    devices = check_for_a_card(variant)
    on_host = {name for name, device in devices.items() if device == "cpu"}
    assert on_host <= {"ExternalSource", "Reinterpret"}
    assert ("mixed" in devices.values()) == variant.encoded


def test_programs_produce_exactly_the_listed_graphs(monkeypatch):
    seen = set()
    monkeypatch.setattr(pool, "define", lambda v, *rest: seen.add(v) or graph.define(v, *rest))
    layouts = torch.contiguous_format, torch.channels_last
    for layout, kind in itertools.product(layouts, ("jpeg", "uint8")):
        backend = DaliBackend(torch.device("cpu"), layout)
        for job in random_jobs(kind, 25):
            rendered(backend, [job])
        backend.close()
    assert seen == set(VARIANTS)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: fn.resize(x, sise=[8, 8]), "sise"),
        (lambda x: fn.resize(x, size=fn.cast(x, dtype=graph.types.FLOAT)), "(?i)cpu"),
        (lambda x: fn.cast(x), "dtype"),
        (lambda x: fn.peek_image_shape(x), "has no gpu form"),
        (lambda x: fn.flip(x.cpu()).gpu(), "copies to the host"),
    ],
)
def test_a_planted_mistake_is_caught(monkeypatch, mistake, message):
    monkeypatch.setattr(graph, "_resized", mistake)
    with pytest.raises((AssertionError, KeyError, RuntimeError, ValueError), match=message):
        check_for_a_card(graph.Variant(True, "warp", False))
