"""Compiles the Triton kernels for real cards, which needs none."""

import itertools
import re
import subprocess
import threading

import pytest
import torch

from gpuaug.backends import triton as launch
from gpuaug.loader.threads import is_compiling

triton = pytest.importorskip("triton", minversion="3.6")

PARAMETERS = {"whole": "*i64", "real": "*fp32", "length": "i32", "like": "*fp32"}
PARAMETERS |= {"found": "*fp32", "quantiles": "*fp32", "table": "*fp32"}
PARAMETERS |= dict.fromkeys(("count", "size", "height", "width", "step"), "i32")


@triton.jit
def _breaks_only_when_compiled(whole, real, length, like):
    total, k = 0, 0
    while k < 2:
        total, k = total + triton.language.load(real), k + 1  # The loop changes its type.


@triton.jit
def _works_in_float64(whole, real, length, like):
    triton.language.store(like, triton.language.load(whole).to(triton.language.float64) / 3)


def compile_for(capability, kernel, *values, **types):
    """`values` are the constants, in order."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    signature = {name: (PARAMETERS | types).get(name, "constexpr") for name in kernel.arg_names}
    names = [name for name, kind in signature.items() if kind == "constexpr"]
    constants = dict(zip(names, map(launch.in_tritons_terms, values), strict=True))
    source = ASTSource(kernel, signature, constants)
    code = triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm
    # Most cards run these at a thirty-second of their speed, or less.
    assert not re.search(r"\.f64\b|cvt\S*\.f32\.[su]64", code["ptx"]), "it computes in float64"
    return code["cubin"]


@pytest.mark.parametrize("turn", range(4), ids=["sm_75", "sm_80", "sm_89", "sm_90"])
def test_kernels_compile(turn):
    """Each card gets every image dtype, and every value of each option, in its own pairings."""
    from gpuaug.backends.triton import kernels, steps
    from gpuaug.transforms.mixing import kernel

    capability = (75, 80, 89, 90)[turn]
    options = [(3, 3, 1), (3, 1, 2), (1, 3, 1), (3, 3, 3)]
    stored = itertools.islice(itertools.cycle(launch.STORED_TYPES), 4 * turn, None)
    rotated = itertools.islice(itertools.cycle(options), turn, None)
    for dtype, source, values in zip(launch.IMAGE_TYPES, stored, rotated, strict=False):
        assert compile_for(capability, kernels.images, dtype, source, *values, launch.TILE)
    for types in ((torch.int64, torch.uint8), (launch.LABEL_TYPES[1 + turn], torch.int32)):
        assert compile_for(capability, kernels.labels, *types, launch.TILE)
    assert compile_for(capability, steps.steps, launch.TILE)
    assert compile_for(capability, steps.statistics, launch.BLOCK)
    for kind in ("*fp32", ("*i64", "*u8", "*bf16", "*i1")[turn]):
        assert compile_for(capability, kernel.mix, kernel.BLOCK, source=kind, target=kind)


def test_compiling_catches_a_planted_mistake():
    with pytest.raises(triton.CompilationError, match="total"):
        compile_for(75, _breaks_only_when_compiled)
    with pytest.raises(AssertionError, match="float64"):
        compile_for(75, _works_in_float64)


def build_a_kernel():
    from gpuaug.backends.triton import kernels

    compile_for(75, kernels.labels, torch.int64, torch.uint8, launch.TILE)


def build_a_c_helper():
    """As Triton does before its first launch. It fails, but only after calling the compiler."""
    from triton.runtime.build import compile_module_from_src

    with pytest.raises(subprocess.CalledProcessError):
        compile_module_from_src("", "helper")


@pytest.mark.parametrize("build", [build_a_kernel, build_a_c_helper])
def test_the_loaders_timeout_sees_triton_compile(build, monkeypatch, tmp_path):
    seen, start = [], subprocess.Popen.__init__

    def watched(*arguments, **options):
        seen.append(is_compiling(threading.get_ident()))
        start(*arguments, **options)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CC", "false")
    monkeypatch.setattr(subprocess.Popen, "__init__", watched)
    build()
    assert seen[-1]
    assert not is_compiling(threading.get_ident())
