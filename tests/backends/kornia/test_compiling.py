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

NAMES = {
    torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16",
    torch.uint8: "u8", torch.int16: "i16", torch.int32: "i32", torch.int64: "i64",
}  # fmt: skip


@triton.jit
def _breaks_only_when_compiled(whole, real, length, like):
    total, k = 0, 0
    while k < 2:
        total, k = total + triton.language.load(real), k + 1  # The loop changes its type.


@triton.jit
def _works_in_float64(whole, real, length, like):
    triton.language.store(like, triton.language.load(whole).to(triton.language.float64) / 3)


def compile_for(capability, kernel, dtype, **constants):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    signature = {"whole": "*i64", "real": "*fp32", "length": "i32", "like": f"*{NAMES[dtype]}"}
    source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
    code = triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm
    # Most cards run these at a thirty-second of their speed, or less.
    assert not re.search(r"\.f64\b|cvt\S*\.f32\.[su]64", code["ptx"]), "it computes in float64"
    return code["cubin"]


@pytest.mark.parametrize("turn", range(4), ids=["sm_75", "sm_80", "sm_89", "sm_90"])
def test_kernels_compile(turn):
    """Each card gets every image dtype, and every value of each option, in its own pairings."""
    from gpuaug.backends.triton import kernels

    capability = (75, 80, 89, 90)[turn]
    options = [(3, 3, False), (3, 1, True), (1, 3, False), (3, 3, True)]
    names = "INPUTS", "OUTPUTS", "BICUBIC"
    rotated = itertools.islice(itertools.cycle(options), turn, None)
    for dtype, values in zip(launch.IMAGE_TYPES, rotated, strict=False):
        constants = dict(zip(names, values, strict=True))
        assert compile_for(capability, kernels.images, dtype, **constants, TILE=launch.TILE)
    for dtype in (torch.int64, launch.LABEL_TYPES[1 + turn]):
        assert compile_for(capability, kernels.labels, dtype, TILE=launch.TILE)


def test_compiling_catches_a_planted_mistake():
    with pytest.raises(triton.CompilationError, match="total"):
        compile_for(75, _breaks_only_when_compiled, torch.float32)
    with pytest.raises(AssertionError, match="float64"):
        compile_for(75, _works_in_float64, torch.float32)


def build_a_kernel():
    from gpuaug.backends.triton import kernels

    compile_for(75, kernels.labels, torch.int64, TILE=launch.TILE)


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
